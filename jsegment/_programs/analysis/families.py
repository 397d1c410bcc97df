"""Finds the axes that have a row for each edge, or for each node.

Axes that some equation tiles together form a *class*. A *family* is a class along which the ids of
a gather or a scatter run, or into which they point.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn

from jsegment._backends.choice import SHORT
from jsegment._programs import cost
from jsegment._programs.analysis.constants import Constants
from jsegment._programs.ir.atoms import Atom, is_static, shape_of
from jsegment._programs.primitives import indexing_of, rule_of, tilings_of
from jsegment._programs.primitives.rule import Kind, Tiling

Axis = tuple[int, int]  # The `id` of an atom, and one of its axes.
_FEWEST_TAPE_ROWS = 8  # Fewer would leave most of the lanes idle.


class Family(NamedTuple):
    name: Axis
    length: int  # Blocks divide this. Each axis of the family is a multiple of it.
    edges: int  # More than its length, where the ids have several axes.
    # An equation with axes in two families runs along the first by this. So a gather by constant
    # indices within the rows of another family only rearranges them.
    rank: tuple[bool, int]
    has_blocks: bool  # Otherwise these are nodes, which only a tape takes as rows.


class Classes:
    def __init__(self, equations: Sequence[JaxprEqn]) -> None:
        self._parents: dict[Axis, Axis] = {}
        self._lengths: dict[Axis, int] = {}
        merging = []
        for equation in equations:
            for tiling in tilings_of(equation):
                axes = list(tiling.axes(equation))
                if len({shape_of(x)[axis] for x, axis in axes}) > 1:
                    merging.append(sorted(axes, key=lambda pair: shape_of(pair[0])[pair[1]]))
                else:
                    self._join(axes)
            if equation.primitive is lax.optimization_barrier_p and is_static(equation.invars):
                for pair in zip(equation.invars, equation.outvars, strict=True):
                    for axis in range(len(shape_of(pair[0]))):
                        self._join([(x, axis) for x in pair])
        # Rows may be reshaped together with some of their columns. Edges are not cut into groups.
        indexed = {
            self.of(*axis) for each in equations for axis in (*id_axes(each), *table_axes(each))
        }
        for few, many in merging:
            if shape_of(few[0])[few[1]] > SHORT and self.of(*many) not in indexed:
                is_indexed = self.of(*few) in indexed
                self._join([few, many])
                indexed.update([self.of(*few)] if is_indexed else [])

    def of(self, atom: Atom, axis: int) -> Axis:
        own = id(atom), axis
        while (parent := self._parents.get(own, own)) != own:
            self._parents[own], own = self._parents.get(parent, parent), parent
        return own

    def along(self, equation: JaxprEqn, tiling: Tiling) -> Axis | None:
        """The class of all the axes of a tiling, if they have one."""
        names = {self.of(*axis) for axis in tiling.axes(equation)}
        return names.pop() if len(names) == 1 else None

    def length(self, name: Axis) -> int:
        return self._lengths.get(name, 0)

    def _join(self, axes: list[tuple[Atom, int]]) -> None:
        first = self.of(*axes[0])
        for atom, axis in axes:
            name = self.of(atom, axis)
            lengths = self.length(first), self.length(name), shape_of(atom)[axis]
            self._parents[name], self._lengths[first] = first, math.gcd(*lengths)


def runs_along_ids(equation: JaxprEqn, tiling: Tiling) -> bool:
    """Whether a gather or a scatter takes some of its ids at a time, and all of its table."""
    rule = rule_of(equation)
    has_table = rule.indices is not None
    return rule.kind in (Kind.gather, Kind.scatter) and not (
        has_table and tiling.operands[0] is not None
    )


def id_axes(equation: JaxprEqn) -> Iterator[tuple[Atom, int]]:
    tilings = (x for x in tilings_of(equation) if runs_along_ids(equation, x))
    return (next(tiling.axes(equation)) for tiling in tilings)


def table_axes(equation: JaxprEqn) -> Iterator[tuple[Atom, int]]:
    if indexing := indexing_of(equation):
        table = indexing.table if indexing.op is None else equation.outvars[0]
        yield from ((table, axis) for axis in indexing.of_table.rows)


def find_families(
    equations: Sequence[JaxprEqn], classes: Classes, constants: Constants, machine: cost.Machine
) -> dict[Axis, Family]:
    counts: dict[Axis, int] = {}
    ranks: dict[Axis, tuple[bool, int]] = {}
    nodes, listed = set[Axis](), set[Axis]()
    for equation in equations:
        axes = list(id_axes(equation))
        if not axes:
            continue
        count = math.prod(shape_of(x)[axis] for x, axis in axes)
        rank = not constants.has(axes[0][0]), count
        own, tables = ({classes.of(*x) for x in each} for each in (axes, table_axes(equation)))
        counts |= {name: max(counts.get(name, 0), count) for name in own}
        ranks |= {name: max(ranks.get(name, rank), rank) for name in own | tables}
        if (indexing := indexing_of(equation)) and cost.repeats_rows(indexing):
            nodes, listed = nodes | tables, listed | (tables & own)

    # Nodes may be gathered from their kinds and summed into graphs, and yet are no edges, unless
    # each has a list of its neighbours.
    edges = counts.keys() - (nodes - listed)
    families = {}
    for name, rank in ranks.items():
        length = classes.length(name)
        has_blocks = name in edges and length > (1 if machine.block_size else SHORT)
        is_long = length > SHORT or (length >= _FEWEST_TAPE_ROWS and (rank[0] or rank[1] > SHORT))
        if has_blocks or (machine.has_tapes and is_long):
            families[name] = Family(name, length, counts.get(name, length), rank, has_blocks)
    return families
