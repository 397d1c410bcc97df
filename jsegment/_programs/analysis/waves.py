"""Finds the values that can be made a few rows at a time, and when each can be computed.

Such a value is *lazy*. Work comes in *waves*: XLA runs all that it can, then regions make whatever
is waited for, and so on. In `softmax(f(x[s])) * x[s]`, `f` is of wave 0, and the product of wave 2,
since the softmax needs every score for its max and then for its sum.
"""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jsegment._backends.choice import SHORT
from jsegment._dtypes import is_inexact
from jsegment._programs.analysis.families import Axis, Classes, Family, runs_along_ids
from jsegment._programs.ir.atoms import Atom, atoms_of, dtype_of, size_of, variables
from jsegment._programs.primitives import indexing_of, rule_of, tilings_of
from jsegment._programs.primitives.rule import Kind, Tiling


class Tiled(NamedTuple):
    """An equation that can run in a region."""

    equation: JaxprEqn
    tiling: Tiling
    family: Family
    lazy: tuple[Var, ...]  # The operands that it can take a few rows at a time.
    wave: int = 0
    is_exact: bool = False  # Whether it and all before it only copy, or work on integers.

    @property
    def sinks(self) -> bool:
        return self.tiling.result is None

    def rows(self) -> list[Atom]:
        """Its operands and results that have the family's rows."""
        return [atom for atom, _ in self.tiling.axes(self.equation)]

    def shared(self) -> list[Var]:
        """The operands that every row reads all of."""
        pairs = zip(self.equation.invars, self.tiling.operands, strict=True)
        is_indexed = runs_along_ids(self.equation, self.tiling)
        return [] if is_indexed else variables(x for x, axis in pairs if axis is None)


class Waves:
    def __init__(
        self,
        jaxpr: Jaxpr,
        classes: Classes,
        families: dict[Axis, Family],
        joins: Callable[[Tiled], bool],
    ) -> None:
        """`joins` says whether an equation that could be in a region should be."""
        self.tiled: dict[JaxprEqn, Tiled] = {}
        self.lazy: dict[Var, Tiled] = {}  # What makes each lazy value.
        self.others: dict[JaxprEqn, int] = {}  # Their waves. They run before its regions.
        self.whole: dict[Var, JaxprEqn | None] = {}  # Lazy values, and who reads all their rows.
        self._ready: dict[Var, int] = {}
        for equation in jaxpr.eqns:
            options = [
                Tiled(equation, tiling, family, self._lazy_operands(equation, tiling))
                for tiling in tilings_of(equation)
                if (family := families.get(classes.along(equation, tiling)))  # type: ignore[arg-type]
            ]
            best = max(options, key=_preference, default=None)
            self._add(equation, best if best and joins(best) else None)
        self.whole |= {x: None for x in variables(jaxpr.outvars) if x in self.lazy}

    def ancestors(self, values: Iterable[Var], known: Collection[Var] = ()) -> list[Tiled]:
        """What makes these lazy values, short of those that are known."""
        makers, pending = {}, list(values)
        while pending:
            value = pending.pop()
            if value not in known and (tiled := self.lazy[value]).equation not in makers:
                makers[tiled.equation] = tiled
                pending += tiled.lazy
        return list(makers.values())

    def _takes_lazily(self, atom: Atom, axis: int | None) -> bool:
        return isinstance(atom, Var) and atom in self.lazy and self.lazy[atom].tiling.result == axis

    def _lazy_operands(self, equation: JaxprEqn, tiling: Tiling) -> tuple[Var, ...]:
        pairs = zip(equation.invars, tiling.operands, strict=True)
        return tuple(variables(x for x, axis in pairs if self._takes_lazily(x, axis)))

    def _add(self, equation: JaxprEqn, tiled: Tiled | None) -> None:
        axes = tiled.tiling.operands if tiled else [None] * len(equation.invars)
        pairs = zip(equation.invars, axes, strict=True)
        read_whole = variables(x for x, axis in pairs if not self._takes_lazily(x, axis))
        for x in filter(self.lazy.__contains__, read_whole):
            self.whole.setdefault(x, equation)
        wave = max((self._ready.get(x, 0) for x in read_whole), default=0)
        if tiled is None:
            self.others[equation] = wave
        else:
            before = [self.lazy[x] for x in tiled.lazy]
            is_exact = _is_exact(equation) and all(x.is_exact for x in before)
            tiled = tiled._replace(wave=max([wave, *(x.wave for x in before)]), is_exact=is_exact)
            self.tiled[equation], wave = tiled, tiled.wave + 1
            self.lazy.update(dict.fromkeys([] if tiled.sinks else equation.outvars, tiled))
        self._ready.update(dict.fromkeys(equation.outvars, wave))


def _preference(tiled: Tiled) -> tuple[object, ...]:
    family = tiled.family
    return family.rank, family.length > SHORT, sum(map(size_of, tiled.lazy)), family.length


def _is_exact(equation: JaxprEqn) -> bool:
    kind, indexing = rule_of(equation).kind, indexing_of(equation)
    if kind in (Kind.move, Kind.gather) or (indexing and indexing.op is None):
        return True
    return kind is Kind.elementwise and not any(is_inexact(dtype_of(x)) for x in atoms_of(equation))
