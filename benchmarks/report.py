"""Turns results into Markdown tables."""

import os
import platform
import re
from collections.abc import Iterable
from importlib.metadata import distributions
from pathlib import Path

from benchmarks.timing import BASELINE, OURS, Result
from jsegment._backends import cpu

_COLUMNS = (
    "Workload",
    "Plain JAX, ms",
    "jsegment, ms",
    "Speed-up",
    "Best other library, ms",
    "Over it",
    "Floor, ms",
    "Temporaries, MB",
    "Compiling, s",
)
BRIEF_HEADER = f"{'on CPU':72}{'plain JAX':>12}{OURS:>12}{'speed-up':>10}"


def brief_row(result: Result) -> str:
    times = "".join(f"{1e3 * result.seconds[name]:9.1f} ms" for name in (BASELINE, OURS))
    return f"{result.case.name:72}{times}{result.speedup(BASELINE):9.1f}×"


def milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{1e3 * seconds:.3g}" if seconds < 1 else f"{1e3 * seconds:.0f}"


def _cells(result: Result) -> list[str]:
    peer, plain = result.best_peer, result.seconds.get(BASELINE)
    return [
        result.case.name,
        milliseconds(plain),
        milliseconds(result.seconds[OURS]),
        f"**{times(result.speedup(BASELINE))}**" if plain else "",
        f"{milliseconds(result.seconds[peer])} `{peer}`" if peer else "",
        times(result.speedup(peer)) if peer else "",
        milliseconds(result.floor),
        " → ".join(f"{result.held[x] / 1e6:.0f}" for x in (BASELINE, OURS) if x in result.held),
        " → ".join(f"{result.compiling[x]:.1f}" for x in (BASELINE, OURS) if x in result.compiling),
    ]


def times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 2 else 1}f}×"


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


HEADER = f"{_line(_COLUMNS)}\n|---|{'--:|' * (len(_COLUMNS) - 1)}"


def row(result: Result) -> str:
    return _line(_cells(result))


def table(results: Iterable[Result]) -> str:
    """Without the columns that are empty."""
    columns = [x for x in zip(_COLUMNS, *map(_cells, results), strict=True) if any(x[1:])]
    head, *rows = map(_line, zip(*columns, strict=True))
    return "\n".join([head, f"|---|{'--:|' * (len(columns) - 1)}", *rows])


def machine(bandwidth: float, packages: Iterable[str] = ("torch", "numbagg")) -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    installed = {x.name.replace("_", "-"): x.version for x in distributions()}
    return (
        f"{os.cpu_count()} cores of {model[1] if model else platform.machine()} ({cpu.load()}), "
        f"reading {bandwidth / 1e9:.0f} GB/s, with "
        + ", ".join(f"{x} {installed[x]}" for x in ("jax", *packages) if x in installed)
    )


def write_page(path: Path, title: str, target: str, setting: str, parts: dict[str, str]) -> None:
    start = (
        f"# {title}\n\nWritten by `make {target}`, on {setting}. An arrow leads from plain JAX to "
        "jsegment. [Performance](performance.md#method) gives the method."
    )
    sections = (f"## {heading}\n\n{text}" for heading, text in parts.items())
    path.write_text("\n\n".join([start, *sections]) + "\n", "utf-8")
