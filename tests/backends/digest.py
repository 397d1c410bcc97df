"""Prints a digest of many results on a pool of the size given, and the size the kernels saw."""

import hashlib
import os
import sys


def main(threads):
    os.environ["PJRT_NPROC"] = os.environ["NPROC"] = str(threads)
    if threads == 1:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    import numpy as np

    from jsegment._backends import cpu, native
    from tests.support import normal, random_ids, unsorted

    digest = hashlib.sha256()
    for shape, segments in (
        ((600_000,), 9),
        ((600_000,), 5000),
        ((600_000,), 400_000),
        ((200_000, 3), 5000),
        ((30_000, 70), 5000),
        ((40_000, 100), 6000),
        ((3, 90_000, 5), 7),
    ):
        axis = len(shape) // 3
        data = normal(*shape)
        data.flat[::7] *= 1e-38  # Every thread must treat subnormals alike.
        for ordered in (True, False):
            ids = random_ids(shape[axis], segments, ordered=ordered, padding=0.01)
            for kind in ("sum", "mean", "prod", "max"):
                digest.update(np.asarray(unsorted(kind)(data, ids, segments, axis=axis)).tobytes())
            large = data.copy()
            large.flat[-3000:] = 3e38  # One thread's overflow must reach every row.
            means = unsorted("mean")(large, ids, segments, axis=axis)
            digest.update(np.asarray(means).tobytes())
    print(digest.hexdigest(), native.load_library(f"cpu_{cpu.load()}").jsegment_most_threads())


if __name__ == "__main__":
    main(int(sys.argv[1]))
