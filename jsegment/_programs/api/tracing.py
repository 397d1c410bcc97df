"""Traces a function in its arrays alone, and carries out what it does to its arguments."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from jsegment._dtypes import is_number
from jsegment._frontend.arrays import as_array
from jsegment._programs.api import frameworks, leaks
from jsegment._programs.ir import jaxprs

Rebuild = Callable[[Sequence[object]], Any]


class Traced(NamedTuple):
    program: ClosedJaxpr
    inputs: list[object]
    results: int  # How many of its outputs are leaves of the result. They come first.
    finish: Rebuild  # Takes the program's outputs, makes the function's changes, gives its result.


@contextlib.contextmanager
def trace(
    fn: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> Iterator[Traced]:
    """Whatever is not an array reaches `fn` as it is, and comes back as it is."""
    given, endings = (fn, args, kwargs), list[tuple[int, Rebuild]]()
    with frameworks.following() as state:
        leaves, structure = jax.tree.flatten(given, state.is_object)
        inputs, rebuild = _split(state.enter(leaves), _is_input)

        def call(*arrays: object) -> list[object]:
            fn, args, kwargs = inner = jax.tree.unflatten(structure, state.inside(rebuild(arrays)))
            containers = _Containers(given, inner, state.is_object)
            opaque = [*jax.tree.leaves(inner, state.is_object), *frameworks.recorders()]
            with leaks.refused(opaque, state.carries):
                result = fn(*args, **kwargs)
            leaves, returned = jax.tree.flatten((result, containers.changes()), state.is_object)
            outputs, results = _split(state.leave(leaves), lambda x: isinstance(x, jax.Array))

            def finish(arrays: Sequence[object]) -> object:
                result, changes = jax.tree.unflatten(returned, state.outside(results(arrays)))
                containers.change(changes)
                return result

            endings.append((sum(isinstance(x, jax.Array) for x in jax.tree.leaves(result)), finish))
            return outputs

        inputs = [as_array(x, "An argument") if isinstance(x, np.ndarray) else x for x in inputs]
        yield Traced(jaxprs.traced(call, inputs), inputs, *endings[0])


def _is_input(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.ndim > 0 and is_number(leaf.dtype.newbyteorder("="))
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def _split(tree: object, chosen: Callable[[object], bool]) -> tuple[list[object], Rebuild]:
    """Some leaves of a tree, and a function that makes the tree with others in their places."""
    leaves, structure = jax.tree.flatten(tree)
    places = [place for place, leaf in enumerate(leaves) if chosen(leaf)]

    def rebuild(others: Sequence[object]) -> object:
        given = dict(zip(places, others, strict=True))
        return jax.tree.unflatten(structure, (given.get(i, x) for i, x in enumerate(leaves)))

    return [leaves[place] for place in places], rebuild


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Original:
    """Stands for a part of the arguments that is still what it was."""

    place: int


class _Containers:
    """`fn` gets copies of its arguments' containers. Its changes to dicts and lists are kept."""

    def __init__(self, given: object, inner: object, is_leaf: Callable[[object], bool]) -> None:
        self._is_leaf = is_leaf
        self._given, self._inner = self._parts(given), self._parts(inner)
        self._before = list(map(self._contents, self._inner))

    def changes(self) -> dict[int, object]:
        """What each container now holds, if that is new."""
        if _same(self._before[0], self._contents(self._inner[0])):
            return {}
        places = {id(part): place for place, part in enumerate(self._inner)}

        def refer(part: object) -> object:
            return _Original(places[id(part)]) if id(part) in places else part

        changes = {}
        for place, part in reversed(list(enumerate(self._inner))):
            if _same(self._before[place], self._contents(part), shallow=True):
                continue
            if not isinstance(part, dict | list):
                raise leaks.refusal(part)
            if sum(each is self._given[place] for each in self._given) > 1:
                raise TypeError(
                    f"fn changed a {type(part).__name__} that it was given twice, and it got a "
                    "copy for each place. Pass it once."
                )
            contents = list(part.items() if isinstance(part, dict) else part)
            changes[place] = jax.tree.map(
                refer, contents, is_leaf=lambda x: id(x) in places or self._is_leaf(x)
            )
        return changes

    def change(self, changes: dict[int, Any]) -> None:
        def original(x: object) -> object:
            return self._given[x.place] if isinstance(x, _Original) else x

        for place, marked in changes.items():
            contents = jax.tree.map(
                original, marked, is_leaf=lambda x: isinstance(x, _Original) or self._is_leaf(x)
            )
            container = self._given[place]
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(contents)

    def _parts(self, tree: object) -> list[Any]:
        parts: list[object] = []

        def visit(part: object) -> bool:
            parts.append(part)
            return self._is_leaf(part)

        jax.tree.leaves(tree, visit)
        return parts

    def _contents(self, part: object) -> "_Contents":
        own = jax.tree.flatten(
            part, lambda x: self._is_leaf(x) or (x is not part and isinstance(x, dict | list))
        )
        return _Contents(jax.tree.flatten(part, self._is_leaf), own)


class _Contents(NamedTuple):
    every: tuple[list[object], object]  # The leaves, and their structure.
    own: tuple[list[object], object]  # The same, short of the dicts and lists inside.


def _same(before: _Contents, after: _Contents, shallow: bool = False) -> bool:
    def identical(a: tuple[list[object], object], b: tuple[list[object], object]) -> bool:
        return a[1] == b[1] and all(x is y for x, y in zip(a[0], b[0], strict=True))

    return identical(before.every, after.every) or (shallow and identical(before.own, after.own))
