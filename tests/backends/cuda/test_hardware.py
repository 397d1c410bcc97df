"""What only a real GPU can show."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsegment
from tests import oracle
from tests.support import assert_close, normal, random_ids

total = functools.partial(jsegment.unsorted_segment_sum, implementation="native", validate=False)


def test_each_gpu(gpus):
    data, ids = normal(100_000, 8), random_ids(100_000, 1000, ordered=True)
    results = [total(*jax.device_put((data, ids), gpu), 1000) for gpu in gpus]
    expected = oracle.reduce("sum", data, ids, 1000)
    for gpu, result in zip(gpus, results, strict=True):
        assert result.devices() == {gpu}
        assert_close(result, expected)


def test_all_gpus_beside_a_collective(gpus):
    if len(gpus) < 2:
        pytest.skip("needs two GPUs")
    rows, mesh = 50_000 * len(gpus), jax.sharding.Mesh(gpus, ("x",))
    data, ids = normal(rows, 12), random_ids(rows, 1000, ordered=True)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P())
    def everywhere(data, ids):
        return jax.lax.psum(total(data, ids, 1000), "x")

    assert_close(everywhere(data, ids), oracle.reduce("sum", data, ids, 1000))


@pytest.mark.usefixtures("gpus")
@pytest.mark.parametrize("ordered", [True, False])
def test_more_than_two_to_the_31_elements(ordered):
    """It needs 10 GB of GPU memory."""
    segments, length, width = 2**17 + 1, 32, 512
    rows = np.arange(segments * length, dtype=np.int32)
    ids = rows // length if ordered else rows % segments
    # Small whole numbers sum exactly, and a period of 7 shows a row that is read from elsewhere.
    numbers = (np.arange(segments)[:, None] + np.arange(width)) % 7
    values = jnp.asarray(numbers.astype(jnp.bfloat16))
    data = jsegment.segment_gather(values, ids, implementation="native")
    assert data.size > 2**31
    np.testing.assert_array_equal(data[-1].astype(np.float32), numbers[ids[-1]])
    np.testing.assert_array_equal(total(data, ids, segments).astype(np.float32), length * numbers)
