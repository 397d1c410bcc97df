"""The whole policy for what runs one call, with every threshold that it uses."""

import enum
import math
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jsegment._backends.products import Product
from jsegment._backends.spec import BY_COLUMN, Factor, Op, Scale, Shapes, Slot, Spec
from jsegment._backends.xla import is_narrow
from jsegment._backends.xla_tactics import Tactics
from jsegment._dtypes import INT32, accumulator

# A plain float32 sum of this many terms is within 1e-5 × Σ|x| in any order.
SHORT = 160
# On CPU, XLA compiles this many elements into the loop around them, for less than any call costs.
SMALL_CALL = 4096
# Unless the rows are gathered or scaled, that stays ahead up to so many edges and elements.
_FEW_EDGES, _FEW_ELEMENTS = 512, 2**14
# For a float32 sum of scalars, up to this many. Only long sorted runs would do better in a kernel.
_FEW_SCALARS = 2048
# Past SHORT edges, it sums rows of up to this width in float64 at no cost. Wider ones get totals
# for each stretch of edges, which is cheap up to so many segments.
_WIDEST_DOUBLE, _STRETCH, _STRETCHED_SEGMENTS = 2, 128, 64
# Up to this many elements, an example of a batch costs the kernels more to set up than to reduce.
_SMALL_EXAMPLE = 400
_LARGE_BATCH = 2**14  # Elements in all the examples, from which it pays to transpose them.
# From this width, one pass gives a weighted gather's two gradients sooner than a pass for each.
_PAIRED_WIDTH = 32

# These three, for CUDA, come from reasoning and not from measurement.
# A reduction is seven or more launches, some 30 µs, and about a second of compilation. At 100 terms
# a nanosecond, XLA's one scatter of this many has only just taken longer.
_FEWEST_TERMS = 2**22
# Below this, only very wide rows reach _FEWEST_TERMS. XLA's atomics on those hardly contend.
_FEWEST_EDGES = 2**14
# A custom call stops fusion, so whatever it reads or writes for each edge is held in memory. Up to
# this many elements, that is a small multiple of the ids, which are held anyway.
_WIDEST_EDGE_ROW = 4

_MOST_CUDA_BATCH_AXES = 8  # As in kernels/cuda/arguments.h.
# These have no CUDA kernel, but are only a step in the gradient of an op that has one.
XLA_STEPS = frozenset({Op.others})
_SCANS = (Op.cumsum, Op.others, Op.rank, Op.top)
_FLOATS = tuple(map(np.dtype, (np.float32, np.float64, jnp.bfloat16, np.float16)))
_INLINED = (np.dtype(np.float32), INT32)
EXPORTED = "an exported module must run without jsegment"
CUDA_OFF = "the CUDA kernels are off unless JSEGMENT_CUDA=1"
_SPLIT = "jit splits it over devices, and would gather the rows for a kernel"


class Route(enum.Enum):
    xla = "xla"
    cpu = "native (the CPU kernels)"
    columns = "native (the CPU kernels, with the batch as columns)"
    sharded = "native (the CPU kernels, on each device's share)"
    passes = "separate passes"
    masking = "separate passes for the mask"
    cuda = "native (the CUDA kernels)"
    refused = "nothing (implementation='native' is refused)"


class Platform(NamedTuple):
    name: str
    devices: int = 1  # How many XLA may split the call over.
    exporting: bool = False
    meshed: bool = False  # Whether those form one mesh, none of whose axes is manual.
    enabled: bool = True  # Whether the default may take the kernels.
    repeatable: bool = False  # Whether XLA was asked for the same bits on every run.
    load_error: str | None = None


class Choice(NamedTuple):
    route: Route
    reason: str
    tactics: Tactics  # Only for `Route.xla`.


def choose(spec: Spec, shapes: Shapes, platform: Platform) -> Choice:
    route, reason = _route(spec, shapes, platform)
    if spec.op is Op.moments and route is not Route.cpu:
        route = Route.passes
    fills = shapes.fill is not None and spec.reduces(shapes)
    if shapes.mask is not None and (route is Route.cuda or (route is Route.cpu and fills)):
        route = Route.masking
    tactics = Tactics(devices=platform.devices)
    if route is Route.xla and platform.name == "cuda" and is_narrow(spec.features(shapes)):
        # Given the hint, XLA gives each run of rows a warp, with a thread for each column.
        tactics = replace(tactics, hints_order=False)
    if route is Route.xla and platform.name == "cpu" and not platform.exporting:
        tactics = _standing_in(spec, shapes, tactics) if spec.implementation is None else tactics
    return Choice(route, reason, tactics)


