"""The loop that runs a region a block of edges at a time."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jsegment._backends.xla_scatter import identity
from jsegment._dtypes import accumulator, is_inexact
from jsegment._primitive import winners
from jsegment._primitive.core import varying_alike
from jsegment._programs import axes, jaxprs
from jsegment._programs.edgewise import Step
from jsegment._programs.jaxprs import Atom, shape_of


class Part(NamedTuple):
    """An array that a loop reads or writes: a block of it along an axis, or all of it."""

    atom: Atom
    axis: int | None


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

    def __init__(self, splicer: jaxprs.Splicer, like: Jaxpr) -> None:
        self._splicer, self._like = splicer, like
        self._traced: dict[Hashable, ClosedJaxpr] = {}

    def add(self, steps: list[Step], kept: list[Var], block: int) -> None:
        """The loop makes `kept` for all the edges, and the results of the sinks."""
        equations = [step.equation for step in steps]
        results = [*kept, *(x for step in steps if step.sinks for x in step.equation.outvars)]
        region = jaxprs.program(self._like, jaxprs.free(equations), equations, results)
        key = (
            jaxprs.key_of(region),
            tuple(step.cut for step in steps),
            steps[0].family.length,
            block,
        )
        if key not in self._traced:
            with equations[-1].ctx.manager:
                run = functools.partial(_run, region, steps, kept, block)
                self._traced[key] = jaxprs.traced(run, [x.aval for x in region.invars])
        place = equations[-1].replace(outvars=results)
        self._splicer.inline(self._traced[key], self._splicer.read(region.invars), place)


def _run(
    region: Jaxpr, steps: list[Step], kept: list[Atom], block: int, *arrays: Array
) -> list[Array]:
    length, given = steps[0].family.length, dict(zip(region.invars, arrays, strict=True))
    count = -(-length // block)
    size = -(-length // count)
    sinks = [step for step in steps if step.sinks]
    places = {x: step.cut.result or 0 for step in steps for x in step.equation.outvars}
    inputs, body = _for_one_block(region, steps, [Part(x, places[x]) for x in kept], size)

    def whole(atom: Atom) -> Array:
        return atom.val if isinstance(atom, Literal) else given[atom]

    def add_block(carry: tuple[list[Array], list[list[Array]]], fresh: Array) -> tuple[Any, None]:
        now = Block(lax.min(fresh, np.int32(length - size)), fresh, size, length)
        rows = iter(jaxprs.evaluate(body, *(now.read(whole(x), axis) for x, axis in inputs)))
        stacks = [now.write(x, next(rows), places[v]) for x, v in zip(carry[0], kept, strict=True)]
        operands = ([next(rows) for _ in _fed(step)] for step in sinks)
        return (stacks, list(map(functools.partial(_add, now), sinks, carry[1], operands))), None

    starts = [
        _start(x.equation, whole(x.equation.invars[0]) if _has_start(x) else None) for x in sinks
    ]
    empty = [_full(x, 0, x.aval.dtype) for x in kept]
    carry, _ = lax.scan(add_block, (empty, starts), lax.iota(np.int32, count) * size)
    results: list[Atom] = region.outvars
    return [x.astype(y.aval.dtype) for x, y in zip(jax.tree.leaves(carry), results, strict=True)]


def _has_start(step: Step) -> bool:
    return step.equation.primitive.name == "scatter-add"


def _fed(sink: Step) -> list[Part]:
    return list(map(Part, sink.equation.invars, sink.cut.operands))[int(_has_start(sink)) :]


def _for_one_block(
    like: Jaxpr, steps: list[Step], stacked: list[Part], size: int
) -> tuple[list[Part], Jaxpr]:
    """The program that gives a block of each kept value, and of each operand of a sink."""
    length = steps[0].family.length
    names: dict[tuple[int, int | None], Var] = {}
    inputs: list[Part] = []

    def create(part: Part) -> Var:
        aval = part.atom.aval
        sizes = (
            n // length * size if axis == part.axis else n for axis, n in enumerate(aval.shape)
        )
        return names.setdefault((id(part.atom), part.axis), Var(aval.update(shape=tuple(sizes))))

    def read(part: Part) -> Atom:
        if isinstance(part.atom, Literal) and part.axis is None:
            return part.atom
        if (id(part.atom), part.axis) not in names:
            inputs.append(part)
        return create(part)

    equations, outputs = list[JaxprEqn](), list[Atom]()
    for step in steps:
        equation, cut = step.equation, step.cut
        if cut.result is None:
            outputs += map(read, _fed(step))
            continue
        operands = list(map(read, map(Part, equation.invars, cut.operands)))
        parts = [Part(x, cut.result) for x in equation.outvars]
        # One of several results may have been kept, and read, already.
        results = [Var(create(x).aval) if x in inputs else create(x) for x in parts]
        params = axes.resized(equation, cut, shape_of(results[0])[cut.result])
        equations.append(equation.replace(operands, results, params=params))
    outputs = [*map(read, stacked), *outputs]
    return inputs, jaxprs.program(like, map(create, inputs), equations, outputs)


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
        return [totals[0] + equation.primitive.bind(*operands, **params)]
