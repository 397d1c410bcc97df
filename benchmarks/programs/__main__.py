"""Prints what each program costs, and fails if one is heavier than its `jax.ops` form."""

import argparse
import re
import sys

from benchmarks.programs.cases import Extra, cases
from benchmarks.programs.weight import Weight, weigh

MARGIN = 1.1
FAR_LESS = 0.7  # A program that moves at most this share of the bytes may have more scatters.
# XLA pads and aligns its buffers, so programs that hold nothing still report a little.
PADDING = 2**12
HEADER = (
    "| Job (rows → segments × width) | MB moved | by jax.ops | MB held | by jax.ops | Scatters "
    "| by jax.ops | Over 1.1×, and why |\n|---|--:|--:|--:|--:|--:|--:|---|"
)


def faults(ours: Weight, plain: Weight, extra: Extra | None = None) -> list[str]:
    # A product that moves to the nodes counts the ids of both ends, and must more than repay that.
    counts = 2 if ours.moved < plain.moved else 1
    found = {
        "float64": ours.float64,
        "scatters": ours.scatters > plain.scatters + min(ours.id_scatters, counts)
        and ours.moved > FAR_LESS * plain.moved,
        "moved": ours.moved > MARGIN * plain.moved + (extra.moved if extra else 0),
        "held": ours.held > MARGIN * plain.held + (extra.held if extra else 0) + PADDING,
    }
    return [name for name, failed in found.items() if failed]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.programs", description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the jobs' names")
    arguments = parser.parse_args()

    print(HEADER)
    failures = 0
    for case in cases():
        if not re.search(arguments.only, case.name):
            continue
        ours, plain = (weigh(function, *case.shapes) for function in (case.ours, case.plain))
        found = faults(ours, plain, case.extra)
        if case.share_held:  # Blocks compute their messages twice, so only memory is compared.
            found = ["float64"] * ours.float64
            found += ["held"] * (ours.held > case.share_held * plain.held)
        verdict = f"**FAILS**: {', '.join(found)}" if found else ""
        if case.extra and not found and (excused := faults(ours, plain)):
            verdict = f"{', '.join(excused)}: {case.extra.reason}"
        sizes = (f"{size / 1e6:.5g}" for size in (ours.moved, plain.moved, ours.held, plain.held))
        cells = (case.name, *sizes, ours.scatters, plain.scatters, verdict)
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
        failures += bool(found)
    if failures:
        sys.exit(f"{failures} programs are heavier than those of jax.ops.")


if __name__ == "__main__":
    main()
