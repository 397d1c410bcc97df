"""Draws the results."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

from benchmarks.timing import BASELINE, OURS, Result

rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jsegment", "font.size": 9})
BLUE, GREY = "#1f6fb2", "#b8b8b8"


def speedups(path: Path, setting: str, results: Iterable[Result]) -> None:
    results = list(results)
    figure = Figure(figsize=(10, 1 + 0.36 * len(results)), layout="constrained")
    axes = figure.subplots()
    peers = [result.best_peer for result in results]
    for label, color, shift, others in (
        ("over the best peer", BLUE, -0.2, peers),
        ("over jax.ops", GREY, 0.2, [BASELINE] * len(results)),
    ):
        ratios = [result.speedup(other) for result, other in zip(results, others, strict=True)]
        places = [at + shift for at in range(len(results))]
        bars = axes.barh(places, [x - 1 for x in ratios], 0.4, left=1, color=color, label=label)
        named = others if color == BLUE else [""] * len(results)
        texts = [f"{ratio:.2f}× {name}" for ratio, name in zip(ratios, named, strict=True)]
        axes.bar_label(bars, texts, padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(results)), [result.case.name for result in results])
    axes.set(xlabel="jsegment's speed-up", ylim=(len(results) - 0.4, -0.6))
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
    figure.suptitle(setting, fontsize=9)
    figure.savefig(path, metadata={"Date": None}, bbox_inches="tight")
