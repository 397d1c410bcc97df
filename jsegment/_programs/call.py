"""A call of a pure program, which is rewritten once it is differentiated and has a platform.

A rewrite that is right for values need not be right for their derivatives. So the derivatives,
transposes and batches of a call are calls again, of programs that JAX derived from the given one.
Effects stay outside of calls, and so do loops, whose bodies become calls.
"""

import contextlib
import functools
import itertools
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, TypeVar

import jax
from jax import Array
from jax.experimental import checkify
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    jaxprs_in_params,
    new_jaxpr_eqn,
    primitives,
)
from jax.extend.source_info_util import new_name_stack
from jax.interpreters import ad, batching, mlir, partial_eval

from jsegment._primitive.lowering import memory_of, platform_of
from jsegment._programs import jaxprs, residuals, spellings
from jsegment._programs.jaxprs import Atom, evaluate, stays_outside, variables
from jsegment._programs.policy import Limits, is_table_of_constants
from jsegment._programs.rewriting import rewritten

T = TypeVar("T")
_INDEXING = frozenset(
    {"gather", *jaxprs.SCATTER_PRIMITIVES, *jaxprs.OWN_PRIMITIVES, *spellings.PRIMITIVES}
)


class _Call(Primitive):
    def bind(self, *operands: Any, **params: Any) -> Any:
        if not params["limits"].wants_blocks and _has_automatic_checks(sys._getframe(1)):
            raise TypeError(
                "checkify's automatic checks cannot see into accelerate, and would pass whatever "
                "happened there. Write accelerate(checkify(fn, errors)), or use only user_checks."
            )
        return super().bind(*operands, **params)


def _has_automatic_checks(caller: FrameType) -> bool:
    """checkify binds a primitive that it does not know, and has no public way to add a rule."""
    if caller.f_code.co_name != "default_checkify_rule" or caller.f_back is None:
        return False
    return not caller.f_back.f_locals["enabled_errors"] <= checkify.user_checks


primitive = _Call("jsegment_call")
primitive.multiple_results = True
_PLAIN_CALL = getattr(primitives, "eval_jaxpr_p", None) or primitives.closed_call_p
# The parameters that hold bodies. Those of the custom rules are only the values.
BODIES = {name: (key,) for name, key in jaxprs.DIFFERENTIATED_GROUPS.items()} | {
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "shard_map": ("jaxpr",),
    "custom_linear_solve": ("jaxprs",),
}
# So that a `jit` or a loop inside `fn` is compiled once. `None` is a body that stays as it is.
_staged_bodies: weakref.WeakKeyDictionary[Any, dict[Limits, Any]] = weakref.WeakKeyDictionary()


def run(program: Any, limits: Limits, *operands: object) -> list[Array]:
    """Evaluates a jaxpr, with its gathers and scatters inside calls."""
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    tables = {
        x: Literal(value, x.aval)
        for x, value in zip(jaxpr.constvars, constants, strict=True)
        if is_table_of_constants(value)
    }
    if tables:
        splicer = jaxprs.Splicer({})
        splicer.aliases |= tables
        jaxpr = jaxprs.spliced(jaxpr, splicer)
    with jaxprs.bits_of(jaxpr):
        return jax.core.eval_jaxpr(_staged(jaxpr, limits), constants, *operands)


def _staged(jaxpr: Jaxpr, limits: Limits) -> Jaxpr:
    """Each call has all that can be computed before the next equation that stays outside."""
    if not _indexes(jaxpr.eqns):
        return jaxpr
    inside: dict[int, list[JaxprEqn]] = defaultdict(list)
    outside: dict[int, list[JaxprEqn]] = defaultdict(list)
    ready: dict[Atom, int] = {}
    last_effect = 0
    for equation in jaxpr.eqns:
        stage = max((ready.get(x, 0) for x in variables(equation.invars)), default=0)
        if stays_outside(equation):
            stage = last_effect = max(stage, last_effect)
            outside[stage].append(_entered(equation, limits))
            stage += 1
        else:
            inside[stage].append(equation)
        ready.update(dict.fromkeys(equation.outvars, stage))

    equations: list[JaxprEqn] = []
    read = set(variables(jaxpr.outvars))
    crossing = [x for stage, own in inside.items() if stage for x in jaxprs.free(own)]
    repeats = residuals.Repeats(jaxpr, crossing, limits) if crossing else None
    for stage in sorted({*inside, *outside}, reverse=True):
        read.update(jaxprs.free(outside[stage]))
        results = [x for each in inside[stage] for x in each.outvars if x in read]
        own = jaxprs.needed(inside[stage], results)
        again = repeats.making(jaxprs.free(own)) if repeats else []
        own = [*again, *own]
        read.update(jaxprs.free(own))
        calls = [_equation(jaxpr, own, results, limits)] if again or _indexes(own) else own
        equations = [*calls, *outside[stage], *equations]
    return jaxpr.replace(eqns=equations)


