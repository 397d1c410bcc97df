"""Compiles the steps of a tape, and runs it on a block of edges."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsegment._backends import tape
from jsegment._backends.tape import Access, Port, Tape
from jsegment._backends.xla import narrow
from jsegment._programs.constants import Constants
from jsegment._programs.edgewise import Part, Step
from jsegment._programs.jaxprs import Atom, Shape, shape_of
from jsegment._programs.tapes import rules, symbols
from jsegment._programs.tapes.fusing import Fused
from jsegment._programs.tapes.grouping import grouped
from jsegment._programs.tapes.scheduling import scheduled
from jsegment._programs.tapes.simplifying import simplified
from jsegment._programs.tapes.slots import in_slots
from jsegment._programs.tapes.symbols import Symbols


class Source(NamedTuple):
    """What a port is given."""

    rows: Part | None = None
    ids: Atom | None = None
    bound: int | None = None  # What the ids are clamped to, if a scatter does that.


class Compiled(NamedTuple):
    tape: Tape
    dtype: np.dtype
    sources: list[Source]
    written: list[Part]
    sinks: list[Step]

    def run(
        self,
        edges: int,
        part: Callable[[Atom, int | None], Array],
        is_new: Array,
        totals: Sequence[Array],
    ) -> tuple[list[Array], list[Array]]:
        """The rows that it writes, and the totals, to which it adds only the new edges."""

        operands, given = [], iter(totals)
        for port, source in zip(self.tape.ports, self.sources, strict=True):
            if source.ids is not None:
                ids = narrow(part(source.ids, 0)).reshape(edges, 1)
                operands.append(ids if source.bound is None else jnp.clip(ids, 0, source.bound - 1))
            if port.access is Access.summed:
                operands[-1:] = jnp.where(is_new[:, None], operands[-1], -1), next(given)
            elif source.rows is not None:
                array, axis = jnp.asarray(part(*source.rows), self.dtype), source.rows.axis
                operands.append(
                    (jnp.moveaxis(array, axis, 0) if axis else array).reshape(-1, port.width)
                )
        results = tape.run(self.tape, edges, self.dtype, operands)
        rows_written = [
            jnp.moveaxis(
                result.reshape(edges, *np.delete(shape_of(x), axis or 0)), 0, axis or 0
            ).astype(x.aval.dtype)
            for result, (x, axis) in zip(results, self.written, strict=False)
        ]
        return rows_written, results[len(self.written) :]


def compiled(fused: Fused, constants: Constants) -> Compiled:
    graph, values = symbols.Graph(fused.dtype), dict[tuple[int, int | None], Symbols]()
    ports, sources, columns = list[Port](), list[Source](), list[np.ndarray]()

    def add_port(access: Access, source: Source, nodes: np.ndarray) -> None:
        ports.append(Port(access, nodes.size))
        sources.append(source)
        columns.append(nodes.ravel())

    def load(access: Access, source: Source, shape: Shape) -> Symbols:
        loaded = graph.inputs(shape)
        add_port(access, source, loaded["node"])
        return loaded

    def symbols_of(atom: Atom, axis: int | None) -> Symbols:
        if (id(atom), axis) not in values:
            known = constants.of(atom) if axis is None else None
            access = Access.shared if axis is None else Access.rows
            values[id(atom), axis] = (
                load(access, Source(Part(atom, axis)), _of_one_edge(atom, axis))
                if known is None
                else symbols.constants(known)
            )
        return values[id(atom), axis]

    sums: list[tuple[Source, Symbols]] = []
    for step in fused.steps:
        equation, (first, *others), axis = step.equation, step.equation.invars, step.cut.result
        mode = equation.params.get("mode")
        if step.sinks:
            ids, terms = others if mode else (first, others[-1])
            bound = shape_of(first)[0] if mode is lax.GatherScatterMode.CLIP else None
            sums.append((Source(ids=ids, bound=bound), symbols_of(terms, 0)))
            continue
        shape = _of_one_edge(equation.outvars[0], axis)
        if equation.primitive.name == "gather":
            fills = mode is lax.GatherScatterMode.FILL_OR_DROP
            access = Access.or_zero if fills else Access.clamped
            results = [load(access, Source(Part(first, None), others[0]), shape)]
        else:
            operands = list(map(symbols_of, equation.invars, step.cut.operands))
            results = rules.evaluate(graph, equation, shape, operands)
        values.update(((id(x), axis), y) for x, y in zip(equation.outvars, results, strict=True))

    axes = {x: step.cut.result for step in fused.steps for x in step.equation.outvars}
    written = [Part(x, axes[x]) for x in fused.results]
    for x, axis in written:
        add_port(Access.written, Source(), graph.plain(values[id(x), axis]))
    for source, row in sums:
        add_port(Access.summed, source, graph.plain(row))
    stored = [nodes for port, nodes in zip(ports, columns, strict=True) if not port.is_read()]
    batches = simplified(graph, np.concatenate(stored))
    order = scheduled(ports, grouped(ports, columns, batches))
    sinks = [step for step in fused.steps if step.sinks]
    return Compiled(in_slots(ports, order, graph.size), fused.dtype, sources, written, sinks)


def _of_one_edge(atom: Atom, axis: int | None) -> Shape:
    return tuple(1 if each == axis else size for each, size in enumerate(shape_of(atom)))
