"""The plain reductions: the main workloads, and the shapes where a kernel might be slow."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jsegment
from benchmarks import inputs, pytorch
from benchmarks.inputs import K, M
from benchmarks.timing import BASELINE, OURS, Case, Job, jitted

Function = Callable[[Array, Array], Any]


def both(op: str, segments: int, ordered: bool, **options: Any) -> dict[str, Function]:
    """One reduction, as each library writes it."""
    ours = getattr(jsegment, f"{'' if ordered else 'unsorted_'}segment_{op}")
    scatter = getattr(jax.ops, f"segment_{op}", jax.ops.segment_sum)

    def baseline(data: Array, ids: Array) -> Array:
        result = scatter(data, ids, segments, indices_are_sorted=ordered)
        if op not in ("mean", "sqrt_n"):
            return result
        counts = scatter(jnp.ones(ids.shape), ids, segments, indices_are_sorted=ordered).clip(1)
        return (result.T / (counts if op == "mean" else jnp.sqrt(counts))).T

    return {OURS: lambda data, ids: ours(data, ids, segments, **options), BASELINE: baseline}


def with_gradient(function: Function) -> Function:
    def value_and_gradient(data: Array, *rest: Array) -> Any:
        value, pull_back = jax.vjp(lambda x: function(x, *rest), data)
        return value, pull_back(value)

    return value_and_gradient


def in_scan(function: Function) -> Function:
    def steps(data: Array, ids: Array) -> Array:
        return jax.lax.map(lambda step: function(*step), (data, ids))

    return steps


# What is done to the function, and the batch axes that the data and the ids then have.
FORMS: dict[str, tuple[Callable[[Function], Function], bool, bool]] = {
    "": (lambda function: function, False, False),
    "value and gradient": (with_gradient, False, False),
    "vmap with shared ids": (functools.partial(jax.vmap, in_axes=(0, None)), True, False),
    "vmap with batched ids": (jax.vmap, True, True),
    "scan": (in_scan, True, True),
}


def case(
    op: str,
    rows: int,
    segments: int,
    width: int,
    *,
    ordered: bool = True,
    sizes: str = "uniform",
    dtype: Any = np.float32,
    form: str = "",
    batch: int = 1,
    peers: bool = False,
    **options: Any,
) -> Case:
    transform, data_batched, ids_batched = FORMS[form]

    def build() -> Job:
        shape = (batch,) * data_batched + (rows,) + (width,) * (width > 1)
        data = inputs.values(*shape, dtype=dtype)
        if op == "max" and form == "value and gradient":
            data = inputs.without_ties(data)  # So that every tie rule agrees with jax.ops.
        draw = functools.partial(inputs.ids, rows, segments, ordered=ordered, sizes=sizes)
        ids = np.stack([draw(seed=seed) for seed in range(batch)]) if ids_batched else draw()
        runs = {
            name: jitted(transform(f), data, ids)
            for name, f in both(op, segments, ordered, **options).items()
        }
        if peers:
            runs |= pytorch.reductions(op, data, ids, segments, ordered)
        # Some peers accumulate in bfloat16.
        return Job(runs, data.nbytes + ids.nbytes, 0.1 if dtype == jnp.bfloat16 else 1e-3)

    kind = "" if dtype == np.float32 else f"{np.dtype(dtype).name} "
    details = [
        f"{'sorted' if ordered else 'unsorted'} {kind}{op}",
        inputs.size(rows, segments, width),
        sizes != "uniform" and f"{sizes} sizes",
        form + f" of {inputs.short(batch)}" * data_batched,
        *(f"{name}={value!r}" for name, value in options.items()),
    ]
    return Case(", ".join(filter(None, details)), build)


def main_cases() -> Iterator[Case]:
    peered = functools.partial(case, peers=True)
    yield peered("sum", 8 * M, 100 * K, 1)
    yield peered("max", 8 * M, 100 * K, 1)
    yield peered("max", 8 * M, 100 * K, 1, sizes="power-law")
    yield peered("sum", 8 * M, 100 * K, 1, ordered=False)
    yield peered("sum", 2 * M, 100 * K, 8)
    yield peered("sum", 2 * M, 100 * K, 8, ordered=False)
    yield peered("sum", M, 50 * K, 64)
    yield peered("sum", M, 50 * K, 64, ordered=False)
    yield peered("max", M, 50 * K, 64, ordered=False)
    yield peered("sum", M, 50 * K, 64, dtype=jnp.bfloat16)
    yield case("max", M, 50 * K, 64, form="value and gradient")


def other_ops() -> Iterator[Case]:
    yield case("max", M, 50 * K, 64, form="value and gradient", ties="split")
    for ordered in (True, False):
        for shape in ((8 * M, 100 * K, 1), (M, 50 * K, 64)):
            for op in ("mean", "prod"):
                yield case(op, *shape, ordered=ordered)
            yield case("sum", *shape, ordered=ordered, form="value and gradient")


def cliffs() -> Iterator[Case]:
    for op in ("sum", "max"):
        for ordered in (True, False):
            each = functools.partial(case, op, ordered=ordered)
            for width in (1, 3, 7, 16, 100, 512):
                rows = min(4 * M, 32 * M // width // K * K)
                yield each(rows, rows // 20, width)
            yield each(M, 10 * K, 64)
            for rows, width in ((2 * M, 1), (M, 4), (250 * K, 32)):
                if ordered:
                    yield each(rows, 1, width)
                yield each(rows, rows, width, sizes="equal")
                yield each(rows, rows // 20, width, sizes="power-law")
                yield each(rows // 20, rows, width)
            for form in ("vmap with shared ids", "vmap with batched ids"):
                yield each(50 * K, 2500, 8, form=form, batch=16)
                yield each(200, 20, 1, form=form, batch=4 * K)
                yield each(40, 8, 4, form=form, batch=10 * K)


def in_cache() -> Iterator[Case]:
    """Mostly too little work for a second core. A `scan` takes the dispatch out of small calls."""
    for ordered in (True, False):
        for op, widths in (("sum", (1, 3, 4, 8, 32)), ("max", (1, 4, 32))):
            each = functools.partial(case, op, ordered=ordered)
            for width in widths:
                yield each(100, 10, width, form="scan", batch=K)
                yield each(300, 30, width, form="scan", batch=64)
                yield each(2 * K, 500, width, form="scan", batch=16)
                yield each(30 * K, 1500, width)
                yield each(30 * K, 15 * K, width)


def forces(atoms: int, gradient: bool) -> Case:
    """Adds each pair's force to the neighbour, whose ids are in no order."""

    def build() -> Job:
        ids = inputs.neighbour_list(atoms).senders
        data = inputs.values(len(ids), 3)
        transform = with_gradient if gradient else lambda function: function
        runs = {
            name: jitted(transform(f), data, ids) for name, f in both("sum", atoms, False).items()
        }
        if not gradient:
            runs |= pytorch.reductions("sum", data, ids, atoms, False)
        return Job(runs, data.nbytes + ids.nbytes)

    size = inputs.size(50 * atoms, atoms, 3)
    return Case(f"forces over a neighbour list, {size}" + ", value and gradient" * gradient, build)


def molecular() -> Iterator[Case]:
    return (forces(atoms, gradient) for atoms in (K, 100 * K) for gradient in (False, True))