def _equation(
    like: Jaxpr, equations: list[JaxprEqn], results: list[Atom], limits: Limits
) -> JaxprEqn:
    operands = jaxprs.free(equations)
    params = {"program": jaxprs.program(like, operands, equations, results), "limits": limits}
    source = equations[0].source_info.replace(name_stack=new_name_stack())
    # Inside `shard_map`, an equation's context has its mesh.
    mesh = results[0].aval.sharding.mesh
    with jax.sharding.use_abstract_mesh(mesh) if mesh.manual_axes else contextlib.nullcontext():
        return new_jaxpr_eqn(operands, results, primitive, params, frozenset(), source)


def _indexes(equations: Sequence[JaxprEqn]) -> bool:
    """Whether there is a gather or a scatter that is not in a call yet."""
    return any(
        each.primitive.name in _INDEXING
        or any(_indexes(x.eqns) for x in jaxprs_in_params(each.params))
        for each in equations
        if each.primitive is not primitive
    )


def _entered(equation: JaxprEqn, limits: Limits) -> JaxprEqn:
    def enter(body: Any) -> Any:
        if not isinstance(body, Jaxpr | ClosedJaxpr):
            return body and getattr(body, "_make", tuple)(map(enter, body))
        known = _staged_bodies.setdefault(body, {})
        if limits not in known:
            inner: Any = getattr(body, "jaxpr", body)
            new = _staged(inner, limits)
            known[limits] = (
                None if new is inner else new if inner is body else body.replace(jaxpr=new)
            )
        return known[limits] or body

    bodies = {key: enter(equation.params[key]) for key in BODIES.get(equation.primitive.name, ())}
    return equation.replace(params=equation.params | bodies)


def _with(values: Sequence[Any], places: Sequence[int], others: Sequence[Any]) -> list[Any]:
    changed = dict(zip(places, others, strict=True))
    return [changed.get(place, value) for place, value in enumerate(values)]


def _at(values: Sequence[T], places: Sequence[int]) -> list[T]:
    return [values[place] for place in places]


def _derived(
    program: Jaxpr, function: Callable[..., Sequence[Array]], like: Sequence[object]
) -> ClosedJaxpr:
    with jaxprs.bits_of(program):
        return jaxprs.traced(function, like)


class _Keyed:
    """Eager code traces its function at each call, and must not compile it each time."""

    def __init__(self, program: Jaxpr) -> None:
        self.program = jaxprs.spliced(program, jaxprs.Merger())
        self._key = jaxprs.key_of(self.program)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Keyed) and self._key == other._key


@functools.partial(jax.jit, static_argnums=(0, 1))
def _accelerated(keyed: _Keyed, limits: Limits, *operands: Array) -> list[Array]:
    return primitive.bind(*operands, program=keyed.program, limits=limits)


@primitive.def_impl
def _run(*operands: Array, program: Jaxpr, limits: Limits) -> list[Array]:
    with jax.disable_jit(False), jaxprs.bits_of(program):
        return _accelerated(_Keyed(program), limits, *operands)


@primitive.def_abstract_eval
def _result_types(*_: object, program: Jaxpr, limits: Limits) -> list[Any]:
    return [x.aval for x in program.outvars]


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, program: Jaxpr, limits: Limits
) -> tuple[list[Array], list[Any]]:
    moved = [place for place, x in enumerate(tangents) if not isinstance(x, ad.Zero)]
    inputs: list[Atom] = program.invars

    def linearized(*arrays: Array) -> list[Array]:
        own, directions = arrays[: len(primals)], arrays[len(primals) :]
        results, linear = jax.linearize(
            lambda *x: evaluate(program, *_with(own, moved, x)), *_at(own, moved)
        )
        return [*results, *linear(*directions)]

    avals = [x.aval for x in inputs]
    both = _derived(
        program, linearized, [*avals, *(x.to_tangent_aval() for x in _at(avals, moved))]
    )
    forward, tangent, varied = residuals.split(both, len(primals), limits)
    values = run(forward, limits, *primals)
    results, saved = values[: len(program.outvars)], values[len(program.outvars) :]
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    return results, _with(zeros, varied, run(tangent, limits, *saved, *_at(tangents, moved)))


