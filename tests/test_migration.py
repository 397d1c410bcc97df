"""The migration page's rows for `jax.ops` and jraph, read from the page and run."""

import builtins
import importlib
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf, nan

import jsegment
from tests.support import ROOT, assert_close, normal, random_ids

pytestmark = pytest.mark.lenient
PAGE = (ROOT / "docs/migration.md").read_text(encoding="utf-8")


class Jraph:
    """Imports jraph only for a call, so that the rows for `jax.ops` can run without it."""

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *given, **options: getattr(importlib.import_module("jraph"), name)(
            *given, **options
        )


jraph = Jraph()


def rows(*header):
    """The cells of every table with this header, without their backticks."""
    tables = re.findall(
        rf"^{re.escape('| ' + ' | '.join(header))} \|\n.*\n((?:\|.*\n)+)", PAGE, re.M
    )
    assert tables
    return [line[2:-2].replace("`", "").split(" | ") for line in "".join(tables).splitlines()]


@pytest.mark.parametrize(
    ("theirs", "ours"), rows("jax.ops", "jsegment") + rows("jraph", "jsegment")
)
def test_a_call_has_the_same_values_and_gradients(theirs, ours):
    # Whole numbers tie often, the last segment is empty, and jraph has no padding ids.
    x, n = normal(200, 2).round(), 41
    ids = random_ids(200, n - 1, padding=0.1 * theirs.startswith("jax.ops"))
    arrays = {
        "ids": ids,
        "sorted_ids": np.sort(ids),
        "ids_past_n": 2 * ids,
        "lengths": np.bincount(ids[ids >= 0], minlength=n),
        "indices": random_ids(200, 200, seed=1),
        "weights": normal(200, seed=2),
    }
    names = vars(jsegment) | arrays | {"jax": jax, "jnp": jnp, "jraph": jraph, "n": n, "c": 7.0}

    def results(call, x):
        def function(x):
            return eval(call, names | {"x": x, "integers": x.astype(np.int32)})

        if "integers" in call or "prod" in call:  # The product in jax.ops has no gradient.
            return function(x)
        result, pull_back = jax.vjp(function, x)
        return result, pull_back(normal(*result.shape, seed=3))

    jax.tree.map(assert_close, *jax.jit(lambda x: (results(ours, x), results(theirs, x)))(x))


def one(op, values, dtype=np.float32):
    """Applies `op` to a single segment."""
    ids = np.zeros(len(values), np.int32)
    return jax.jit(lambda x, ids: op(x, ids, 1).squeeze())(jnp.asarray(values, dtype), ids)


def gradient(function, values):
    return jax.jit(jax.grad(function))(np.float32(values))


def padded_softmax(ops, x):
    return jax.jit(ops.softmax, static_argnums=2)(x, np.int32([0, 0, -1]), 1)


def lookup_gradient(ops):
    def looked_up(table):
        return ops.gather_sum(table, np.zeros(1000, np.int32), np.arange(1000), 1000).sum()

    return jax.jit(jax.grad(looked_up))(jnp.ones(1, jnp.bfloat16))[0]


