"""The loop that runs a region a block of edges at a time."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.extend.source_info_util import user_context

from jsegment._backends.xla import as_stored
from jsegment._backends.xla_scatter import identity
from jsegment._dtypes import accumulator, is_inexact
from jsegment._primitive import winners
from jsegment._primitive.core import varying_alike
from jsegment._programs import axes, forms, jaxprs, pieces
from jsegment._programs.constants import Constants
from jsegment._programs.edgewise import Part, Step
from jsegment._programs.jaxprs import Atom, shape_of
from jsegment._programs.policy import TAPE_EDGES, Policy, copies_rows_in_kernel
from jsegment._programs.tapes.calling import Compiled, compiled
from jsegment._programs.tapes.fusing import Fused


class Block(NamedTuple):
    """The last one overlaps the one before it, so that every row of a block is a real edge's."""

    start: Array
    fresh: Array  # Where the rows start that no earlier block had.
    size: int
    length: int

    def read(self, x: Array, axis: int | None) -> Array:
        if axis is None:
            return x
        scale = x.shape[axis] // self.length
        return lax.dynamic_slice_in_dim(
            x, self.start * scale, self.size * scale, axis, allow_negative_indices=False
        )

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


class Loops:
    """Appends loops to a program. The equal layers of a model are traced and lowered once."""

    def __init__(
        self, splicer: jaxprs.Splicer, like: Jaxpr, constants: Constants, policy: Policy
    ) -> None:
        self._splicer, self._like, self._constants, self._policy = splicer, like, constants, policy
        self._traced: dict[Hashable, ClosedJaxpr] = {}

    def add(self, steps: list[Step], work: list[Step | Fused], kept: list[Var], block: int) -> None:
        """The loop makes `kept` for all the edges, and the results of the sinks."""
        equations = [step.equation for step in steps]
        results = [*kept, *(x for step in steps if step.sinks for x in step.equation.outvars)]
        region = jaxprs.program(self._like, jaxprs.free(equations), equations, results)
        cuts, length = tuple(step.cut for step in steps), steps[0].family.length
        folded = (
            map(self._constants.of, region.invars)
            if any(isinstance(x, Fused) for x in work)
            else ()
        )
        key = (
            jaxprs.key_of(region),
            cuts,
            length,
            block,
            *(x if x is None else x.tobytes() for x in folded),
        )
        if key not in self._traced:
            items = [compiled(x, self._constants) if isinstance(x, Fused) else x for x in work]
            with equations[-1].ctx.manager:
                run = functools.partial(_run, region, steps, items, block, self._policy)
                self._traced[key] = jaxprs.traced(run, [x.aval for x in region.invars])
        place = equations[-1].replace(outvars=results)
        self._splicer.inline(self._traced[key], self._splicer.read(region.invars), place)


Totals = list[list[Array]]  # For each sink.


