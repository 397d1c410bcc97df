"""Traces a function in its array arguments alone."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from jsegment._dtypes import is_number
from jsegment._frontend.arrays import as_array

Rebuild = Callable[[Sequence[object]], Any]


class Traced(NamedTuple):
    program: ClosedJaxpr
    inputs: list[object]
    result: Rebuild  # From the program's outputs.


def trace(fn: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> Traced:
    """Whatever is not an array reaches `fn` as it is, and comes back as it is."""
    inputs, arguments = _split((args, kwargs), _is_input)
    inputs = [as_array(x, "An argument") if isinstance(x, np.ndarray) else x for x in inputs]
    results: list[Rebuild] = []

    def call(*arrays: object) -> list[object]:
        args, kwargs = arguments(arrays)
        outputs, result = _split(fn(*args, **kwargs), lambda leaf: isinstance(leaf, jax.Array))
        results.append(result)
        return outputs

    return Traced(jax.make_jaxpr(call)(*inputs), inputs, results[0])


def _is_input(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray):
        return is_number(leaf.dtype.newbyteorder("="))
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.number | np.bool_)


def _split(tree: object, chosen: Callable[[object], bool]) -> tuple[list[object], Rebuild]:
    """Some leaves of a tree, and a function that makes the tree with others in their places."""
    leaves, structure = jax.tree.flatten(tree)
    places = [place for place, leaf in enumerate(leaves) if chosen(leaf)]

    def rebuild(others: Sequence[object]) -> object:
        given = dict(zip(places, others, strict=True))
        return jax.tree.unflatten(structure, (given.get(i, x) for i, x in enumerate(leaves)))

    return [leaves[place] for place in places], rebuild
