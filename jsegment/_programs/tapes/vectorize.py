"""Joins like operations into instructions of up to 16 items, so that few are decoded."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jsegment._backends.tape import MOST_ITEMS, MOST_TERMS, OUTER_COLUMNS, Port
from jsegment._programs.ir.symbols import NO_NODES, SHARED_PORT, ZERO_NODE, Batch, Terms
from jsegment._programs.tapes.simplify import Program

# So many items repay the loading of their common factors into registers. With fewer they are more
# often the components of one channel, and an instruction should have one component of many.
_FEWEST_SHARING = 12
# A product with a matrix takes its inputs in pieces, which stay in L1 and can be freed early.
_MATRIX_PIECE = 64
_NO_FACTORS = np.zeros(0)


class Instruction(NamedTuple):
    """Its operands are nodes, or `~place` for a shared value.

    A long sum has several pieces with the same results. Each has them as its start too, and the
    first to run starts from zero.
    """

    opcode: str
    after: int  # All that it reads are nodes below this.
    items: int
    results: np.ndarray
    operands: np.ndarray
    terms: int = 0
    factors: np.ndarray = _NO_FACTORS
    port: int = 0
    place: int = 0
    cursor: int = -1  # That which a scatter needs.


def vectorize(program: Program, ports: list[Port]) -> list[Instruction]:
    """In an order in which they can run."""
    instructions = [*_splats(program), *_sums(program)]
    for batch in program.batches:
        instructions += _of_batch(batch, program.is_live, ports)
    return sorted(instructions, key=lambda x: (x.after, bool(len(x.results))))


def _tiles(count: int, size: int = MOST_ITEMS) -> Iterator[slice]:
    return (slice(first, min(first + size, count)) for first in range(0, count, size))


def _splats(program: Program) -> Iterator[Instruction]:
    for port in {port for port, _ in program.splats}:
        pairs = [
            (node, ~place)
            for (own, place), node in program.splats.items()
            if own == port and program.is_live[node]
        ]
        for tile in _tiles(len(pairs)):
            nodes, places = np.array(pairs[tile]).T
            yield Instruction("splat", 0, len(nodes), nodes, places, port=port)


def _of_batch(batch: Batch, is_live: np.ndarray, ports: list[Port]) -> Iterator[Instruction]:
    opcode, after, results, operands, common, port, place, ahead = batch
    if opcode in ("matmul", "matmul_transposed"):
        yield from _matmul(batch, is_live)
    elif opcode == "outer":
        for rows in _tiles(len(common), 2 * _MATRIX_PIECE):
            for tile in _tiles(len(operands), OUTER_COLUMNS):
                inputs, own = common[rows], operands[tile]
                first = place + rows.start * ports[port].width + tile.start
                both = np.concatenate([inputs, own])
                yield Instruction(
                    opcode, after, len(own), NO_NODES, both, len(inputs), port=port, place=first
                )
    elif not len(results):
        cursor = place if opcode == "scatter" else -1
        if opcode == "scatter":
            yield Instruction("begin", after, 1, NO_NODES, common, port=port, cursor=cursor)
        for tile in _tiles(len(operands)):
            own = operands[tile]
            yield Instruction(
                opcode, after, len(own), NO_NODES, own, port=port, place=tile.start, cursor=cursor
            )
    elif len(operands):
        chosen = is_live[results]
        results, operands = results[chosen], operands.reshape(len(chosen), -1)[chosen]
        for tile in _tiles(len(results)):
            yield Instruction(
                opcode, after, tile.stop - tile.start, results[tile], operands[tile].ravel()
            )
    else:
        live = np.flatnonzero(is_live[results])
        starts = np.flatnonzero(np.diff(live // MOST_ITEMS, prepend=-1))
        for first, last in zip(
            live[starts].tolist(), live[np.roll(starts - 1, -1)].tolist(), strict=True
        ):
            yield Instruction(
                opcode,
                after,
                last + 1 - first,
                results[first : last + 1],
                common,
                ahead,
                port=port,
                place=first,
            )


def _matmul(batch: Batch, is_live: np.ndarray) -> Iterator[Instruction]:
    inputs = batch.common
    to_item, to_term = (1, len(batch.results)) if batch.opcode == "matmul" else (len(inputs), 1)
    pieces = [x for x in _tiles(len(inputs), _MATRIX_PIECE) if (inputs[x] != ZERO_NODE).any()]
    for tile in _tiles(len(batch.results)):
        results = batch.results[tile]
        for piece in pieces if is_live[results].any() else ():
            yield Instruction(
                batch.opcode,
                batch.after,
                len(results),
                results,
                np.concatenate([results[:1], inputs[piece]]),
                terms=piece.stop - piece.start,
                port=batch.port,
                place=batch.place + tile.start * to_item + piece.start * to_term,
            )


def _sums(program: Program) -> Iterator[Instruction]:
    terms, starts = _with_starts(program)
    if not len(terms.nodes):
        return
    firsts = np.flatnonzero(np.diff(terms.nodes, prepend=-1))
    nodes, counts = terms.nodes[firsts], np.diff(firsts, append=len(terms.nodes))
    origins = starts.origins

    # The second factor is the one that items may have in common.
    uses = np.bincount(np.concatenate([terms.a, np.maximum(terms.b, 0)]))
    swaps = (terms.b > 0) & (uses[terms.a] > uses[np.maximum(terms.b, 0)])
    a, b = np.where(swaps, terms.b, terms.a), np.where(swaps, terms.a, terms.b)
    signatures = _signatures(b, terms.factors, firsts, counts, origins)
    _, inverse, sharing = np.unique(signatures, return_inverse=True, return_counts=True)
    has_shared, has_rows = np.minimum.reduceat(b, firsts) < 0, np.maximum.reduceat(b, firsts) > 0
    combines = (sharing[inverse] >= _FEWEST_SHARING) & ~has_shared
    kinds = np.where(combines, 0, np.where(has_rows, 1, 2))

    shapes = counts * 3 + kinds
    order = np.lexsort((np.where(combines, inverse, 0), origins, shapes))
    classes = np.stack([shapes, origins, np.where(combines, inverse, 0)])[:, order]
    is_new_class = np.diff(classes, prepend=-1).any(0)
    within = np.arange(len(order)) - np.flatnonzero(is_new_class)[np.cumsum(is_new_class) - 1]
    bounds = [*np.flatnonzero(np.diff(classes[0], prepend=-1)).tolist(), len(order)]
    for first, end in itertools.pairwise(bounds):
        chosen = order[first:end]
        places = firsts[chosen, None] + np.arange(counts[chosen[0]])
        own = Terms(nodes[chosen], a[places], b[places], terms.factors[places])
        blocks = np.flatnonzero(within[first:end] % MOST_ITEMS == 0)
        opcode = ("combine", "products", "weighted")[kinds[chosen[0]]]
        yield from _pieces(opcode, own, starts.nodes[chosen], blocks)


class _Starts(NamedTuple):
    nodes: np.ndarray
    origins: np.ndarray


def _with_starts(program: Program) -> tuple[Terms, _Starts]:
    """A short sum starts from its first term that needs no product, and any other from itself."""
    terms = program.terms
    firsts = np.flatnonzero(np.diff(terms.nodes, prepend=-1))
    counts = np.diff(firsts, append=len(terms.nodes))
    owners = np.arange(len(firsts)).repeat(counts)
    is_short = (counts > 1) & (counts <= MOST_TERMS + 1)
    plain = np.flatnonzero((terms.b == 0) & (terms.factors == 1) & is_short[owners])
    taken = plain[np.diff(owners[plain], prepend=-1) > 0]
    starts, stays = terms.nodes[firsts], np.ones(len(owners), bool)
    starts[owners[taken]], stays[taken] = terms.a[taken], False
    return terms.where(stays), _Starts(starts, program.origins[firsts])


def _signatures(
    b: np.ndarray, factors: np.ndarray, firsts: np.ndarray, counts: np.ndarray, origins: np.ndarray
) -> np.ndarray:
    """Equal for the nodes of one operation that have the same second factors and constants."""
    signatures, taken = np.zeros(len(firsts), np.int64), 0
    for count in np.unique(counts):
        chosen = np.flatnonzero(counts == count)
        places = firsts[chosen, None] + np.arange(count)
        rows = np.column_stack([origins[chosen], b[places], factors[places].view(np.int64)])
        order = np.argsort(
            rows @ np.random.default_rng(0).integers(2**62, size=rows.shape[1]), kind="stable"
        )
        numbers = taken + np.cumsum(np.diff(rows[order], axis=0, prepend=-1).any(1))
        signatures[chosen[order]], taken = numbers, numbers[-1]
    return signatures


def _pieces(
    opcode: str, sums: Terms, starts: np.ndarray, blocks: np.ndarray
) -> Iterator[Instruction]:
    """For sums of one length, with a row of terms for each. Instructions begin at `blocks`."""
    bounds = list(zip(blocks.tolist(), [*blocks[1:].tolist(), len(starts)], strict=True))
    afters = sums.nodes[blocks].tolist()
    for piece in _tiles(sums.a.shape[1], MOST_TERMS):
        a, b, factors = sums.a[:, piece], sums.b[:, piece], sums.factors[:, piece]
        # A power of two leaves the factors, so that none makes a product overflow on the way.
        largest = np.maximum.reduceat(np.where(b == 0, 1, abs(factors)).max(1), blocks)
        scales = np.maximum(2 ** np.ceil(np.log2(np.maximum(largest, 1))), 1).tolist()
        rows = [starts[:, None], a, *{"combine": [], "products": [b], "weighted": [~-b]}[opcode]]
        operands, count = np.concatenate(rows, 1), a.shape[1]
        for (first, end), scale, after in zip(bounds, scales, afters, strict=True):
            own = operands[first:end].ravel()
            if opcode == "combine":
                own = np.concatenate([b[first], own])
            given = factors[first] if opcode == "combine" else factors[first:end].ravel()
            both = np.concatenate([[scale], given if scale == 1 else given / scale])
            yield Instruction(
                opcode, after, end - first, sums.nodes[first:end], own, count, both, SHARED_PORT
            )
