"""Picks the steps of a region that go on tapes. XLA keeps the others, such as learned products."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jsegment._programs import forms, policy
from jsegment._programs.constants import Constants
from jsegment._programs.edgewise import Step
from jsegment._programs.jaxprs import Atom, shape_of, size_of, terms_of
from jsegment._programs.tapes import rules

# XLA writes the results of these out, and is slow on their small axes.
_SLOW = ("concatenate", "dot_general", "pad", "reduce_sum", "stack", "transpose")
_COSTLY = (*rules.FUNCTIONS, "logistic")


class Fused(NamedTuple):
    """The steps of one tape. Some may be XLA's as well."""

    steps: list[Step]
    results: list[Var]  # The values that it writes, besides the totals of its sinks.
    dtype: np.dtype


def has_tape(steps: list[Step], constants: Constants) -> bool:
    """Whether there would be one, if all these steps ran together."""
    families = ([x for x in steps if x.family == each] for each in {x.family for x in steps})
    return any(_core(each, _able(each, constants), ()) for each in families)


def fuse(steps: list[Step], kept: Collection[Var], constants: Constants) -> list[Step | Fused]:
    """The same work, in an order in which it can run."""
    able = _able(steps, constants)
    core = _core(steps, able, kept)
    if not core:
        return list(steps)

    # XLA runs all that it can, then a tape does, and so on. A tape's level is odd.
    levels: dict[JaxprEqn, int] = {}
    makers = {x: step for step in steps for x in step.equation.outvars}
    for step in steps:
        level = max((levels[makers[x].equation] for x in step.lazy if x in makers), default=0)
        follows = step.equation in able and level % 2 and not _is_gather(step)
        on_tape = step.equation in core or follows
        levels[step.equation] = level if bool(level % 2) == on_tape else level + 1

    items: list[Step | Fused] = []
    wanted = set(kept)
    for level in range(max(levels.values()), -1, -1):
        own = [step for step in steps if levels[step.equation] == level]
        if level % 2 == 0:
            for step in reversed(own):
                if step.sinks or not wanted.isdisjoint(step.equation.outvars):
                    items.append(step)
                    wanted.update(step.lazy)
        elif own:
            written = [
                x for step in own for x in step.equation.outvars if x in wanted and not step.sinks
            ]
            members = _with_cheap_sources(own, steps, able, kept) if level == 1 else own
            if not policy.fits_tape(_effort(members, _readers(steps), kept)):
                return list(steps)
            items.append(Fused(members, written, _float_of(steps)))
            inside = {x for step in members for x in step.equation.outvars}
            wanted.update(x for step in members for x in step.lazy if x not in inside)
    return items[::-1]


def _results(steps: list[Step]) -> list[Atom]:
    return [x for step in steps for x in step.equation.outvars]


def _float_of(steps: list[Step]) -> np.dtype:
    sizes = Counter[np.dtype]()
    for x in _results(steps):
        sizes[x.aval.dtype] += size_of(x)
    return max(map(np.dtype, (np.float32, np.float64)), key=sizes.__getitem__)


def _able(steps: list[Step], constants: Constants) -> dict[JaxprEqn, Step]:
    """Those that a tape can take. In `shard_map`, all its results vary over the same axes."""
    varying = frozenset().union(*(x.aval.manual_axis_type.varying for x in _results(steps)))
    dtype = _float_of(steps)
    return {step.equation: step for step in steps if _is_able(step, dtype, varying, constants)}


def _is_gather(step: Step) -> bool:
    return step.equation.primitive.name == "gather"


def _width(step: Step, atom: Atom) -> int:
    return size_of(atom) // step.family.length


