"""Primitives that combine or compare the elements along some axes."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jsegment._backends.spec import Op
from jsegment._dtypes import is_inexact
from jsegment._programs.ir.atoms import dtype_of, shape_of
from jsegment._programs.ir.symbols import ONE, Symbols, constants
from jsegment._programs.primitives import elementwise
from jsegment._programs.primitives.rule import (
    Kind,
    Rule,
    ScalarForm,
    Site,
    Tiling,
    aligned_except,
    first,
    names,
)

_LONGEST_CHAIN = 256  # A tape has an instruction for each step of one.


def _tilings(equation: JaxprEqn, sinks: bool) -> Iterator[Tiling]:
    axes, rank = equation.params["axes"], len(shape_of(equation.invars[0]))
    kept = [axis for axis in range(rank) if axis not in axes]
    yield from (Tiling((axis,), place) for place, axis in enumerate(kept))
    if sinks and dtype_of(equation.invars[0]).kind != "b":
        yield from (Tiling((axis,), None) for axis in axes)


def _last(site: Site, x: Symbols) -> Symbols:
    """With one axis that is reduced."""
    axes = site.params["axes"]
    return np.moveaxis(x, axes, range(-len(axes), 0)).reshape(*site.shape, -1)


def _in_pairs(combine: ScalarForm) -> ScalarForm:
    def scalar(site: Site, x: Symbols) -> Symbols:
        x = _last(site, x)
        while (count := x.shape[-1]) > 1:
            half = count // 2
            pairs = combine(site, x[..., :half], x[..., half : 2 * half])
            x = np.concatenate([pairs, x[..., 2 * half :]], -1)
        return x[..., 0]

    return scalar


def _sum(site: Site, x: Symbols) -> Any:
    if is_inexact(site.dtype):
        return site.scalars.dot(_last(site, x), ONE)
    return _in_pairs(elementwise.add)(site, x)


def _place_of_extreme(largest: bool) -> ScalarForm:
    def scalar(site: Site, x: Symbols) -> Symbols:
        own = site._replace(dtype=site.operand_dtypes[0])
        flags = site._replace(dtype=np.dtype(bool), operand_dtypes=(np.dtype(bool),))
        combine = elementwise.maximum if largest else elementwise.minimum
        best, x = _in_pairs(combine)(own, x)[..., None], _last(site, x)  # type: ignore[call-overload]
        is_nan, is_best = (
            elementwise.differs(own, x, x),
            elementwise.at_most(own, *(best, x) if largest else (x, best)),
        )
        numbers, count = constants(np.arange(x.shape[-1])), constants(x.shape[-1])
        choice = site._replace(operand_dtypes=flags.operand_dtypes)
        places = elementwise.select(
            choice, elementwise.either(flags, is_nan, is_best), count, numbers
        )
        least = site._replace(operand_dtypes=(site.dtype,), params={"axes": (x.ndim - 1,)})
        return _in_pairs(elementwise.minimum)(least, places)  # type: ignore[return-value]

    return scalar


def _reduction(scalar: ScalarForm, op: Op | None = None, **more: Any) -> Rule:
    return Rule(
        kind=Kind.reduction,
        params=names("axes out_sharding index_dtype"),
        tilings=functools.partial(_tilings, sinks=op is not None),
        op=None if op is None else lambda _: op,
        scalar=scalar,
        **more,
    )


def _cumulative(combine: ScalarForm | None) -> Rule:
    def scalar(site: Site, x: Symbols) -> Symbols:
        axis, order = site.params["axis"], slice(None, None, -1 if site.params["reverse"] else 1)
        parts = np.split(x, x.shape[axis], axis)[order]
        assert combine is not None
        running: Any = itertools.accumulate(parts, functools.partial(combine, site))
        return np.concatenate(list(running)[order], axis)

    return Rule(
        kind=Kind.reduction,
        params=names("axis reverse"),
        tilings=aligned_except("axis"),
        scalar=scalar if combine else None,
        takes=lambda equation: (
            shape_of(equation.invars[0])[equation.params["axis"]] <= _LONGEST_CHAIN
        ),
    )


def _ordering(params: str, axis: str) -> Rule:
    return Rule(kind=Kind.reduction, params=names(params), tilings=aligned_except(axis), cost=50)


RULES: dict[Any, Rule] = {
    lax.reduce_sum_p: _reduction(_sum, Op.sum, linear=first, keeps_zeros=True),
    lax.reduce_max_p: _reduction(_in_pairs(elementwise.maximum), Op.max),
    lax.reduce_min_p: _reduction(_in_pairs(elementwise.minimum), Op.min),
    lax.reduce_prod_p: _reduction(_in_pairs(elementwise.multiply)),
    lax.reduce_and_p: _reduction(_in_pairs(elementwise.both)),
    lax.reduce_or_p: _reduction(_in_pairs(elementwise.either)),
    lax.reduce_xor_p: _reduction(_in_pairs(elementwise.exclusive_or)),
    lax.argmax_p: _reduction(_place_of_extreme(largest=True), cost=6),
    lax.argmin_p: _reduction(_place_of_extreme(largest=False), cost=6),
    lax.cumsum_p: _cumulative(elementwise.add),
    lax.cumprod_p: _cumulative(elementwise.multiply),
    lax.cummax_p: _cumulative(elementwise.maximum),
    lax.cummin_p: _cumulative(elementwise.minimum),
    lax.cumlogsumexp_p: _cumulative(None),
    lax.sort_p: _ordering("dimension is_stable num_keys", "dimension"),
    lax.top_k_p: _ordering("k axis is_stable", "axis"),
}
