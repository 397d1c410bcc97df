"""Rewrites a program that will not be differentiated again, for one platform.

Products move to the nodes, and kernels take what needs no wide rows. Then regions become loops.
Last, kernels take the scatters that are left.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn

from jsegment._backends import choice, why_no_kernels
from jsegment._backends.choice import Limits, Platform, Policy
from jsegment._primitive.core import varying_alike
from jsegment._programs import jaxprs, pieces, regions, rules
from jsegment._programs.forms import Forms
from jsegment._programs.jaxprs import Atom
from jsegment._programs.regions import Region
from jsegment._programs.rules import PassedOver, Replacement
from jsegment._programs.sums import Scope


class Account(NamedTuple):
    """What was done, for `explain`."""

    policy: Policy
    moved: list[tuple[JaxprEqn, str]]
    regions: list[Region]
    passed_over: list[tuple[JaxprEqn, PassedOver]]


def rewritten(
    program: Jaxpr, limits: Limits, platform: Platform, memory: int | None
) -> tuple[Jaxpr, Account]:
    asked = "implementation='xla' asks for it" if limits.implementation == "xla" else None
    policy = choice.policy(limits, platform, memory, asked or why_no_kernels(platform))
    first = _Replacer(jaxprs.spliced(program, jaxprs.Merger()), policy, last=False)
    looped, found = regions.in_blocks(first.result, policy)
    last = _Replacer(looped, policy, last=True)
    return last.result, Account(policy, first.moved + last.moved, found, last.passed_over)


class _Replacer(jaxprs.Merger):
    """Applies the rules to each equation in turn. They see what has replaced the earlier ones."""

    def __init__(self, jaxpr: Jaxpr, policy: Policy, last: bool) -> None:
        super().__init__()
        self._scope = Scope(Forms(jaxpr), policy, last)
        self.moved: list[tuple[JaxprEqn, str]] = []
        self.passed_over: list[tuple[JaxprEqn, PassedOver]] = []
        for equation in jaxpr.eqns:
            self._replace(equation.replace(invars=self.read(equation.invars)))
        self.result = self.finish(jaxpr)

    def append(self, equation: JaxprEqn) -> None:
        super().append(equation)
        self._scope.known.learn(equation)

    def _replace(self, equation: JaxprEqn) -> None:
        known = self._scope.known
        known.context = equation.ctx
        found = rules.replacement(self._scope, equation)
        if not isinstance(found, Replacement):
            self.passed_over += [(equation, found)] if found else []
            self.append(equation)
            return
        atoms, tree = jax.tree.flatten(found.results)
        results: Sequence[Atom] = equation.outvars
        types = tuple((x.aval.dtype, x.aval.manual_axis_type.varying) for x in results)
        with equation.ctx.manager:
            call = jaxprs.traced(
                lambda *x: _evaluated(jax.tree.unflatten(tree, x), types), [x.aval for x in atoms]
            )
        self.inline(call, atoms, equation)
        for x, new in zip(results, self.read(results), strict=True):
            known.readers[new] += known.readers[x]
        self.moved += [(equation, found.moved)] if found.moved else []


@functools.partial(jax.jit, static_argnums=1)
def _evaluated(
    trees: list[pieces.Node], types: tuple[tuple[np.dtype, frozenset[str]], ...]
) -> list[Array]:
    pairs = zip(pieces.evaluate(trees), types, strict=True)
    return [varying_alike([x.astype(dtype)], varying)[0] for x, (dtype, varying) in pairs]
