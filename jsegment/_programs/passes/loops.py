"""The loop of XLA's that runs a region a block of rows at a time."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var
from jax.extend.source_info_util import user_context

from jsegment._backends.spec import Op
from jsegment._backends.xla import as_stored
from jsegment._backends.xla_scatter import identity
from jsegment._dtypes import accumulator
from jsegment._primitive import core, winners
from jsegment._primitive.core import varying_alike
from jsegment._programs.ir.atoms import Atom, Shape, dtype_of, resized, shape_of
from jsegment._programs.passes import rows
from jsegment._programs.primitives import params_for, rule_of
from jsegment._programs.primitives.regions import Region
from jsegment._programs.primitives.rule import COMBINED, Kind, Tiling


class Block(NamedTuple):
    """The last one overlaps the one before it, so that every row of a block is a real edge's."""

    start: Array
    fresh: Array  # Where the rows start that no earlier block had.
    size: int
    length: int

    def read(self, squeezed: Array, shape: Shape, axis: int | None) -> Array:
        if axis is None:
            return lax.reshape(squeezed, shape)
        scale, place = shape[axis] // self.length, sum(size > 1 for size in shape[:axis])
        part = lax.dynamic_slice_in_dim(
            squeezed, self.start * scale, self.size * scale, place, allow_negative_indices=False
        )
        return part.reshape(resized(shape, axis, self.size * scale))

    def write(self, whole: Array, x: Array, axis: int) -> Array:
        start = self.start * (whole.shape[axis] // self.length)
        return lax.dynamic_update_slice_in_dim(whole, x, start, axis, allow_negative_indices=False)

    def once(self, x: Array, axis: int) -> Array:
        """Zeros for the rows that were summed before."""
        if self.length % self.size == 0:
            return x
        seen = (self.fresh - self.start) * (x.shape[axis] // self.size)
        return jnp.where(
            lax.broadcasted_iota(np.int32, x.shape, axis) >= seen, x, np.zeros((), x.dtype)
        )


Totals = list[list[Array]]  # For each sink.


def run_in_blocks(region: Region, *arrays: Array) -> list[Array]:
    body, length = region.body, region.length
    # XLA would copy an array into the loop, only to give its axes of size 1 another order.
    given = dict(zip(body.invars, map(jnp.squeeze, arrays), strict=True))
    size = -(-length // -(-length // (region.block or length)))
    work = list(zip(body.eqns, region.tilings, strict=True))
    sinks = [equation for equation, tiling in work if tiling.result is None]
    axes = {x: tiling.result for equation, tiling in work for x in equation.outvars}
    kept: list[Atom] = [x for x in body.outvars if axes[x] is not None]  # type: ignore[index]

    def whole(atom: Atom) -> Array:
        return (
            given[atom]
            if isinstance(atom, Var)
            else jnp.squeeze(jnp.asarray(atom.val, dtype_of(atom)))
        )

    def add_block(carry: tuple[list[Array], Totals], fresh: Array) -> tuple[Any, None]:
        block = Block(lax.min(fresh, np.int32(length - size)), fresh, size, length)
        values, totals = _Values(block, whole), dict(zip(sinks, carry[1], strict=True))
        for place, (equation, tiling) in enumerate(work):
            source = equation.source_info
            with user_context(source.traceback, name_stack=source.name_stack), equation.ctx.manager:
                if tiling.result is None:
                    totals[equation] = values.add(equation, tiling, totals[equation])
                else:
                    values.compute(equation, tiling, is_pinned=place in region.pinned)
        pairs = zip(carry[0], kept, strict=True)
        stacks = [block.write(x, values.part(v, axes[v]), axes[v] or 0) for x, v in pairs]
        return (stacks, [*totals.values()]), None

    empty = [_full(x, 0, dtype_of(x)) for x in kept], [_start(x, whole) for x in sinks]
    (stacks, totals), _ = lax.scan(add_block, empty, lax.iota(np.int32, -(-length // size)) * size)
    made = [*kept, *(x for equation in sinks for x in equation.outvars)]
    results = dict(zip(made, jax.tree.leaves((stacks, totals)), strict=True))
    return [rows.typed_like(results[x], x.aval) for x in body.outvars]


class _Values:
    """Those of one block."""

    def __init__(self, block: Block, whole: Callable[[Atom], Array]) -> None:
        self._block, self._whole = block, whole
        self._known: dict[tuple[int, int | None], Array] = {}

    def part(self, atom: Atom, axis: int | None) -> Array:
        if (id(atom), axis) not in self._known:
            self._known[id(atom), axis] = self._block.read(self._whole(atom), shape_of(atom), axis)
        return self._known[id(atom), axis]

    def compute(self, equation: JaxprEqn, tiling: Tiling, is_pinned: bool) -> None:
        block, axis = self._block, tiling.result or 0
        scale = shape_of(equation.outvars[0])[axis] // block.length
        operands = list(map(self.part, equation.invars, tiling.operands))
        made = _bind(equation, operands, params_for(equation, tiling, scale * block.size))
        if tiling.numbers_rows(equation):
            numbers = lax.broadcasted_iota(np.int32, made.shape, axis) + block.start * scale
            made = numbers.astype(made.dtype)
        # XLA computes a value anew for each use, and all must round alike.
        rounds = is_pinned and rule_of(equation).kind is Kind.elementwise
        for x, y in zip(equation.outvars, jax.tree.leaves(made), strict=True):
            self._known[id(x), axis] = as_stored(y) if rounds else y

    def add(self, sink: JaxprEqn, tiling: Tiling, totals: list[Array]) -> list[Array]:
        op, params, wide = _op_of(sink), sink.params, totals[0].dtype
        has_start = rule_of(sink).indices is not None
        pairs = list(zip(sink.invars, tiling.operands, strict=True))[has_start:]
        operands = [self.part(*pair) for pair in pairs]
        if sink.primitive is winners.primitive:
            return winners.better(op, totals, sink.primitive.bind(*operands, **params))
        # Both sides of a product get zeros, since either may hold an infinity.
        is_product = rule_of(sink).kind is Kind.product
        for place in ((0, 1) if is_product else (-1,)) if op is Op.sum else ():
            operands[place] = self._block.once(operands[place], pairs[place][1] or 0)
        if has_start:
            scatter = {Op.sum: lax.scatter_add, Op.max: lax.scatter_max, Op.min: lax.scatter_min}[
                op
            ]
            flags = {key: params[key] for key in ("indices_are_sorted", "unique_indices", "mode")}
            ids, given = operands
            return [
                scatter(totals[0], ids, given.astype(wide), params["dimension_numbers"], **flags)
            ]
        if is_product:
            names_algorithm = not rule_of(sink).takes(sink)
            params = params if names_algorithm else params | {"preferred_element_type": wide}
        elif sink.primitive is core.primitive:
            dtype = wide if op is Op.sum else params["spec"].dtype
            params = params | {"spec": dataclasses.replace(params["spec"], dtype=dtype)}
        else:
            operands = [x.astype(wide) for x in operands]
        return [COMBINED[op](totals[0], _bind(sink, operands, params).astype(wide))]


def _op_of(sink: JaxprEqn) -> Op:
    op = rule_of(sink).op
    assert op is not None
    return op(sink)


def _full(like: Atom, value: Any, dtype: np.dtype) -> Array:
    array = jnp.full(shape_of(like), value, dtype)
    return varying_alike([array], like.aval.manual_axis_type.varying)[0]


def _start(sink: JaxprEqn, whole: Callable[[Atom], Array]) -> list[Array]:
    """The blocks' sums must be added before they are rounded."""
    result, op = sink.outvars[0], _op_of(sink)
    dtype = accumulator(dtype_of(result)) if op is Op.sum else dtype_of(result)
    if rule_of(sink).indices is not None:
        return [whole(sink.invars[0]).astype(dtype).reshape(shape_of(result))]
    edges = [_full(x, -1, dtype_of(x)) for x in sink.outvars[1:]]
    return [_full(result, identity(op, dtype), dtype), *edges]


def _bind(equation: JaxprEqn, operands: Sequence[Array], params: dict[str, Any]) -> Any:
    """The sort of all the ids says nothing about those of a block."""
    if "ids_order" in params.get("roles", ()):
        spec = dataclasses.replace(params["spec"], repeatable=True)
        params = params | {"spec": spec, "roles": ("ids", params["roles"][-1])}
        operands = operands[0], operands[-1]
    return equation.primitive.bind(*operands, **params)
