"""DCE on scalars, and the joining of a product to the one sum that adds it."""

from typing import NamedTuple

import numpy as np

from jsegment._programs.ir.symbols import NO_NODES, SHARED_PORT, Batch, Scalars, Terms, is_mild


class Program(NamedTuple):
    """What is left of some `Scalars`."""

    size: int
    is_live: np.ndarray  # For each node.
    batches: list[Batch]
    terms: Terms  # Of all the sums.
    origins: np.ndarray  # For each term, the number of the operation that made its node.
    splats: dict[tuple[int, int], int]


def simplify(scalars: Scalars) -> Program:
    is_live = _live_nodes(scalars)
    batches = [x for x in scalars.batches if not len(x.results) or is_live[x.results].any()]
    sums = scalars.sums or [Terms(NO_NODES, NO_NODES, NO_NODES, np.zeros(0))]
    terms = Terms(*map(np.concatenate, zip(*sums, strict=True)))
    origins = np.arange(len(sums)).repeat([len(x.nodes) for x in sums])[is_live[terms.nodes]]
    terms = terms.where(is_live[terms.nodes])

    others = [*scalars.pinned, *(part for x in batches for part in (x.operands, x.common))]
    read = np.concatenate([terms.a, np.maximum(terms.b, 0), *others])
    has_one_reader = np.bincount(read, minlength=scalars.size) == 1
    is_product = np.bincount(terms.nodes, minlength=scalars.size) == 1
    places = np.zeros(scalars.size, np.int64)
    places[terms.nodes] = np.arange(len(terms.nodes))

    adders = np.flatnonzero((terms.b == 0) & (has_one_reader & is_product)[terms.a])
    added = places[terms.a[adders]]
    factors = terms.factors[adders] * terms.factors[added]
    # A term that takes another's place is not itself moved in the same step.
    joins = is_mild(factors) & ~np.isin(added, adders)
    adders, added = adders[joins], added[joins]
    terms.a[adders], terms.b[adders] = terms.a[added], terms.b[added]
    terms.factors[adders], is_live[terms.nodes[added]] = factors[joins], False
    stays = is_live[terms.nodes]
    terms, origins = terms.where(stays), origins[stays]

    # An instruction takes its second factors either from slots or from the shared values.
    has_rows = np.zeros(scalars.size, bool)
    has_rows[terms.nodes[terms.b > 0]] = True
    mixed = has_rows[terms.nodes] & (terms.b < 0)
    terms.b[mixed] = scalars.splat(SHARED_PORT, -terms.b[mixed])
    is_live = np.pad(is_live, (0, scalars.size - len(is_live)))
    is_live[terms.b[mixed]] = True
    return Program(scalars.size, is_live, batches, terms, origins, scalars.splats)


def _live_nodes(scalars: Scalars) -> np.ndarray:
    is_live = np.zeros(scalars.size, bool)

    def position(operation: Batch | Terms) -> tuple[int, bool]:
        if isinstance(operation, Terms):
            return int(operation.nodes[0]), True
        return operation.after, bool(len(operation.results))

    operations: list[Batch | Terms] = [*scalars.batches, *scalars.sums]
    for operation in sorted(operations, key=position, reverse=True):
        if isinstance(operation, Terms):
            chosen = is_live[operation.nodes]
            is_live[operation.a[chosen]] = is_live[np.maximum(operation.b[chosen], 0)] = True
        elif not len(operation.results):
            is_live[operation.operands] = is_live[operation.common] = True
        elif (chosen := is_live[operation.results]).any():
            operands = operation.operands.reshape(len(chosen), -1)
            is_live[operands[chosen]] = is_live[operation.common] = True
    return is_live
