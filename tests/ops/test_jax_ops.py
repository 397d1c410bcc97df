"""`jsegment.ops`, against `jax.ops`."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jsegment import ops
from tests.support import KERNELS, assert_close, lowered, normal, pull_back, random_ids

IDS = random_ids(600, 13) - 2
IDS[IDS == 3] = 99
pytestmark = pytest.mark.lenient
each_op = pytest.mark.parametrize("name", ops.__all__)


def agree(name, *args, **kwargs):
    got, expected = (getattr(library, name)(*args, **kwargs) for library in (ops, jax.ops))
    assert got.dtype == expected.dtype
    assert_close(got, expected)


@each_op
def test_the_signature(name):
    ours, theirs = (inspect.signature(getattr(x, name)).parameters.values() for x in (ops, jax.ops))
    assert [(x.name, x.kind, x.default) for x in ours] == [
        (x.name, x.kind, x.default) for x in theirs
    ]


@each_op
def test_every_argument(name):
    x = 1 + normal(600, 2) / 9
    agree(name, x, IDS)
    agree(name, x, np.sort(IDS), 8, True)
    agree(name, x[:5], np.array([4, 2, -1, 0, 9]), 8, unique_indices=True)
    agree(name, x, IDS, 8, bucket_size=70)
    for mode in ("clip", "drop", "promise_in_bounds", jax.lax.GatherScatterMode.FILL_OR_DROP):
        agree(name, x, IDS, 8, mode=mode)


@each_op
def test_dtypes_and_shapes(name):
    x = np.sign(normal(600))
    for dtype in (np.int32, np.uint8, jnp.bfloat16, np.complex64):
        agree(name, x.astype(dtype), IDS.astype(np.int8), 8)
    agree(name, x, IDS.astype(np.uint32), 8)
    agree(name, x[:0], IDS[:0], 2)
    agree(name, x, IDS, 0)
    agree(name, x[:1], IDS, 8)
    if name in ("segment_max", "segment_min"):
        agree(name, x > 0, IDS, 8)


@pytest.mark.parametrize("mode", [None, "clip", "promise_in_bounds"])
@pytest.mark.parametrize("name", ["segment_sum", "segment_max", "segment_min"])
def test_gradients_and_ties(name, mode):
    x = normal(600, 4).round()
    x[:, 0], x[:, 1], x[::50, 2] = np.inf, -np.inf, np.nan

    def gradient(library, ids, mode):
        return pull_back(lambda x: getattr(library, name)(x, ids, 8, mode=mode), x, normal(8, 4))

    # JAX's gradient of an extreme is that of its value only in the default mode.
    ids = IDS.clip(0, 7) if mode == "clip" else IDS
    expected = gradient(jax.ops, ids, mode if name == "segment_sum" else None)
    assert_close(gradient(ops, IDS, mode), expected)


@pytest.mark.parametrize("shape", [(4,), (1, 4)])  # The second is left to JAX.
@pytest.mark.parametrize("name", ["segment_max", "segment_min"])
@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("clip", [2, -0.5, -0.5, 3]),
        ("drop", [0, -0.5, -0.5, 0]),
        ("promise_in_bounds", [0, -0.5, -0.5, 0]),
    ],
)
def test_the_gradient_of_rows_out_of_range(name, shape, mode, expected):
    def extreme(x, ids):
        return getattr(ops, name)(x, ids.reshape(shape), 3, mode=mode)

    def derivatives(x, ids):
        function = functools.partial(extreme, ids=ids)
        return pull_back(function, x, g), g @ jax.jacfwd(function)(x)

    x, g, ids = np.float32([1, 2, 2, 3]), np.float32([2, -1, 3]), np.array([-3, 1, 1, 8])
    for got in (*derivatives(x, ids), *jax.jit(derivatives)(x, ids)):
        assert got.tolist() == expected


def test_where_it_does_better():
    ids = np.zeros(1000, int)
    assert ops.segment_sum(jnp.ones(1000, jnp.bfloat16), ids) == 1000
    slopes = jax.grad(lambda x: ops.segment_prod(x, ids[:3])[0])(jnp.array([2.0, 0, 3]))
    assert slopes.tolist() == [0, 6, 0]


def test_out_sharding():
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        x, ids = jax.device_put((normal(600, 2), IDS), jax.P("x"))
        got = ops.segment_sum(x, ids, 8, out_sharding=jax.P("x"))
    assert got.sharding.spec[0] == "x"
    assert_close(got, jax.ops.segment_sum(normal(600, 2), IDS, 8))


@KERNELS
def test_the_kernels_run():
    with jax.default_device(jax.devices("cpu")[0]):
        assert "jsegment_cpu" in lowered(lambda *x: ops.segment_sum(*x, 8), normal(600, 2), IDS)
