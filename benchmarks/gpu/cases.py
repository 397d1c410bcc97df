"""The GPU workloads. `shrink` divides their sizes, for a dry run."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

import jsegment
from benchmarks import inputs, reductions
from benchmarks.family import Obvious
from benchmarks.gpu import pytorch
from benchmarks.inputs import K, M
from benchmarks.timing import BASELINE, OURS, Case, Job, Run, jitted

# OURS is the default as it ships, and BASELINE has no sorted hint.
KERNELS, HINTED, REPEATABLE = "kernels", "hinted jax.ops", "repeatable jax.ops"

Function = Callable[..., Array]


class Forms(NamedTuple):
    """One job, as each library writes it."""

    ours: Callable[[str | None], Function]  # Takes the implementation.
    plain: Callable[[bool], Function]  # Takes the sorted hint.


def _runs(forms: Forms, *arguments: np.ndarray, ordered: bool, peers: bool) -> dict[str, Run]:
    placed = jax.device_put(arguments)
    functions = {
        OURS: forms.ours(None),
        KERNELS: forms.ours("native"),
        BASELINE: forms.plain(False),
    }
    if ordered:
        functions[HINTED] = forms.plain(True)
    runs = {name: jitted(function, *placed) for name, function in functions.items()}
    if peers:
        options = {"xla_gpu_deterministic_ops": True}
        repeatable = jax.jit(forms.plain(ordered), compiler_options=options)
        runs[REPEATABLE] = lambda: repeatable(*placed)
    return runs


def _reduction(
    op: str,
    rows: int,
    segments: int,
    width: int,
    *,
    ordered: bool = True,
    sizes: str = "uniform",
    dtype: DTypeLike = np.float32,
    form: str = "",
    batch: int = 1,
    peers: bool = True,
) -> Case:
    transform, data_batched, ids_batched = reductions.FORMS[form]
    both = functools.partial(reductions.both, op, segments)
    forms = Forms(
        lambda implementation: transform(both(ordered, implementation=implementation)[OURS]),
        lambda hint: transform(both(hint)[BASELINE]),
    )

    def build() -> Job:
        data = inputs.values(*(batch,) * data_batched, rows, *(width,) * (width > 1), dtype=dtype)
        draw = functools.partial(inputs.ids, rows, segments, ordered=ordered, sizes=sizes)
        ids = np.stack([draw(seed=seed) for seed in range(batch)]) if ids_batched else draw()
        reads = 1
        if form == "value and gradient":
            data, reads = inputs.without_ties(data), 2
        runs = _runs(forms, data, ids, ordered=ordered, peers=peers)
        if peers and not form:
            runs |= pytorch.reductions(op, data, ids, segments, ordered)
        return Job(runs, reads * data.nbytes + ids.nbytes, 0.1 if dtype == jnp.bfloat16 else 1e-3)

    on_cpu = reductions.case(
        op, rows, segments, width, ordered=ordered, sizes=sizes, dtype=dtype, form=form, batch=batch
    )
    return Case(on_cpu.name, build)


def _gather(edges: int, nodes: int, width: int) -> Case:
    forms = Forms(
        lambda implementation: functools.partial(
            jsegment.gather_reduce, num_segments=nodes, implementation=implementation
        ),
        lambda hint: lambda table, indices, ids: Obvious(ids, nodes, hint).sum(table[indices]),
    )

    def build() -> Job:
        indices = inputs.ids(edges, nodes, ordered=False, seed=3)
        arguments = inputs.values(nodes, width), indices, inputs.ids(edges, nodes, ordered=True)
        runs = _runs(forms, *arguments, ordered=True, peers=True)
        return Job(runs | pytorch.bags(*arguments, nodes))

    return Case(f"sorted gather and sum, {inputs.size(edges, nodes, width)}", build)


def _softmax(rows: int, segments: int) -> Case:
    forms = Forms(
        lambda implementation: functools.partial(
            jsegment.segment_softmax, num_segments=segments, implementation=implementation
        ),
        lambda hint: lambda x, ids: Obvious(ids, segments, hint).softmax(x),
    )

    def build() -> Job:
        data, ids = inputs.values(rows), inputs.ids(rows, segments, ordered=True)
        return Job(_runs(forms, data, ids, ordered=True, peers=True), data.nbytes + ids.nbytes)

    return Case(f"sorted softmax, {inputs.size(rows, segments, 1)}", build)


def main_cases(shrink: int) -> Iterator[Case]:
    million = M // shrink
    rows, segments = 4 * million, million // 4
    yield _reduction("sum", 64 * million, million, 1)
    yield _reduction("max", 64 * million, million, 1)
    yield _reduction("sum", 16 * million, million, 8)
    yield _reduction("sum", rows, segments, 64)
    yield _reduction("sum", rows, segments, 64, sizes="power-law")
    yield _reduction("sum", rows, 256, 64)
    yield _reduction("sum", rows, segments, 64, ordered=False)
    yield _reduction("sum", rows, segments, 64, dtype=jnp.bfloat16)
    yield _reduction("max", rows, segments, 64, form="value and gradient")
    yield _gather(rows, segments, 64)
    yield _softmax(64 * million, million)


def cliffs(shrink: int) -> Iterator[Case]:
    """Each touches more memory than L2 holds, but for the scans.

    They leave out the peers, since deterministic ops can be hundreds of times slower.
    """
    elements, batch = 64 * M // shrink, max(64 * K // shrink, 2)
    for op, ordered in (("sum", True), ("sum", False), ("max", True), ("max", False)):
        shape = functools.partial(_reduction, op, ordered=ordered, peers=False)
        for width in (1, 3, 7, 16, 100, 512):
            yield shape(elements // width, elements // width // 20, width)
        for width in (1, 32):
            rows = elements // 2 // width
            if ordered:
                yield shape(rows, 1, width)
            yield shape(rows, rows, width, sizes="equal")
            yield shape(rows, rows // 20, width, sizes="power-law")
            yield shape(rows // 20, rows, width)
        for ids in ("shared", "batched"):
            form = f"vmap with {ids} ids"
            yield shape(elements // 128, elements // 2560, 8, form=form, batch=16)
            yield shape(400, 20, 1, form=form, batch=batch)
        for width in (1, 16):
            yield shape(100, 10, width, form="scan", batch=max(batch // 64, 2))
