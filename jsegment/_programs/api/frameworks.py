"""Carries the state of Flax and Haiku out of a trace. Neither is imported unless the user has."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax


def only_initialises() -> bool:
    """Haiku and linen keep new parameters where nothing can fetch them from a trace."""
    if (scope := _linen_scope()) and scope.get_flag("initializing"):
        return True
    with contextlib.suppress(KeyError, ValueError):  # It is not imported, or not running.
        return bool(sys.modules["haiku"].running_init())
    return False


def changed_a_closure(error: Exception) -> bool:
    """Whether NNX refused a change to an object that was not an argument."""
    return isinstance(error, getattr(sys.modules.get("flax.errors"), "TraceContextError", ()))


@contextlib.contextmanager
def following() -> Iterator["State"]:
    state = State()
    with state.nnx.update_context(state) if state.nnx else contextlib.nullcontext():
        yield state


class State:
    """Its four steps take and give lists of leaves: before, inside and after a trace."""

    def __init__(self) -> None:
        self.nnx: Any = sys.modules.get("flax.nnx")
        self._objects: list[object] = []
        self._before: Any = None
        self._linen = {(id(held), key): value for held, key, value in _linen_variables()}
        self._haiku = _haiku_state()
        self._setters: list[Callable[[Any], object]] = []

    def is_object(self, leaf: object) -> bool:
        return self.nnx is not None and isinstance(leaf, self.nnx.Pytree | self.nnx.Variable)

    def carries(self, part: object) -> bool:
        """Whether its changes are kept: an NNX object, or a part of the running linen module."""
        root = getattr(_linen_scope(), "root", None)
        scope = getattr(part, "__dict__", {}).get("scope", part)
        is_scope = root is not None and type(scope) is type(root)
        return self.is_object(part) or (is_scope and getattr(scope, "root", None) is root)

    def enter(self, leaves: list[object]) -> Any:
        return self.nnx.to_tree(leaves, ctxtag=self) if self.nnx else leaves

    def inside(self, entered: Any) -> list[object]:
        leaves = self.nnx.from_tree(entered, ctxtag=self, is_inner=True) if self.nnx else entered
        self._objects = list(filter(self.is_object, leaves))
        self._before = self._snapshot()
        return leaves

    def leave(self, leaves: list[object]) -> Any:
        values = []
        for held, key, value in _linen_variables():
            if self._linen.get((id(held), key)) is not value:
                values.append(value)
                self._setters.append(lambda new, held=held, key=key: held.update({key: new}))  # type: ignore[misc]
        if self._haiku is not None:
            state, keys = _haiku_state()
            if not _identical(jax.tree.flatten(state), jax.tree.flatten(self._haiku[0])):
                raise TypeError(
                    "fn changed Haiku's state, and the change would be lost. Accelerate the "
                    "function that hk.transform_with_state returns, as in accelerate(model.apply)."
                )
            if not _identical(jax.tree.flatten(keys), jax.tree.flatten(self._haiku[1])):
                values.append(keys)
                self._setters.append(sys.modules["haiku"].replace_rng_sequence_state)
        # An object that is only read may belong to an outer trace, where it cannot be written.
        if any(map(self.is_object, leaves)) or not _identical(self._before, self._snapshot()):
            return self.nnx.to_tree((leaves, self._objects), ctxtag=self), values
        return (leaves, None), values

    def outside(self, left: Any) -> list[object]:
        tree, values = left
        for setter, value in zip(self._setters, values, strict=True):
            setter(value)
        return (tree if tree[1] is None else self.nnx.from_tree(tree, ctxtag=self, is_inner=False))[
            0
        ]

    def _snapshot(self) -> Any:
        return jax.tree.flatten(self.nnx.split(self._objects) if self._objects else None)


def _identical(a: tuple[list[object], object], b: tuple[list[object], object]) -> bool:
    return a[1] == b[1] and all(x is y for x, y in zip(a[0], b[0], strict=True))


def recorders() -> list[object]:
    """NumPyro's handlers, which record a model's values though they are not its arguments."""
    return list(getattr(sys.modules.get("numpyro.primitives"), "_PYRO_STACK", ()))


def _linen_scope() -> Any:
    linen = sys.modules.get("flax.linen.module")
    module = linen and linen._context.module_stack[-1]
    return module and module.scope


def _linen_variables() -> Iterator[tuple[dict[str, Any], str, Any]]:
    """What the running linen module may write, each with the dict that holds it."""
    scope, pending = _linen_scope(), []
    if scope:  # Its public accessors may give frozen copies.
        collections = scope.root._variables.items()
        pending = [held for name, held in collections if scope.is_mutable_collection(name)]
    while pending:
        held = pending.pop()
        pending += [value for value in held.values() if isinstance(value, dict)]
        yield from ((held, key, x) for key, x in held.items() if not isinstance(x, dict))


def _haiku_state() -> Any:
    with contextlib.suppress(KeyError, ValueError):
        haiku = sys.modules["haiku"]
        return haiku.get_current_state(), haiku.maybe_get_rng_sequence_state()
    return None
