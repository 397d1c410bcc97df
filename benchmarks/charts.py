"""Draws the results."""

import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

from benchmarks.report import times
from benchmarks.timing import BASELINE, OURS, Result

rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jsegment", "font.size": 9})
BLUE, GREY = "#1f6fb2", "#b8b8b8"


def speedups(path: Path, setting: str, results: Iterable[Result]) -> None:
    results = list(results)
    figure = Figure(figsize=(10, 1 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots()
    alone = [(at, 0.6, x, BASELINE) for at, x in enumerate(results) if not x.best_peer]
    paired = [(at, x, x.best_peer) for at, x in enumerate(results) if x.best_peer]
    for label, color, bars in (
        ("over plain JAX", BLUE, alone + [(at - 0.2, 0.4, x, BASELINE) for at, x, _ in paired]),
        ("over the best other library", GREY, [(at + 0.2, 0.4, x, y) for at, x, y in paired]),
    ):
        for number, (place, height, result, other) in enumerate(bars):
            ratio, name = result.speedup(other), "" if other == BASELINE else other
            legend = None if number else label
            bar = axes.barh(place, ratio - 1, height, left=1, color=color, label=legend)
            axes.bar_label(bar, [f"{times(ratio)} {name}"], padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(results)), [result.case.name for result in results])
    axes.set(xlabel="jsegment's speed-up on CPU", ylim=(len(results) - 0.4, -0.6))
    axes.margins(x=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower right", ncols=2)
    _save(figure, path, setting)


def widths(path: Path, setting: str, sweeps: Mapping[str, Mapping[int, Result]]) -> None:
    """Time against width for each graph, where a cliff shows as a step."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (graph, sweep) in zip(figure.subplots(1, len(sweeps)), sweeps.items(), strict=True):
        for name in next(iter(sweep.values())).seconds:
            points = {w: 1e3 * r.seconds[name] for w, r in sweep.items() if name in r.seconds}
            axes.loglog(
                [*points], [*points.values()], ".-", label=name, lw=2.5 if name == OURS else 1
            )
        axes.set(title=f"weighted sorted gather, {graph}", xlabel="width", ylabel="ms")
        axes.set_xscale("log", base=2)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
        axes.legend(frameon=False)
    _save(figure, path, setting)


def _save(figure: Figure, path: Path, setting: str) -> None:
    figure.suptitle(textwrap.fill(setting, 130), fontsize=9)
    figure.savefig(path, metadata={"Date": None}, bbox_inches="tight")
