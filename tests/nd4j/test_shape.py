"""The ops that make arrays or move their elements."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jsegment import nd4j
from tests.nd4j.support import assert_exactly, assert_figures, counting, figures, table

BLOCK, FIVE = counting(2, 3, 4), np.arange(5.0)
ROW = [[0.1, 0.2, 0.3, 0.4]]
ODD = figures(
    """1.5375735 0.1592365 0.09966054 0.677872 1.144433 -1.0355669
    0.48456487 -0.67863184 0.85020787 0.13950661 0.20998026 -1.1660044""",
    4,
    3,
)


def runs(*ends):
    """A block of runs of consecutive numbers, each given by its first and last."""
    parts = [np.linspace(first, last, abs(last - first) + 1) for first, last in ends]
    return np.concatenate(parts).reshape(BLOCK.shape)


@table(
    ("x", "axis", "expected"),
    {
        "Reverse_1, Reverse_11": (BLOCK, (0, 1, 2), runs((24, 1))),
        "Reverse_2": (BLOCK, None, runs((1, 24))),
        "Reverse_3": (BLOCK, (1, 2), runs((12, 1), (24, 13))),
        "Reverse_4": (BLOCK, (0, 2), runs((16, 13), (20, 17), (24, 21), (4, 1), (8, 5), (12, 9))),
        "Reverse_5": (BLOCK, (0, 1), runs((21, 24), (17, 20), (13, 16), (9, 12), (5, 8), (1, 4))),
        "Reverse_6": (BLOCK, 2, runs((4, 1), (8, 5), (12, 9), (16, 13), (20, 17), (24, 21))),
        "Reverse_7": (BLOCK, 1, runs((9, 12), (5, 8), (1, 4), (21, 24), (17, 20), (13, 16))),
        "Reverse_8": (BLOCK, (2, 1), runs((12, 1), (24, 13))),
        "Reverse_9": (BLOCK, 0, runs((13, 24), (1, 12))),
        "Reverse_10": (ODD, np.int32([-1]), ODD[:, [2, 1, 0]]),
        "Reverse_12": (FIVE, 0, [4, 3, 2, 1, 0]),
        "Reverse_13": (FIVE, -1, [4, 3, 2, 1, 0]),
        "Reverse_14": (FIVE, (), [0, 1, 2, 3, 4]),
    },
)
def test_reverse(x, axis, expected):
    assert_figures(nd4j.reverse(x, axis), expected)


IDS, HOT = np.float32([0, 2, -1, 1]), np.array([[1, 0, 0], [0, 0, 1], [0, 0, 0], [0, 1, 0]])
ONE, ZERO, THREE = np.float32(1), np.float32(0), np.float32(3)


@table(
    ("call", "expected"),
    {
        "BasicInitialization1": (
            lambda: nd4j.concat(*[np.ones((1, 5))] * 5, axis=1),
            np.ones((1, 25)),
        ),
        "AssignBroadcastTest_1": (lambda: nd4j.assign(counting(3, 4), ROW), np.float32(ROW * 3)),
        "Transpose1": (lambda: nd4j.transpose(np.zeros((3, 5, 2))), np.zeros((2, 5, 3))),
        "Permute1": (lambda: nd4j.permute(np.zeros((5, 10, 15)), (2, 0, 1)), np.zeros((15, 5, 10))),
        "FillAs_1": (lambda: nd4j.fill_as(np.full((2, 2), 117.0), 119.0), np.full((2, 2), 119)),
        "Test_Range_Integer_2": (lambda: nd4j.range([[1.0]], [[5.0]], [[1.0]]), [1, 2, 3, 4]),
        "Test_Range_Integer_3": (lambda: nd4j.range(1.0, 5.0, 1.0), [1, 2, 3, 4]),
        "OneHotTests_1": (lambda: nd4j.onehot(IDS[None], depth=3, on=1.0, off=0.0), [HOT]),
        "OneHotTests_2": (lambda: nd4j.onehot([[0.0, 2], [1, -1]], 3), HOT[[[0, 1], [3, 2]]]),
        "OneHotTests_3": (lambda: nd4j.onehot(IDS, depth=3, axis=-1), HOT),
        "OneHotTests_4": (lambda: nd4j.onehot(IDS, THREE, on=1.0, off=0.0), HOT),
        "OneHotTests_5": (lambda: nd4j.onehot(IDS, THREE, ONE, ZERO), HOT),
        "OneHotTests_6": (lambda: nd4j.onehot([0.0, 1, 2], 3, axis=0), np.eye(3)),
    },
)
def test_figures_in_float32(call, expected):
    assert_exactly(call(), expected)


@table(
    ("call", "expected", "dtype"),
    {
        "Test_Cast_1": (lambda: nd4j.cast(counting(5, 5), dtype=3), counting(5, 5), "float16"),
        "Test_Range_Integer_1": (lambda: nd4j.range(1, 5, 1), [1, 2, 3, 4], "int32"),
        "OneHotTests_7": (lambda: nd4j.onehot([0, 1, 2], 3, axis=0, dtype=3), np.eye(3), "float16"),
        "cast truncates": (lambda: nd4j.cast([1.9, -1.9], dtype=jnp.int8), [1, -1], "int8"),
        "cast without x64": (lambda: nd4j.cast([1.0], dtype=10), [1], "int32"),
        "assign keeps x's dtype": (lambda: nd4j.assign([0, 0], 2.5), [2, 2], "int32"),
        "concat of scalars": (lambda: nd4j.concat(1, [2.5], [], axis=0), [1, 2.5], "float32"),
        "range to a limit": (lambda: nd4j.range(limit=2, dtype="uint8"), [0, 1], "uint8"),
        "range up to 0": (lambda: nd4j.range(-5, 0, 2), [-5, -3, -1], "int32"),
        "range of nothing": (lambda: nd4j.range(2, 2), [], "int32"),
        "range stops short": (
            lambda: nd4j.range(1, 1.3, 0.1),
            np.float32([1, 1.1, 1.2]),
            "float32",
        ),
        "range stops short in float32": (
            lambda: nd4j.range(*np.float32([0, 0.3, 0.1])),
            np.float32([0, 0.1, 0.2]),
            "float32",
        ),
        "range stops short going down": (
            lambda: nd4j.range(0, -0.9, -0.3),
            np.float32([0, -0.3, -0.6]),
            "float32",
        ),
        "range under jit": (jax.jit(lambda: nd4j.range(0, 1, 0.1)[-1]), np.float32(0.9), "float32"),
        "onehot's axis": (
            lambda: nd4j.onehot([1, 2, 1], 2, 5, -1, axis=0, dtype=int),
            [[-1, -1, -1], [5, -1, 5]],
            "int32",
        ),
        "a huge index": (lambda: nd4j.onehot(np.int64([2**32]), 1), [[0]], "float32"),
        "a narrow index": (lambda: nd4j.onehot(np.uint8(1), 258), np.eye(258)[1], "float32"),
        "a traced fraction": (lambda: jax.jit(lambda i: nd4j.onehot(i, 1))(0.5), [0], "float32"),
    },
)
def test_other_dtypes_and_edges(call, expected, dtype):
    assert_exactly(call(), expected, dtype)


@table(
    ("x", "y", "grad_out", "expected"),
    {
        "AssignBroadcastTest_2": (counting(3, 4), ROW, [[1, 2, 3, 4]] * 3, [[3, 6, 9, 12]]),
        "an integer scalar": ([1, 2], 7, [0.5, 1], 1.5),
    },
)
def test_assign_bp(x, y, grad_out, expected):
    in_x, in_y = nd4j.assign_bp(x, y, grad_out)
    assert_exactly(in_x, np.zeros(np.shape(x)))
    assert_exactly(in_y, expected)


@table(
    "values",
    {
        "Test_Expose_1": [np.float32([[1, 2, 3], [6, 5, 4]]), np.float32([[3, 2, 1], [4, 5, 6]])],
        "Test_Expose_2": [[]],
    },
)
def test_expose(values):
    assert list(map(id, nd4j.expose(*values))) == list(map(id, values))


def test_switch_takes_a_traced_condition():
    outputs = jax.jit(jax.vmap(nd4j.switch))(np.float32([1, 2, 3]), np.float32([[0], [1], [-0.5]]))
    assert [output.tolist() for output in outputs] == [[1, 0, 0], [0, 2, 3]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nd4j.assign(BLOCK, FIVE), "do not broadcast"),
        (lambda: nd4j.assign_bp(BLOCK, 1.0, FIVE), r"grad_out has shape \(5,\).*\(2, 3, 4\)"),
        (lambda: nd4j.concat(ODD, ODD.T, axis=0), r"arrays\[1\] has shape \(3, 4\).*\(3, 3\)"),
        (lambda: nd4j.concat(ODD, FIVE, axis=1), r"arrays\[1\] has shape \(5,\)"),
        (lambda: nd4j.concat(ODD, ODD, axis=2), "axis is 2, but the rank is 2"),
        (lambda: nd4j.permute(BLOCK, (1, 0)), r"axes is \(1, 0\), but x has shape"),
        (lambda: nd4j.transpose(BLOCK, (0, 2, -1)), "axes .* repeats an axis"),
        (lambda: nd4j.reverse(BLOCK, 0.5), "axis is 0.5. Pass whole numbers"),
        (lambda: nd4j.reverse(1.0, 0), "A scalar has no axes"),
        (lambda: nd4j.fill_as([1], 1.5), "value holds 1.5.*int32"),
        (lambda: nd4j.range(0, 5, 0), "delta is 0"),
        (lambda: nd4j.range(5, 0), "delta is 1, which does not lead from start 5 to limit 0"),
        (lambda: nd4j.range(np.inf), "limit is inf"),
        (lambda: nd4j.range(10**12), r"below 2\*\*31"),
        (lambda: nd4j.range(-1e308, 1e308), r"length.* is inf"),
        (lambda: nd4j.range(200, dtype="int8"), "holds 128.*int8"),
        (lambda: nd4j.onehot([0], 0), "depth is 0. Pass at least 1"),
        (lambda: nd4j.onehot([0], [2, 3]), r"depth has shape \(2,\)"),
        (lambda: nd4j.onehot([0.5], 2), "indices must hold whole numbers"),
        (lambda: nd4j.onehot([0], 2, 0.9, dtype=int), "on holds 0.9"),
        (lambda: nd4j.switch(FIVE, [0, 1]), r"condition has shape \(2,\)"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("dtype", [2, 50, None, "real", complex, str])
def test_an_unknown_dtype_is_refused(dtype):
    with pytest.raises(TypeError, match=r"dtype is .*3: 'float16'"):
        nd4j.cast(FIVE, dtype=dtype)