def pairs_gradients(spec: Spec, shapes: Shapes) -> bool:
    """Whether a sum's gradients in its table and its weights should reach a back end together."""
    width, rows = math.prod(spec.features(shapes)), (shapes.table, shapes.weights)
    gathers = spec.slot is Slot.segments and shapes.indices is not None and shapes.segments is None
    plain = spec.factor is Factor.none and not spec.batch_rank and not spec.clamped
    single = all(x is not None and x.dtype == spec.dtype == np.float32 for x in rows)
    return gathers and plain and single and isinstance(width, int) and width >= _PAIRED_WIDTH


def choose_product(product: Product, platform: Platform) -> tuple[Route, str]:
    """What runs a step of `segment_matmul`."""
    asked, missing = f"implementation={product.implementation!r} asks for it", platform.load_error
    if platform.name != "cpu":
        missing = "its products have a kernel only for cpu"
    elif product.dtype not in _FLOATS:
        missing = f"the kernels do not take {product.dtype}"
    if product.implementation == "xla":
        return Route.xla, asked
    if product.implementation == "native":
        return (Route.refused, missing) if missing else (Route.cpu, asked)
    if reason := missing or (platform.exporting and EXPORTED) or (platform.devices > 1 and _SPLIT):
        return Route.xla, reason
    return Route.cpu, "they multiply the rows where they lie"


def _route(spec: Spec, shapes: Shapes, platform: Platform) -> tuple[Route, str]:
    asked = f"implementation={spec.implementation!r} asks for it"
    if spec.implementation == "xla":
        return Route.xla, asked
    if spec.implementation is None and platform.exporting:
        return Route.xla, EXPORTED
    if missing := _missing_kernel(spec, shapes, platform):
        return Route.xla if spec.implementation is None else Route.refused, missing
    if platform.name == "cuda" and spec.op in XLA_STEPS:
        return Route.xla, "this step has no CUDA kernel"
    if any(
        0 in shape for shape in (spec.shape(shapes), *(x.shape for x in shapes.present().values()))
    ):
        return Route.xla, "an array is empty"
    if spec.implementation == "native":
        return Route[platform.name], asked
    if platform.devices > 1 and platform.name == "cpu" and _shares_out(spec, shapes, platform):
        return Route.sharded, "it is a plain sum, whose shares can be added"
    if platform.devices > 1:
        return Route.xla, _SPLIT
    return _on_cpu(spec, shapes) if platform.name == "cpu" else _on_cuda(spec, shapes, platform)


def _on_cpu(spec: Spec, shapes: Shapes) -> tuple[Route, str]:
    examples, rows = spec.examples(shapes), max(spec.num_segments, spec.table_rows)
    elements = max(spec.edges(shapes), rows) * math.prod(spec.features(shapes))
    many = examples * elements >= _LARGE_BATCH
    if many and elements <= _SMALL_EXAMPLE and _differ_only_in_rows(spec, shapes):
        return Route.columns, "the examples are many and small, and share their ids"
    scalar_sum = spec.op is Op.sum and math.prod(spec.features(shapes)) == 1
    short = spec.edges(shapes) <= (_FEW_EDGES if scalar_sum and not many else SHORT)
    small = short and elements <= (_SMALL_EXAMPLE if many else SMALL_CALL)
    if (small and spec.op not in _SCANS) or _is_few(spec, shapes):
        return Route.xla, "it is so small that XLA's inline loop costs less than a call"
    return Route.cpu, "they are faster at this size"


def _is_few(spec: Spec, shapes: Shapes) -> bool:
    edges, width = spec.edges(shapes), math.prod(spec.features(shapes))
    plain = shapes.indices is None and spec.scale is Scale.none and spec.slot is not Slot.weights
    if not plain or spec.op not in (Op.sum, Op.max, Op.min) or spec.dtype not in _INLINED:
        return False
    elements = spec.examples(shapes) * max(edges, spec.num_segments) * width
    if _drifts(spec, shapes):
        most = _FEW_SCALARS if width == 1 else _FEW_EDGES
        cheap = width <= _WIDEST_DOUBLE or _has_stretches(spec, shapes)
    else:
        most, cheap = _FEW_EDGES, spec.op is Op.sum or _fills_vectors(width)
    return edges <= most and elements <= _FEW_ELEMENTS and cheap


def _on_cuda(spec: Spec, shapes: Shapes, platform: Platform) -> tuple[Route, str]:
    edges = spec.examples(shapes) * spec.edges(shapes)
    if not platform.enabled:
        return Route.xla, CUDA_OFF
    if (platform.repeatable or spec.repeatable) and spec.races(shapes):
        return Route.xla, "a kernel would have to sort the ids to repeat its bits"
    if edges < _FEWEST_EDGES or edges * math.prod(spec.features(shapes)) < _FEWEST_TERMS:
        return Route.xla, "it is too small to repay a kernel's launches"
    per_edge = [shapes.weights, shapes.probe_weights, shapes.mask]
    per_edge += [shapes.table, shapes.probe] if shapes.indices is None else []
    held = [x.shape for x in per_edge if x is not None] + (
        [] if spec.reduces(shapes) else [spec.shape(shapes)]
    )
    if any(math.prod(shape[spec.batch_rank + 1 :]) > _WIDEST_EDGE_ROW for shape in held):
        return Route.xla, "a kernel would stop XLA from fusing its wide rows"
    return Route.cuda, "JSEGMENT_CUDA=1 offers them, and it is large"


