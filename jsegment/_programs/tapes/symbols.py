"""Arithmetic on arrays of scalar symbols, in which constants fold."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jsegment._backends.tape import Code
from jsegment._programs.jaxprs import Shape

# A symbol is a constant times a node. Node 0 is 1, so a symbol of that node is a constant.
_SYMBOL = np.dtype([("scale", np.float64), ("node", np.int64)])
Symbols = np.ndarray
# A node is the sum of its terms, `a × b × factor`. For any other code, each `a` is an operand.
_TERM = np.dtype([("node", np.int64), ("a", np.int64), ("b", np.int64), ("factor", np.float64)])
# A scale waits to be applied only within this range, lest a product overflow for want of it.
_MILDEST = 2.0**10
_FOLDS: dict[Code, Callable[..., Any]] = {
    Code.select: lambda which, a, b: np.where(which, b, a),
    Code.div: np.divide,
    Code.pow: np.power,
    Code.max: np.maximum,
    Code.min: np.minimum,
    Code.lt: np.less,
    Code.le: np.less_equal,
    Code.eq: np.equal,
    Code.erf: np.vectorize(math.erf, [float]),
}


class Batch(NamedTuple):
    """The terms of the nodes that one operation made."""

    code: Code
    terms: np.ndarray


def constants(array: Any) -> Symbols:
    symbols = np.zeros(np.shape(array), _SYMBOL)
    symbols["scale"] = array
    return symbols


ONE = constants(1)


def is_mild(scales: np.ndarray) -> np.ndarray:
    return (abs(scales) >= 1 / _MILDEST) & (abs(scales) <= _MILDEST)


class Graph:
    """A batch comes after those that it reads."""

    def __init__(self, dtype: np.dtype) -> None:
        self.batches: list[Batch] = []
        self.size = 1
        self._dtype = dtype

    def inputs(self, shape: Shape) -> Symbols:
        symbols = constants(np.ones(shape))
        symbols["node"] = self.size + np.arange(symbols.size).reshape(shape)
        self.size += symbols.size
        return symbols

    def _nodes(self, code: Code, live: np.ndarray, a: Any, b: Any, factors: Any) -> Symbols:
        """One for each row of these matrices, with a term for each live entry."""
        symbols, terms = self.inputs(live.shape[:1]), np.empty(live.shape, _TERM)
        terms["node"] = symbols["node"][:, None]
        terms["a"], terms["b"], terms["factor"] = a, b, factors
        if len(symbols):
            self.batches.append(Batch(code, terms[live]))
        return symbols

    def plain(self, symbols: Symbols) -> np.ndarray:
        """Nodes that have the scales in them."""
        nodes, scaled = symbols["node"].copy(), symbols["scale"] != 1
        # By their bytes, which tell the two zeros apart.
        distinct, places = np.unique(symbols[scaled].view("V16"), return_inverse=True)
        each = distinct.view(_SYMBOL)[:, None]
        made = self._nodes(Code.products, np.ones(each.shape, bool), each["node"], 0, each["scale"])
        nodes[scaled] = made["node"][places]
        return nodes

    @np.errstate(all="ignore")
    def products(self, left: Symbols, right: Symbols) -> Symbols:
        """Their sums along the last axis. A term with a constant 0 is left out."""
        *shape, count = np.broadcast_shapes(left.shape, right.shape)
        x, y = (each.reshape(-1, count) for each in np.broadcast_arrays(left, right))
        factors, live = x["scale"] * y["scale"], (x["scale"] != 0) & (y["scale"] != 0)
        a = np.where(x["node"], x["node"], y["node"])
        b = np.where(x["node"], y["node"], 0)
        sums = constants(factors.sum(1, where=a == 0, initial=-0.0).astype(self._dtype))
        varies = (live & (a > 0)).any(1)
        only = live & (live.sum(1) == 1)[:, None] & (a > 0) & (b == 0) & is_mild(factors)
        same = only.any(1)
        sums["scale"][same], sums["node"][same] = factors[only], a[only]
        new = varies & ~same
        sums[new] = self._nodes(Code.products, live[new], a[new], b[new], factors[new])
        return sums.reshape(shape)

    def times(self, a: Symbols, b: Symbols) -> Symbols:
        return self.products(a[..., None], b[..., None])

    def plus(self, a: Symbols, b: Symbols) -> Symbols:
        return self.products(np.stack(np.broadcast_arrays(a, b), -1), ONE)

    @np.errstate(all="ignore")
    def apply(self, code: Code, *operands: Symbols) -> Symbols:
        rows = np.stack(np.broadcast_arrays(*operands), -1)
        shape, rows = rows.shape[:-1], rows.reshape(-1, len(operands))
        fold = _FOLDS.get(code) or getattr(np, code.name)
        results = constants(fold(*rows["scale"].T.astype(self._dtype)).astype(self._dtype))
        new = rows["node"].any(1)
        nodes = self.plain(rows[new])
        results[new] = self._nodes(code, np.ones(nodes.shape, bool), nodes, 0, 1)
        return results.reshape(shape)
