"""What `explain` returns, and the summary that it prints."""

import textwrap
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_WIDTH, _ROWS, _CAUSES = 120, 10, 4
# Work with a smaller share of the step gets no row, or no cause.
_UNLISTED, _NEGLIGIBLE = 0.01, 0.02
TAPE, KERNEL, XLA = "native tapes", "native kernels", "XLA"


class Step(NamedTuple):
    function: str
    work: str
    runs_on: str
    reason: str
    source: str
    plan: str = ""


class Entry(NamedTuple):
    """A row of the summary. Those that differ only in cost are equal layers."""

    engine: str
    source: str
    work: str
    cause: str = ""  # Why it is left to XLA, and what can be done.
    cost: float = 0
    calls: int = 1
    held: int = 0  # The bytes that this cause makes the step hold.


class Report(tuple[Step, ...]):
    entries: tuple[Entry, ...] = ()  # The dearest first.
    memory: tuple[int, int] = (0, 0)  # The bytes of temporaries as written, and as rewritten.

    def __repr__(self) -> str:
        lines = _summary(self) if self else ["There are no segment ops."]
        return "\n".join(x if len(x) <= _WIDTH else f"{x[: _WIDTH - 3]}..." for x in lines)


def report_of(steps: Iterable[Step], entries: Iterable[Entry], memory: tuple[int, int]) -> Report:
    merged: dict[object, Entry] = {}
    for entry in entries:
        first = merged.get(entry[:4], entry._replace(cost=0, calls=0, held=0))
        merged[entry[:4]] = first._replace(
            cost=first.cost + entry.cost,
            calls=first.calls + entry.calls,
            held=first.held + entry.held,
        )
    report = Report(steps)
    report.entries = tuple(sorted(merged.values(), key=lambda entry: -entry.cost))
    report.memory = memory
    return report


def amount(size: float) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 10**5 else f"{size:,.0f} bytes"


def _summary(report: Report) -> Iterator[str]:
    entries, (before, after) = report.entries, report.memory
    total = sum(entry.cost for entry in entries) or 1
    change = (
        ""
        if abs(before - after) <= _NEGLIGIBLE * before
        else f", and {amount(before)} without jsegment's rewrites"
    )
    yield f"Temporary memory: about {amount(after)}{change}."
    shares = (
        f"{sum(x.cost for x in entries if x.engine == y) / total:.0%} on {y}"
        for y in (TAPE, KERNEL, XLA)
    )
    yield f"Estimated time: {', '.join(shares)}."

    timed = [entry for entry in entries if entry.cost]
    shown = [entry for entry in timed[:_ROWS] if entry.cost >= _UNLISTED * total] or timed[:_ROWS]
    width = min(max((len(entry.source) for entry in shown), default=5), 36)
    yield ""
    yield f"time  calls  {'runs on':14}  {'where':{width}}  what"
    for entry in shown:
        place = f"{entry.engine:14}  {entry.source[-width:]:{width}}"
        yield f"{entry.cost / total:4.0%}  {entry.calls:5}  {place}  {entry.work}"
    if rest := timed[len(shown) :]:
        yield f"{sum(entry.cost for entry in rest) / total:4.0%}  in {len(rest)} more"

    def weight(entry: Entry) -> float:
        return max(entry.cost / total, entry.held / max(after, 1))

    causes: dict[str, Entry] = {}
    for entry in sorted(entries, key=weight, reverse=True):
        if entry.cause and weight(entry) >= _NEGLIGIBLE:
            causes.setdefault(entry.cause, entry)
    if causes:
        yield ""
        yield "Left to XLA:"
    for entry in list(causes.values())[:_CAUSES]:
        yield f"- {entry.source}: {entry.work}" + (
            f", which holds {amount(entry.held)}" if entry.held else ""
        )
        cause = f"{entry.cause[0].upper()}{entry.cause[1:]}."
        yield from textwrap.wrap(
            cause, _WIDTH, initial_indent="  ", subsequent_indent="  ", max_lines=3
        )