def _shares_out(spec: Spec, shapes: Shapes, platform: Platform) -> bool:
    edges, plain = spec.edges(shapes), spec.op is Op.sum and spec.factor is Factor.none
    return (
        plain
        and platform.meshed
        and not spec.batch_rank
        and edges % platform.devices == 0
        and edges // platform.devices > SHORT
        # Every device gets the whole table, and all the segments.
        and edges >= max(spec.table_rows, spec.num_segments)
    )


def _differ_only_in_rows(spec: Spec, shapes: Shapes) -> bool:
    batched = {r for r, x in shapes.present().items() if math.prod(x.shape[: spec.batch_rank]) > 1}
    by_column = spec.slot is not Slot.weights and spec.op not in (Op.rank, Op.moments, Op.top)
    return by_column and bool(batched) and batched <= BY_COLUMN


def _standing_in(spec: Spec, shapes: Shapes, tactics: Tactics) -> Tactics:
    """How XLA is as accurate as the CPU kernel that it stands for, at the least cost."""
    if spec.op is not Op.sum or not spec.reduces(shapes):
        # A second scatter, to find the empty groups, takes longer than a pass over so few.
        few = spec.num_segments <= SMALL_CALL
        return replace(tactics, keyed=few and _fills_vectors(math.prod(spec.features(shapes))))
    if spec.scale is not Scale.none:  # A mean may be in range where its sum is not.
        return replace(tactics, wide_totals=spec.dtype in (np.float32, jnp.bfloat16))
    if tactics.devices == 1 and _drifts(spec, shapes) and _has_stretches(spec, shapes):
        return replace(tactics, stretch=_STRETCH)
    return replace(tactics, wide_totals=_drifts(spec, shapes))


def _drifts(spec: Spec, shapes: Shapes) -> bool:
    """Whether a plain float32 scatter could round too often."""
    sums = spec.op is Op.sum and spec.reduces(shapes)
    return sums and spec.dtype == np.float32 and spec.edges(shapes) > SHORT


def _has_stretches(spec: Spec, shapes: Shapes) -> bool:
    groups = max(spec.num_segments, spec.table_rows)
    few = spec.edges(shapes) <= _FEW_EDGES and groups <= _STRETCHED_SEGMENTS
    width = math.prod(spec.features(shapes))
    return few and shapes.fill is None and width > _WIDEST_DOUBLE and _fills_vectors(width)


def _fills_vectors(width: int) -> bool:
    """On other rows, XLA's scatter is no faster than a call, and slow for integer keys."""
    return width in (1, 2, 4) or width % 8 == 0


def _missing_kernel(spec: Spec, shapes: Shapes, platform: Platform) -> str | None:
    if platform.name not in ("cpu", "cuda"):
        return "there are kernels only for cpu and cuda"
    counted = shapes.table is not None and shapes.table.dtype == np.bool_ and spec.dtype == INT32
    if counted and platform.name == "cpu" and spec.op is Op.sum:
        shapes = shapes._replace(table=None)  # They count bools as they are.
    if (dtype := _unsupported_dtype(spec, shapes)) is not None:
        return f"the kernels do not take {dtype}"
    if platform.name == "cuda":
        if spec.op in _SCANS and spec.op not in XLA_STEPS:
            return "scans and selections run only on XLA there"
        if spec.batch_rank > _MOST_CUDA_BATCH_AXES:
            return f"the kernels take at most {_MOST_CUDA_BATCH_AXES} batch axes"
        if math.prod(spec.features(shapes)) >= 2**31:
            return "the kernels take rows of fewer than 2**31 elements"
    return platform.load_error


def _unsupported_dtype(spec: Spec, shapes: Shapes) -> np.dtype | None:
    groups = [(spec.dtype, [shapes.table, shapes.weights, shapes.segments])]
    if shapes.probe is not None and shapes.center is not None:
        compared = shapes.probe if spec.factor is Factor.none else shapes.center
        groups.append((compared.dtype, [shapes.probe, shapes.probe_weights, shapes.offset]))
    elif shapes.probe is not None:
        groups.append((shapes.probe.dtype, []))
    for result, inputs in groups:
        if result not in (*_FLOATS, INT32):
            return result
        for dtype in (x.dtype for x in inputs if x is not None and x.dtype != INT32):
            if dtype not in _FLOATS or accumulator(dtype) != accumulator(result):
                return dtype
    return None
