"""Traces a function in its array arguments alone."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.tree_util import PyTreeDef


class Traced(NamedTuple):
    program: ClosedJaxpr
    inputs: list[object]
    outputs: PyTreeDef


def trace(fn: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> Traced:
    """Whatever is not an array reaches `fn` as it is."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    kinds = jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, kinds)]

    def call(*arrays: object) -> object:
        given = dict(zip(places, arrays, strict=True))
        args, kwargs = jax.tree.unflatten(
            tree, (given.get(place, leaf) for place, leaf in enumerate(leaves))
        )
        return fn(*args, **kwargs)

    inputs = [leaves[place] for place in places]
    program, shapes = jax.make_jaxpr(call, return_shape=True)(*inputs)
    return Traced(program, inputs, jax.tree.structure(shapes))
