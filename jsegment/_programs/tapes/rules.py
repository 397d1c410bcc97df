"""Evaluates an equation on arrays of symbols, with a rule for each primitive."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jsegment._backends.tape import Code
from jsegment._programs.jaxprs import Shape
from jsegment._programs.tapes.symbols import ONE, Graph, Symbols, constants


def evaluate(
    graph: Graph, equation: JaxprEqn, shape: Shape, operands: list[Symbols]
) -> list[Symbols]:
    """`shape` is that of the first result. An axis of edges has size 1."""
    name, params = equation.primitive.name, equation.params
    if name in MOVES:
        results = MOVES[name](shape, params, *operands)
        return results if isinstance(results, list) else [results]
    if name == "reduce_sum":
        others = [axis for axis in range(operands[0].ndim) if axis not in params["axes"]]
        rows = operands[0].transpose(*others, *params["axes"]).reshape(math.prod(shape), -1)
        return [graph.products(rows, ONE).reshape(shape)]
    if name == "dot_general":
        left, right = map(_rows, operands, *params["dimension_numbers"])
        return [graph.products(left[:, :, None], right[:, None]).reshape(shape)]
    operands = [np.broadcast_to(x, shape) for x in operands]
    if name == "integer_pow":
        return [np.broadcast_to(_power(graph, operands[0], params["y"]), shape)]
    return [ELEMENTWISE[name](graph, *operands)]


def _rows(x: Symbols, summed: Shape, batch: Shape) -> Symbols:
    """With one axis for the batch, one for the others, and one that is summed."""
    others = (axis for axis in range(x.ndim) if axis not in (*summed, *batch))
    count, terms = (math.prod(x.shape[axis] for axis in axes) for axes in (batch, summed))
    return x.transpose(*batch, *others, *summed).reshape(count, -1, terms)


def _broadcast(shape: Shape, params: Any, x: Symbols) -> Symbols:
    places = params["broadcast_dimensions"]
    sizes = dict(zip(places, x.shape, strict=True))
    x = x.transpose(np.argsort(places))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _reshape(shape: Shape, params: Any, x: Symbols) -> Symbols:
    return x.transpose(params["dimensions"] or range(x.ndim)).reshape(shape)


def _slice(shape: Shape, params: Any, x: Symbols) -> Symbols:
    steps = params["strides"] or (1,) * x.ndim
    return x[tuple(map(slice, params["start_indices"], params["limit_indices"], steps))]


def _pad(shape: Shape, params: Any, x: Symbols, fill: Symbols) -> Symbols:
    for axis, (low, _, gap) in enumerate(params["padding_config"]):
        places, rest = np.divmod(np.arange(shape[axis]) - low, gap + 1)
        inside = (rest == 0) & (places >= 0) & (places < x.shape[axis])
        extra = np.broadcast_to(fill, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        x = np.concatenate([x, extra], axis).take(np.where(inside, places, -1), axis)
    return x


def _same(shape: Shape, params: Any, x: Symbols) -> Symbols:
    return x.reshape(shape)


# These only rearrange the symbols, and so leave nothing on a tape.
MOVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        ("convert_element_type", "copy", "name", "pvary", "squeeze", "stop_gradient"), _same
    ),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda _, params, *xs: np.concatenate(xs, params["dimension"]),
    "pad": _pad,
    "reshape": _reshape,
    "rev": lambda _, params, x: np.flip(x, tuple(params["dimensions"])),
    "slice": _slice,
    "split": lambda _, params, x: np.split(x, np.cumsum(params["sizes"])[:-1], params["axis"]),
    "stack": lambda _, params, *xs: np.stack(xs, params["axis"]),
    "tile": lambda _, params, x: np.tile(x, params["reps"]),
    "transpose": lambda _, params, x: x.transpose(params["permutation"]),
    "unstack": lambda _, params, x: list(np.moveaxis(x, params["axis"], 0)),
}


def _negative(graph: Graph, x: Symbols) -> Symbols:
    return graph.times(x, constants(-1))


def _minus(graph: Graph, a: Symbols, b: Symbols) -> Symbols:
    return graph.plus(a, _negative(graph, b))


def _power(graph: Graph, x: Symbols, y: int) -> Symbols:
    if y < 0:
        return graph.apply(Code.div, ONE, _power(graph, x, -y))
    if y < 2:
        return x if y else ONE
    rest = _power(graph, graph.times(x, x), y // 2)
    return graph.times(x, rest) if y % 2 else rest


def _divide(graph: Graph, a: Symbols, b: Symbols) -> Symbols:
    sizes = np.abs(b["scale"])
    if a["node"].any() and not b["node"].any() and np.all((sizes > 1e-30) & (sizes < 1e30)):
        return graph.times(a, constants(1 / b["scale"]))  # As XLA does.
    return graph.apply(Code.div, a, b)


def _logistic(graph: Graph, x: Symbols) -> Symbols:
    return graph.apply(Code.div, ONE, graph.plus(ONE, graph.apply(Code.exp, _negative(graph, x))))


def _instruction(code: Code) -> Callable[..., Symbols]:
    return lambda graph, *values: graph.apply(code, *values)


# A tape takes these from the C library, a lane at a time.
FUNCTIONS = ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "erf", "pow")
ELEMENTWISE: dict[str, Callable[..., Symbols]] = {
    **{
        x: _instruction(Code[x])
        for x in (*FUNCTIONS, "max", "min", "lt", "le", "eq", "sqrt", "abs", "floor")
    },
    **dict.fromkeys(("add", "add_any"), Graph.plus),
    **dict.fromkeys(("mul", "and"), Graph.times),
    "ceil": lambda graph, x: _negative(graph, graph.apply(Code.floor, _negative(graph, x))),
    "div": _divide,
    "ge": lambda graph, a, b: graph.apply(Code.le, b, a),
    "gt": lambda graph, a, b: graph.apply(Code.lt, b, a),
    "logistic": _logistic,
    "ne": lambda graph, a, b: _minus(graph, ONE, graph.apply(Code.eq, a, b)),
    "neg": _negative,
    "not": lambda graph, x: _minus(graph, ONE, x),
    "or": _instruction(Code.max),
    "rsqrt": lambda graph, x: graph.apply(Code.div, ONE, graph.apply(Code.sqrt, x)),
    "select_n": _instruction(Code.select),
    "square": lambda graph, x: graph.times(x, x),
    "sub": _minus,
}


def has_rule(equation: JaxprEqn, dtype: np.dtype) -> bool:
    """On a tape of this float, where a bool is 0 or 1."""
    name = equation.primitive.name
    atoms: list[Any] = [*equation.invars, *equation.outvars]
    dtypes = [x.aval.dtype for x in atoms]
    if not {*dtypes} <= {dtype, np.dtype(bool)}:
        return False
    if name == "convert_element_type":
        return bool(dtypes[1] == dtype or dtypes[0] == dtypes[1])
    if name in ("add", "add_any", "dot_general", "integer_pow", "reduce_sum"):
        return {*dtypes} == {dtype}
    return (name in MOVES or name in ELEMENTWISE) and (name != "select_n" or len(atoms) == 4)
