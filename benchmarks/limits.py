"""Time and peak memory at the benchmarks' sizes and at ten times them, and past 2³¹ elements.

Each measurement has a process of its own. This needs Linux and 12 GB of memory.
"""

import argparse
import ctypes
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jsegment
from benchmarks import inputs, report, timing
from benchmarks.inputs import K, M
from benchmarks.reductions import with_gradient


def _edge_mlp(table: Array, senders: Array, receivers: Array, nodes: int) -> Array:
    hidden = jnp.tanh(table[senders] - table[receivers]) @ table[: table.shape[1]]
    return jax.ops.segment_sum(jnp.tanh(hidden / 8), receivers, nodes)


# The function of (data, ids, segments), the rows, the segments, the width, and whether ids ascend.
WORKLOADS: dict[str, tuple[Callable[..., Any], int, int, int, bool]] = {
    "sorted sum": (jsegment.segment_sum, 8 * M, 100 * K, 1, True),
    "unsorted sum": (jsegment.unsorted_segment_sum, 8 * M, 100 * K, 1, False),
    "sorted softmax": (jsegment.segment_softmax, 8 * M, 100 * K, 1, True),
    "sorted mean": (jsegment.segment_mean, M, 50 * K, 64, True),
    "unsorted max": (jsegment.unsorted_segment_max, M, 50 * K, 64, False),
    "sorted max and gradient": (with_gradient(jsegment.segment_max), M, 50 * K, 64, True),
    "gather, sum and gradient": (with_gradient(jsegment.gather_reduce), M, 50 * K, 64, True),
    "gather, MLP, sum and gradient": (
        jsegment.accelerate(with_gradient(_edge_mlp)),
        *(M, 50 * K, 64, True),
    ),
}


def _memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(name: str, more_rows: int, more_segments: int) -> tuple[float, int]:
    """The median time of a call, and the most memory that it adds to its inputs."""
    function, rows, segments, width, ordered = WORKLOADS[name]
    rows, segments = more_rows * rows, more_segments * segments
    gathers = name.startswith("gather")
    host = [
        inputs.values(segments if gathers else rows, *(width,) * (width > 1)),
        *[inputs.ids(rows, segments, ordered=False, seed=3) for _ in range(gathers)],
        inputs.ids(rows, segments, ordered=ordered),
    ]
    arguments = jax.device_put(host)
    run = jax.jit(lambda *arrays: function(*arrays, segments)).lower(*arguments).compile()
    jax.block_until_ready(arguments)
    ctypes.CDLL(None).malloc_trim(0)  # So that the call cannot use memory that is already counted.
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    before, times = _memory("VmRSS"), []
    for _ in range(7):
        start = time.perf_counter()
        jax.block_until_ready(run(*arguments))
        times.append(time.perf_counter() - start)
        if len(times) == 1:
            peak = _memory("VmHWM") - before
    return statistics.median(times), peak


def past_int32() -> str:
    """Checks values that only 64-bit offsets can reach, for sorted ids and for unsorted ones."""
    rows, width = 2**22 + 2**12, 512
    row = np.arange(rows, dtype=np.int32)
    data = jax.jit(lambda x: jnp.broadcast_to(x[:, None], (rows, width)))(jnp.bfloat16(row >> 15))
    for ids in (row >> 12, row % 1025):
        expected = np.bincount(ids, row >> 15) / np.bincount(ids)
        means = jsegment.unsorted_segment_mean(data, ids, implementation="native")
        np.testing.assert_allclose(np.float32(means)[:, [0, -1]].T, [expected] * 2, rtol=2**-8)
        spread = jsegment.segment_gather(means, ids, implementation="native")
        np.testing.assert_array_equal(np.asarray(spread)[-2000:], np.asarray(means)[ids[-2000:]])
        del spread
    last = jsegment.gather_reduce(data, [[rows - 1, rows - 2]], implementation="native")
    np.testing.assert_array_equal(np.float32(last), 256)
    return (
        f"A mean, a gather and a fused gather of {rows:,} × {width} bfloat16, which is "
        f"{rows * width:,} elements, give the right values."
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.limits", description=__doc__)
    parser.add_argument("--write", type=Path, metavar="DIR", help="also write results-limits.md")
    folder = parser.parse_args().write
    lines = [
        "# Growth and limits\n",
        f"Written by `make limits`, on {report.machine(timing.bandwidth(), ())}. Memory is the "
        "most that a call adds to the process, its results included. Time is a multiple of that at "
        "the first size. Ten times the segments can take the totals or the table out of the cache, "
        "and then each row costs more.\n",
        "| Workload | As given | 10× the rows | 10× the rows and segments |\n|---|--:|--:|--:|",
    ]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, (_, *size, _) in WORKLOADS.items():
            cells = [pool.apply(measure, (name, *more)) for more in ((1, 1), (10, 1), (10, 10))]
            row = (f"{time / cells[0][0]:.1f}×, {peak / 1e6:.1f} MB" for time, peak in cells)
            lines.append(f"| {name}, {inputs.size(*size)} | {' | '.join(row)} |")
        lines.append(f"\n{pool.apply(past_int32)}\n")
    print("\n".join(lines))
    if folder:
        (folder / "results-limits.md").write_text("\n".join(lines))


if __name__ == "__main__":
    main()
