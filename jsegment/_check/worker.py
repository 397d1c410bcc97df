"""Checks and times the CUDA kernels in this process, and prints a report in Markdown."""

import functools
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from jsegment._backends import cuda
from jsegment._backends.protocol import UnavailableError
from jsegment._check import measure
from jsegment._check.cases import CASES, RACES, Case, Race
from jsegment._check.supervisor import FAILED, PASSED


class Row(NamedTuple):
    cells: list[str]
    passed: bool


def main() -> bool:
    try:
        build = cuda.load()
    except UnavailableError as error:
        print(f"\n{FAILED}: nothing was checked, since {error}.")
        return False
    gpu = jax.local_devices(backend="cuda")[0]
    runtime = " ".join(gpu.client.platform_version.split())
    print(f"{gpu.device_kind}, compute capability {gpu.compute_capability}, {runtime}, {build}")
    with jax.default_device(gpu):
        return report(CASES, RACES)


def report(cases: Sequence[Case], races: Sequence[Race]) -> bool:
    print("\n| On ordinary and hostile ids | Agrees with XLA | Bits repeat |\n|---|---|---|")
    passed = [_print_row(case.name, functools.partial(_checked, case)) for case in cases]
    print("\n| Time in ms | Kernel | XLA route | jax.ops | Agrees with XLA |")
    print("|---|--:|--:|--:|---|")
    passed += [_print_row(race.name, functools.partial(_timed, race)) for race in races]
    if all(passed):
        print(f"\n{PASSED}: all {len(passed)} rows.", flush=True)
    else:
        print(f"\n{FAILED}: {passed.count(False)} of {len(passed)} rows.", flush=True)
    return all(passed)


def _print_row(name: str, run: Callable[[], Row]) -> bool:
    print(f"| {name} | ", end="", flush=True)
    try:
        row = run()
    except Exception as error:
        traceback.print_exc()
        summary = f"{type(error).__name__}: {error}".splitlines()[0].replace("|", "/")
        row = Row([f"**{summary}**"], passed=False)
    print(" | ".join(row.cells), "|", flush=True)
    return row.passed


def _checked(case: Case) -> Row:
    faults = measure.find_faults(case)
    return Row([_verdict("; ".join(found)) for found in faults], passed=not any(faults))


def _timed(race: Race) -> Row:
    times = measure.time_race(race)
    cells = [f"{1e3 * seconds:.3f}" for seconds in (times.kernel, times.xla, times.plain)]
    return Row([*cells, _verdict(times.difference)], passed=not times.difference)


def _verdict(fault: str | None) -> str:
    return f"**no**: {fault}" if fault else "yes"


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
