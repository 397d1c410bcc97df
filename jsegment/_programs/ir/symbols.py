"""Arithmetic on NumPy arrays of scalar symbols, in which constants fold and zeros vanish.

A symbol is a constant times a node. Node 0 is 1, so a symbol of that node is a constant. A positive
node differs from row to row, and a negative one is a value that all rows share. A bool is 0 or 1.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jsegment._programs.ir.atoms import Shape

_SYMBOL = np.dtype([("scale", np.float64), ("node", np.int64)])
Symbols = np.ndarray
NO_NODES = np.zeros(0, np.int64)
ZERO_NODE = 1  # Only the operand of an instruction is ever this.
CONSTANTS_PORT, SHARED_PORT = 0, 1
# A scale waits to be applied only within this range, lest a product underflow by it.
_MILDEST = 2.0**10


class Terms(NamedTuple):
    """Each node is the sum of a run of terms `a × b × factor`. Only `b` is shared."""

    nodes: np.ndarray
    a: np.ndarray
    b: np.ndarray
    factors: np.ndarray

    def where(self, chosen: np.ndarray) -> "Terms":
        return Terms(*(column[chosen] for column in self))


class Batch(NamedTuple):
    """Items of one opcode. They have a result each, or else they write to a port."""

    opcode: str
    after: int  # All that it reads are nodes below this.
    results: np.ndarray = NO_NODES
    operands: np.ndarray = NO_NODES  # Those of each item, together.
    common: np.ndarray = NO_NODES  # What all the items read.
    port: int = 0
    place: int = 0
    ahead: int = 0  # For a gather, a port of ids to prefetch by.


def constants(array: Any) -> Symbols:
    symbols = np.zeros(np.shape(array), _SYMBOL)
    symbols["scale"] = array
    return symbols


def of_nodes(nodes: np.ndarray) -> Symbols:
    symbols = np.empty(nodes.shape, _SYMBOL)
    symbols["scale"], symbols["node"] = 1, nodes
    return symbols


ONE, ZERO = constants(1), constants(0)


def is_mild(scales: np.ndarray) -> np.ndarray:
    sizes = np.abs(scales)
    return (sizes >= 1 / _MILDEST) & (sizes <= _MILDEST)


class Scalars:
    """The scalar program of one row. A node comes after those that it reads."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.size = ZERO_NODE + 1
        self.batches: list[Batch] = []
        self.sums: list[Terms] = []
        self.splats: dict[tuple[int, int], int] = {}  # The node for a port and a place in it.
        self.constants: dict[bytes, int] = {}  # The place of each, by its bits in a lane.
        self.pinned: list[np.ndarray] = []  # Nodes that must be rounded on their own.
        self.folds_zeros = True

    def fresh(self, shape: Shape | int) -> np.ndarray:
        nodes = self.size + np.arange(np.prod(shape, dtype=int)).reshape(shape)
        self.size += nodes.size
        return nodes

    def splat(self, port: int, places: np.ndarray) -> np.ndarray:
        """Nodes for values of a shared port."""
        distinct, inverse = np.unique(places, return_inverse=True)
        for place in distinct.tolist():
            if (port, place) not in self.splats:
                self.splats[port, place], self.size = self.size, self.size + 1
        return np.array([self.splats[port, x] for x in distinct.tolist()], np.int64)[inverse]

    def plain(self, symbols: Symbols, integer: bool = False) -> np.ndarray:
        """A node for each symbol, which has the scale in it and differs from row to row."""
        nodes, scales = symbols["node"].copy(), symbols["scale"]
        is_constant, is_scaled = nodes == 0, (scales != 1) & (nodes != 0)
        if (is_shared := (nodes < 0) & ~is_scaled).any():
            nodes[is_shared] = self.splat(SHARED_PORT, -nodes[is_shared])
        if is_constant.any():
            lanes = np.int32 if integer and self.dtype.itemsize == 4 else self.dtype
            with np.errstate(over="ignore"):
                bits = scales[is_constant].astype(lanes).view(f"u{self.dtype.itemsize}")
            distinct, inverse = np.unique(bits, return_inverse=True)
            places = [self.constants.setdefault(x.tobytes(), len(self.constants)) for x in distinct]
            nodes[is_constant] = self.splat(CONSTANTS_PORT, np.array(places))[inverse]
        if is_scaled.any():
            distinct, inverse = np.unique(
                nodes[is_scaled] + 1j * scales[is_scaled], return_inverse=True
            )
            given, made = distinct.real.astype(np.int64), self.fresh(len(distinct))
            self.sums.append(Terms(made, np.maximum(given, 0), np.minimum(given, 0), distinct.imag))
            nodes[is_scaled] = made[inverse]
        return nodes

    @np.errstate(all="ignore")
    def total(self, owners: np.ndarray, left: Symbols, right: Symbols, count: int) -> Symbols:
        """So many sums of the products of two vectors. `owners` says, in order, whose each is."""
        x, y, factors = left["node"], right["node"], left["scale"] * right["scale"]
        is_constant = (x == 0) & (y == 0)
        sums = constants(np.zeros(count))
        if is_constant.any():
            known = np.bincount(owners[is_constant], factors[is_constant], count)
            sums["scale"] = known.astype(self.dtype)
        live = ~is_constant
        if self.folds_zeros:
            live &= (left["scale"] != 0) & (right["scale"] != 0)
        if not live.all():
            owners, left, right, factors = owners[live], left[live], right[live], factors[live]
        if not len(owners):
            return sums
        if not (is_tame := is_mild(factors)).all():
            left, right = (self._applied(side, ~is_tame) for side in (left, right))
            factors = left["scale"] * right["scale"]
        a, b = np.maximum(left["node"], right["node"]), np.minimum(left["node"], right["node"])
        if (is_shared := a < 0).any():
            a[is_shared] = self.splat(SHARED_PORT, -a[is_shared])

        counts, offsets = np.bincount(owners, minlength=count), sums["scale"].copy()
        is_alias = ((counts == 1) & (offsets == 0))[owners] & ((a == 0) | (b == 0)) & is_tame
        aliases = owners[is_alias]
        sums["scale"][aliases], sums["node"][aliases] = factors[is_alias], (a + b)[is_alias]
        is_new = counts > 0
        is_new[aliases] = False
        if is_new.any():
            sums[is_new] = of_nodes(self.fresh(int(is_new.sum())))
            terms = Terms(sums["node"][owners], a, b, factors).where(~is_alias)
            self.sums.append(_with_offsets(terms, sums["node"][is_new], offsets[is_new]))
        return sums

    def _applied(self, symbols: Symbols, chosen: np.ndarray) -> Symbols:
        chosen = chosen & (symbols["node"] != 0) & (symbols["scale"] != 1)
        symbols = symbols.copy()
        symbols[chosen] = of_nodes(self.plain(symbols[chosen]))
        return symbols

    def dot(self, left: Symbols, right: Symbols) -> Symbols:
        """The sums of their products along the last axis."""
        left, right = np.broadcast_arrays(left, right)
        count = left.size // left.shape[-1]
        owners = np.arange(count).repeat(left.shape[-1])
        return self.total(owners, left.ravel(), right.ravel(), count).reshape(left.shape[:-1])

    def times(self, a: Symbols, b: Symbols) -> Symbols:
        return self.dot(a[..., None], b[..., None])

    def plus(self, a: Symbols, b: Symbols, sign: int = 1) -> Symbols:
        pairs = np.empty((*np.broadcast_shapes(a.shape, b.shape), 2), _SYMBOL)
        pairs[..., 0], pairs[..., 1] = a, b
        return self.dot(pairs, constants([1, sign]))

    @np.errstate(all="ignore")
    def apply(
        self,
        opcode: str,
        fold: Callable[..., Any] | None,
        operands: Sequence[Symbols],
        dtypes: Sequence[np.dtype],
    ) -> Symbols:
        """A lanewise instruction. `fold` does the same to NumPy arrays of the operands' dtypes."""
        operands = np.broadcast_arrays(*operands)
        results = constants(np.zeros(operands[0].shape))
        is_new = np.ones(results.shape, bool)
        if fold is not None:
            is_new = np.asarray(np.any([x["node"] != 0 for x in operands], 0))
            if not is_new.all():
                pairs = zip(operands, dtypes, strict=True)
                results["scale"][~is_new] = fold(*(x["scale"][~is_new].astype(y) for x, y in pairs))
        if is_new.any():
            pairs = zip(operands, dtypes, strict=True)
            nodes = np.stack([self.plain(x[is_new], y.kind in "iu") for x, y in pairs], 1)
            first, inverse = _distinct_rows(nodes)
            after, made = self.size, self.fresh(len(first))
            self.batches.append(Batch(opcode, after, made, nodes[first].ravel()))
            results[is_new] = of_nodes(made[inverse])
        return results


def _with_offsets(terms: Terms, nodes: np.ndarray, offsets: np.ndarray) -> Terms:
    if not (has := offsets != 0).any():
        return terms
    places = np.searchsorted(terms.nodes, nodes[has], "right")
    extra = nodes[has], 0, 0, offsets[has]
    return Terms(*(np.insert(x, places, y) for x, y in zip(terms, extra, strict=True)))


def _distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first place of each, in their order, and which of those each row is."""
    if len(rows) == 1 or (np.diff(rows, axis=0) > 0).all(0).any():
        return np.arange(len(rows)), np.arange(len(rows))
    keys = np.ascontiguousarray(rows).view(f"V{rows[0].nbytes}").ravel()
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return first[order], np.argsort(order)[inverse]
