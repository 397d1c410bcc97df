"""Gathers operations that are alike into instructions, so that the kernel decodes few."""

from collections.abc import Iterator, Sequence

import numpy as np

from jsegment._backends.tape import MOST_ITEMS, MOST_TERMS, Code, Instruction, Port
from jsegment._programs.tapes.symbols import Batch

_FEWEST_SHARING = 4  # So many items repay the loading of their common factors into registers.


def grouped(
    ports: Sequence[Port], columns: Sequence[np.ndarray], batches: list[Batch]
) -> list[Instruction]:
    """They name nodes, and a sum has no start yet. `columns` has the nodes of each port."""
    instructions: list[Instruction] = []
    for code, terms in batches:
        if code is Code.products:
            instructions += (x for piece in _pieces(terms) for x in _sums(*piece))
        else:
            nodes = np.unique(terms["node"])
            instructions += _cut(Instruction(code, nodes, terms["a"].reshape(len(nodes), -1)))
    for number, (port, nodes) in enumerate(zip(ports, columns, strict=True)):
        for column in range(0, port.width, MOST_ITEMS):
            some, place = nodes[column : column + MOST_ITEMS], (number, column)
            instructions.append(
                Instruction(Code.load, some, some[:, None][:, :0], place=place)
                if port.is_read()
                else Instruction(Code.store, some[:0], some[:, None], place=place)
            )
    return instructions


def _cut(whole: Instruction) -> Iterator[Instruction]:
    for start in range(0, len(whole.results), MOST_ITEMS):
        items = slice(start, start + MOST_ITEMS)
        yield whole._replace(results=whole.results[items], operands=whole.operands[items])


def _pieces(terms: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Cuts long sums up. Gives the pieces of each length, and their places in the sums."""
    terms = terms[np.argsort(terms["node"], kind="stable")]
    a, b = terms["a"], terms["b"]
    uses = np.bincount(np.concatenate([a, b]))
    swapped = (uses[a] > uses[b]) & (b > 0)  # `b` is the one that items may have in common.
    a[swapped], b[swapped] = b[swapped], a[swapped]
    places = np.arange(len(terms)) - np.searchsorted(terms["node"], terms["node"])
    starts = np.flatnonzero(places % MOST_TERMS == 0)
    lengths = np.diff(starts, append=len(terms))
    for length in np.unique(lengths):
        first = starts[lengths == length]
        yield terms[first[:, None] + np.arange(length)], places[first]


def _sums(pieces: np.ndarray, places: np.ndarray) -> Iterator[Instruction]:
    kinds = np.column_stack([places, pieces["factor"].view(np.int64)])
    alone = np.ones(len(pieces), bool)
    for members in _classes(np.column_stack([kinds, pieces["b"]]), _FEWEST_SHARING):
        alone[members], items = False, pieces[members]
        shared, factors = (tuple(items[name][0].tolist()) for name in ("b", "factor"))
        yield from _cut(Instruction(Code.combine, items["node"][:, 0], items["a"], factors, shared))
    rest = pieces[alone]
    for items in (rest[members] for members in _classes(kinds[alone], 1)):
        pairs = np.stack([items["a"], items["b"]], -1).reshape(len(items), -1)
        factors = tuple(items["factor"][0].tolist())
        yield from _cut(Instruction(Code.products, items["node"][:, 0], pairs, factors))


def _classes(keys: np.ndarray, fewest: int) -> list[np.ndarray]:
    """The numbers of equal rows, where there are at least so many."""
    order = np.lexsort(keys.T[::-1])
    changes = np.flatnonzero(np.diff(keys[order], axis=0).any(1)) + 1
    starts, ends = np.append(0, changes), np.append(changes, len(keys))
    return [order[starts[i] : ends[i]] for i in np.flatnonzero(ends - starts >= fewest)]