def _is_able(step: Step, dtype: np.dtype, varying: object, constants: Constants) -> bool:
    equation, name, length = step.equation, step.equation.primitive.name, step.family.length
    atoms: list[Atom] = [*equation.invars, *equation.outvars]
    axes = [*step.cut.operands, *[step.cut.result] * len(equation.outvars)]
    if any(
        axis is not None and shape_of(x)[axis] != length
        for x, axis in zip(atoms, axes, strict=True)
    ):
        return False
    if not all(map(size_of, atoms)):
        return False
    if any(x.aval.manual_axis_type.varying != varying for x in _results([step])):
        return False
    if name == "jsegment":
        spec = equation.params["spec"]
        rows = atoms[-2]
        return bool(step.sinks and not spec.batch_rank and rows.aval.dtype == spec.dtype == dtype)
    if name in ("gather", "scatter-add"):
        rows = atoms[2]
        found = forms.index_of(equation, rows)
        plain = found and (found.axis, found.span) == (0, 1) and found.table == shape_of(atoms[0])
        fills = equation.params["mode"] is lax.GatherScatterMode.FILL_OR_DROP and name == "gather"
        along = step.cut.operands[1] == 0 and rows.aval.dtype == dtype
        return bool(plain and along and not (fills and equation.params["fill_value"] != 0))
    if step.sinks or not rules.has_rule(equation, dtype):
        return False
    if name == "dot_general" and None in step.cut.operands:
        matrix = constants.of(atoms[side := step.cut.operands.index(None)])
        terms = terms_of(equation)
        longest = max(terms, size_of(atoms[side]) // terms)
        return matrix is not None and policy.is_sparse(int(np.count_nonzero(matrix)), longest)
    return True


def _readers(steps: list[Step]) -> dict[Var, list[Step]]:
    readers = defaultdict(list)
    for step in steps:
        for x in step.lazy:
            readers[x].append(step)
    return readers


def _core(steps: list[Step], able: dict[JaxprEqn, Step], kept: Collection[Var]) -> set[JaxprEqn]:
    """The equations that are joined by wide values, where a tape would beat XLA on them."""
    readers = _readers(steps)
    neighbours: dict[JaxprEqn, list[JaxprEqn]] = defaultdict(list)
    for equation, step in able.items():
        for x in (x for x in equation.outvars if policy.is_tape_row(_width(step, x))):
            for reader in (each.equation for each in readers[x] if each.equation in able):
                neighbours[equation].append(reader)
                neighbours[reader].append(equation)
    core, seen = set[JaxprEqn](), set[JaxprEqn]()
    for first in (x for x in neighbours if x not in seen):
        group = [first]
        seen.add(first)
        for equation in group:
            group += (fresh := [x for x in dict.fromkeys(neighbours[equation]) if x not in seen])
            seen.update(fresh)
        if policy.takes_tape(_effort([able[x] for x in group], readers, kept)):
            core.update(group)
    return core


def _effort(
    group: Sequence[Step], readers: dict[Var, list[Step]], kept: Collection[Var]
) -> policy.Effort:
    inside = {step.equation for step in group}
    made = {x for step in group for x in step.equation.outvars}
    ports: set[Atom] = set()
    slow = costly = operations = 0
    for step in group:
        equation, name = step.equation, step.equation.primitive.name
        widest = max(_width(step, x) for x in step.rows())
        rows = (x for x in step.rows() if isinstance(x, Var))
        if step.sinks or _is_gather(step):
            ports.update(rows)
        else:
            ports.update(x for x in rows if x not in made or x in kept)
            ports.update(
                x for x in equation.outvars if any(y.equation not in inside for y in readers[x])
            )
        slow += widest if name in _SLOW else 0
        costly += widest if name in _COSTLY else 0
        if name == "dot_general":
            operations += terms_of(equation) * _width(step, equation.outvars[0])
        elif name not in rules.MOVES:
            operations += widest
    moved = sum(_width(group[0], x) for x in ports)
    # Totals are cleared in float64, and then rounded.
    totals = (x for step in group if step.sinks for x in step.equation.outvars)
    moved += 2 * sum(_width(group[0], x) for x in totals)
    return policy.Effort(moved=moved, slow=slow, costly=costly, operations=operations)


def _with_cheap_sources(
    own: list[Step], steps: list[Step], able: dict[JaxprEqn, Step], kept: Collection[Var]
) -> list[Step]:
    """Narrow work before a tape joins it. XLA would pay for each of its many small equations.

    What XLA reads is left to XLA, lest the gradient of a max compare two roundings of one value.
    """
    members = {step.equation for step in own}
    wanted = {x for step in own for x in step.lazy}
    outside = {*kept, *(x for step in steps if step.equation not in able for x in step.lazy)}
    for step in reversed(steps):
        equation = step.equation
        cheap = equation in able and equation.primitive.name not in _COSTLY and not step.sinks
        if (
            cheap
            and not wanted.isdisjoint(equation.outvars)
            and outside.isdisjoint(equation.outvars)
        ):
            members.add(equation)
            wanted.update(step.lazy)
    return [step for step in steps if step.equation in members]
