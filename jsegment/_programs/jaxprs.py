"""Plain surgery on jaxprs: inlining, merging equal equations, pruning, and splicing new ones in."""

import contextlib
import itertools
import math
import os
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jsegment._programs.policy import LARGEST_CONSTANT

Atom = Any  # A `Var` or a `Literal`, whose abstract value is an array's.
Shape = tuple[int, ...]
LIBRARY_FOLDERS = tuple(
    os.path.dirname(x) + os.sep for x in (jax.__file__, os.path.dirname(__file__))
)
# These only group equations, and name the parameter that holds them.
GROUPS = {"jit": "jaxpr", "closed_call": "call_jaxpr"}
# So do these, once no derivative will be taken.
DIFFERENTIATED_GROUPS = GROUPS | {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "remat2": "jaxpr",
}
SCATTER_PRIMITIVES = frozenset(
    {"scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"}
)
# By name, since the module that defines the last of them imports this one.
OWN_PRIMITIVES = frozenset(
    {"jsegment", "jsegment_matmul", "jsegment_pair", "jsegment_winners", "jsegment_call"}
)
_LOOPS = ("scan", "while", "cond", "shard_map", "custom_linear_solve")
_IMPURE = ("rng_uniform", "optimization_barrier")  # Two that look alike must stay two.
_program_keys: weakref.WeakKeyDictionary[Any, Hashable] = weakref.WeakKeyDictionary()


def shape_of(atom: Atom) -> Shape:
    return tuple(atom.aval.shape)


def size_of(atom: Atom) -> int:
    return math.prod(atom.aval.shape)


def terms_of(product: JaxprEqn) -> int:
    """How many each result of a `dot_general` adds."""
    summed = product.params["dimension_numbers"][0][0]
    return math.prod(shape_of(product.invars[0])[axis] for axis in summed)


def bytes_of(atom: Atom) -> int:
    return size_of(atom) * atom.aval.dtype.itemsize


def variables(atoms: Iterable[Atom]) -> list[Atom]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def is_static(atoms: Iterable[Atom]) -> bool:
    """Whether these are arrays with sizes that are known and not 0, and no explicit sharding."""
    return all(
        isinstance(x.aval, jax.core.ShapedArray)
        and isinstance(x.aval.dtype, np.dtype)
        and all(isinstance(size, int) and size > 0 for size in x.aval.shape)
        and not any(x.aval.sharding.spec.partitions)
        for x in atoms
    )


