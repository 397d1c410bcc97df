"""Each segment's mean and spread, with no cancellation. None of this has a derivative."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsegment._backends.spec import Factor, Op, Operands, Scale, Slot, Spec
from jsegment._backends.xla import as_stored, compared, each_example, narrow
from jsegment._backends.xla_scatter import align
from jsegment._dtypes import accumulator, real_part
from jsegment._primitive.edges import Edges, Probe, Terms


class Moments(NamedTuple):
    center: Array
    offset: Array  # The mean is `center + offset`.
    spread: Array  # The squared deviations from it, under the scale.


def moments(
    edges: Edges, x: Array, scale: Scale, weights: Array | None = None, *, refined: bool = False
) -> Moments:
    """The mean's error is relative to the first row's deviation, unless it is `refined`."""
    (x, weights), wide = lax.stop_gradient((x, weights)), accumulator(x.dtype)
    scalars = all(isinstance(size, int) for size in x.shape) and math.prod(x.shape[1:]) == 1
    if (
        not scalars
        or wide != np.float32
        or edges.axis_name is not None
        or edges.indices is not None
    ):
        return _in_passes(edges, x, scale, refined, weights)
    # Scalars cost as much for their ids as for themselves, so the CPU has one pass for them.
    spec = Spec(slot=Slot.segments, dtype=wide, op=Op.moments, scale=scale, refined=refined)
    return Moments(*jnp.split(edges.call(spec, Terms(probe=Probe(rows=x)), None), 3))


def evaluate(spec: Spec, operands: Operands[Array]) -> Array:
    """`Op.moments`, where it has no kernel."""
    if spec.batch_rank:
        return each_example(evaluate, spec, operands)
    assert operands.probe is not None
    edges = Edges(
        ids=operands.ids,
        num_segments=spec.num_segments,
        ids_order=operands.ids_order,
        ids_sorted=spec.ids_sorted,
        implementation=spec.implementation,
    )
    return jnp.concatenate(_in_passes(edges, operands.probe, spec.scale, spec.refined))


def _in_passes(
    edges: Edges, x: Array, scale: Scale, refined: bool, weights: Array | None = None
) -> Moments:
    def offset_from(center: Array) -> Array:
        terms = Terms(probe=Probe(Factor.deviation, x, center, weights=weights))
        return edges.reduce(center.dtype, terms, scale=Scale.mean)

    center = _first_rows(edges, x, weights)
    if refined:
        center += as_stored(offset_from(center))
    offset = offset_from(center)
    squares = Terms(probe=Probe(Factor.square, x, center, offset, weights))
    return Moments(center, offset, edges.reduce(real_part(center.dtype), squares, scale=scale))


def _first_rows(edges: Edges, x: Array, weights: Array | None) -> Array:
    """A center that is exact, so that equal rows differ from it by 0 however they are summed."""
    wide = accumulator(x.dtype)
    if 0 in (x.shape[0], edges.ids.shape[0]):
        return jnp.zeros((edges.num_segments, *x.shape[1:]), wide)
    first = edges.without_table().first(Terms(lax.iota(np.int32, edges.ids.shape[0])))

    def take(array: Array, rows: Array = first) -> Array:
        return array.at[rows].get(mode="clip", wrap_negative_indices=False)

    rows = take(x, first if edges.indices is None else narrow(take(edges.indices)))
    if weights is not None or rows.dtype != wide:
        rows = compared(rows, None if weights is None else take(weights), wide)
    # On a GPU this choice rounds plain rows, for which `as_stored` would cost a pass.
    rows = jnp.where(align(first >= 0, rows), rows, 0)
    return rows if edges.axis_name is None else lax.psum(rows, edges.axis_name)
