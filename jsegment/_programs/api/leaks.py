"""Refuses a function that leaves traced values in an object, where they would outlive the trace."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Iterator, MutableSequence
from typing import Any

import jax

_SHARED = (type, types.ModuleType, types.FunctionType)  # These lead to the whole process.


@contextlib.contextmanager
def refused(roots: list[object], is_carried: Callable[[object], bool]) -> Iterator[None]:
    """If the body puts a new tracer anywhere inside `roots`, undoes its changes and raises.

    `jax.checking_leaks` would also refuse the harmless leaks of closures, which `jit` allows.
    """
    before = {id(part): (root, part) for root in roots for part in _inside([root], is_carried)}
    copies = [
        (root, part, dict(part) if isinstance(part, dict) else list(part))
        for root, part in before.values()
        if isinstance(part, dict | MutableSequence)
    ]
    yield

    def is_known(part: object) -> bool:
        return id(part) in before or is_carried(part)

    for root, part, _ in copies:
        if any(isinstance(x, jax.core.Tracer) for x in _inside(_children(part), is_known)):
            for _, container, contents in copies:
                _restore(container, contents)
            raise refusal(root)


def refusal(part: object) -> TypeError:
    if type(part).__module__.startswith("numpyro"):
        return TypeError(
            "fn is a NumPyro model, and NumPyro cannot record its sites from inside accelerate. "
            "Wrap the function that computes a distribution's parameters, or the potential_fn "
            "that numpyro.infer.util.initialize_model gives."
        )
    return TypeError(
        f"fn changed the {type(part).__name__} that it was given, and the change would be lost. "
        "Return the new value, or keep it in a dict, a list or an NNX object. For a linen module, "
        "wrap its apply."
    )


def _inside(roots: Iterable[object], is_skipped: Callable[[object], bool]) -> Iterator[object]:
    seen, pending = set[int](), list(roots)
    while pending:
        part = pending.pop()
        if id(part) not in seen and not isinstance(part, _SHARED) and not is_skipped(part):
            seen.add(id(part))
            yield part
            pending += _children(part)


def _children(part: object) -> list[object]:
    if isinstance(part, dict):
        return list(part.values())
    if isinstance(part, tuple | MutableSequence):
        return list(part)
    if isinstance(part, types.MethodType):
        return [part.__self__]
    if isinstance(part, functools.partial):
        return [part.func, part.args, part.keywords]
    has_attributes = hasattr(part, "__dict__") and not isinstance(part, jax.Array)
    return [vars(part)] if has_attributes else []


def _restore(container: Any, contents: Any) -> None:
    if [*map(id, _children(container))] != [*map(id, _children(contents))]:
        container.clear()
        (container.update if isinstance(container, dict) else container.extend)(contents)
