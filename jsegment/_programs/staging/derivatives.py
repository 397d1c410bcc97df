"""JAX's transformations of a call. Each gives calls again, of programs that JAX derives."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.interpreters import ad, batching, partial_eval

from jsegment._programs.cost import Limits
from jsegment._programs.ir import jaxprs
from jsegment._programs.ir.atoms import Atom
from jsegment._programs.ir.jaxprs import evaluate
from jsegment._programs.primitives.calls import PLAIN_CALL
from jsegment._programs.staging import residuals
from jsegment._programs.staging.call import primitive
from jsegment._programs.staging.stages import run

T = TypeVar("T")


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
    limits = limits._replace(is_derived=True)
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
    equations = jaxprs.dce(program.eqns, outputs)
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
    plain = equation.replace(primitive=PLAIN_CALL, params={"call_jaxpr": body})
    rule = partial_eval.partial_eval_jaxpr_custom_rules[PLAIN_CALL]
    first, second, *others = rule(policy, unknown, present, plain)

    def as_call(half: Any) -> JaxprEqn:
        program = jaxprs.open_jaxpr(half.params["call_jaxpr"])
        return half.replace(primitive=primitive, params=equation.params | {"program": program})

    return as_call(first), as_call(second), *others


ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
batching.fancy_primitive_batchers[primitive] = _batch
partial_eval.dce_rules[primitive] = _prune
partial_eval.partial_eval_jaxpr_custom_rules[primitive] = _apply_policy
