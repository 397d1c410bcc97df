"""Finds the values that have a row for each edge, and when each can be computed.

Axes that some equation cuts together form a *family*. The edges are a family that runs along the
ids of a gather or a scatter. A value is *lazy* if it is wide and can be made a block of edges at a
time, or if it is made from such a value. Work comes in *waves*: XLA runs all that it can, then
loops make whatever is waited for, and so on. In `softmax(f(x[s])) * x[s]`, `f` is of wave 0, and
the product of wave 1, since the softmax needs every score.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jsegment._programs import axes
from jsegment._programs.axes import Cut
from jsegment._programs.jaxprs import Atom, bytes_of, is_static, shape_of, size_of, variables
from jsegment._programs.policy import Widths, repeats_rows

Axis = tuple[int, int]  # The `id` of an atom, and one of its axes.
# These give the same bits however often they are computed.
_EXACT = frozenset(
    [
        "broadcast_in_dim",
        "concatenate",
        "gather",
        "pvary",
        "reshape",
        "slice",
        "split",
        "squeeze",
        "transpose",
    ]
)


class Family(NamedTuple):
    name: Hashable
    length: int  # Blocks divide this. Each axis of the family is a multiple of it.
    edges: int  # More than its length, where the ids have several axes.


class Part(NamedTuple):
    """An array that a loop reads or writes: a block of it along an axis, or all of it."""

    atom: Atom
    axis: int | None


class Step(NamedTuple):
    """An equation that can run in a loop over blocks."""

    equation: JaxprEqn
    cut: Cut
    family: Family
    wave: int
    lazy: tuple[Var, ...]  # The operands that it can take block by block.
    copies: bool  # Whether it only copies from what is not lazy.

    @property
    def sinks(self) -> bool:
        return self.cut.result is None

    def rows(self) -> list[Atom]:
        """Its operands and results that have a row for each edge."""
        pairs = zip(self.equation.invars, self.cut.operands, strict=True)
        operands = [x for x, axis in pairs if axis is not None]
        return operands if self.sinks else [*operands, *self.equation.outvars]


class Families:
    def __init__(self, equations: list[JaxprEqn], short: int) -> None:
        self._parents: dict[Axis, Axis] = {}
        self._sizes: dict[Axis, int] = {}
        self.cuts = {equation: axes.cuts(equation) for equation in equations}
        for equation, cuts in self.cuts.items():
            for cut in cuts:
                self._join(list(_axes(equation, cut)))
            if equation.primitive is lax.optimization_barrier_p and is_static(equation.invars):
                for pair in zip(equation.invars, equation.outvars, strict=True):
                    for axis in range(len(shape_of(pair[0]))):
                        self._join([(x, axis) for x in pair])
        self._edges = self._of_edges(short)

    def of(self, atom: Atom, axis: int) -> Family | None:
        return self._edges.get(self._root((id(atom), axis)))

    def _root(self, axis: Axis) -> Axis:
        while (parent := self._parents.get(axis, axis)) != axis:
            self._parents[axis], axis = self._parents.get(parent, parent), parent
        return axis

    def _join(self, members: list[tuple[Atom, int]]) -> None:
        first = self._root((id(members[0][0]), members[0][1]))
        for atom, axis in members:
            root = self._root((id(atom), axis))
            sizes = self._sizes.get(first, 0), self._sizes.get(root, 0), shape_of(atom)[axis]
            self._parents[root], self._sizes[first] = first, math.gcd(*sizes)

    def _of_edges(self, short: int) -> dict[Axis, Family]:
        counts: dict[Axis, int] = defaultdict(int)
        nodes, listed = set[Axis](), set[Axis]()
        for equation, cuts in self.cuts.items():
            for cut in axes.edge_axes(equation, cuts):
                ids = axes.ids_of(equation)
                root = self._root((id(equation.invars[ids]), cut.operands[ids] or 0))
                count = axes.edge_count(equation)
                counts[root] = max(counts[root], count)
                for table, axis in axes.indexed(equation):
                    if repeats_rows(count, shape_of(table)[axis]):
                        own = self._root((id(table), axis))
                        (listed if own == root else nodes).add(own)
        # Nodes may be gathered from their kinds and summed into graphs, and yet are no edges,
        # unless each has a list of its neighbours.
        nodes -= listed
        chosen = (root for root in counts if root not in nodes and self._sizes[root] > short)
        return {root: Family(root, self._sizes[root], counts[root]) for root in chosen}


def _axes(equation: JaxprEqn, cut: Cut) -> Iterator[tuple[Atom, int]]:
    places = (*cut.operands, *[cut.result] * len(equation.outvars))
    pairs = zip((*equation.invars, *equation.outvars), places, strict=True)
    return ((atom, axis) for atom, axis in pairs if axis is not None)


class Edgewise:
    def __init__(self, jaxpr: Jaxpr, widths: Widths) -> None:
        self._narrow = widths.narrow
        self.families = Families(jaxpr.eqns, widths.short)
        self.steps: dict[JaxprEqn, Step] = {}
        self.lazy: dict[Var, Step] = {}  # What makes each lazy value.
        self.waves: dict[JaxprEqn, int] = {}  # Of the other equations, which run before its loops.
        self.whole: dict[Var, JaxprEqn | None] = {}  # Lazy values, and who reads all their rows.
        self._ready: dict[Var, int] = {}
        for equation in jaxpr.eqns:
            self._add(equation)
        self.whole |= {x: None for x in variables(jaxpr.outvars) if x in self.lazy}

    def is_wide(self, atom: Atom, family: Family) -> bool:
        return bytes_of(atom) > self._narrow * family.edges

    def _add(self, equation: JaxprEqn) -> None:
        options = filter(None, (self._step(equation, x) for x in self.families.cuts[equation]))
        step = max(
            options, key=lambda x: (sum(map(size_of, x.lazy)), x.family.length), default=None
        )
        for x in self._read_whole(equation, step and step.cut):
            if x in self.lazy:
                self.whole.setdefault(x, equation)
        if step is None:
            wave = max((self._ready.get(x, 0) for x in variables(equation.invars)), default=0)
            self.waves[equation] = wave
        else:
            self.steps[equation], wave = step, step.wave + 1
            self.lazy.update(dict.fromkeys([] if step.sinks else equation.outvars, step))
        self._ready.update(dict.fromkeys(equation.outvars, wave))

    def _takes_lazily(self, atom: Atom, axis: int | None) -> bool:
        return isinstance(atom, Var) and atom in self.lazy and self.lazy[atom].cut.result == axis

    def _read_whole(self, equation: JaxprEqn, cut: Cut | None) -> list[Var]:
        pairs = zip(
            equation.invars, cut.operands if cut else [None] * len(equation.invars), strict=True
        )
        return variables(x for x, axis in pairs if not self._takes_lazily(x, axis))

    def _step(self, equation: JaxprEqn, cut: Cut) -> Step | None:
        members = list(_axes(equation, cut))
        family = self.families.of(*members[0])
        if family is None:
            return None
        pairs = zip(equation.invars, cut.operands, strict=True)
        lazy = tuple(variables(x for x, axis in pairs if self._takes_lazily(x, axis)))
        wide = any(self.is_wide(x, family) for x, _ in members)
        # A sum of narrow rows is left whole, for a kernel.
        if not (lazy and wide if cut.result is None else lazy or wide):
            return None
        waits = (self._ready.get(x, 0) for x in self._read_whole(equation, cut))
        wave = max([0, *waits, *(self.lazy[x].wave for x in lazy)])
        copies = equation.primitive.name in _EXACT and all(self.lazy[x].copies for x in lazy)
        return Step(equation=equation, cut=cut, family=family, wave=wave, lazy=lazy, copies=copies)
