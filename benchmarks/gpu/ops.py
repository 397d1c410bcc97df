"""Times the default and the CUDA kernels on a GPU, beside jax.ops and PyTorch."""

import argparse
import dataclasses
import importlib.util
import os
import re
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import report, timing
from benchmarks.gpu import cases, pytorch
from benchmarks.gpu.cases import HINTED, KERNELS, REPEATABLE
from benchmarks.timing import BASELINE, OURS
from jsegment._backends import cuda
from jsegment._backends.protocol import UnavailableError

SUITES = {"Main workloads": cases.main_cases, "No cliffs": cases.cliffs}
HEADER = (
    "| Workload (rows → segments × width) | Default | Kernels | jax.ops | jax.ops, sorted hint "
    "| jax.ops, deterministic | Best PyTorch | Floor | Default's speed-up | Kernels' speed-up |\n"
    "|---|--:|--:|--:|--:|--:|---|--:|--:|--:|"
)
_JAX_COLUMNS = (OURS, KERNELS, BASELINE, HINTED, REPEATABLE)


class Queued:
    """A run that is called up to ten times for each wait, so that the GPU does not idle."""

    def __init__(self, run: timing.Run) -> None:
        self.run, self.calls = run, 1
        self.seconds()  # The first call compiles.
        self.calls = max(1, min(10, int(0.05 / self.seconds())))

    def __call__(self) -> Any:
        for _ in range(self.calls):
            result = self.run()
        return result

    def seconds(self) -> float:
        start = time.perf_counter()
        jax.block_until_ready(self())
        return (time.perf_counter() - start) / self.calls


def bandwidth(shrink: int) -> float:
    """The bytes per second, read and written, of a copy far larger than the caches."""
    array = jnp.ones(2**28 // shrink)
    copy = Queued(timing.jitted(jnp.negative, array))
    return 2 * array.nbytes / min(copy.seconds() for _ in range(9))


def measure(case: timing.Case, bytes_per_second: float, rounds: int) -> timing.Result:
    job = case.build()
    job.runs = queues = {name: Queued(run) for name, run in job.runs.items()}
    result = timing.measure(dataclasses.replace(case, build=lambda: job), bytes_per_second, rounds)
    seconds = {name: total / queues[name].calls for name, total in result.seconds.items()}
    return timing.Result(case, seconds, result.floor)


def contest(result: timing.Result, ours: str) -> timing.Result:
    """One of our two columns, beside the faster form of jax.ops and PyTorch's forms."""
    seconds = result.seconds
    peers = {name: taken for name, taken in seconds.items() if name not in _JAX_COLUMNS}
    plain = min(seconds[name] for name in (BASELINE, HINTED) if name in seconds)
    return dataclasses.replace(result, seconds={OURS: seconds[ours], BASELINE: plain, **peers})


def row(result: timing.Result) -> str:
    default, kernels = contest(result, OURS), contest(result, KERNELS)
    peer = min(result.seconds.keys() - set(_JAX_COLUMNS), key=result.seconds.get, default=None)
    cells = [
        result.case.name,
        *(report.milliseconds(result.seconds.get(name)) for name in _JAX_COLUMNS),
        f"{report.milliseconds(result.seconds[peer])} `{peer}`" if peer else "",
        report.milliseconds(result.floor),
        *(f"**{each.speedup(BASELINE):.2f}×**" for each in (default, kernels)),
    ]
    return f"| {' | '.join(cells)} |"


def describe(bytes_per_second: float) -> str:
    packages = ["jax", "jaxlib", *(["torch"] if pytorch.available() else [])]
    return f"{jax.devices()[0].device_kind}, copying {bytes_per_second / 1e12:.2g} TB/s, with " + (
        ", ".join(f"{name} {version(name)}" for name in packages)
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.ops", description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for 'suite: workload'")
    parser.add_argument("--write", type=Path, metavar="DIR", help="also write the tables and chart")
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes, on any device")
    parser.add_argument("--need-gpu", action="store_true", help="fail if the kernels cannot run")
    arguments = parser.parse_args()

    # PyTorch needs its share of the GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        cuda.load()
    except UnavailableError as error:
        if not arguments.dry_run:
            print(f"No GPU benchmarks: {error}.")
            sys.exit(1 if arguments.need_gpu else 0)

    shrink, rounds = (4000, 1) if arguments.dry_run else (1, 7)
    speed = bandwidth(shrink)
    setting = describe(speed)
    summary = (
        f"Times are in ms, on {setting}. The default has `JSEGMENT_CUDA={cuda.enabled():d}`. "
        "Speed-ups are over the faster of jax.ops with and without its sorted hint."
    )
    if arguments.dry_run:
        summary += " This is a dry run, and its times mean nothing."
    if (0, 10, 2) <= tuple(map(int, re.findall(r"\d+", version("jaxlib"))[:3])) <= (0, 11, 0):
        summary += " This jaxlib's scatter is reported to be slow, which inflates the speed-ups."
    parts, charted = ["# GPU results", f"Written by `python -m benchmarks.gpu.ops`. {summary}"], []
    print(f"{summary}\n\n{HEADER}")
    for suite, listed in SUITES.items():
        rows = [HEADER]
        for case in listed(shrink):
            if re.search(arguments.only, f"{suite}: {case.name}"):
                result = measure(case, speed, rounds)
                rows.append(row(result))
                print(rows[-1], flush=True)
                if listed is cases.main_cases:
                    charted.append(contest(result, KERNELS))
        if len(rows) > 1:
            parts += [f"## {suite}", "\n".join(rows)]
    if arguments.write:
        arguments.write.mkdir(parents=True, exist_ok=True)
        if charted and importlib.util.find_spec("matplotlib"):
            title = f'implementation="native", on {setting}'
            from benchmarks import charts

            charts.speedups(arguments.write / "results-gpu.svg", title, charted)
            parts.insert(2, "![The kernels' speed-up over jax.ops](results-gpu.svg)")
        (arguments.write / "results-gpu.md").write_text("\n\n".join(parts) + "\n")


if __name__ == "__main__":
    main()
