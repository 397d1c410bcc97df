"""One layer's value and gradient beside its plain form, and a matrix for each segment."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

import jsegment
from benchmarks import inputs, pytorch
from benchmarks.inputs import K
from benchmarks.timing import BASELINE, OURS, Case, Job, jitted
from examples import layers, plain_layers

NAMES = ["transformer", "gatv2", "pna", "edge_mlp"]
HEADS = 4


def parameter_shapes(width: int) -> dict[str, tuple[int, ...]]:
    shapes = dict.fromkeys(("query", "key", "value"), (width, HEADS, width // HEADS))
    shapes |= {"a": (HEADS, width // HEADS), "w": (width, width)}
    return shapes | {"mix": (4 * width, width), "pair": (2 * width, width)}


def trained(layer: Callable[..., Array]) -> Callable[..., Any]:
    return jax.value_and_grad(lambda p, x, graph: (layer(p, x, graph) ** 2).mean(), (0, 1))


def layer_case(name: str, title: str, make: Callable[[], inputs.Graph], width: int = 64) -> Case:
    def build() -> Job:
        nodes, *ends = make()
        shapes = enumerate(parameter_shapes(width).items())
        p = {key: inputs.values(*shape, seed=seed) / 8 for seed, (key, shape) in shapes}
        arguments = p, inputs.values(nodes, width, seed=20), layers.Graph(*ends)
        forms = {OURS: layers, BASELINE: plain_layers}
        steps = {library: trained(getattr(form, name)) for library, form in forms.items()}
        programs = {key: jax.jit(f).lower(*arguments).compile() for key, f in steps.items()}
        placed = jax.device_put(arguments)
        return Job(
            {key: functools.partial(program, *placed) for key, program in programs.items()},
            tolerance=1e-2,
            held={key: x.memory_analysis().temp_size_in_bytes for key, x in programs.items()},
        )

    return Case(f"{name} layer, {title} × {width}, value and gradient", build)


def matmul_case(rows: int, matrices: int, width: int) -> Case:
    def build() -> Job:
        x, weights = inputs.values(rows, width), inputs.values(matrices, width, width, seed=2)
        ids = inputs.ids(rows, matrices, ordered=True)
        counts = np.bincount(ids, minlength=matrices).astype(np.int32)
        runs = {
            OURS: jitted(jsegment.segment_matmul, x, weights, ids),
            "ragged_dot": jitted(jax.lax.ragged_dot, x, weights, counts),
        }
        return Job(runs | pytorch.products(x, weights, counts))

    return Case(f"segment_matmul, {inputs.short(rows)} rows, {matrices} of {width}²", build)


def cases() -> Iterator[Case]:
    small = functools.partial(inputs.random_graph, 10 * K, 2 * K)
    for title, make in (("tolokers", inputs.tolokers), ("10k → 2k", small)):
        yield from (layer_case(name, title, make) for name in NAMES)
    for size in ((20 * K, 8, 128), (4096, 64, 256), (10 * K, 1000, 16)):
        yield matmul_case(*size)
