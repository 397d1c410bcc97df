"""Runs the segment ops of a function that was written against JAX on the kernels."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar, cast

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.extend.core.primitives import convert_element_type_p

from jsegment._backends import serves_default_device
from jsegment._programs import pieces, rules
from jsegment._programs.forms import Atom, Forms
from jsegment._programs.rules import PassedOver
from jsegment._programs.tracing import trace

P = ParamSpec("P")
T = TypeVar("T")
# The start of a named scope, by which `explain` knows what was passed over. The reason follows.
PASSED_OVER = "passed_over_"
# Their programs keep their meaning when they are swapped for equal ones. Those of the custom rules
# are only the values: the rules themselves are not touched.
_ENTERED = {"jit", "scan", "while", "cond", "remat2", "checkpoint", "closed_call"}
_ENTERED |= {"custom_jvp_call", "custom_vjp_call"}
_HELPER = 16  # A `jit` of up to this many equations, like that of `jnp.take`, may hide half a form.
# So that a `jit` or a loop inside `fn` is compiled once. `None` is a program that stays as it is.
_rewritten: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def accelerate(fn: Callable[P, T]) -> Callable[P, T]:
    """Returns `fn`, with its gathers and scatters running on jsegment's kernels.

    The results are those of `fn` up to rounding, with JAX's rules for indices, fills and ties. It
    is traced as by `jax.jit`, but arguments that are not arrays reach it as they are. Put `jax.jit`
    around the result. Where the default device has no kernels, `fn` runs as it is. `explain` says
    what was replaced, and what was passed over.

    Examples:
        >>> def gcn(x, senders, receivers):
        ...     return jax.ops.segment_sum(x[senders], receivers, len(x))
        >>> x, ends = jnp.ones((100, 8)), jnp.arange(1000) % 100
        >>> jax.jit(jsegment.accelerate(gcn))(x, ends, ends)[0, 0].tolist()
        10.0
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, but is {fn!r}.")

    @functools.wraps(fn, updated=())
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> T:
        if not serves_default_device():
            with jax.named_scope(PASSED_OVER + PassedOver.platform.name):
                return fn(*args, **kwargs)
        program, inputs, result = trace(fn, args, kwargs)
        jaxpr = _rewrite(program.jaxpr) or program.jaxpr
        return cast(T, result(jax.core.eval_jaxpr(jaxpr, program.consts, *inputs)))

    return accelerated


def _rewrite(jaxpr: Jaxpr) -> Jaxpr | None:
    known, equations, changed = Forms(), [], False
    for given in jaxpr.eqns if len(jaxpr.eqns) == 1 else _inlined(jaxpr.eqns):
        known.learn(given)
        found = rules.replacement(known, given)
        if isinstance(found, PassedOver):
            equation = _marked(given, PASSED_OVER + found.name)
        else:
            equation = _entered(given) if found is None else _replaced(given, found)
        equations.append(equation)
        changed |= equation is not given
    return jaxpr.replace(eqns=_needed(equations, jaxpr.outvars)) if changed else None


def _marked(equation: JaxprEqn, scope: str) -> JaxprEqn:
    source = equation.source_info
    return equation.replace(source_info=source.replace(name_stack=source.name_stack.extend(scope)))


def _entered(equation: JaxprEqn) -> JaxprEqn:
    name = equation.primitive.name
    if name not in _ENTERED:
        hides = any(map(_scatters, jaxprs_in_params(equation.params)))
        return _marked(equation, PASSED_OVER + PassedOver.nested.name) if hides else equation

    def enter(value: Any) -> Any:
        if not isinstance(value, Jaxpr | ClosedJaxpr):
            return value
        if value not in _rewritten:
            inner = value if isinstance(value, Jaxpr) else value.jaxpr
            new = _rewrite(inner)
            _rewritten[value] = new if new is None or inner is value else value.replace(jaxpr=new)
        return _rewritten[value] or value

    params = {
        key: tuple(map(enter, value)) if key == "branches" else enter(value)
        for key, value in equation.params.items()
    }
    before, after = (list(jaxprs_in_params(each)) for each in (equation.params, params))
    return equation if before == after else equation.replace(params=params)


def _scatters(jaxpr: Jaxpr) -> bool:
    return any(
        each.primitive.name.startswith("scatter")
        or any(map(_scatters, jaxprs_in_params(each.params)))
        for each in jaxpr.eqns
    )


@functools.partial(jax.jit, static_argnums=1)
def _replacement(tree: pieces.Node, weak: bool) -> Array:
    result = pieces.evaluate(tree)
    if not weak:
        return result
    return convert_element_type_p.bind(
        result, new_dtype=result.dtype, weak_type=True, sharding=None
    )


def _replaced(equation: JaxprEqn, found: pieces.Node) -> JaxprEqn:
    result: Atom = equation.outvars[0]
    atoms, tree = jax.tree.flatten(found)

    def function(*arrays: Array) -> Array:
        return _replacement(jax.tree.unflatten(tree, arrays), result.aval.weak_type)

    with jax.disable_jit(False):
        program = jax.make_jaxpr(function)(*(atom.aval for atom in atoms))
    ((call,), (aval,)) = program.eqns, program.out_avals
    if aval.manual_axis_type != result.aval.manual_axis_type:
        return _marked(equation, PASSED_OVER + PassedOver.types.name)
    given = dict(zip(program.jaxpr.invars, atoms, strict=True))
    call = call.replace([given[x] for x in call.invars], [result], source_info=equation.source_info)
    return _marked(call, "accelerate")


def _inlined(equations: list[JaxprEqn]) -> Iterator[JaxprEqn]:
    for equation in equations:
        if not _is_helper(equation):
            yield equation
            continue
        inner, scope = equation.params["jaxpr"].jaxpr, equation.source_info
        names: dict[Atom, Atom] = dict(zip(inner.invars, equation.invars, strict=True))
        results = dict(zip(inner.outvars, equation.outvars, strict=True))
        for each in inner.eqns:
            names |= {x: results.get(x) or Var(x.aval) for x in each.outvars}
            operands = [x if isinstance(x, Literal) else names[x] for x in each.invars]
            yield each.replace(operands, [names[x] for x in each.outvars], source_info=scope)


def _is_helper(equation: JaxprEqn) -> bool:
    """Whether it is a small `jit` that only groups equations, with a gather or a scatter."""
    if equation.primitive.name != "jit":
        return False
    params, inner = equation.params, equation.params["jaxpr"].jaxpr
    if len(inner.eqns) > _HELPER or inner.constvars or inner.effects:
        return False
    names = {each.primitive.name for each in inner.eqns}
    made = {id(x) for each in inner.eqns for x in each.outvars}
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return (
        ("gather" in names) == names.isdisjoint(rules.SCATTERS)
        and len(made & set(map(id, inner.outvars))) == len(inner.outvars)
        and not any(isinstance(each, jax.sharding.Sharding) for each in shardings)
        and not any(
            (*params["in_layouts"], *params["out_layouts"], *params["compiler_options_kvs"])
        )
    )


def _needed(equations: list[JaxprEqn], results: list[Atom]) -> list[JaxprEqn]:
    """Leaves out what nothing reads any more, which eager code would still compute."""
    live, kept = set(map(id, results)), []
    for equation in reversed(equations):
        if equation.effects or not live.isdisjoint(map(id, equation.outvars)):
            live.update(map(id, equation.invars))
            kept.append(equation)
    return kept[::-1]
