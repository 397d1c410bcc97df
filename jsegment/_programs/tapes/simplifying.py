"""Drops the nodes that nothing reads, and joins a sum to the one sum that adds it."""

import numpy as np

from jsegment._backends.tape import Code
from jsegment._programs.tapes.symbols import Batch, Graph, is_mild


def simplified(graph: Graph, results: np.ndarray) -> list[Batch]:
    """A node may then have terms in several batches, which can be added in any order."""
    readers, joined = np.bincount(results, minlength=graph.size), _sums_of_products(graph)
    # The node that adds each one, and with what factor.
    adders, weights = np.zeros(graph.size, np.int64), np.ones(graph.size)
    batches = []
    for code, every in reversed(graph.batches):
        terms = every[readers[every["node"]] > 0]
        np.add.at(readers, np.concatenate([terms["a"], terms["b"]]), 1)
        if code is Code.products:
            nodes = terms["node"].copy()
            factors = terms["factor"] * weights[nodes]
            joined[nodes[(readers[nodes] > 1) | (adders[nodes] == 0) | ~is_mild(factors)]] = False
            joins = joined[nodes]
            terms["node"][joins], terms["factor"][joins] = adders[nodes[joins]], factors[joins]
            added = terms[terms["b"] == 0]
            adders[added["a"]], weights[added["a"]] = added["node"], added["factor"]
        batches.append(Batch(code, terms))
    rest = (Batch(code, terms[~joined[terms["a"]]]) for code, terms in reversed(batches))
    return [batch for batch in rest if len(batch.terms)]


def _sums_of_products(graph: Graph) -> np.ndarray:
    """Their terms are rounded in any case, while a difference of inputs must stay exact."""
    found = np.zeros(graph.size, bool)
    for code, terms in graph.batches:
        found[terms["node"]] = code is Code.products
        found[terms["node"][(terms["b"] == 0) & ~found[terms["a"]]]] = False
    return found
