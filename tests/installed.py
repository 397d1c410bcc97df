"""Runs the README's example and a large sum on an installed jsegment, and checks the back end."""

import doctest
import sys
from pathlib import Path

import jax
import numpy as np

import jsegment

ROOT = Path(__file__).resolve().parents[1]
SEGMENTS, LENGTH, WIDTH = 1000, 100, 16


def main(expected):
    assert Path(jsegment.__file__).parent != ROOT / "jsegment"
    failed, tried = doctest.testfile(str(ROOT / "README.md"), False, encoding="utf-8")
    assert tried > 0 == failed
    # The default leaves small calls, such as the README's, to XLA. This one is far larger.
    data = np.arange(SEGMENTS * LENGTH * WIDTH, dtype=np.float32).reshape(-1, WIDTH) % 7
    ids = np.repeat(np.arange(SEGMENTS, dtype=np.int32), LENGTH)
    program = jax.jit(jsegment.segment_sum, static_argnums=2).lower(data, ids, SEGMENTS)
    served = "native" if "custom_call @jsegment_cpu" in program.as_text() else "xla"
    assert served == expected, f"{served} served, not {expected}: `python -m jsegment` says why."
    sums = data.reshape(SEGMENTS, LENGTH, WIDTH).sum(1)
    np.testing.assert_array_equal(program.compile()(data, ids), sums)
    print(f"The example passes, and the large sum is right, on {served}.")


if __name__ == "__main__":
    main(sys.argv[1])
