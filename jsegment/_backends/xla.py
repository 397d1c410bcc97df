"""The operation in `jax.ops` and `lax`. This defines every result and runs on every platform."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import mlir
from jaxlib.mlir import ir

from jsegment._backends import xla_ranks, xla_scans, xla_scatter
from jsegment._backends.protocol import Lowered
from jsegment._backends.spec import (
    BY_COLUMN,
    SMOOTH_FACTORS,
    Factor,
    Op,
    Operands,
    Shapes,
    Slot,
    Spec,
)
from jsegment._backends.xla_scatter import Groups, align
from jsegment._backends.xla_tactics import Tactics
from jsegment._dtypes import INT32_MAX, accumulator, is_inexact, x64_enabled


def lower(
    ctx: mlir.LoweringRuleContext,
    values: Sequence[ir.Value],
    spec: Spec,
    shapes: Shapes,
    tactics: Tactics,
) -> Lowered:
    def function(*arrays: Array) -> Array:
        operands = Operands.named(shapes.present(), arrays)
        on_cpu = tuple(ctx.platforms or ctx.module_context.platforms) == ("cpu",)
        return evaluate(spec, _held_if_compared(spec, operands) if on_cpu else operands, tactics)

    with jax.enable_x64(tactics.wide_totals or x64_enabled()):
        return mlir.lower_fun(function, multiple_results=False)(ctx, *values)


def _held_if_compared(spec: Spec, operands: Operands[Array]) -> Operands[Array]:
    """Has XLA write out what several calls must agree on, as it would for a kernel.

    On CPU, JAX 0.12 rounds a caller's `a × b + c` once in some loops, and twice in others.
    """
    roles = ["probe", "probe_weights", "center", "offset"]
    if spec.op in (Op.max, Op.min):
        roles += ["table", "weights"]
    given = operands.present()
    if operands.center is not None:
        # It may be one of the rows, and JAX 0.10 fuses past a barrier.
        given["center"] = as_stored(operands.center)
    held = {role: given[role] for role in roles if role in given and is_inexact(given[role].dtype)}
    return Operands(**given | {role: lax.optimization_barrier(x) for role, x in held.items()})


def each_example(
    function: Callable[[Spec, Operands[Array]], Array], spec: Spec, operands: Operands[Array]
) -> Array:
    """Maps a function over the first batch axis."""
    each = functools.partial(function, dataclasses.replace(spec, batch_rank=spec.batch_rank - 1))
    axes = jax.tree.map(lambda value: None if value.shape[0] == 1 else 0, operands)
    squeezed = jax.tree.map(lambda value: value[0] if value.shape[0] == 1 else value, operands)
    return jax.vmap(each, (axes,), axis_size=spec.shape(operands)[0])(squeezed)


def evaluate(spec: Spec, operands: Operands[Array], tactics: Tactics) -> Array:
    if spec.batch_rank:
        return each_example(functools.partial(evaluate, tactics=tactics), spec, operands)
    if operands.indices is not None and operands.probe is not None:
        # XLA would share the gathered probe between a value and its gradient, and so hold it.
        tables = {role: x for role, x in operands.present().items() if role in BY_COLUMN}
        operands = Operands(**operands.present() | lax.optimization_barrier(tables))
    ids = narrow(operands.ids)
    rows = None if operands.indices is None else narrow(operands.indices)
    clamps = spec.clamps()
    has_segment = ((ids >= 0) & (ids < spec.num_segments)) | ("ids" in clamps)
    has_row = (
        None if rows is None or "indices" in clamps else (rows >= 0) & (rows < spec.table_rows)
    )
    live = has_segment if has_row is None else has_segment & has_row

    if spec.op is Op.rank and operands.probe is not None and operands.center is not None:
        return xla_ranks.ranked(operands.probe, jnp.where(live, ids, INT32_MAX), operands.center)
    if spec.op is Op.top:
        probe = None if operands.probe is None else as_stored(operands.probe)
        return xla_ranks.top(probe, jnp.where(live, ids, INT32_MAX), spec)
    terms = _terms(spec, tactics, operands, ids, rows)
    mask = operands.mask
    # A scatter drops what is outside its own range. Given `live`, XLA would hold that in memory.
    if spec.slot is Slot.segments and spec.ids_sorted and tactics.hints_order:
        # Padding goes last, and an edge with no row keeps its place, so that the order holds.
        keys = ids if spec.verbatim else jnp.where(ids < 0, INT32_MAX, ids)
        groups = Groups(keys, spec.num_segments, known_sorted=True)
        kept = has_row if mask is None else mask
        return xla_scatter.reduce(spec, tactics, terms, kept, groups, operands.fill)
    if spec.slot is Slot.segments:
        groups = Groups(ids if has_row is None else jnp.where(has_row, ids, -1), spec.num_segments)
        return xla_scatter.reduce(spec, tactics, terms, mask, groups, operands.fill)
    if spec.slot is Slot.table and rows is not None:
        groups = Groups(jnp.where(has_segment, rows, -1), spec.table_rows)
        return xla_scatter.reduce(spec, tactics, terms, None, groups, operands.fill)

    live = live if mask is None else align(live, mask) & mask
    blocks = xla_scans.Blocks(tactics.devices, spec.num_segments)
    if spec.op is Op.cumsum:
        terms = xla_scans.cumsum(terms, ids, blocks, reverse=spec.reverse, exclusive=spec.exclusive)
    elif spec.op is Op.others:
        terms = xla_scans.others(terms, ids, blocks)
    elif spec.slot is Slot.weights:
        columns = range(1 + spec.head_rank, terms.ndim)
        if operands.fill is None and is_narrow(terms.shape[1 + spec.head_rank :]):
            # To mask the sums is a kernel of its own, which only wide rows repay.
            return jnp.where(align(live, terms), terms, 0).sum(columns).astype(spec.dtype)
        terms = terms.sum(columns)
    fill = jnp.zeros((), spec.dtype) if operands.fill is None else operands.fill
    return jnp.where(align(live, terms), terms.astype(spec.dtype), fill)


def is_narrow(row: tuple[int, ...]) -> bool:
    """Whether a row of this shape would leave most of a GPU's warp of 32 threads idle."""
    width = math.prod(row)
    return not jax.export.is_symbolic_dim(width) and width < 16