def _transpose(
    cotangents: Sequence[Any], *operands: Any, program: Jaxpr, limits: Limits
) -> list[Array | None]:
    linear = [place for place, x in enumerate(operands) if ad.is_undefined_primal(x)]
    known = [place for place in range(len(operands)) if place not in linear]
    given = [place for place, x in enumerate(cotangents) if not isinstance(x, ad.Zero)]
    avals = [x.aval for x in program.invars]

    def transposed(*arrays: Array) -> Sequence[Array]:
        own = _with(operands, known, arrays[: len(known)])

        def forward(*some: Array) -> list[Array]:
            return _at(evaluate(program, *_with(own, linear, some)), given)

        return jax.linear_transpose(forward, *_at(avals, linear))(list(arrays[len(known) :]))

    backward = _derived(
        program, transposed, [*_at(avals, known), *map(jax.typeof, _at(cotangents, given))]
    )
    gradients = run(backward, limits, *_at(operands, known), *_at(cotangents, given))
    return _with([None] * len(operands), linear, gradients)


def _batch(
    axis: Any,
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    program: Jaxpr,
    limits: Limits,
) -> tuple[list[Array], list[int | None]]:
    if all(each is None for each in axes):
        return primitive.bind(*operands, program=program, limits=limits), [None] * len(
            program.outvars
        )
    places: list[int | None] = []

    def one(*arrays: Array) -> tuple[dict[int, Array], dict[int, Array]]:
        results = evaluate(program, *arrays)
        # What all examples share must stay unbatched, as it does in plain JAX.
        places.extend(None if getattr(x, "batch_dim", None) is None else 0 for x in results)
        own, shared = (
            {i: x for i, x in enumerate(results) if places[i] == kind} for kind in (0, None)
        )
        return own, shared

    def every(*arrays: Array) -> list[Array]:
        own, shared = jax.vmap(one, tuple(axes), (0, None), spmd_axis_name=axis.spmd_name)(*arrays)
        return jax.tree.leaves(own | shared)

    return run(_derived(program, every, list(map(jax.typeof, operands))), limits, *operands), places


def _prune(used: list[bool], *others: Any) -> tuple[list[bool], JaxprEqn | None]:
    equation = others[-1]  # What comes before it depends on the version of JAX.
    if not any(used):
        return [False] * len(equation.invars), None
    program = equation.params["program"]
    outputs = list(itertools.compress(program.outvars, used))
    equations = jaxprs.needed(program.eqns, outputs)
    read = set(jaxprs.free(equations, outputs))
    needed = [x in read for x in program.invars]
    program = jaxprs.program(
        program, itertools.compress(program.invars, needed), equations, outputs
    )
    operands, results = (
        itertools.compress(equation.invars, needed),
        itertools.compress(equation.outvars, used),
    )
    return needed, equation.replace(
        [*operands], [*results], params=equation.params | {"program": program}
    )


def _apply_policy(policy: Any, unknown: Any, present: Any, equation: JaxprEqn) -> tuple[Any, ...]:
    """A checkpoint's policy chooses among the equations inside, as it does for JAX's own calls."""
    body = ClosedJaxpr(equation.params["program"], ())
    plain = equation.replace(primitive=_PLAIN_CALL, params={"call_jaxpr": body})
    rule = partial_eval.partial_eval_jaxpr_custom_rules[_PLAIN_CALL]
    first, second, *others = rule(policy, unknown, present, plain)

    def as_call(half: JaxprEqn) -> JaxprEqn:
        program = jaxprs.open_jaxpr(half.params["call_jaxpr"])
        return half.replace(primitive=primitive, params=equation.params | {"program": program})

    return as_call(first), as_call(second), *others


def _lower(
    name: str, ctx: mlir.LoweringRuleContext, *values: Any, program: Jaxpr, limits: Limits
) -> Any:
    with jaxprs.bits_of(program):
        jaxpr, _ = rewritten(program, limits, platform_of(name, ctx), memory_of(ctx))
        return mlir.lower_fun(functools.partial(evaluate, jaxpr))(ctx, *values)


# The rewrite opens any composite primitive in the program, so JAX need not.
primitive.is_high = lambda *avals, **params: False  # type: ignore[method-assign]
ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
batching.fancy_primitive_batchers[primitive] = _batch
partial_eval.dce_rules[primitive] = _prune
partial_eval.partial_eval_jaxpr_custom_rules[primitive] = _apply_policy
mlir.register_lowering(primitive, functools.partial(_lower, "another platform"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(primitive, functools.partial(_lower, _platform), _platform)