def _run(
    region: Jaxpr,
    steps: list[Step],
    work: list[Step | Compiled],
    block: int,
    policy: Policy,
    *arrays: Array,
) -> list[Array]:
    length, given = steps[0].family.length, dict(zip(region.invars, arrays, strict=True))
    taped = {x.equation for each in work if isinstance(each, Compiled) for x in each.sinks}
    unit = TAPE_EDGES if block >= TAPE_EDGES and any(isinstance(x, Compiled) for x in work) else 1
    size = min(-(-length // (-(-length // block) * unit)) * unit, length)
    sinks = [step.equation for step in steps if step.sinks]
    places = {x: step.cut.result for step in steps for x in step.equation.outvars}
    results: list[Atom] = region.outvars
    kept = [x for x in results if places[x] is not None]
    rounded = _before_ties(steps)

    def whole(atom: Atom) -> Array:
        return atom.val if isinstance(atom, Literal) else given[atom]

    def add_block(carry: tuple[list[Array], Totals], fresh: Array) -> tuple[Any, None]:
        now = Block(lax.min(fresh, np.int32(length - size)), fresh, size, length)
        values, totals = _Values(now, whole, rounded), dict(zip(sinks, carry[1], strict=True))
        for each in work:
            if isinstance(each, Compiled):
                values.run_tape(each, totals)
            elif each.sinks:
                operands = [values.part(*x) for x in _fed(each)]
                totals[each.equation] = _add(now, each, totals[each.equation], operands)
            else:
                values.run_step(each, policy)
        pairs = zip(carry[0], kept, strict=True)
        stacks = [now.write(x, values.part(v, places[v]), places[v] or 0) for x, v in pairs]
        return (stacks, [*totals.values()]), None

    def start(sink: JaxprEqn) -> list[Array]:
        first = whole(sink.invars[0]) if _has_start(sink) else None
        (total, *rest) = _start(sink, first)
        return (
            [total.astype(np.float64).reshape(len(total), -1)] if sink in taped else [total, *rest]
        )

    with jax.enable_x64() if taped else contextlib.nullcontext():
        empty = [_full(x, 0, x.aval.dtype) for x in kept], list(map(start, sinks))
        carry, _ = lax.scan(add_block, empty, lax.iota(np.int32, -(-length // size)) * size)
        pairs = zip(jax.tree.leaves(carry), results, strict=True)
        return [x.astype(y.aval.dtype).reshape(shape_of(y)) for x, y in pairs]


class _Values:
    """Those of one block."""

    def __init__(self, block: Block, whole: Callable[[Atom], Array], rounded: set[Var]) -> None:
        self._block, self._whole, self._rounded = block, whole, rounded
        self._known: dict[tuple[int, int | None], Array] = {}

    def part(self, atom: Atom, axis: int | None) -> Array:
        if (id(atom), axis) not in self._known:
            self._known[id(atom), axis] = self._block.read(self._whole(atom), axis)
        return self._known[id(atom), axis]

    def run_step(self, step: Step, policy: Policy) -> None:
        equation, axis, source = step.equation, step.cut.result or 0, step.equation.source_info
        rows = shape_of(equation.outvars[0])[axis] // self._block.length * self._block.size
        operands = list(map(self.part, equation.invars, step.cut.operands))
        with user_context(source.traceback, name_stack=source.name_stack), equation.ctx.manager:
            if _is_for_kernel(step, policy):
                options = {key: equation.params[key] for key in ("mode", "fill_value")}
                made = pieces.looked_up(*operands, **options)
            else:
                made = _bind(equation, operands, axes.resized(equation, step.cut, rows))
        results = made if equation.primitive.multiple_results else [made]
        for x, y in zip(equation.outvars, results, strict=True):
            self._known[id(x), axis] = as_stored(y) if x in self._rounded else y

    def run_tape(self, tape: Compiled, totals: dict[JaxprEqn, list[Array]]) -> None:
        size, sinks = self._block.size, [step.equation for step in tape.sinks]
        is_new = self._block.once(jnp.ones(size, bool), 0)
        rows, sums = tape.run(size, self.part, is_new, [totals[x][0] for x in sinks])
        self._known.update(
            ((id(x), axis), y) for (x, axis), y in zip(tape.written, rows, strict=True)
        )
        totals.update((sink, [total]) for sink, total in zip(sinks, sums, strict=True))


def _before_ties(steps: list[Step]) -> set[Var]:
    """The arithmetic behind what a gradient compares with its own max or min.

    XLA computes it anew for each use, and all must round alike.
    """

    def read_by(*names: str) -> set[Var]:
        return {x for step in steps if step.equation.primitive.name in names for x in step.lazy}

    wanted, found = read_by("eq") & read_by("max", "min", "reduce_max", "reduce_min"), set[Var]()
    for step in reversed(steps):
        name, results = step.equation.primitive.name, step.equation.outvars
        if name != "dot_general" and not wanted.isdisjoint(results):
            wanted.update(step.lazy)
            found.update(results if name in axes.ELEMENTWISE else ())
    return found


def _is_for_kernel(step: Step, policy: Policy) -> bool:
    """Whether it gathers whole rows, and wide ones, from all of a table."""
    equation = step.equation
    if equation.primitive is not lax.gather_p or step.cut.operands[0] is not None:
        return False
    table: Atom = equation.invars[0]
    found = forms.index_of(equation, equation.outvars[0])
    plain = found and found.axis == 0 and found.table == shape_of(table)
    width = math.prod(shape_of(table)[1:])
    return bool(plain and table.aval.dtype in forms.TAKEN and copies_rows_in_kernel(width, policy))


def _has_start(sink: JaxprEqn) -> bool:
    return sink.primitive.name == "scatter-add"


def _fed(sink: Step) -> list[Part]:
    """Its operands, without what a scatter starts from."""
    parts = list(map(Part, sink.equation.invars, sink.cut.operands))
    return parts[1:] if _has_start(sink.equation) else parts


def _full(like: Atom, value: int | np.number, dtype: np.dtype) -> Array:
    array = jnp.full(shape_of(like), value, dtype)
    return varying_alike([array], like.aval.manual_axis_type.varying)[0]


def _wide(atom: Atom) -> np.dtype:
    """The blocks' sums must be added before they are rounded."""
    return accumulator(atom.aval.dtype) if is_inexact(atom.aval.dtype) else atom.aval.dtype


def _start(sink: JaxprEqn, given: Array | None) -> list[Array]:
    result: Atom = sink.outvars[0]
    if sink.primitive is winners.primitive:
        dtype = result.aval.dtype
        return [
            _full(result, identity(sink.params["op"], dtype), dtype),
            _full(result, -1, np.dtype(np.int32)),
        ]
    return [_full(result, 0, _wide(result)) if given is None else jnp.asarray(given, _wide(result))]


def _add(block: Block, sink: Step, totals: list[Array], operands: Sequence[Array]) -> list[Array]:
    equation, wide = sink.equation, totals[0].dtype
    name, params = equation.primitive.name, equation.params
    if equation.primitive is winners.primitive:
        return winners.better(params["op"], totals, equation.primitive.bind(*operands, **params))
    # A product needs zeros on only one side.
    last = min(0, 1, key=lambda x: operands[x].size) if name == "dot_general" else len(operands) - 1
    operands = list(operands)
    operands[last] = block.once(operands[last], _fed(sink)[last].axis or 0)
    with equation.ctx.manager:
        if name == "scatter-add":
            flags = {key: params[key] for key in ("indices_are_sorted", "unique_indices", "mode")}
            ids, rows = operands
            return [
                lax.scatter_add(
                    totals[0], ids, rows.astype(wide), params["dimension_numbers"], **flags
                )
            ]
        if name == "dot_general":
            params = params | {"preferred_element_type": wide}
        elif name == "jsegment":
            params = params | {"spec": dataclasses.replace(params["spec"], dtype=wide)}
        else:
            operands = [x.astype(wide) for x in operands]
        return [totals[0] + _bind(equation, operands, params)]


def _bind(equation: JaxprEqn, operands: Sequence[Array], params: dict[str, Any]) -> Any:
    """The sort of all the ids says nothing about those of a block."""
    if "ids_order" in params.get("roles", ()):
        spec = dataclasses.replace(params["spec"], repeatable=True)
        params = params | {"spec": spec, "roles": ("ids", params["roles"][-1])}
        operands = operands[0], operands[-1]
    return equation.primitive.bind(*operands, **params)
