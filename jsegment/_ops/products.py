"""The product, whose derivative weighs each row by the product of the others."""

import functools

import jax
import numpy as np
from jax import Array

from jsegment._backends import xla, xla_scans
from jsegment._backends.spec import Op
from jsegment._dtypes import accumulator, is_inexact
from jsegment._primitive import collectives
from jsegment._primitive.edges import Edges, Terms

_Inputs = tuple[Edges, Array, Array | None]


def product(dtype: np.dtype, edges: Edges, data: Array, fill: Array | None) -> Array:
    if edges.axis_name is not None:
        partial = product(accumulator(dtype), edges.local(), data, None)
        joined = collectives.join(Op.prod, partial, edges.axis_name)
        return edges.fill_empty(joined.astype(dtype), fill)
    return (_product if is_inexact(dtype) else _product.fun)(dtype, edges, data, fill)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _product(dtype: np.dtype, edges: Edges, data: Array, fill: Array | None) -> Array:
    return edges.reduce(dtype, Terms(data), Op.prod, fill=fill)


@_product.defjvp
def _product_jvp(dtype: np.dtype, primals: _Inputs, tangents: _Inputs) -> tuple[Array, Array]:
    edges, data, _ = primals
    tangent = edges.reduce(dtype, Terms(tangents[1], _others(edges, data)))
    return _product(dtype, *primals), tangent


@jax.custom_jvp
def _others(edges: Edges, data: Array) -> Array:
    return edges.scan(accumulator(data.dtype), data, Op.others)


@_others.defjvp
def _others_jvp(primals: tuple[Edges, Array], tangents: tuple[Edges, Array]) -> tuple[Array, Array]:
    edges, data = primals

    def polynomial(x: Array) -> Array:
        x = edges.map(accumulator(x.dtype), Terms(x), fill=1)
        return xla_scans.others_polynomial(x, xla.narrow(edges.ids))

    return _others(*primals), jax.jvp(polynomial, (data,), (tangents[1],))[1]
