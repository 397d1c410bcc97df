"""Prints by how many bytes 100,000 calls grow the process."""

import os
from pathlib import Path

import jax

import jsegment
from tests.support import normal, random_ids


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def main():
    # Large enough for the kernels and for scratch on the heap; the long one also for threads.
    short, long = (jax.device_put((normal(n, 2), random_ids(n, 400))) for n in (600, 70_000))
    mean = jax.jit(lambda x, ids: jsegment.unsorted_segment_mean(x, ids, 400))

    def hundred_calls():
        mean(*long).block_until_ready()
        for _ in range(9):
            jsegment.unsorted_segment_max(*short).block_until_ready()
        for _ in range(90):
            mean(*short).block_until_ready()

    for _ in range(100):
        hundred_calls()
    before = resident()
    for _ in range(1000):
        hundred_calls()
    print(resident() - before)


if __name__ == "__main__":
    main()