def walk(equations: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """The equations, and all those inside them."""
    for equation in equations:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from walk(inner.eqns)


def stays_outside(equation: JaxprEqn) -> bool:
    """Whether it has effects, options or a loop, and so no place in a call. A search may be in."""
    atoms: list[Atom] = [*equation.invars, *equation.outvars]
    if equation.effects or not all(isinstance(x.aval, jax.core.ShapedArray) for x in atoms):
        return True
    inside = list(walk([equation]))
    if any(x.primitive.name == "jit" and _has_options(x) for x in inside):
        return True
    loops = [x for x in inside if x.primitive.name in _LOOPS]
    results: list[Atom] = [x for loop in loops for x in loop.outvars]
    return any(jax.dtypes.issubdtype(x.aval.dtype, np.inexact) for x in results) or any(
        x.primitive.name in SCATTER_PRIMITIVES for x in walk(loops)
    )


def _has_options(jit: JaxprEqn) -> bool:
    params = jit.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    options = (*params["in_layouts"], *params["out_layouts"], *params["compiler_options_kvs"])
    return any(isinstance(x, jax.sharding.Sharding) for x in shardings) or any(options)


def program(
    like: Jaxpr, inputs: Iterable[Atom], equations: Iterable[JaxprEqn], outputs: Iterable[Atom]
) -> Jaxpr:
    """A pure jaxpr with no constants, and the debug information of `like`."""
    return like.replace(
        constvars=[], invars=[*inputs], eqns=[*equations], outvars=[*outputs], effects=frozenset()
    )


def open_jaxpr(body: Any) -> Jaxpr:
    return getattr(body, "jaxpr", body)


def free(equations: Sequence[JaxprEqn], outputs: Iterable[Atom] = ()) -> list[Atom]:
    """The variables that are read but not made, in the order of their first use."""
    made = {x for equation in equations for x in equation.outvars}
    read = variables([*(x for equation in equations for x in equation.invars), *outputs])
    return [x for x in dict.fromkeys(read) if x not in made]


def needed(equations: Sequence[JaxprEqn], outputs: Iterable[Atom]) -> list[JaxprEqn]:
    live, kept = set(variables(outputs)), []
    for equation in reversed(equations):
        if equation.effects or not live.isdisjoint(equation.outvars):
            live.update(variables(equation.invars))
            kept.append(equation)
    return kept[::-1]


def evaluate(jaxpr: Jaxpr, *inputs: object) -> list[Array]:
    return jax.core.eval_jaxpr(jaxpr, [], *inputs)


def bits_of(jaxpr: Jaxpr) -> contextlib.AbstractContextManager[object]:
    """64-bit mode if the program was traced in it, which its equations do not record."""
    atoms: Iterator[Atom] = (x for each in walk(jaxpr.eqns) for x in (*each.invars, *each.outvars))
    wide = {np.dtype(name) for name in ("float64", "int64", "uint64", "complex128")}
    if not jax.enable_x64.value and any(getattr(x.aval, "dtype", None) in wide for x in atoms):
        return jax.enable_x64()
    return contextlib.nullcontext()


def traced(function: Callable[..., Sequence[object]], avals: Iterable[object]) -> ClosedJaxpr:
    with jax.disable_jit(False):
        return jax.make_jaxpr(function)(*avals)


class Splicer:
    """Collects equations, some of whose results stand for other variables."""

    def __init__(self, groups: dict[str, str]) -> None:
        self.equations: list[JaxprEqn] = []
        self.aliases: dict[Var, Atom] = {}
        self._groups = groups

    def read(self, atoms: Iterable[Atom]) -> list[Atom]:
        return [x if isinstance(x, Literal) else self.aliases.get(x, x) for x in atoms]

    def add(self, equation: JaxprEqn) -> None:
        """Appends an equation, or those that it groups."""
        operands = self.read(equation.invars)
        if not self._is_group(equation):
            self.append(equation.replace(invars=operands))
            return
        params = equation.params
        if params.get("differentiated"):
            operands = self._after_barrier(equation, operands)
        self.inline(params[self._groups[equation.primitive.name]], operands, equation)

    def append(self, equation: JaxprEqn) -> None:
        self.equations.append(equation)

    def inline(self, body: Any, operands: Sequence[Atom], place: JaxprEqn) -> None:
        """Appends a copy of a jaxpr, whose outputs then stand for the results of `place`."""
        inner, outer = getattr(body, "jaxpr", body), place.source_info
        constants = zip(inner.constvars, getattr(body, "consts", ()), strict=True)
        names: dict[Var, Atom] = {x: Literal(value, x.aval) for x, value in constants}
        names.update(zip(inner.invars, operands, strict=True))
        # A function of JAX's or of ours is traced once, and remembers only its first caller.
        borrowed = (inner.debug_info.func_filename or "").startswith(LIBRARY_FOLDERS)

        def renamed(atoms: Iterable[Atom]) -> list[Atom]:
            return [x if isinstance(x, Literal) else names[x] for x in atoms]

        for each in inner.eqns:
            own, reads = each.source_info, renamed(each.invars)
            source = own.replace(
                traceback=outer.traceback if borrowed else own.traceback,
                name_stack=outer.name_stack + own.name_stack,
            )
            names.update((x, Var(x.aval)) for x in each.outvars)
            self.add(each.replace(reads, renamed(each.outvars), source_info=source))
        self.aliases.update(zip(place.outvars, self.read(renamed(inner.outvars)), strict=True))

    def finish(self, jaxpr: Jaxpr) -> Jaxpr:
        outputs = self.read(jaxpr.outvars)
        return jaxpr.replace(eqns=needed(self.equations, outputs), outvars=outputs)

    def _is_group(self, equation: JaxprEqn) -> bool:
        if equation.primitive.name not in self._groups or equation.effects:
            return False
        return equation.primitive.name != "jit" or not _has_options(equation)

    def _after_barrier(self, checkpoint: JaxprEqn, operands: list[Atom]) -> list[Atom]:
        """Keeps a checkpoint's second pass apart from its first, as its own lowering does."""
        held = np.broadcast_to(checkpoint.params["prevent_cse"], len(operands))
        after = {x: Var(x.aval) for x in variables(itertools.compress(operands, held))}
        if after:
            barrier = lax.optimization_barrier_p
            self.append(checkpoint.replace([*after], [*after.values()], barrier, {}))
        return [x if isinstance(x, Literal) else after.get(x, x) for x in operands]


class Merger(Splicer):
    """A `Splicer` that computes nothing twice."""

    def __init__(self) -> None:
        super().__init__(DIFFERENTIATED_GROUPS)
        self._seen: dict[Hashable, JaxprEqn] = {}

    def append(self, equation: JaxprEqn) -> None:
        key = _equation_key(equation, lambda x: x)
        first = (
            equation if equation.primitive.name in _IMPURE else self._seen.setdefault(key, equation)
        )
        if first is equation:
            self.equations.append(equation)
        else:
            self.aliases.update(zip(equation.outvars, first.outvars, strict=True))


def spliced(jaxpr: Jaxpr, splicer: Splicer) -> Jaxpr:
    for equation in jaxpr.eqns:
        splicer.add(equation)
    return splicer.finish(jaxpr)


def bypassing(jaxpr: Jaxpr, chosen: Collection[Var]) -> Jaxpr:
    """Takes these results of barriers around them."""
    splicer = Splicer({})
    for equation in jaxpr.eqns:
        if equation.primitive is lax.optimization_barrier_p:
            pairs = dict(zip(equation.outvars, splicer.read(equation.invars), strict=True))
            splicer.aliases |= {x: pairs.pop(x) for x in equation.outvars if x in chosen}
            splicer.append(equation.replace([*pairs.values()], [*pairs]))
        else:
            splicer.add(equation)
    return splicer.finish(jaxpr)


def key_of(value: Any) -> Hashable:
    """Equal for programs, or parameters, that compute the same. Arrays count by their identity."""
    if value is None or type(value) in (int, str, bool):
        return value
    if isinstance(value, tuple | list):
        return type(value), *map(key_of, value)
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return _program_keys.get(value) or _program_keys.setdefault(value, _program_key(value))
    if isinstance(value, float | np.floating):  # NaN is itself, and -0 is not 0.
        return repr(value)
    return value if isinstance(value, Hashable) else id(value)


def _program_key(program: Any) -> Hashable:
    inner = getattr(program, "jaxpr", program)
    inputs = [*inner.constvars, *inner.invars]
    made = (x for each in inner.eqns for x in each.outvars)
    number = {x: place for place, x in enumerate([*inputs, *made])}.__getitem__
    return (
        tuple(x.aval for x in inputs),
        tuple(map(id, getattr(program, "consts", ()))),
        tuple(_equation_key(each, number) for each in inner.eqns),
        tuple(_atom_key(x, number) for x in inner.outvars),
    )


def _atom_key(atom: Atom, name: Callable[[Var], Hashable]) -> Hashable:
    if not isinstance(atom, Literal):
        return name(atom)
    aval: Any = atom.aval
    plain = size_of(atom) <= LARGEST_CONSTANT and isinstance(aval.dtype, np.dtype)
    return atom.aval, np.asarray(atom.val).tobytes() if plain else id(atom.val)


def _equation_key(equation: JaxprEqn, name: Callable[[Var], Hashable]) -> Hashable:
    operands = tuple(_atom_key(x, name) for x in equation.invars)
    return (
        equation.primitive,
        operands,
        (*equation.params, *map(key_of, equation.params.values())),
        equation.ctx,
    )
