"""A second primitive: tiles of rows, each times the matrix of its segment.

With `rows` `[T, R, D]`, `matrices` `[S, D, C]` and `results` `[T, R, C]`, any two give the third,
as the gradient of `Σ rows × matrices[segments] × results`. So it is its own transpose.
"""

import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jsegment._backends.choice import LOOPED_MATRIX
from jsegment._dtypes import accumulator
from jsegment._primitive.core import varying_alike

Part = enum.IntEnum("Part", ["rows", "matrices", "results"], start=0)
_SUBSCRIPTS = ("...rd", "...dc", "...rc")


class Product(NamedTuple):
    """Everything static about a call. Its two operands are the other parts, in their order."""

    gives: Part
    dtype: np.dtype
    num_segments: int
    precision: lax.PrecisionLike

    def takes(self) -> list[Part]:
        return [part for part in Part if part is not self.gives]


_primitive = Primitive("jsegment_tiles")
_compiled = jax.jit(_primitive.bind, static_argnames="product")


def multiply(product: Product, segments: Array, a: Array, b: Array) -> Array:
    """`segments` never decreases. Tiles past the last segment are left out, and give 0."""
    return _primitive.bind(*varying_alike([segments, a, b]), product=product)


@_primitive.def_impl
def _run(*values: Array, product: Product) -> Array:
    with jax.disable_jit(False):
        return _compiled(*values, product=product)


@_primitive.def_abstract_eval
def _result_type(
    segments: ShapedArray, a: ShapedArray, b: ShapedArray, *, product: Product
) -> ShapedArray:
    shape = (
        (*b.shape[:2], a.shape[1]),
        (product.num_segments, a.shape[2], b.shape[2]),
        (*a.shape[:2], b.shape[2]),
    )[product.gives]
    sharding = a.sharding.update(spec=jax.P(None, None, None))
    return a.update(shape=shape, dtype=product.dtype, weak_type=False, sharding=sharding)


def _contract(product: Product, a: Array, b: Array) -> Array:
    first, second = (_SUBSCRIPTS[part] for part in product.takes())
    wide = accumulator(product.dtype)
    a, b = (x if a.dtype == b.dtype else x.astype(wide) for x in (a, b))
    subscripts = f"{first},{second}->{_SUBSCRIPTS[product.gives]}"
    return jnp.einsum(subscripts, a, b, precision=product.precision, preferred_element_type=wide)


def _together(segments: Array, a: Array, b: Array, *, product: Product) -> Array:
    """One batched product, with a copy of its matrix for each tile."""
    a, b = (
        x.at[segments].get(mode="fill", fill_value=0) if part is Part.matrices else x
        for part, x in zip(product.takes(), (a, b), strict=True)
    )
    result = _contract(product, a, b)
    if product.gives is Part.matrices:
        result = jax.ops.segment_sum(result, segments, product.num_segments)
    return result.astype(product.dtype)


def _on_cpu(segments: Array, a: Array, b: Array, *, product: Product) -> Array:
    shape = _result_type(*map(jax.typeof, (segments, a, b)), product=product).shape
    size = a.shape[1] * a.shape[2] if product.gives is Part.rows else a.shape[2] * b.shape[2]
    if jax.export.is_symbolic_dim(size) or size < LOOPED_MATRIX:
        return _together(segments, a, b, product=product)

    def step(tile: Array, out: Array) -> Array:
        places = [segments[tile] if part is Part.matrices else tile for part in Part]
        first, second = (x[places[part]] for part, x in zip(product.takes(), (a, b), strict=True))
        result = _contract(product, first, second).astype(out.dtype)
        if product.gives is Part.matrices:
            result += out[places[Part.matrices]]
        return lax.dynamic_update_index_in_dim(out, result, places[product.gives], 0)

    dtype = accumulator(product.dtype) if product.gives is Part.matrices else product.dtype
    used = (segments < product.num_segments).sum(dtype=np.int32)
    out = lax.fori_loop(jnp.zeros_like(used), used, step, jnp.zeros_like(a, dtype, shape))
    return out.astype(product.dtype)


def _transpose(
    cotangent: Array | ad.Zero, segments: Array, *operands: Array, product: Product
) -> list[Array | None]:
    if isinstance(cotangent, ad.Zero):
        return [None] * 3
    parts = dict(zip(product.takes(), operands, strict=True)) | {product.gives: cotangent}
    ((part, aval),) = ((p, x.aval) for p, x in parts.items() if isinstance(x, ad.UndefinedPrimal))
    wanted = product._replace(gives=part, dtype=aval.dtype)
    result = multiply(wanted, segments, *(parts[other] for other in wanted.takes()))
    return [None, *(result if other is part else None for other in product.takes())]


def _batch(
    values: Sequence[Array], axes: Sequence[int | None], *, product: Product
) -> tuple[Array, int]:
    pairs = zip(values, axes, strict=True)
    mapped = [None if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]

    def one(example: list[Array | None]) -> Array:
        pairs = zip(example, values, strict=True)
        return multiply(product, *(shared if x is None else x for x, shared in pairs))

    return lax.map(one, mapped), 0


ad.defjvp(
    _primitive,
    None,
    lambda tangent, segments, a, b, product: multiply(product, segments, tangent, b),
    lambda tangent, segments, a, b, product: multiply(product, segments, a, tangent),
)
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
_lower = functools.partial(mlir.lower_fun, multiple_results=False)
mlir.register_lowering(_primitive, _lower(_together))
mlir.register_lowering(_primitive, _lower(_on_cpu), "cpu")
