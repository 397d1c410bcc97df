"""Runs the benchmarks and prints their tables."""

import argparse
import functools
import re
from pathlib import Path

from benchmarks import (
    ecosystem,
    family,
    gather,
    layers,
    models,
    reductions,
    report,
    selection,
    spellings,
    timing,
    untouched,
)

SUITES = {
    "Reductions": reductions.main_cases,
    "Gathers and statistics": lambda: (*gather.main_cases(), *family.main_cases()),
    "Whole models": models.cases,
    "Untouched models": untouched.main_cases,
    "Other untouched models": untouched.other_cases,
    "Other scatters": spellings.cases,
    "Layers": layers.cases,
    **{f"Widths on {name}": functools.partial(gather.sweep, name) for name in gather.SWEPT},
    "Molecular dynamics": reductions.molecular,
    "In the cache": reductions.in_cache,
    "Other reductions and gradients": reductions.other_ops,
    "Other gathers": gather.other_cases,
    "The family": family.other_cases,
    "Masks and selection": selection.cases,
    "No cliffs": reductions.cliffs,
}
# The page of results: each heading, with a regular expression for its 'suite: workload'.
PAGE = {
    "Graph networks and potentials under accelerate": (
        "^Untouched|^Other untouched models: "
        r"(?!jraph.G(AT|raphConv)|weighted|(GATv2|edge MLP), 1k).*accelerate\(grad\)"
    ),
    "Sparse products and lookups under accelerate": (
        "^Other scatters: (?!conjugate gradients on segment_sum)"
    ),
    "Layers": "^Whole models|^Layers: .*(tolokers|20k rows)",
    "Single ops": "^Reductions|^Gathers and statistics|^Widths on 1M.* × (5|64),",
    "Tiny calls": "^In the cache: (sorted max|unsorted sum), 300 → 30 × 1,",
}
CHARTED = ("Gathers and statistics", "Reductions")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--only", default="", help="a regular expression for 'suite: workload'")
    choice.add_argument("--brief", action="store_true", help="only the main rows, for a terminal")
    choice.add_argument("--write", type=Path, metavar="DIR", help="write the page of results")
    arguments = parser.parse_args()

    if arguments.brief:
        print(f"\n{report.BRIEF_HEADER}")
        suites = ("Untouched models", "Reductions", "Gathers and statistics")
        for case in (ecosystem.shown(), *(case for suite in suites for case in SUITES[suite]())):
            print(report.brief_row(timing.measure(case, rounds=7, peers=False)), flush=True)
        return

    bandwidth = timing.bandwidth()
    setting = report.machine(bandwidth)
    print(f"On {setting}.\n\n{report.HEADER}")
    results: dict[str, list[timing.Result]] = {suite: [] for suite in SUITES}
    chosen = "|".join([*PAGE.values(), "^Widths"]) if arguments.write else arguments.only
    for suite, cases in SUITES.items():
        for case in cases():
            if re.search(chosen, f"{suite}: {case.name}"):
                results[suite].append(timing.measure(case, bandwidth))
                print(report.row(results[suite][-1]), flush=True)
    if arguments.write:
        named = {f"{suite}: {x.case.name}": x for suite in results for x in results[suite]}
        page = {
            heading: report.table(x for name, x in named.items() if re.search(pattern, name))
            for heading, pattern in PAGE.items()
        }
        report.write_page(arguments.write / "results-cpu.md", "CPU results", "bench", setting, page)
        draw(arguments.write, setting, results)


def draw(folder: Path, setting: str, results: dict[str, list[timing.Result]]) -> None:
    from benchmarks import charts  # Only this needs matplotlib.

    sweeps = {
        name: dict(zip(gather.WIDTHS, results[f"Widths on {name}"], strict=True))
        for name in gather.SWEPT
    }
    charted = [result for suite in CHARTED for result in results[suite]]
    charted += [sweeps["tolokers"][width] for width in (16, 72)]
    charts.speedups(folder / "results-cpu.svg", setting, charted)
    charts.widths(folder / "results-widths.svg", setting, sweeps)


if __name__ == "__main__":
    main()
