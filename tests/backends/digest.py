"""Prints a digest of many results on a pool of the size given, and the size the kernels saw."""

import hashlib
import itertools
import os
import sys


def main(threads):
    os.environ["PJRT_NPROC"] = os.environ["NPROC"] = str(threads)
    if threads == 1:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    import jax
    import numpy as np

    from jsegment import accelerate, gather_dot, gather_reduce
    from jsegment._backends import cpu, native
    from tests.support import coupled, normal, random_ids, unsorted

    @jax.jit
    def gradients(rows, weights, indices, ids):
        def reduce(rows, weights):
            return gather_reduce(rows, indices, ids, len(rows), weights=weights)

        return jax.vjp(reduce, rows, weights)[1](rows)

    digest = hashlib.sha256()
    for shape, segments in (
        ((600_000,), 9),
        ((600_000,), 5000),
        ((600_000,), 400_000),
        ((200_000, 3), 5000),
        ((60_000, 4), 20_000),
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
    # Each loop for dot products, of which the number of threads decides some edges'.
    rows, weights = normal(3000, 70), normal(60_000)
    sparse = np.sort(np.concatenate([random_ids(50_000, 500), 500 + random_ids(10_000, 2500)]))
    for ends in itertools.permutations([sparse, *random_ids((2, 60_000), 3000, padding=0.01)], 2):
        digest.update(np.asarray(gather_dot(rows, ends[0], rows, ends[1])).tobytes())
        for gradient in gradients(rows, weights, *ends):
            digest.update(np.asarray(gradient).tobytes())
    rows, ends = normal(300, 32, 3), random_ids((2, 3000), 300, padding=0.01)
    rows.flat[::7] *= 1e-38
    step = jax.jit(accelerate(jax.grad(lambda *x: (coupled(*x) ** 2).sum(), (0, 1))))
    program = step.lower(rows, normal(3000, 3), *ends)
    assert cpu.TAPE_TARGET in program.as_text()
    for gradient in program.compile()(rows, normal(3000, 3), *ends):
        digest.update(np.asarray(gradient).tobytes())
    print(digest.hexdigest(), native.load_library(f"cpu_{cpu.load()}").jsegment_most_threads())


if __name__ == "__main__":
    main(int(sys.argv[1]))