THEIRS = SimpleNamespace(
    sum=jax.ops.segment_sum,
    sorted_sum=lambda *given: jax.ops.segment_sum(*given, indices_are_sorted=True),
    prod=jax.ops.segment_prod,
    max=jax.ops.segment_max,
    gather_sum=lambda table, indices, *given: jax.ops.segment_sum(table[indices], *given),
    mean=jraph.segment_mean,
    var=jraph.segment_variance,
    std=lambda *given: jnp.sqrt(jraph.segment_variance(*given)),
    softmax=jraph.segment_softmax,
    by_lengths=jraph.partition_softmax,
)
OURS = SimpleNamespace(
    sum=jsegment.unsorted_segment_sum,
    sorted_sum=jsegment.segment_sum,
    prod=jsegment.unsorted_segment_prod,
    max=lambda *given: jsegment.unsorted_segment_max(*given, ties="split"),
    gather_sum=jsegment.gather_reduce,
    mean=jsegment.unsorted_segment_mean,
    var=jsegment.segment_var,
    std=jsegment.segment_std,
    softmax=jsegment.segment_softmax,
    by_lengths=lambda x, *given: jsegment.segment_softmax(
        x, jsegment.Segments.from_lengths(*given)
    ),
)
INPUTS = {
    "sum of 100,000 times 0.1": lambda ops: one(ops.sum, np.full(100_000, 0.1)),
    "bfloat16 sum of 1,000 ones": lambda ops: one(ops.sum, np.ones(1000), jnp.bfloat16),
    "gradient of a bfloat16 table row that is looked up 1,000 times": lookup_gradient,
    "gradient of prod at [2, 0, 3]": lambda ops: gradient(lambda x: one(ops.prod, x), [2, 0, 3]),
    "gradient of max at [-inf, -inf], with ties split": lambda ops: gradient(
        lambda x: one(ops.max, x), [-inf, -inf]
    ),
    "gradient of max at [1, nan], with ties split": lambda ops: gradient(
        lambda x: one(ops.max, x), [1, nan]
    ),
    "number of segments inferred from the uint8 id 255": lambda ops: len(
        ops.sum(np.float32([7]), np.uint8([255]))
    ),
    "sum of [True, True]": lambda ops: one(ops.sum, [True, True], bool),
    "sum of [1] with ids [0, 1, 1]": lambda ops: ops.sum(np.float32([1]), np.int32([0, 1, 1]), 2),
    "sum of [1, 2] with concrete ids [0, 5] and 2 segments": lambda ops: ops.sum(
        np.float32([1, 2]), np.int32([0, 5]), 2
    ),
    "max of [-inf]": lambda ops: one(ops.max, [-inf]),
    "max of [1, nan, 2]": lambda ops: one(ops.max, [1, nan, 2]),
    "row 255 of the sum of [7] with the uint8 id 255 and 256 segments": lambda ops: ops.sum(
        np.float32([7]), np.uint8([255]), 256
    )[255],
    "sorted sum under jit of [1, 2, 3] with ids [1, 0, 1]": lambda ops: jax.jit(
        ops.sorted_sum, static_argnums=2
    )(np.float32([1, 2, 3]), np.int32([1, 0, 1]), 2),
    "bfloat16 mean of 500 ones and 500 threes": lambda ops: one(
        ops.mean, np.repeat([1, 3], 500), jnp.bfloat16
    ),
    "int8 mean of [100, 100]": lambda ops: one(ops.mean, [100, 100], np.int8),
    "gradient of the standard deviation (in jraph, the variance's root) at [2, 2]": lambda ops: (
        gradient(lambda x: one(ops.std, x), [2, 2])
    ),
    "softmax of [-inf, -inf]": lambda ops: one(ops.softmax, [-inf, -inf]),
    "softmax of [1000, 1001, nan] with ids [0, 0, -1]": lambda ops: padded_softmax(
        ops, jnp.array([1000, 1001, nan])
    ),
    "gradient of that softmax's first value": lambda ops: gradient(
        lambda x: padded_softmax(ops, x)[0], [1000, 1001, nan]
    ),
    "softmax of five zeros with lengths [2, 1]": lambda ops: jax.jit(
        ops.by_lengths, static_argnums=2
    )(jnp.zeros(5), np.int32([2, 1]), 5),
    "variance of [10000, 10001, 10002]": lambda ops: one(ops.var, [10000, 10001, 10002]),
}


# The page gives the CPU's figures. Elsewhere jax.ops adds in another order, and trusts its hint.
@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    ("name", "theirs", "ours"),
    rows("Input", "jax.ops", "jsegment") + rows("Input", "jraph", "jsegment"),
)
def test_an_input_gives_what_the_page_says(name, theirs, ours):
    for ops, printed in [(THEIRS, theirs), (OURS, ours)]:
        if printed.endswith("Error"):
            with pytest.raises(getattr(builtins, printed)):
                INPUTS[name](ops)
        else:
            got = np.asarray(INPUTS[name](ops), float)
            expected = np.float64(eval(printed, {"inf": inf, "nan": nan}))
            # The page rounds to four decimals or six figures.
            np.testing.assert_allclose(got, expected, rtol=5e-7, atol=5e-5, strict=True)
