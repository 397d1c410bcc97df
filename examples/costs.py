"""What a training step costs, for the examples that compare two forms of a model."""

import statistics
import time
from collections.abc import Callable

import jax


def report(steps: dict[str, Callable[..., object]], *arguments: object, rounds: int = 3) -> None:
    """Prints each step's median time, with the steps taking turns, and its temporaries."""
    compiled = {name: jax.jit(step).lower(*arguments).compile() for name, step in steps.items()}
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in compiled.items():
            start = time.perf_counter()
            jax.block_until_ready(step(*arguments))
            times[name].append(time.perf_counter() - start)
    for name, step in compiled.items():
        held = step.memory_analysis().temp_size_in_bytes
        print(f"{name}: {1e3 * statistics.median(times[name]):.0f} ms a step, {held / 1e6:.0f} MB")
