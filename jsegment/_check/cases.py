"""The calls that are checked, and those that are timed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

import jsegment
from jsegment import Segments

Implementation = Literal["xla", "native"]

# For results that are not exact on the inputs' grid, as a share of the largest. It leaves room for
# float32 additions in any order.
_ROUNDING = 1e-4


class Graph(NamedTuple):
    ids: Array | Segments
    indices: Array | Segments  # Rows of a table, which has one for each segment.


class Values(NamedTuple):
    rows: Array  # One for each edge, or the table of a gather.
    weights: Array | None


@dataclasses.dataclass(frozen=True)
class Operation:
    name: str
    ours: Callable[[Values, Graph, int, Implementation], Array]
    slack: float = 0.0
    gathers: bool = False
    multiplies: bool = False


@dataclasses.dataclass(frozen=True)
class Case:
    operation: Operation
    width: int
    dtype: DTypeLike = np.float32
    _: dataclasses.KW_ONLY
    # A prime leaves every chunk and vector a remainder.
    edges: int = 100_003
    segments: int = 5000
    gradient: bool = False
    prepared: bool = False  # Whether ids and indices are passed as `Segments`.

    @property
    def name(self) -> str:
        shape = f"{self.edges:,} x {self.width} into {self.segments:,}"
        words = [f"{np.dtype(self.dtype).name} {self.operation.name}", shape]
        if self.gradient:
            words.append("gradient")
        if self.prepared:
            words.append("Segments")
        return ", ".join(words)


@dataclasses.dataclass(frozen=True)
class Race:
    """A case on ordinary ids, and the same job in `jax.ops`, which is told if they are sorted."""

    case: Case
    plain: Callable[[Values, Graph, int, bool], Array]
    ordered: bool = True

    @property
    def name(self) -> str:
        return f"{'sorted' if self.ordered else 'unsorted'} {self.case.name}"


def _over_rows(
    function: Callable[..., Array],
) -> Callable[[Values, Graph, int, Implementation], Array]:
    # The default fill depends on the dtype, which the reference does not share.
    return lambda values, graph, segments, implementation: function(
        values.rows, graph.ids, segments, fill_value=7, implementation=implementation
    )


def _gather(values: Values, graph: Graph, segments: int, implementation: Implementation) -> Array:
    return jsegment.gather_reduce(
        values.rows,
        graph.indices,
        graph.ids,
        segments,
        weights=values.weights,
        implementation=implementation,
    )


def _plain_sum(values: Values, graph: Graph, segments: int, ordered: bool) -> Array:
    ids = jnp.asarray(graph.ids)
    return jax.ops.segment_sum(values.rows, ids, segments, indices_are_sorted=ordered)


def _plain_max(values: Values, graph: Graph, segments: int, ordered: bool) -> Array:
    ids = jnp.asarray(graph.ids)
    return jax.ops.segment_max(values.rows, ids, segments, indices_are_sorted=ordered)


def _plain_gather(values: Values, graph: Graph, segments: int, ordered: bool) -> Array:
    assert values.weights is not None
    terms = values.rows[graph.indices] * values.weights[:, None]
    return _plain_sum(Values(terms, None), graph, segments, ordered)


def _plain_softmax(values: Values, graph: Graph, segments: int, ordered: bool) -> Array:
    terms = jnp.exp(values.rows - _plain_max(values, graph, segments, ordered)[graph.ids])
    return terms / _plain_sum(Values(terms, None), graph, segments, ordered)[graph.ids]


SUM = Operation("sum", _over_rows(jsegment.unsorted_segment_sum))
MEAN = Operation("mean", _over_rows(jsegment.unsorted_segment_mean), _ROUNDING)
PROD = Operation("prod", _over_rows(jsegment.unsorted_segment_prod), multiplies=True)
MAX = Operation("max", _over_rows(jsegment.unsorted_segment_max))
MIN = Operation("min", _over_rows(functools.partial(jsegment.unsorted_segment_min, ties="first")))
ARGMAX = Operation("argmax", _over_rows(jsegment.segment_argmax))
VAR = Operation("var", _over_rows(jsegment.segment_var), _ROUNDING)
SOFTMAX = Operation("softmax", _over_rows(jsegment.segment_softmax), _ROUNDING)
GATHER = Operation("weighted gather", _gather, gathers=True)

CASES = (
    Case(SUM, 3, edges=101, segments=7),
    Case(SUM, 1),
    Case(SUM, 64, segments=20_000, gradient=True),
    Case(SUM, 4, np.float64, prepared=True),
    Case(SUM, 4, np.int32),
    Case(MEAN, 24, jnp.bfloat16, gradient=True),
    Case(PROD, 2),
    Case(MAX, 8, gradient=True),
    Case(MAX, 1, np.float64),
    Case(MIN, 5, np.float16, gradient=True),
    Case(ARGMAX, 1),
    Case(VAR, 3),
    Case(SOFTMAX, 1, gradient=True),
    Case(GATHER, 16, gradient=True),
    Case(GATHER, 6, gradient=True, prepared=True),
)

# The rows are larger than any L2 cache, and small enough for a card of 8 GB.
_narrow = functools.partial(Case, width=1, edges=16_000_000, segments=250_000)
_wide = functools.partial(Case, width=64, edges=1_000_000, segments=62_500)
RACES = (
    Race(Case(SUM, 64, edges=10_000, segments=1000), _plain_sum),
    Race(_narrow(SUM), _plain_sum),
    Race(_wide(SUM), _plain_sum),
    Race(_wide(SUM), _plain_sum, ordered=False),
    Race(_wide(MAX, gradient=True), _plain_max),
    Race(_wide(GATHER), _plain_gather),
    Race(_wide(GATHER, gradient=True), _plain_gather),
    Race(_narrow(SOFTMAX), _plain_softmax),
)
