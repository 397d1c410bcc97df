"""Chooses which lazy values are kept for later, and which are computed again.

It is a minimum cut between the arithmetic that is repeated and the bytes that are held.
"""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable

from jax.extend.core import Literal, Var

from jsegment._dtypes import is_inexact
from jsegment._programs.edgewise import Edgewise, Step
from jsegment._programs.jaxprs import bytes_of, size_of, terms_of

# In flops of a matrix product, for each element that is written.
_COPY, _ARITHMETIC = 4, 16
_WANTED = "wanted"


def ancestors(found: Edgewise, values: Iterable[Var], known: Collection[Var] = ()) -> list[Step]:
    """The steps that make these lazy values, short of those that are known."""
    steps, pending = {}, list(values)
    while pending:
        value = pending.pop()
        if value not in known and (step := found.lazy[value]).equation not in steps:
            steps[step.equation] = step
            pending += step.lazy
    return list(steps.values())


def worth_keeping(
    found: Edgewise,
    wanted: Collection[Var],
    known: Collection[Var],
    repeated: Collection[object],
    price: int,
    before: float = math.inf,
) -> set[Var]:
    """What to keep, of the waves `before` this one, so that `wanted` is cheap to make.

    Args:
        known: Values that are kept in any case.
        repeated: The equations that are computed in any case, so that it is waste to do so again.
        price: The flops that it is worth to save a byte.
    """
    steps = ancestors(found, wanted, known)
    network = _Network()
    for step in steps:
        for value in step.equation.outvars:
            cost = price * bytes_of(value) if step.wave < before else math.inf
            network.connect(step.equation, value, cost)
        for value in step.lazy:
            network.connect(value, step.equation, math.inf)
    for value in wanted:
        network.connect(value, _WANTED, math.inf)
    for step in steps:
        if step.wave < before and _finds_ties(found, step):
            network.push(step.equation, math.inf)
        elif step.wave < before and step.equation in repeated:
            network.push(step.equation, _flops(step))
    earlier = {
        x for step in steps if step.equation in network.cut_off for x in step.equation.outvars
    }
    later = ancestors(found, wanted, {*known, *earlier})
    return earlier.intersection([*wanted, *(x for step in later for x in step.lazy)]) - {*known}


def _flops(step: Step) -> int:
    equation = step.equation
    flops = max(map(size_of, step.rows())) * (_COPY if step.copies else _ARITHMETIC)
    if equation.primitive.name == "dot_general":
        flops += 2 * terms_of(equation) * size_of(equation.outvars[0])
    return flops


def _finds_ties(found: Edgewise, step: Step) -> bool:
    """The gradient of a max compares it with its operand, whose rounding must not change."""
    operands = step.equation.invars
    return (
        step.equation.primitive.name == "eq"
        and not any(isinstance(x, Literal) for x in operands)
        and is_inexact(operands[0].aval.dtype)  # type: ignore[attr-defined]
        and not all(found.lazy[x].copies for x in step.lazy)
    )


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
