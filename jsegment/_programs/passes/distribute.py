"""Takes a product part by part, so that `hoist.py` can move each part on its own."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jsegment._dtypes import accumulator
from jsegment._programs.ir.atoms import Atom, dtype_of, shape_of, size_of
from jsegment._programs.ir.builder import Builder
from jsegment._programs.passes.rows import typed_like
from jsegment._programs.primitives import products, rule_of, tilings_of
from jsegment._programs.primitives.rule import Kind, Tiling

# Takes the product, a side of it, a part and the share of the work that is the part's.
Moves = Callable[[JaxprEqn, int, Atom, float], bool]


def over_parts(builder: Builder, product: JaxprEqn, moves: Moves) -> Sequence[Atom] | None:
    """For an operand that is a concatenation."""
    for side, whole in enumerate(product.invars if products.is_ordinary(product) else ()):
        joined = builder.maker(whole)
        if joined is None or joined.primitive is not lax.concatenate_p or joined.ctx != product.ctx:
            continue
        axis = joined.params["dimension"]
        tiling = next((x for x in tilings_of(product) if x.operands[side] == axis), None)
        apart = [moves(product, side, x, size_of(x) / size_of(whole)) for x in joined.invars]
        if tiling is None or not any(apart):
            continue
        operands = product.invars[1 - side], *joined.invars
        options = {
            "side": side,
            "tiling": tiling,
            "apart": tuple(apart),
            "aval": product.outvars[0].aval,
        }
        return builder.emit(
            product, _by_parts, *operands, rewrites=True, params=_frozen(product), **options
        )
    return None


def over_pieces(builder: Builder, split: JaxprEqn, moves: Moves) -> Sequence[Atom] | None:
    """For a result that is split, as in the gradient of a concatenation."""
    whole = split.invars[0]
    product = builder.maker(whole)
    if product is None or rule_of(product).kind is not Kind.product or product.ctx != split.ctx:
        return None
    tiling = next((x for x in tilings_of(product) if x.result == split.params["axis"]), None)
    if tiling is None or None not in tiling.operands:
        return None
    side = tiling.operands.index(None)
    if not any(moves(product, side, x, size_of(x) / size_of(whole)) for x in split.outvars):
        return None
    sizes = tuple(shape_of(x)[split.params["axis"]] for x in split.outvars)
    return builder.emit(
        product, _by_pieces, *product.invars, params=_frozen(product), tiling=tiling, sizes=sizes
    )


def _frozen(product: JaxprEqn) -> tuple[Any, ...]:
    params = product.params | {"preferred_element_type": dtype_of(product.outvars[0])}
    return tuple(params.items())


def _by_parts(
    other: Array,
    *parts: Array,
    side: int,
    tiling: Tiling,
    apart: tuple[bool, ...],
    params: Any,
    aval: Any,
) -> Array:
    axis, partner, options = tiling.operands[side] or 0, tiling.operands[1 - side], dict(params)
    if tiling.result is None:  # They are added before they are rounded.
        options["preferred_element_type"] = accumulator(aval.dtype)
    results, start = [], 0
    # Neighbours that stay on the edges stay together.
    for _, run in itertools.groupby(range(len(parts)), lambda i: i if apart[i] else None):
        own = lax.concatenate([parts[i] for i in run], axis)
        end = start + own.shape[axis]
        theirs = other if partner is None else lax.slice_in_dim(other, start, end, axis=partner)
        results.append(
            lax.dot_general_p.bind(*((theirs, own) if side else (own, theirs)), **options)
        )
        start = end
    joined = (
        sum(results[1:], results[0])
        if tiling.result is None
        else lax.concatenate(results, tiling.result)
    )
    return typed_like(joined, aval)


def _by_pieces(
    *operands: Array, params: Any, tiling: Tiling, sizes: tuple[int, ...]
) -> list[Array]:
    def piece(start: int, end: int) -> Array:
        # XLA would fuse a bare slice into a cuBLAS call, which would then reserve 32 MB.
        cut = (
            x
            if axis is None
            else lax.optimization_barrier(lax.slice_in_dim(x, start, end, axis=axis))
            for x, axis in zip(operands, tiling.operands, strict=True)
        )
        return lax.dot_general_p.bind(*cut, **dict(params))

    return list(itertools.starmap(piece, itertools.pairwise(np.cumsum([0, *sizes]).tolist())))
