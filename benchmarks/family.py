"""Softmax and the rest of the family, each beside its obvious form in `jax.ops`."""

import functools
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec

import jax
import jax.numpy as jnp
from jax import Array

import jsegment
from benchmarks import inputs
from benchmarks.inputs import K, M
from benchmarks.timing import BASELINE, OURS, Case, Job, jitted


class Obvious:
    """What a user of `jax.ops` writes. It takes no care over padding, cancellation or `-inf`."""

    def __init__(self, ids: Array, segments: int, ordered: bool) -> None:
        scatter = {"segment_ids": ids, "num_segments": segments, "indices_are_sorted": ordered}
        self.ids, self.segments, self.ordered = ids, segments, ordered
        self.sum = functools.partial(jax.ops.segment_sum, **scatter)
        self.max = functools.partial(jax.ops.segment_max, **scatter)
        self.min = functools.partial(jax.ops.segment_min, **scatter)

    def count(self, x: Array) -> Array:
        return self.sum(jnp.ones_like(self.ids))

    def gather(self, x: Array) -> Array:
        return x[self.ids]

    def mean(self, x: Array) -> Array:
        return (self.sum(x).T / self.count(x).clip(1)).T

    def var(self, x: Array) -> Array:
        return self.mean((x - self.mean(x)[self.ids]) ** 2)

    def std(self, x: Array) -> Array:
        return jnp.sqrt(self.var(x))

    def normalize(self, x: Array) -> Array:
        return (x - self.mean(x)[self.ids]) * jax.lax.rsqrt(self.var(x) + 1e-5)[self.ids]

    def softmax(self, x: Array) -> Array:
        terms = jnp.exp(x - self.max(jax.lax.stop_gradient(x))[self.ids])
        return terms / self.sum(terms)[self.ids]

    def logsumexp(self, x: Array) -> Array:
        largest = self.max(jax.lax.stop_gradient(x))
        return largest + jnp.log(self.sum(jnp.exp(x - largest[self.ids])))

    def log_softmax(self, x: Array) -> Array:
        return x - self.logsumexp(x)[self.ids]

    def argmax(self, x: Array) -> Array:
        rows = jax.lax.broadcasted_iota(jnp.int32, x.shape, 0)
        first = self.min(jnp.where(x == self.max(x)[self.ids], rows, len(x)))
        return jnp.where(first < len(x), first, -1)

    def _starts(self, x: Array) -> Array:
        return jnp.cumsum(self.count(x)) - self.count(x)

    def cumsum(self, x: Array) -> Array:
        order = slice(None) if self.ordered else jnp.argsort(self.ids)
        totals = jnp.cumsum(x[order], axis=0)
        result = totals - (totals - x[order])[self._starts(x)][self.ids[order]]
        return result if self.ordered else jnp.empty_like(x).at[order].set(result)

    def median(self, x: Array) -> Array:
        keys = jnp.broadcast_to(self.ids, x.T.shape).T
        ranked, counts = jax.lax.sort((keys, x), 0, num_keys=2)[1], self.count(x)
        middle = sum(ranked[self._starts(x) + (counts - low) // 2] for low in (0, 1)) / 2
        return jnp.where(counts > 0, middle.T, 0).T


def case(
    name: str,
    rows: int,
    segments: int,
    width: int,
    *,
    ordered: bool = True,
    gradient: bool = False,
) -> Case:
    function = getattr(jsegment, f"segment_{name}")

    def ours(x: Array, ids: Array) -> Array:
        if name == "count":
            return function(ids, segments)
        return function(x, ids) if name == "gather" else function(x, ids, segments)

    def baseline(x: Array, ids: Array) -> Array:
        return getattr(Obvious(ids, segments, ordered), name)(x)

    def build() -> Job:
        data = inputs.values(segments if name == "gather" else rows, *(width,) * (width > 1))
        ids = inputs.ids(rows, segments, ordered=ordered)
        runs = {OURS: ours, BASELINE: baseline}
        if gradient:
            runs = {
                library: jax.value_and_grad(lambda x, ids, run=run: (run(x, ids) ** 3).sum())
                for library, run in runs.items()
            }
        timed = {library: jitted(run, data, ids) for library, run in runs.items()}
        if name in ("var", "std") and width == 1 and not gradient and find_spec("numbagg"):
            grouped = getattr(import_module("numbagg"), f"group_nan{name}")
            timed["numbagg"] = lambda: grouped(data, ids, num_labels=segments, ddof=0)
        return Job(timed)

    title = f"{'sorted' if ordered else 'unsorted'} {name}, {inputs.size(rows, segments, width)}"
    return Case(title + ", value and gradient" * gradient, build)


def main_cases() -> Iterator[Case]:
    yield case("softmax", 8 * M, 100 * K, 1)
    yield case("var", 8 * M, 100 * K, 1, ordered=False)


def other_cases() -> Iterator[Case]:
    smooth = ["var", "std", "normalize", "softmax", "log_softmax", "logsumexp"]
    for name in ("count", "gather", *smooth, "argmax", "cumsum", "median"):
        for ordered in (True, False):
            for rows, width in ((2 * M, 1), (200 * K, 32))[: 1 if name == "count" else 2]:
                rows //= 10 if name == "median" else 1
                yield case(name, rows, rows // 40, width, ordered=ordered)
    yield case("var", 2 * M, 500, 1, ordered=False)
    for name in ("var", "normalize", "softmax", "logsumexp"):
        yield case(name, 2 * M, 50 * K, 1, gradient=True)
        yield case(name, 200 * K, 5 * K, 32, gradient=True)
