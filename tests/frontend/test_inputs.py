"""Arrays as users hold them give the result of clean ones, or an error, after any other call."""

import collections

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsegment
from jsegment import Segments, nd4j
from tests.support import FAMILY, NAMES

pytestmark = pytest.mark.lenient
DATA, IDS = np.float32([1, 2, 3, 4]), np.int32([0, 0, 1, 1])
ROWS = {"data": DATA, "segment_ids": IDS}
# Each function, with every array that it takes.
CALLS = [
    (jsegment.segment_sum, ROWS | {"fill_value": np.array(1, np.float32)}),
    (jsegment.segment_max, ROWS | {"data": IDS}),
    (jsegment.segment_quantile, ROWS | {"q": np.float32([0.25])}),
    (jsegment.segment_count, {"segment_ids": IDS}),
    (jsegment.segment_gather, {"values": DATA, "segment_ids": IDS}),
    (jsegment.gather_reduce, {"table": DATA, "indices": IDS, "segment_ids": IDS, "weights": DATA}),
    (Segments.from_ids, {"segment_ids": IDS}),
    (Segments.from_lengths, {"lengths": IDS}),
    (Segments.from_offsets, {"offsets": IDS}),
    (nd4j.segment_mean_bp, ROWS | {"grad_out": DATA[:2]}),
    (nd4j.add, {"x": DATA, "y": IDS}),
]
each_call = pytest.mark.parametrize(
    ("function", "arrays"), CALLS, ids=[function.__name__ for function, _ in CALLS]
)


def strided_and_read_only(array):
    view = np.stack([array, array], -1)[..., 0]
    view.flags.writeable = False
    return view


class Variable:
    """As a NetCDF file's is, which reads as a masked array."""

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


@each_call
def test_any_layout_gives_the_same_result(function, arrays):
    expected = function(**arrays)
    for form in (lambda x: x.astype(x.dtype.newbyteorder()), strided_and_read_only, Variable):
        for name, array in arrays.items():
            chex.assert_trees_all_equal(function(**arrays | {name: form(array)}), expected)


@each_call
def test_a_mask_is_refused(function, arrays):
    function(**arrays)
    for name, array in arrays.items():
        masked = np.ma.array(array, mask=array == 1)
        for given in (masked, [masked], Variable(masked)):
            with pytest.raises(TypeError, match=f"{name} is a masked array.*filled"):
                function(**arrays | {name: given})


def test_foreign_bytes_beside_a_tracer():
    swapped = np.array([1, 2], ">f4")
    got = jax.jit(lambda x: jsegment.segment_sum([x, swapped], [0, 0]))(jnp.ones(2))
    assert got.tolist() == [[2, 3]]


@pytest.mark.parametrize("name", [*NAMES, *(f"segment_{name}" for name in FAMILY)])
def test_integers_that_narrowing_would_change_are_refused(name):
    for data in (np.int64([3_000_000_000, 5]), [1, -(2**31) - 1], np.uint64([2**32, 1])):
        with pytest.raises(ValueError, match=r"data holds.*x64"):
            getattr(jsegment, name)(data, [0, 0])


def test_wide_integers_in_other_places():
    big = np.int64([2**31, 1])
    with jax.enable_x64():
        on_device = jnp.asarray(big)
        assert jsegment.segment_mean(big, [0, 0]).tolist() == [2**30 + 0.5]
    for call in (
        lambda: jsegment.segment_sum(on_device, [0, 0]),
        lambda: jsegment.gather_reduce(big, [[0]]),
        lambda: jsegment.gather_reduce([1.0], [0, 0], [0, 0], weights=big),
        lambda: jsegment.segment_gather(big, [0]),
        lambda: jsegment.segment_max([1], [0], fill_value=2**31),
        lambda: jsegment.segment_quantile([1], [0], q=2**32, validate=False),
        lambda: nd4j.segment_max(big, [0, 0]),
    ):
        with pytest.raises(ValueError, match="x64"):
            call()
    limits = np.int64([-(2**31), 2**31 - 1])
    assert jsegment.segment_max(limits, [0, 1]).tolist() == limits.tolist()


@pytest.mark.parametrize(
    ("data", "ids", "error", "message"),
    [
        ({"a": DATA}, IDS, TypeError, r"data is a dict.*jax\.tree\.map"),
        (Segments.from_ids(IDS), IDS, TypeError, "data is a Segments, which is a pytree"),
        (collections.namedtuple("Graph", "a b")(DATA, 1), IDS, TypeError, "data is a Graph"),
        ([[1.0], [1.0, 2.0]], [0, 0], ValueError, "data is ragged"),
        (np.ones((4, 3)), IDS[:, None], ValueError, r"segment_ids\[\.\.\., 0\]"),
        (IDS.astype("m8[s]"), IDS, TypeError, r"timedelta64\[s\]\. Divide it by a unit"),
        (IDS.astype("M8[s]"), IDS, TypeError, r"datetime64\[s\]\. Subtract a date"),
        (DATA.astype(object), IDS, TypeError, r"object\. Convert it"),
    ],
)
@pytest.mark.parametrize("function", [jsegment.segment_sum, jsegment.segment_softmax])
def test_an_error_says_what_to_do(function, data, ids, error, message):
    with pytest.raises(error, match=message):
        function(data, ids)