def narrow(ids: Array) -> Array:
    """Converts to int32 without letting an id wrap into range."""
    if not np.can_cast(ids.dtype, np.int32):
        ids = jnp.clip(ids, -1 if ids.dtype.kind == "i" else 0, INT32_MAX)
    return ids.astype(np.int32)


def as_stored(x: Array) -> Array:
    """The same numbers, rounded to their dtype as if they had been read from memory.

    XLA computes a value anew for each use. In one it may fuse the product behind it into a
    subtraction, or skip its rounding to half precision, so that a row differs from itself. It does
    neither across a choice between bits, which unlike a barrier holds no array.
    """
    if jnp.iscomplexobj(x):
        return lax.complex(as_stored(x.real), as_stored(x.imag))
    if not is_inexact(x.dtype):
        return x
    bits = np.dtype(f"uint{jnp.finfo(x.dtype).bits}")
    return jnp.where(jnp.isnan(x), np.array(np.nan, x.dtype).view(bits), x.view(bits)).view(x.dtype)


def compared(rows: Array, weights: Array | None, dtype: np.dtype) -> Array:
    """Weighted rows that are the same wherever they are computed, and in the kernels."""
    if weights is None:
        return as_stored(rows).astype(dtype)
    return as_stored(_widened(rows, weights, dtype))


def _widened(rows: Array, weights: Array | None, dtype: np.dtype) -> Array:
    """Like `compared`, for rows that are never subtracted. A GPU fuses this more readily."""
    if weights is not None and _is_half(weights):
        # Given `as_stored`, a GPU would write them out before it repeats them.
        exponent, fraction = jnp.finfo(np.float32).nexp, jnp.finfo(weights.dtype).nmant
        weights = lax.reduce_precision(weights.astype(np.float32), exponent, fraction)
    return _weigh((as_stored(rows) if _is_half(rows) else rows).astype(dtype), weights)


def _is_half(x: Array) -> bool:
    return x.dtype != accumulator(x.dtype)


def _take(values: Array, rows: Array | None) -> Array:
    return _gather(values.astype(accumulator(values.dtype)), rows)


def _gather(values: Array, rows: Array | None) -> Array:
    if rows is None:
        return values
    if values.shape[0] == 0:
        return jnp.zeros(rows.shape + values.shape[1:], values.dtype)
    return values.at[rows].get(mode="clip", wrap_negative_indices=False)


def _weigh(values: Array, weights: Array | None) -> Array:
    return values if weights is None else values * align(weights.astype(values.dtype), values)


def _is_extreme_of_halves(spec: Spec, operands: Operands[Array]) -> bool:
    """Rows are later compared with it. Wider floats meet no addition on the way to it."""
    given = (x for x in (operands.table, operands.weights) if x is not None)
    plain = spec.op in (Op.max, Op.min) and operands.segments is None and operands.center is None
    return plain and any(map(_is_half, given))


def _terms(
    spec: Spec, tactics: Tactics, operands: Operands[Array], ids: Array, rows: Array | None
) -> Array:
    dtype = np.dtype(np.float64) if tactics.wide_totals else accumulator(spec.dtype)
    if operands.table is not None and _is_extreme_of_halves(spec, operands):
        return _widened(_gather(operands.table, rows), operands.weights, dtype)
    shape = ids.shape + spec.features(operands)
    factors = [
        _take(values, index).astype(dtype)
        for values, index in ((operands.table, rows), (operands.segments, ids))
        if values is not None
    ]
    terms = functools.reduce(jnp.multiply, factors or [jnp.ones(shape, dtype)])
    terms = _weigh(terms, operands.weights)
    if operands.center is None:
        return terms

    center = _take(operands.center, ids)
    position = lax.broadcasted_iota(np.int32, shape, 0)
    if operands.probe is None:  # Factor.first
        return jnp.where(position == center, terms, 0)
    read = compared if spec.tolerance or spec.factor in SMOOTH_FACTORS else _widened
    x = read(_gather(operands.probe, rows), operands.probe_weights, center.dtype)
    if spec.factor in (Factor.tie, Factor.position):
        tied = (x == center) | jnp.isnan(x)  # A NaN has made its center NaN.
        if spec.tolerance:
            limit = spec.tolerance * (jnp.minimum(jnp.abs(center), 1) if spec.shrinks else 1)
            # A subnormal difference may be read as zero, which a limit of zero must not admit.
            tied |= (jnp.abs(x - center) <= limit) & (limit > 0)
        if spec.factor is Factor.tie:
            return jnp.where(tied, terms, 0)
        return jnp.where(tied, position, INT32_MAX)

    wide = np.promote_types(dtype, center.dtype)
    deviation = x.astype(wide) - center.astype(wide)
    if operands.offset is not None:
        deviation -= _take(operands.offset, ids).astype(wide)
    if spec.factor is Factor.square:
        deviation = (deviation * deviation.conj()).real
    elif spec.factor is Factor.exp:
        deviation = jnp.exp(deviation)
    return terms * deviation.astype(dtype)
