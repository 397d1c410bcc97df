"""The primitive of `_backends/products.py`, with all its rules."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxlib.mlir import ir

from jsegment._backends import cpu, decide_product, products
from jsegment._backends.choice import Route
from jsegment._backends.products import Product
from jsegment._backends.protocol import Lowered
from jsegment._primitive import lowering
from jsegment._primitive.core import varying_alike

primitive = Primitive("jsegment_matmul")
_compiled = jax.jit(primitive.bind, static_argnames="product")


def multiply(product: Product, order: Array, counts: Array, a: Array, b: Array) -> Array:
    """No size may be 0."""
    return primitive.bind(*varying_alike([order, counts, a, b]), product=product)


@primitive.def_impl
def _run(*values: Array, product: Product) -> Array:
    with jax.disable_jit(False):
        return _compiled(*values, product=product)


@primitive.def_abstract_eval
def _result_type(order: ShapedArray, *others: ShapedArray, product: Product) -> ShapedArray:
    shape = product.shape(*others)
    sharding = order.sharding.update(spec=jax.P(*[None] * len(shape)))
    return order.update(shape=shape, dtype=product.dtype, weak_type=False, sharding=sharding)


def _lower(
    name: str, ctx: mlir.LoweringRuleContext, *values: ir.Value, product: Product
) -> Lowered:
    route, reason = decide_product(product, lowering.platform_of(name, ctx))
    if route is Route.refused:
        raise lowering.refusal(ctx, reason)
    function = cpu.multiply if route is Route.cpu else products.evaluate
    return mlir.lower_fun(functools.partial(function, product), False)(ctx, *values)


def _transpose(
    cotangent: Array | ad.Zero, order: Array, counts: Array, *operands: Array, product: Product
) -> list[Array | None]:
    if isinstance(cotangent, ad.Zero):
        return [None] * 4
    parts = dict(zip(product.takes(), operands, strict=True)) | {product.gives: cotangent}
    ((part, aval),) = ((p, x.aval) for p, x in parts.items() if isinstance(x, ad.UndefinedPrimal))
    wanted = product._replace(gives=part, dtype=aval.dtype)
    result = multiply(wanted, order, counts, *(parts[other] for other in wanted.takes()))
    return [None, None, *(result if other is part else None for other in product.takes())]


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
    primitive,
    None,
    None,
    lambda tangent, order, counts, a, b, product: multiply(product, order, counts, tangent, b),
    lambda tangent, order, counts, a, b, product: multiply(product, order, counts, a, tangent),
)
ad.primitive_transposes[primitive] = _transpose
batching.primitive_batchers[primitive] = _batch
mlir.register_lowering(primitive, functools.partial(_lower, "another platform"))
mlir.register_lowering(primitive, functools.partial(_lower, "cpu"), "cpu")
