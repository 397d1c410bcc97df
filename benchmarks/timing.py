"""Times several ways of doing one job side by side, after checking that they agree."""

import dataclasses
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

Run = Callable[[], Any]
OURS, BASELINE = "jsegment", "jax.ops"


@dataclasses.dataclass
class Job:
    """One workload. Each run returns the same arrays."""

    runs: dict[str, Run]
    input_bytes: int | None = None  # None where a floor has no meaning.
    tolerance: float = 1e-3  # A share of the result's largest magnitude.
    unchecked: dict[str, Run] = dataclasses.field(default_factory=dict)  # Other jobs, for scale.
    held: dict[str, int] = dataclasses.field(default_factory=dict)  # Bytes of temporaries.
    compiling: dict[str, float] = dataclasses.field(default_factory=dict)  # Seconds, with tracing.


@dataclasses.dataclass
class Case:
    name: str
    build: Callable[[], Job]


@dataclasses.dataclass
class Result:
    case: Case
    seconds: dict[str, float]
    floor: float | None
    held: dict[str, int] = dataclasses.field(default_factory=dict)
    compiling: dict[str, float] = dataclasses.field(default_factory=dict)

    def speedup(self, over: str) -> float:
        return self.seconds[over] / self.seconds[OURS]

    @property
    def best_peer(self) -> str | None:
        """The fastest of the libraries that are not plain JAX."""
        peers = self.seconds.keys() - {OURS, BASELINE}
        return min(peers, key=self.seconds.__getitem__, default=None)


def jitted(function: Callable[..., Any], *arguments: Any) -> Run:
    compiled, arguments = jax.jit(function), jax.device_put(arguments)
    return lambda: compiled(*arguments)


def bandwidth() -> float:
    """The bytes per second at which all cores read an array far larger than the caches."""
    parts = np.array_split(np.ones(2**27, np.int32), os.cpu_count())
    with ThreadPoolExecutor(len(parts)) as pool:
        seconds = min(_time(lambda: list(pool.map(np.max, parts)), 1) for _ in range(9))
    return 2**29 / seconds


def measure(
    case: Case, bytes_per_second: float | None = None, rounds: int = 9, peers: bool = True
) -> Result:
    job = case.build()
    if not peers:
        job.runs = {name: job.runs[name] for name in (OURS, BASELINE)}
    output_bytes = _check(case.name, job)
    job.runs |= job.unchecked
    # Short calls are timed in batches.
    first = {name: _time(run, 1) for name, run in job.runs.items()}
    calls = {name: max(1, int(0.02 / seconds)) for name, seconds in first.items()}
    samples: dict[str, list[float]] = {name: [] for name in job.runs}
    for _ in range(rounds):
        for name, run in job.runs.items():
            if first[name] < 0.1:
                _warm_up(run)
            samples[name].append(_time(run, calls[name]) / calls[name])
            if first[name] > 0.05:
                _wait_until_idle()
    floor = None
    if bytes_per_second and job.input_bytes:
        floor = (job.input_bytes + output_bytes) / bytes_per_second
    medians = {name: statistics.median(times) for name, times in samples.items()}
    return Result(case, medians, floor, job.held, job.compiling)


def _warm_up(run: Run) -> None:
    """Undoes what the previous run did to the caches and the allocator.

    It also outlasts that run's threads, of which PyTorch's spin for about 20 ms.
    """
    end = time.perf_counter() + 0.025
    while time.perf_counter() < end:
        jax.block_until_ready(run())


def _wait_until_idle() -> None:
    """XLA frees large temporaries after the result is ready, which would slow the next run."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def _time(run: Run, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        jax.block_until_ready(run())
    return time.perf_counter() - start


def _check(name: str, job: Job) -> int:
    """Compares every result with ours, and returns its size in bytes."""
    ours = jax.tree.leaves(job.runs[OURS]())
    for peer in job.runs.keys() - {OURS}:
        for expected, got in zip(ours, jax.tree.leaves(job.runs[peer]()), strict=True):
            got = got.float() if hasattr(got, "float") else got
            expected, got = np.asarray(expected, np.float32), np.asarray(got, np.float32)
            # The peers leave -inf in an empty segment, and are not charged for replacing it.
            got = np.where(np.isneginf(got), expected.reshape(got.shape), got).reshape(
                expected.shape
            )
            scale = np.abs(expected).max(initial=1e-30, where=np.abs(expected) < 1e38)
            if not (np.abs(got - expected) <= job.tolerance * scale).all():
                raise AssertionError(f"{peer} and {OURS} disagree on {name}")
    return sum(leaf.nbytes for leaf in ours)
