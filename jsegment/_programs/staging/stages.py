"""Puts a program's equations into calls. Effects and loops stay outside; bodies become calls."""

import contextlib
import functools
import weakref
from collections import defaultdict
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, new_jaxpr_eqn
from jax.extend.source_info_util import new_name_stack

from jsegment._dtypes import is_number
from jsegment._programs import primitives
from jsegment._programs.analysis.constants import Constants
from jsegment._programs.cost import Limits
from jsegment._programs.ir import jaxprs
from jsegment._programs.ir.atoms import Atom, variables
from jsegment._programs.ir.builder import Builder
from jsegment._programs.ir.keys import LARGEST_CONSTANT
from jsegment._programs.passes.bodies import has_indexing, with_bodies
from jsegment._programs.staging.call import primitive
from jsegment._programs.staging.residuals import Repeats, stays_outside

_SMALL_TABLE = 4096  # Elements. A larger one with few zeros is data, which a tape should not fold.
# So that a `jit` or a loop inside `fn` is compiled once. `None` is a body that stays as it is.
_staged_bodies: weakref.WeakKeyDictionary[Any, dict[Limits, Any]] = weakref.WeakKeyDictionary()


def run(program: Any, limits: Limits, *operands: object) -> list[Array]:
    """Evaluates a jaxpr, with its gathers and scatters inside calls."""
    jaxpr, constants = jaxprs.open_jaxpr(program), getattr(program, "consts", ())
    is_eager = bool(constants) and not isinstance(lax.iota(np.int32, 1), jax.core.Tracer)
    builder = Builder(cse=False)
    builder.aliases = {
        x: Literal(np.asarray(value), x.aval)
        for x, value in zip(jaxpr.constvars, constants, strict=True)
        if _is_table(value, is_eager)
    }
    try:
        with jaxprs.bits_of(jaxpr):
            staged = _staged(builder.run(jaxpr) if builder.aliases else jaxpr, limits)
            return jax.core.eval_jaxpr(staged, constants, *operands)
    finally:
        primitives.clear_caches()


def _is_table(value: Any, is_eager: bool) -> bool:
    """Whether it becomes part of the program, so that a tape can fold it, as the coefficients of a
    tensor product must. Outside `jit` data must not, since a change of it would compile again."""
    is_local = (
        isinstance(value, jax.Array)
        and not isinstance(value, jax.core.Tracer)
        and value.is_fully_addressable
        and len(value.devices()) == 1
    )
    if not (isinstance(value, np.ndarray) or (is_local and not is_eager)):
        return False
    if not (
        isinstance(value.dtype, np.dtype)
        and is_number(value.dtype)
        and 0 < value.size <= LARGEST_CONSTANT
    ):
        return False
    is_sparse = np.count_nonzero(np.asarray(value)) <= max(value.size / 2, 1)
    if is_eager:
        return bool(is_sparse and value.dtype.kind == "f" and value.size <= _SMALL_TABLE)
    return bool(is_sparse or value.size <= _SMALL_TABLE or value.dtype.kind in "iu")


def _staged(jaxpr: Jaxpr, limits: Limits) -> Jaxpr:
    """Each call has all that can be computed before the next equation that stays outside."""
    if not has_indexing(jaxpr.eqns):
        return jaxpr
    inside: dict[int, list[JaxprEqn]] = defaultdict(list)
    outside: dict[int, list[JaxprEqn]] = defaultdict(list)
    ready: dict[Atom, int] = {}
    constants = functools.cache(lambda: Constants(jaxpr.eqns))
    last_effect = 0
    for equation in jaxpr.eqns:
        stage = max((ready.get(x, 0) for x in variables(equation.invars)), default=0)
        if stays_outside(equation):
            stage = last_effect = max(stage, last_effect)
            trips = equation.params["length"] if equation.primitive is lax.scan_p else 1
            within = (
                limits._replace(trips=limits.trips * trips) if isinstance(trips, int) else limits
            )
            outside[stage].append(
                with_bodies(equation, constants(), functools.partial(_staged_body, within))
            )
            stage += 1
        else:
            inside[stage].append(equation)
        ready.update(dict.fromkeys(equation.outvars, stage))

    equations: list[JaxprEqn] = []
    read = set(variables(jaxpr.outvars))
    crossing = [x for stage, own in inside.items() if stage for x in jaxprs.free(own)]
    repeats = Repeats(jaxpr, crossing, limits) if crossing else None
    for stage in sorted({*inside, *outside}, reverse=True):
        read.update(jaxprs.free(outside[stage]))
        results = [x for equation in inside[stage] for x in equation.outvars if x in read]
        own = jaxprs.dce(inside[stage], results)
        again = repeats.making(jaxprs.free(own)) if repeats else []
        own = [*again, *own]
        read.update(jaxprs.free(own))
        calls = [_call(jaxpr, own, results, limits)] if again or has_indexing(own) else own
        equations = [*calls, *outside[stage], *equations]
    return jaxpr.replace(eqns=equations)


def _staged_body(limits: Limits, body: Jaxpr) -> Jaxpr:
    known = _staged_bodies.setdefault(body, {})
    if limits not in known:
        staged = _staged(body, limits)
        known[limits] = None if staged is body else staged
    return known[limits] or body


def _call(like: Jaxpr, equations: list[JaxprEqn], results: list[Atom], limits: Limits) -> JaxprEqn:
    operands = jaxprs.free(equations)
    params = {"program": jaxprs.program(like, operands, equations, results), "limits": limits}
    source = equations[0].source_info.replace(name_stack=new_name_stack())
    # Inside `shard_map`, an equation's context has its mesh.
    mesh = results[0].aval.sharding.mesh
    with jax.sharding.use_abstract_mesh(mesh) if mesh.manual_axes else contextlib.nullcontext():
        return new_jaxpr_eqn(operands, results, primitive, params, frozenset(), source)
