"""Gathers and scatters, JAX's and ours, and the one reading of their axes."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.lax import GatherScatterMode

from jsegment._backends.spec import Factor, Op, Scale, Slot
from jsegment._dtypes import INT32_MAX, is_inexact
from jsegment._primitive import core, matrices, pairs, winners
from jsegment._programs.ir.atoms import Shape, dtype_of, resized, shape_of
from jsegment._programs.ir.symbols import ONE, Symbols, constants
from jsegment._programs.primitives.rule import Indexing, Kind, Layout, Rule, Site, Tiling, names

_OPS = {lax.scatter_add_p: Op.sum, lax.scatter_max_p: Op.max, lax.scatter_min_p: Op.min}
_MODES = (
    GatherScatterMode.CLIP,
    GatherScatterMode.FILL_OR_DROP,
    GatherScatterMode.PROMISE_IN_BOUNDS,
)
_NAN = math.nan  # One object, since no two NaNs are equal.


def _windows(params: dict[str, Any], table: Shape) -> dict[int, int]:
    """The axis of the table for each axis of the rows that has one, apart from the batch."""
    windows, collapsed, _, batched, _ = params["dimension_numbers"]
    spanned = (axis for axis in range(len(table)) if axis not in (*collapsed, *batched))
    return dict(zip(windows, spanned, strict=True))


def _axes(equation: JaxprEqn, rows: Shape) -> Iterator[tuple[int | None, int | None, int]]:
    """Each axis of the rows that is not cut short, after those of the table and of the ids."""
    _, _, mapped, batched, ids_batched = equation.params["dimension_numbers"]
    table = shape_of(equation.invars[0])
    windows, partners = (
        _windows(equation.params, table),
        dict(zip(ids_batched, batched, strict=True)),
    )
    for ids, axis in enumerate(x for x in range(len(rows)) if x not in windows):
        yield partners.get(ids), ids, axis
    for axis, own in windows.items():
        if own not in mapped and rows[axis] == table[own]:
            yield own, None, axis


def _gather_tilings(equation: JaxprEqn) -> Iterator[Tiling]:
    return (Tiling((x, y), z) for x, y, z in _axes(equation, shape_of(equation.outvars[0])))


def _resize_gather(equation: JaxprEqn, tiling: Tiling, size: int) -> dict[str, Any]:
    table, ids = tiling.operands
    if table is None or ids is not None:
        return {}
    return {"slice_sizes": resized(equation.params["slice_sizes"], table, size)}


def _scatter_tilings(equation: JaxprEqn) -> Iterator[Tiling]:
    axes = _axes(equation, shape_of(equation.invars[2]))
    return (Tiling(x, x[0]) for x in axes if x[0] is not None or equation.primitive in _OPS)


def _decode(equation: JaxprEqn) -> Indexing | None:
    params, gathers = equation.params, equation.primitive is lax.gather_p
    table, ids, rows = (*equation.invars, *equation.outvars)[:3]
    _, _, mapped, batched, ids_batched = map(tuple, params["dimension_numbers"])
    windows = _windows(params, shape_of(table))
    places = [axis for axis in range(len(shape_of(rows))) if axis not in windows]
    own = tuple(axis for axis in range(len(places)) if axis not in ids_batched)
    of_table = Layout(shape_of(table), batched, mapped)
    of_rows = Layout(
        shape_of(rows), *(tuple(places[x] for x in axes) for axes in (ids_batched, own))
    )
    is_whole = math.prod(of_table.columns) == math.prod(of_rows.columns) and all(
        shape_of(rows)[x] == 1 for x, axis in windows.items() if axis in mapped
    )
    longest = max(x.examples * x.length for x in (of_table, of_rows))
    if not (is_whole and mapped and own and params["mode"] in _MODES and longest < INT32_MAX // 2):
        return None
    fills = params["mode"] is GatherScatterMode.FILL_OR_DROP
    fill = np.asarray(params["fill_value"], dtype_of(table)).item() if gathers and fills else 0
    return Indexing(
        table=table,
        ids=ids,
        rows=rows,
        of_table=of_table,
        of_ids=Layout(shape_of(ids), ids_batched, own),
        of_rows=of_rows,
        op=_OPS.get(equation.primitive),
        # XLA clamps what a gather reads, and drops what a scatter writes.
        clamps=not fills if gathers else params["mode"] is GatherScatterMode.CLIP,
        fill=fill if fill == fill else _NAN,
        ordered=params["indices_are_sorted"] and len(mapped) == len(own) == 1,
    )


def _places(site: Site, table: Shape, ids: Symbols, rows: Shape, clamps: bool) -> np.ndarray:
    """Where each element of the rows lies in the flat table, or -1 for a window out of range."""
    _, _, mapped, batched, ids_batched = site.params["dimension_numbers"]
    windows, grid = _windows(site.params, table), np.indices(rows, sparse=True)
    along_ids = [grid[axis] for axis in range(len(rows)) if axis not in windows]
    offsets: list[Any] = [0] * len(table)
    for axis, own in windows.items():
        offsets[own] = grid[axis]
    for own, axis in zip(batched, ids_batched, strict=True):
        offsets[own] = along_ids[axis]
    inside: Any = True
    for place, own in enumerate(mapped):
        starts = ids["scale"][(*along_ids, place)].astype(np.int64)
        clamped = np.clip(starts, 0, table[own] - 1 - np.max(offsets[own]))
        offsets[own], inside = offsets[own] + clamped, inside & (clamps | (clamped == starts))
    flat = sum(offset * math.prod(table[axis + 1 :]) for axis, offset in enumerate(offsets))
    return np.broadcast_to(np.where(inside, flat, -1), rows)


def _gather(site: Site, table: Symbols, ids: Symbols) -> Symbols:
    fills = site.params["mode"] is GatherScatterMode.FILL_OR_DROP
    fill = constants([site.params["fill_value"] if fills else 0])
    places = _places(site, table.shape, ids, site.shape, not fills)
    return np.concatenate([table.ravel(), fill]).take(places.ravel()).reshape(site.shape)


def _scattered(site: Site, start: Symbols, ids: Symbols, rows: Symbols) -> tuple[Any, Symbols]:
    clamps = site.params["mode"] is GatherScatterMode.CLIP
    places = _places(site, start.shape, ids, rows.shape, clamps).ravel()
    return places[places >= 0], rows.ravel()[places >= 0]


def _scatter_add(site: Site, start: Symbols, ids: Symbols, rows: Symbols) -> Symbols:
    places, rows = _scattered(site, start, ids, rows)
    owners = np.concatenate([np.arange(start.size), places])
    order = np.argsort(owners, kind="stable")
    terms = np.concatenate([start.ravel(), rows]).take(order)
    ones = np.broadcast_to(ONE, terms.shape)
    return site.scalars.total(owners[order], terms, ones, start.size).reshape(start.shape)


def _scatter_set(site: Site, start: Symbols, ids: Symbols, rows: Symbols) -> Symbols:
    places, rows = _scattered(site, start, ids, rows)
    result = start.flatten()
    result[places] = rows
    return result.reshape(start.shape)


def _has_known_mode(equation: JaxprEqn) -> bool:
    return equation.params["mode"] in _MODES


def _scatter(primitive: Any, **more: Any) -> Rule:
    params = "update_jaxpr update_consts dimension_numbers indices_are_sorted unique_indices mode"
    if primitive in _OPS:
        more = {"op": lambda _: _OPS[primitive], "decode": _decode} | more
    return Rule(
        kind=Kind.scatter,
        params=names(f"{params} out_sharding"),
        tilings=_scatter_tilings,
        indices=slice(1, 2),
        **more,
    )


def _decode_ours(equation: JaxprEqn) -> Indexing | None:
    """A plain reduction of rows, or its transpose. The fused forms already hold no rows."""
    roles, spec = equation.params["roles"], equation.params["spec"]
    others = [role for role in roles if role not in ("ids", "ids_order")]
    reduces = others == ["table"] and spec.slot is Slot.segments and spec.op in _OPS.values()
    gathers = others == ["segments"] and spec.slot is Slot.table and spec.op is Op.sum
    if not (reduces or gathers) or spec.scale is not Scale.none or spec.factor is not Factor.none:
        return None
    ids, given, made = equation.invars[0], equation.invars[-1], equation.outvars[0]
    table, rows = (made, given) if reduces else (given, made)
    # A batch axis that the ids lack is one more axis of columns.
    batch = tuple(axis for axis in range(spec.batch_rank) if shape_of(ids)[axis] > 1)
    if shape_of(given)[: spec.batch_rank] != shape_of(made)[: spec.batch_rank]:
        return None
    of_table, of_ids, of_rows = (
        Layout(shape_of(x), batch, (spec.batch_rank,)) for x in (table, ids, rows)
    )
    return Indexing(
        table=None if reduces else table,
        ids=ids,
        rows=rows,
        of_table=of_table,
        of_ids=of_ids,
        of_rows=of_rows,
        op=spec.op if reduces else None,
        clamps=bool(spec.clamps()),
    )


def _our_tilings(equation: JaxprEqn) -> Iterator[Tiling]:
    if indexing := _decode_ours(equation):
        (axis,), order = indexing.of_rows.rows, (None,) * (len(equation.invars) - 2)
        gathers = indexing.op is None
        yield Tiling((axis, *order, None if gathers else axis), axis if gathers else None)


_FUSED = Rule(kind=Kind.scatter)
RULES: dict[Any, Rule] = {
    lax.gather_p: Rule(
        kind=Kind.gather,
        params=names(
            "dimension_numbers slice_sizes unique_indices indices_are_sorted mode fill_value "
            "out_sharding"
        ),
        tilings=_gather_tilings,
        resize=_resize_gather,
        scalar=_gather,
        takes=_has_known_mode,
        indices=slice(1, 2),
        cost=0,
        keeps_zeros=True,
        decode=_decode,
    ),
    lax.scatter_add_p: _scatter(
        lax.scatter_add_p,
        scalar=_scatter_add,
        takes=lambda x: _has_known_mode(x) and is_inexact(dtype_of(x.outvars[0])),
        keeps_zeros=True,
    ),
    # With an update, it is `x.at[i].apply(f)`.
    lax.scatter_p: _scatter(
        lax.scatter_p,
        scalar=_scatter_set,
        takes=lambda x: _has_known_mode(x) and x.params["update_jaxpr"] is None,
        keeps_zeros=True,
    ),
    **{
        primitive: _scatter(primitive)
        for primitive in (
            lax.scatter_max_p,
            lax.scatter_min_p,
            lax.scatter_mul_p,
            lax.scatter_sub_p,
        )
    },
    core.primitive: Rule(
        kind=Kind.scatter,
        tilings=_our_tilings,
        op=lambda equation: equation.params["spec"].op,
        decode=_decode_ours,
    ),
    winners.primitive: Rule(
        kind=Kind.scatter,
        tilings=lambda x: [Tiling((x.params["batch_rank"],) * len(x.invars), None)],
        op=lambda equation: equation.params["op"],
    ),
    matrices.primitive: _FUSED,
    pairs.primitive: _FUSED,
}
