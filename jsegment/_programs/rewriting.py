"""Rewrites a program that will not be differentiated again, for one platform.

Products move to the nodes, and kernels take what needs no wide rows. Then regions become loops.
Last, kernels take the scatters that are left.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn

from jsegment._backends import why_no_kernels
from jsegment._backends.choice import Platform
from jsegment._primitive.core import varying_alike
from jsegment._programs import jaxprs, pieces, regions, rules, spellings
from jsegment._programs.forms import Forms
from jsegment._programs.policy import Limits, Policy, choose_policy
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
    policy = choose_policy(limits, platform, memory, asked or why_no_kernels(platform))
    first = _Replacer(jaxprs.spliced(program, _Opener(policy)), policy, last=False)
    looped, found = regions.in_blocks(first.result, policy)
    last = _Replacer(looped, policy, last=True)
    return last.result, Account(policy, first.moved + last.moved, found, last.passed_over)


class _Opener(jaxprs.Merger):
    """Spells out JAX's own composite primitives, and those that are segment ops in disguise."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self._has_kernels = policy.on_cpu and not policy.no_kernels

    def append(self, equation: JaxprEqn) -> None:
        primitive, avals = equation.primitive, [x.aval for x in equation.invars]
        function: Any = self._has_kernels and spellings.spelled_out(equation)
        if function:
            function = functools.partial(_typed, function, _types(equation))
        elif primitive.is_high(*avals, **equation.params):
            function = functools.partial(primitive.to_lojax, **equation.params)
        else:
            super().append(equation)
            return
        with equation.ctx.manager:
            self.inline(jaxprs.traced(function, avals), equation.invars, equation)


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
        results, types = equation.outvars, _types(equation)
        with equation.ctx.manager:
            call = jaxprs.traced(
                lambda *x: _evaluated(jax.tree.unflatten(tree, x), types), [x.aval for x in atoms]
            )
        self.inline(call, atoms, equation)
        for x, new in zip(results, self.read(results), strict=True):
            known.readers[new] += known.readers[x]
        self.moved += [(equation, found.moved)] if found.moved else []


def _types(equation: JaxprEqn) -> tuple[Any, ...]:
    return tuple(x.aval for x in equation.outvars)


def _typed(function: Callable[..., Array], types: Sequence[Any], *operands: Array) -> list[Array]:
    return _as([function(*operands)], types)


def _as(arrays: Sequence[Array], types: Sequence[Any]) -> list[Array]:
    return [
        varying_alike([x.astype(aval.dtype).reshape(aval.shape)], aval.manual_axis_type.varying)[0]
        for x, aval in zip(arrays, types, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=1)
def _evaluated(trees: list[pieces.Node], types: tuple[Any, ...]) -> list[Array]:
    return _as(pieces.evaluate(trees), types)
