"""Bad input gets an error that names its cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jsegment
from jsegment import segment_max, segment_sum, unsorted_segment_sum
from tests.support import NAMES

X = np.float32([1, 2, 3])


def endless(dtype):
    """2³¹ rows that take no memory."""
    return np.broadcast_to(dtype(0), (2**31,))


REFUSALS = [
    (lambda: segment_sum(X, [0, 2, 1]), ValueError, r"\[2\] is 1, after 2.*unsorted_segment_sum"),
    (lambda: segment_max(X, [2, -1, 1]), ValueError, r"\[2\] is 1, after 2.*unsorted_segment_max"),
    (lambda: segment_sum(X, [0, 1, 5], 3), ValueError, r"\[2\] is 5, but num_segments is 3"),
    (
        lambda: unsorted_segment_sum(np.ones((2, 2)), [[0, 1], [7, 0]], 3),
        ValueError,
        r"\[1, 0\] is 7",
    ),
    (lambda: segment_sum(X, np.array([0, 1, 2**32]), 3), ValueError, "is 4294967296"),
    (lambda: jax.jit(lambda x: segment_sum(x, np.array([1, 0, 1]), 2))(X), ValueError, "after 1"),
    (lambda: segment_sum(X, [0.0, 1, 2]), TypeError, "segment_ids.*float64"),
    (lambda: segment_sum(X, [True, True, True]), TypeError, "segment_ids.*bool"),
    (lambda: segment_sum(X, None), TypeError, "segment_ids"),
    (lambda: segment_sum(["a"], [0]), TypeError, "data must be an array of numbers"),
    (lambda: segment_max(X * 1j, [0, 1, 2]), TypeError, "real data.*complex64"),
    (lambda: jax.jit(segment_sum)(X, np.arange(3), 3), TypeError, "num_segments.*traced"),
    (lambda: jax.jit(segment_sum)(X, np.arange(3)), TypeError, "num_segments is None.*traced"),
    (lambda: segment_sum(X, [0, 1, 2], 3.0), TypeError, "num_segments must be an int"),
    (lambda: segment_sum(X, [0, 1, 2], np.array([3, 4])), TypeError, "num_segments must be an int"),
    (lambda: segment_sum(X, [0, 1, 2], -1), ValueError, "num_segments.*negative"),
    (lambda: segment_sum(X[:1], [0, 1, 2]), ValueError, r"\(3,\).*\(1,\)"),
    (lambda: unsorted_segment_sum(X, [0]), ValueError, r"\(1,\).*\(3,\)"),
    (lambda: segment_sum(np.ones((2, 2)), [[0, 0], [1, 1]]), ValueError, "vector of segment_ids"),
    (lambda: segment_sum(1.0, [0]), ValueError, "data is a scalar"),
    (lambda: segment_sum(X, [0, 1, 2], axis=1), ValueError, "axis is 1"),
    (lambda: segment_sum(X, [0, 1, 2], axis=None), ValueError, "axis is None"),
    (lambda: segment_sum(X, [0, 1, 2], validate="yes"), ValueError, "validate.*'yes'"),
    (lambda: segment_sum(X, [0, 1, 2], implementation="cpu"), ValueError, "implementation.*'cpu'"),
    (lambda: segment_max(X, [0, 1, 2], ties="last"), ValueError, "ties.*'last'"),
    (lambda: segment_max(X, [0, 1, 2], tie_atol=-1), ValueError, "tie_atol.*-1"),
    (lambda: segment_max(X, [0, 1, 2], tie_atol=np.nan), ValueError, "tie_atol.*nan"),
    (lambda: segment_max(X, [0, 1, 2], tie_atol="0"), TypeError, "tie_atol"),
    (lambda: segment_sum(X, [0, 1, 2], fill_value=X), ValueError, r"fill_value.*\(3,\)"),
    (lambda: segment_max([1, 2], [0, 2], fill_value=-np.inf), ValueError, "-inf.*int32"),
    (lambda: segment_max(np.uint8([1]), [1], fill_value=-1), ValueError, "-1.*uint8"),
    (lambda: segment_sum(X, [0, 1, 2], fill_value=1j), ValueError, "1j.*float32"),
    (lambda: segment_sum(X, [0, 1, 2], 2**31), ValueError, r"num_segments is 2147483648"),
    (lambda: segment_sum(endless(np.float32), endless(np.int32), 1), ValueError, r"2\*\*31"),
    (lambda: segment_sum(X, [0, 1, 2**24]), ValueError, "keys and not positions"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSALS, ids=[case[2] for case in REFUSALS])
def test_refusal(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_validate_false_accepts_concrete_faults():
    assert segment_sum(X, [1, 0, 9], 2, validate=False).tolist() == [2, 1]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([0, -1, 2], None),
        ([2, -1, 1], r"\[2\] is 1, after 2"),
        ([0, 3, 3], r"\[1\] is 3, but num_segments is 3"),
    ],
)
def test_checkify(implementation, ids, message):
    def function(ids):
        return segment_max(X, ids, 3, validate="checkify", implementation=implementation)

    error, result = jax.jit(checkify.checkify(function))(jnp.array(ids))
    np.testing.assert_array_equal(jax.jit(function)(jnp.array(ids)), result)
    if message is None:
        assert error.get() is None
    else:
        with pytest.raises(ValueError, match=message):
            error.throw()


@pytest.mark.parametrize("name", NAMES)
def test_options_are_keyword_only(name):
    with pytest.raises(TypeError, match="positional"):
        getattr(jsegment, name)(X, [0, 1, 2], 3, True)
