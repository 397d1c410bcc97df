"""Seeded random problems against the oracle. `make sanitize` runs these under ASan and UBSan."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jsegment
from tests import oracle
from tests.strategies import problems
from tests.support import FLOATS, KERNELS, assert_close, member, pull_back, unsorted

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.once]
floats = st.sampled_from([np.float32, *FLOATS])
means = st.sampled_from([0, 0, 1000, -30_000])


@pytest.fixture(params=["xla", pytest.param("default-or-native", marks=KERNELS)])
def route(request):
    """Picks the implementation. On all but small calls, the default is the kernels too."""

    def pick(problem):
        if request.param == "xla":
            return "xla"
        return "native" if problem.seed % 3 == 1 else None

    return pick


def factors(problem, dtype):
    """Values whose products are exact and stay in range."""
    values = np.where(problem.values(np.float32) > 0, 1.0, -1.0)
    places = np.random.default_rng(problem.seed).integers(values.size, size=8)
    values.flat[places] = [2, 2, 0.5, 3, 0, 0, np.inf, np.nan]
    return values.astype(dtype)


def operands(kind, problem, dtype, **options):
    ids = problem.ids()
    if kind == "prod" and dtype != np.int32:
        data = factors(problem, dtype)
    else:
        data = problem.values(dtype, **options)
    if dtype != np.int32:
        data[(ids < 0) | (ids >= problem.segments)] = np.nan
    return data, ids


@pytest.mark.parametrize(
    "kinds", [["sum"], ["mean", "sqrt_n"], ["max", "min"], ["prod"]], ids="-".join
)
@given(problem=problems(), dtype=floats | st.just(np.int32), specials=st.booleans(), draw=st.data())
def test_values(route, kinds, problem, dtype, specials, draw):
    kind, fill = draw.draw(st.sampled_from(kinds)), draw.draw(st.sampled_from([None, 7]))
    fill = 7 if kind in ("max", "min") else fill
    data, ids = operands(kind, problem, dtype, specials=specials)
    if kind != "prod" and dtype != np.int32:
        data += dtype(draw.draw(means))
    got = unsorted(kind)(
        data, ids, problem.segments, fill_value=fill, validate=False, implementation=route(problem)
    )
    expected = oracle.reduce(kind, data, ids, problem.segments, fill)
    assert_close(got, expected, scale=oracle.magnitude(kind, data, ids, problem.segments))


@pytest.mark.parametrize("kinds", [["sum", "mean", "sqrt_n"], ["max", "min"]], ids="-".join)
@given(problem=problems(), dtype=floats, specials=st.booleans(), draw=st.data())
def test_gradients(route, kinds, problem, dtype, specials, draw):
    kind, options = draw.draw(st.sampled_from(kinds)), {}
    if kind in ("max", "min"):
        options["ties"] = draw.draw(st.sampled_from(["all", "split", "first"]))
    check_gradient(route(problem), kind, problem, dtype, options, specials=specials, coarse=True)


@settings(max_examples=settings().max_examples // 3)
@given(problem=problems(most=20_000), dtype=floats)
def test_gradient_of_prod(route, problem, dtype):
    check_gradient(route(problem), "prod", problem, dtype, {})


def check_gradient(implementation, kind, problem, dtype, options, **values):
    data, ids = operands(kind, problem, dtype, **values)
    cotangent = problem.values(dtype, problem.segments, salt=1)

    def function(x, ids):
        return unsorted(kind)(x, ids, problem.segments, implementation=implementation, **options)

    gradient = jax.jit(lambda x, ids, g: pull_back(functools.partial(function, ids=ids), x, g))
    expected = oracle.gradient(kind, data, ids, cotangent, **options)
    assert_close(gradient(data, ids, cotangent), expected, scale=np.abs(expected))


def prepared(ids, size, draw):
    """The ids as they are, or as a Segments."""
    return (
        jsegment.Segments.from_ids(ids, size, validate=False) if draw.draw(st.booleans()) else ids
    )


@pytest.mark.parametrize("ops", [["sum", "mean", "sqrt_n"], ["max", "min"]], ids="-".join)
@given(problem=problems(), dtype=floats, draw=st.data())
def test_gather_reduce(route, ops, problem, dtype, draw):
    op = draw.draw(st.sampled_from(ops))
    ties = draw.draw(st.sampled_from(["split", "all", "first"]))
    size = draw.draw(st.sampled_from([1, 5, 300]))
    head_rank = draw.draw(st.sampled_from([None, *range(len(problem.features) + 1)]))
    ids, indices = problem.ids(), problem.ids(size, salt=1)
    if draw.draw(st.booleans()):
        indices = np.random.default_rng(problem.seed).permutation(indices)
    table = problem.values(dtype, size, coarse=True)
    cotangent = problem.values(dtype, problem.segments, salt=1, coarse=True)
    weights = None
    if head_rank is not None:
        weights = problem.values(dtype, salt=2, coarse=True, features=problem.features[:head_rank])
        weights[(ids < 0) | (indices < 0)] = np.nan

    @jax.jit
    def everything(table, weights, indices, ids):
        def function(table, weights):
            options = {"op": op, "ties": ties, "implementation": route(problem)}
            return jsegment.gather_reduce(
                table, indices, ids, problem.segments, weights=weights, **options
            )

        value, backward = jax.vjp(function, table, weights)
        return value, *backward(cotangent)

    got = everything(
        table, weights, prepared(indices, size, draw), prepared(ids, problem.segments, draw)
    )
    expected = oracle.gather_reduce(
        op, table, indices, ids, problem.segments, weights, cotangent, ties
    )
    for ours, right in zip(got, expected, strict=True):
        if ours is not None:
            assert ours.dtype == dtype
            assert_close(ours, right, scale=max(np.abs(right).max(), 10))


@pytest.mark.parametrize(
    "names",
    [
        ["var", "std", "normalize"],
        ["softmax", "log_softmax", "logsumexp"],
        ["argmax", "argmin", "cumsum", "median"],
    ],
    ids="-".join,
)
@given(problem=problems(most=150_000), dtype=floats, specials=st.booleans(), draw=st.data())
def test_family(route, names, problem, dtype, specials, draw):
    name, fill = draw.draw(st.sampled_from(names)), draw.draw(st.sampled_from([None, 7]))
    data, ids = operands(name, problem, dtype, specials=specials, coarse="argmax" in names)
    data += dtype(0 if name == "cumsum" else draw.draw(means))
    options = {"fill_value": fill, "validate": False, "implementation": route(problem)}
    got = member(name)(data, prepared(ids, problem.segments, draw), problem.segments, **options)
    expected = oracle.family(name, data, ids, problem.segments, fill)
    floor = 0 if name == "softmax" else 1
    assert_close(got, expected, scale=np.abs(expected) + floor)
