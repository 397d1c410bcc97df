"""The jobs that are compared, each as jsegment's user and as the user of `jax.ops` writes it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

import jsegment
from benchmarks import inputs, published, selection, spellings, untouched
from benchmarks import layers as layer_jobs
from benchmarks.family import Obvious
from benchmarks.inputs import K, M
from examples import layers, plain_layers

Function = Callable[..., Any]
_ROOMY = 2**40  # A `max_edge_bytes` that no program here reaches.


@dataclasses.dataclass(frozen=True)
class Extra:
    """A known cost beyond that of `jax.ops`, and its size in bytes."""

    reason: str
    moved: int
    held: int


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    ours: Function
    plain: Function
    shapes: tuple[Any, ...]  # The first is what a gradient is taken in.
    extra: Extra | None = None
    gradient_extra: Extra | None = None  # In place of `extra`, for the value and the gradient.
    # For a layer, the most that it may hold, as a share of what its plain form does.
    share_held: float | None = None

    def with_gradient(self) -> "Case":
        def differentiated(function: Function) -> Function:
            def both(x: Any, cotangent: Array, *rest: Any) -> Any:
                value, pull_back = jax.vjp(lambda x: function(x, *rest), x)
                return value, pull_back(cotangent)

            return both

        first, *rest = self.shapes
        return dataclasses.replace(
            self,
            name=f"{self.name}, value and gradient",
            ours=differentiated(self.ours),
            plain=differentiated(self.plain),
            shapes=(first, jax.eval_shape(self.plain, *self.shapes), *rest),
            extra=self.gradient_extra or self.extra,
        )


def _floats(rows: int, width: int = 1) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((rows, *[width] * (width > 1)), np.float32)


def _jobs(rows: int, segments: int, width: int, ordered: bool) -> Iterator[Case]:
    data, table = _floats(rows, width), _floats(max(segments, rows // 16), width)
    ids = jax.ShapeDtypeStruct((rows,), np.int32)
    prefix = "" if ordered else "unsorted_"
    total, largest = (getattr(jsegment, f"{prefix}segment_{op}") for op in ("sum", "max"))

    # Partial sums are cleared, scattered into, and read.
    partials = 4 * rows * width // 64
    accuracy = Extra("two levels", 4 * partials, partials) if rows >= 256 * segments else None
    # Either the result is rewritten, or the ids are counted.
    fill = Extra("fill", min(8 * segments * width, 4 * rows + 24 * segments), 8 * segments)

    def case(
        name: str, ours: Function, plain: Function, *shapes: Any, extra: Extra | None = accuracy
    ) -> Case:
        return Case(
            f"{'sorted' if ordered else 'unsorted'} {name}, {inputs.size(rows, segments, width)}",
            lambda *arguments: ours(*arguments, segments),
            lambda *arguments: plain(Obvious(arguments[-1], segments, ordered), *arguments[:-1]),
            (*shapes, ids),
            extra,
        )

    def weighted(operands: Any, indices: Array) -> Array:
        return (operands[0][indices].T * operands[1]).T

    def activated(operands: Any, indices: Array) -> Array:
        return (jax.nn.relu(operands[0][indices]).T * operands[1]).T

    yield case("sum", total, lambda ops, x: ops.sum(x), data)
    yield case("max", largest, lambda ops, x: ops.max(x), data, extra=fill)
    unfilled = functools.partial(largest, fill_value=-np.inf, ties="split")
    yield case(
        "max with jax.ops's fill and ties", unfilled, lambda ops, x: ops.max(x), data, extra=None
    )
    softmax = case("softmax", jsegment.segment_softmax, Obvious.softmax, data)
    if jax.__version_info__ < (0, 11):
        # This XLA reads the result back for the gradient, where the plain form computes it again.
        again = Extra(
            "JAX 0.10 reads the result again", 4 * rows * width, partials * bool(accuracy)
        )
        softmax = dataclasses.replace(softmax, gradient_extra=again)
    yield softmax
    masked = {"sum": total, "max": largest, "softmax": jsegment.segment_softmax}
    for op, function in masked.items() if rows > M and not accuracy else ():
        yield case(
            f"{op} with a mask",
            lambda x, mask, *graph, function=function: function(x, *graph, where=mask),
            functools.partial(selection.plainly_masked, op),
            data,
            jax.ShapeDtypeStruct(data.shape, bool),
        )
    for op in ("sum", "max"):
        stand_in = functools.partial(
            getattr(jsegment.ops, f"segment_{op}"), indices_are_sorted=ordered
        )
        if rows > M:
            yield case(
                f"ops.segment_{op}",
                stand_in,
                lambda ops, x, op=op: getattr(ops, op)(x),
                data,
                extra=None,
            )
    yield case(
        "gather and sum", jsegment.gather_reduce, lambda ops, t, j: ops.sum(t[j]), table, ids
    )
    yield case(
        "weighted gather and sum",
        lambda x, *graph: jsegment.gather_reduce(x[0], *graph, weights=x[1]),
        lambda ops, x, j: ops.sum(weighted(x, j)),
        (table, _floats(rows)),
        ids,
    )
    yield case(
        "sum of relu(t[j]) * w",
        lambda x, j, *graph: total(activated(x, j), *graph),
        lambda ops, x, j: ops.sum(activated(x, j)),
        (table, _floats(rows)),
        ids,
    )


def _layers(edges: int, nodes: int, width: int) -> Iterator[Case]:
    shapes = layer_jobs.parameter_shapes(width).items()
    parameters = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes}
    graph = layers.Graph(*[jax.ShapeDtypeStruct((edges,), np.int32)] * 2)
    for name in layer_jobs.NAMES:
        yield Case(
            f"{name} layer, {inputs.size(edges, nodes, width)}, value and gradient",
            *(layer_jobs.trained(getattr(form, name)) for form in (layers, plain_layers)),
            (parameters, _floats(nodes, width), graph),
            share_held=0.25 if name == "edge_mlp" and edges > M else 1.1,
        )


def _untouched(edges: int, nodes: int, width: int) -> Iterator[Case]:
    few = untouched.arguments(inputs.random_graph(2, 1), width, 1)
    parameters, graph = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), few)
    ends = jax.ShapeDtypeStruct((edges,), np.int32)
    graph = graph._replace(
        nodes=_floats(nodes, width), edges=_floats(edges), senders=ends, receivers=ends
    )
    for name, outside in itertools.product(list(untouched.LAYERS)[:-1], (False, True)):
        steps = untouched.steps(untouched.loss_of(untouched.LAYERS[name]), outside, _ROOMY)
        title = f"{name}, {inputs.size(edges, nodes, width)}, {untouched.order(outside)}"
        yield Case(title, *steps.values(), (parameters, graph))


def _published() -> Iterator[Case]:
    """Each under its limit, and then past it, with the share of the memory that it may hold."""
    models = {
        "GATv2, 4M edges × 64": (lambda: published.gatv2(250 * K, 4 * M), None),
        "edge MLP, 2M edges × 64": (lambda: published.edge_mlp(100 * K, 2 * M), 0.2),
        "particle simulator, 440k edges × 128": (
            lambda: published.simulator(25 * K, 440 * K),
            0.35,
        ),
        "mlip's tensor product, 50k edges × 64": (
            lambda: published.indexed_product(K, 50 * K),
            0.1,
        ),
        "potential, 4,096 atoms, forces": (lambda: published.potential(16), 0.1),
    }
    for name, (build, share) in models.items():
        loss, arguments = build()
        limits = {"": (_ROOMY, None)} | ({", past 256 MiB": (2**28, share)} if share else {})
        for outside, (suffix, (limit, held)) in itertools.product((True, False), limits.items()):
            steps = untouched.steps(loss, outside, limit).values()
            title = f"{name}, {untouched.order(outside)}{suffix}"
            yield Case(title, *steps, arguments, share_held=held)


def cases() -> Iterator[Case]:
    sizes = [(4 * M, 250 * K, 72), (4 * M, 250 * K, 1), (M, 100 * K, 4), (10 * K, 2 * K, 64)]
    sizes += [(4 * M, 256, 72), (4 * M, 256, 1)]
    for size, ordered in itertools.product(sizes, (True, False)):
        for case in _jobs(*size, ordered):
            yield case
            yield case.with_gradient()
    yield from _layers(5 * M, 250 * K, 72)
    yield from _layers(10 * K, 2 * K, 64)
    yield from _untouched(4 * M, 250 * K, 72)
    yield from _published()
    for name, build in spellings.PROGRAMS.items():
        function, arguments = build()
        yield Case(f"{name}, accelerated", jsegment.accelerate(function), function, arguments)
