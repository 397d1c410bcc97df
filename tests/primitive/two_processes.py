"""One of two processes that reduce rows which neither holds in full."""

import functools
import runpy
import sys

import jax
import numpy as np
import pytest
from jax import P

import jsegment
from tests import oracle


def main(coordinator, number):
    # The example joins the processes, which must happen before anything starts a backend.
    flags = f"--steps 5 --cpu-devices 2 --processes 2 --process-id {number} --coordinator"
    sys.argv[1:] = [*flags.split(), coordinator]
    runpy.run_path("examples/sharded_edges.py", run_name="__main__")
    from tests.support import assert_close, normal, random_ids

    data, ids, cotangent = normal(800, 3).round(), random_ids(800, 6, padding=0.1), normal(7, 3)
    jax.set_mesh(jax.make_mesh((4,), ("x",)))
    x, spread = jax.device_put((data, ids), P("x"))
    assert not spread.is_fully_addressable
    with pytest.raises(TypeError, match="held by other processes"):
        jsegment.unsorted_segment_sum(x, spread)

    largest = functools.partial(jsegment.segment_max, num_segments=7, ties="first")
    named = functools.partial(largest, axis_name="x")
    expected = oracle.gradient("max", data, ids, cotangent, ties="first")
    for function in (largest, jax.shard_map(named, in_specs=P("x"), out_specs=P())):
        value, backward = jax.vjp(jax.jit(function), x, spread)
        assert_close(value, oracle.reduce("max", data, ids, 7, 0))
        for shard in backward(jax.device_put(cotangent, P()))[0].addressable_shards:
            np.testing.assert_array_equal(shard.data, expected[shard.index].astype(np.float32))


if __name__ == "__main__":
    main(*sys.argv[1:])
