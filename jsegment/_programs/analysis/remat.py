"""Chooses which lazy values are kept for later, and which are rematerialized.

It is a minimum cut between the arithmetic that is repeated and the bytes that are held.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable

from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from jsegment._dtypes import is_inexact
from jsegment._programs import cost
from jsegment._programs.analysis.constants import Constants
from jsegment._programs.analysis.families import runs_along_ids
from jsegment._programs.analysis.waves import Tiled, Waves
from jsegment._programs.ir.atoms import dtype_of, size_of
from jsegment._programs.primitives import rule_of
from jsegment._programs.primitives.rule import Kind

_WANTED = "wanted"
_LOAD_FLOPS = 16  # To read an element again, which is often still in the cache.


def flops_of(tiled: Tiled, constants: Constants) -> float:
    equation, density = tiled.equation, 1.0
    if runs_along_ids(equation, tiled.tiling):
        return _LOAD_FLOPS * max(map(size_of, tiled.rows()))
    if rule_of(equation).kind is Kind.product and None in tiled.tiling.operands:
        mask = constants.mask(equation.invars[tiled.tiling.operands.index(None)])
        density = 1 if mask is None else float(mask.mean())
    return cost.flops_of(equation, density)


def compares_floats(equation: JaxprEqn) -> bool:
    operands = equation.invars
    return (
        equation.primitive is lax.eq_p
        and not any(isinstance(x, Literal) for x in operands)
        and is_inexact(dtype_of(operands[0]))
    )


def finds_ties(waves: Waves, tiled: Tiled) -> bool:
    """The gradient of a max compares it with its operand, whose rounding must not change."""
    return compares_floats(tiled.equation) and not all(waves.lazy[x].is_exact for x in tiled.lazy)


def worth_keeping(
    waves: Waves,
    wanted: Collection[Var],
    known: Collection[Var],
    repeating: Callable[[Tiled], float],
    machine: cost.Machine,
    before: float = math.inf,
) -> set[Var]:
    """What to keep, of the waves `before` this one, so that `wanted` is cheap to make.

    Args:
        known: Values that are kept in any case.
        repeating: What it costs to compute an equation again. That is 0 if nothing earlier does.
    """
    makers = waves.ancestors(wanted, known)
    network = _Network()
    for tiled in makers:
        can_keep = tiled.wave < before and not tiled.is_exact
        for value in tiled.equation.outvars:
            network.connect(
                tiled.equation, value, cost.holding(value, machine) if can_keep else math.inf
            )
        for value in tiled.lazy:
            network.connect(value, tiled.equation, math.inf)
    for value in wanted:
        network.connect(value, _WANTED, math.inf)
    for tiled in makers:
        if tiled.wave < before:
            network.push(tiled.equation, repeating(tiled))
    earlier = {
        x
        for tiled in makers
        if tiled.equation in network.cut_off and not tiled.is_exact
        for x in tiled.equation.outvars
    }
    later = waves.ancestors(wanted, {*known, *earlier})
    return earlier.intersection([*wanted, *(x for tiled in later for x in tiled.lazy)]) - {*known}


class _Network:
    """A maximum flow into `_WANTED`, by shortest augmenting paths."""

    def __init__(self) -> None:
        self._room: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)
        self.cut_off: set[Hashable] = set()  # The sources' side of the minimum cut.

    def connect(self, start: Hashable, end: Hashable, room: float) -> None:
        self._room[start][end], self._room[end][start] = room, 0

    def push(self, source: Hashable, supply: float) -> None:
        while supply and (path := self._path(source)):
            flow = min(supply, *(self._room[a][b] for a, b in path))
            supply -= flow
            for a, b in path:
                self._room[a][b] -= flow
                self._room[b][a] += flow

    def _path(self, source: Hashable) -> list[tuple[Hashable, Hashable]]:
        reached, queue = {source: source}, deque([source])
        while queue and _WANTED not in reached:
            start = queue.popleft()
            for end, room in self._room[start].items():
                if room and end not in reached and end not in self.cut_off:
                    reached[end] = start
                    queue.append(end)
        if _WANTED not in reached:
            self.cut_off.update(reached)
            return []
        path: list[tuple[Hashable, Hashable]] = [(reached[_WANTED], _WANTED)]
        while (end := path[-1][0]) is not source:
            path.append((reached[end], end))
        return path
