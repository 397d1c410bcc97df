"""Turns results into Markdown tables."""

import os
import platform
import re
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from benchmarks.timing import BASELINE, OURS, Result
from jsegment._backends import cpu

HEADER = (
    "| Workload (rows → segments × width) | jsegment | Best peer | Over the best | jax.ops "
    "| Over jax.ops | Floor |\n|---|--:|---|--:|--:|--:|--:|"
)
BRIEF_HEADER = f"{'rows → segments × width':72}{BASELINE:>12}{OURS:>12}{'speed-up':>10}"


def brief_row(result: Result) -> str:
    times = "".join(f"{1e3 * result.seconds[name]:9.1f} ms" for name in (BASELINE, OURS))
    return f"{result.case.name:72}{times}{result.speedup(BASELINE):9.1f}×"


def milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{1e3 * seconds:.3g}" if seconds < 1 else f"{1e3 * seconds:.0f}"


def row(result: Result) -> str:
    peer, plain = result.best_peer, result.seconds.get(BASELINE)
    held = [f"{size / 1e6:.0f}" for size in result.held.values()]
    cells = [
        result.case.name + (f" ({' MB against '.join(held)})" if held else ""),
        milliseconds(result.seconds[OURS]),
        f"{milliseconds(result.seconds[peer])} `{peer}`",
        f"**{result.speedup(peer):.2f}×**",
        milliseconds(plain),
        f"{result.speedup(BASELINE):.2f}×" if plain else "",
        milliseconds(result.floor),
    ]
    return f"| {' | '.join(cells)} |"


def machine(bandwidth: float) -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    packages = ["jax", *(name for name in ("torch", "numbagg") if find_spec(name))]
    return (
        f"{os.cpu_count()} cores of {model[1] if model else platform.machine()} ({cpu.load()}), "
        f"reading {bandwidth / 1e9:.0f} GB/s, with "
        + ", ".join(f"{name} {version(name)}" for name in packages)
    )


def write_tables(path: Path, title: str, setting: str, suites: dict[str, list[Result]]) -> None:
    parts = [
        f"# {title}",
        f"Written by `make bench`. Times are in ms, on {setting}. "
        "[Performance](performance.md) gives the method.",
    ]
    for heading, results in suites.items():
        parts += [f"## {heading}", "\n".join([HEADER, *map(row, results)])]
    path.write_text("\n\n".join(parts) + "\n")
