"""Masks, the best few rows and padded batches, each beside its best forms in plain JAX."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jsegment
from benchmarks import inputs
from benchmarks.family import Obvious
from benchmarks.inputs import K, M
from benchmarks.timing import BASELINE, OURS, Case, Job, jitted


def plainly_masked(name: str, ops: Obvious, x: Array, mask: Array) -> Array:
    if name == "max":
        return ops.max(jnp.where(mask, x, -jnp.inf))
    if name == "softmax":
        return ops.softmax(jnp.where(mask, x, -jnp.inf))
    total = ops.sum(jnp.where(mask, x, 0))
    if name == "sum":
        return total
    counts = ops.sum(mask.astype(x.dtype)).clip(1)
    if name == "mean":
        return total / counts
    return ops.sum(jnp.where(mask, x - (total / counts)[ops.ids], 0) ** 2) / counts


def _starts(ops: Obvious) -> tuple[Array, Array]:
    counts = ops.count(ops.ids)
    return jnp.cumsum(counts) - counts, counts


def _top_by_passes(k: int, ops: Obvious, x: Array) -> Array:
    found, rows = [], jax.lax.broadcasted_iota(jnp.int32, x.shape, 0)
    for _ in range(k):
        found.append(ops.max(x))
        x = jnp.where(rows == ops.argmax(x)[ops.ids], -jnp.inf, x)
    return jnp.stack(found, 1)


def _to_dense(length: int, ops: Obvious, x: Array, fill: float = 0) -> Array:
    starts, counts = _starts(ops)
    places = starts[:, None] + jnp.arange(length)
    places = places if ops.ordered else jnp.argsort(ops.ids)[places]
    return jnp.where((jnp.arange(length) < counts[:, None]).T, x[places].T, fill).T


def _top_of_dense(k: int, length: int, ops: Obvious, x: Array) -> Array:
    return jax.lax.top_k(_to_dense(length, ops, x, -jnp.inf), k, axis=1)[0]


def _from_dense(ops: Obvious, dense: Array) -> Array:
    rows = jnp.arange(len(ops.ids))
    places = rows if ops.ordered else rows.at[jnp.argsort(ops.ids)].set(rows)
    return dense[ops.ids, places - _starts(ops)[0][ops.ids]]


def case(name: str, rows: int, width: int, ordered: bool, k: int = 4) -> Case:
    segments, columns = rows // 40, (width,) * (width > 1)

    def build() -> Job:
        ids, x = inputs.ids(rows, segments, ordered=ordered), inputs.values(rows, *columns)
        length, arrays = int(np.bincount(ids).max()), (x,)
        ours: Callable[..., Any]
        if name == "top_k":
            ours = lambda ids, x: jsegment.segment_top_k(x, ids, segments, k=k)[0]  # noqa: E731
            plain = {
                BASELINE: functools.partial(_top_by_passes, k),
                "lax.top_k": functools.partial(_top_of_dense, k, length),
            }
        elif name == "to_dense":
            dense = functools.partial(jsegment.segment_to_dense, max_length=length)
            ours = lambda ids, x: dense(x, ids, segments)[0]  # noqa: E731
            plain = {BASELINE: functools.partial(_to_dense, length)}
        elif name == "from_dense":
            arrays = (inputs.values(segments, length, *columns),)
            ours = lambda ids, x: jsegment.segment_from_dense(x, ids)  # noqa: E731
            plain = {BASELINE: _from_dense}
        else:
            prefix = "unsorted_" * (name in ("sum", "mean", "max"))
            function, arrays = getattr(jsegment, f"{prefix}segment_{name}"), (x, x > -1)
            ours = lambda ids, x, mask: function(x, ids, segments, where=mask)  # noqa: E731
            plain = {BASELINE: functools.partial(plainly_masked, name)}
        runs = {
            key: jitted(lambda i, *x, f=f: f(Obvious(i, segments, ordered), *x), ids, *arrays)
            for key, f in plain.items()
        }
        return Job({OURS: jitted(ours, ids, *arrays)} | runs)

    title = {"top_k": f"top {k}"}.get(name, name if "dense" in name else f"{name} with a mask")
    return Case(
        f"{'un' * (not ordered)}sorted {title}, {inputs.size(rows, segments, width)}", build
    )


def cases() -> Iterator[Case]:
    for name in ("sum", "mean", "max", "var", "softmax", "top_k", "to_dense", "from_dense"):
        for rows, width in ((M, 1), (200 * K, 32)):
            yield from (case(name, rows, width, ordered) for ordered in (True, False))
