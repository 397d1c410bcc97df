"""Runs a function that was written against JAX on the kernels, and in blocks."""

import dataclasses
import functools
import numbers
import sys
import types
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jsegment._programs.api import frameworks
from jsegment._programs.api.tracing import trace
from jsegment._programs.cost import Limits
from jsegment._programs.staging import stages

P = ParamSpec("P")
T = TypeVar("T")


def accelerate(fn: Callable[P, T], *, max_edge_bytes: int | None = None) -> Callable[P, T]:
    """Returns `fn`, with less time and memory spent between its gathers and its scatters.

    The results, derivatives and effects are those of `fn` up to rounding, with JAX's rules for
    indices, fills and ties. It is traced as by `jax.jit`, but arguments that are not arrays reach
    it as they are. Put `jax.jit` around the result, or else each call traces `fn` again. Changes to
    NNX objects, dicts and lists reach the caller of the result, but do not leave a `jax.jit` around
    it: use `nnx.jit`, or return them. `explain` says what was rewritten, and what was passed over.

    Args:
        max_edge_bytes: Per-edge work runs in blocks once it would hold more than about this much.
            `None` is whatever is fastest on CPU. On a GPU or a TPU it is a quarter of the device's
            memory, or 4 GiB where that is not known. It applies to this function alone, and not to
            a step that calls several.

    Examples:
        >>> def gcn(x, senders, receivers):
        ...     return jax.ops.segment_sum(x[senders], receivers, len(x))
        >>> x, ends = jnp.ones((100, 8)), jnp.arange(1000) % 100
        >>> jax.jit(jsegment.accelerate(gcn))(x, ends, ends)[0, 0].tolist()
        10.0
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, but is {fn!r}.")
    number = isinstance(max_edge_bytes, numbers.Real) and not isinstance(max_edge_bytes, bool)
    if max_edge_bytes is not None and not (number and max_edge_bytes >= 0):
        raise ValueError(f"max_edge_bytes is {max_edge_bytes!r}. Pass a number of bytes, or None.")
    return within(
        Limits(None if max_edge_bytes is None else int(min(max_edge_bytes, sys.maxsize))), fn
    )


def within(limits: Limits, fn: Callable[P, T]) -> Callable[P, T]:
    if not jax.tree_util.all_leaves([fn]):
        return _Module(_Accelerated(limits), fn)
    return functools.update_wrapper(_Function(_Accelerated(limits), fn), fn, updated=())


def _no_attribute(name: str) -> AttributeError:
    return AttributeError(
        f"accelerate returns a function, which has no attribute {name!r}. Wrap the method or the "
        "step that does the work, as in accelerate(model.apply), and keep the object as it is."
    )


@jax.tree_util.register_pytree_node_class
class _Module(jax.tree_util.Partial):
    """A module stays a pytree, so that its parameters get their gradients."""

    def __getattr__(self, name: str) -> Any:
        raise _no_attribute(name)

    def tree_flatten(self) -> tuple[Any, Any]:
        return self.args, self.func

    @classmethod
    def tree_unflatten(cls, function: Any, arguments: Any) -> "_Module":
        return cls(function, *arguments)


class _Function:
    def __init__(self, accelerated: Callable[..., Any], fn: Callable[..., Any]) -> None:
        self._run = functools.partial(accelerated, fn)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self._run(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a function does, it becomes a method in a class."""
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        raise _no_attribute(name)


@dataclasses.dataclass(frozen=True)
class _Accelerated:
    limits: Limits

    def __call__(self, fn: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        if frameworks.only_initialises():
            return fn(*args, **kwargs)
        try:
            with trace(fn, args, kwargs) as traced:
                return traced.finish(stages.run(traced.program, self.limits, *traced.inputs))
        except Exception as error:
            if frameworks.changed_a_closure(error):
                error.add_note("Pass each NNX object that fn changes to it as an argument.")
            raise
