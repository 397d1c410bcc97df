"""Fast, accurate segment reductions for JAX."""

from jsegment import ops
from jsegment._backends.loading import load_kernels
from jsegment._frontend.segments import Segments
from jsegment._ops.attention import gather_dot, segment_attention
from jsegment._ops.gather import gather_reduce
from jsegment._ops.matmul import segment_matmul
from jsegment._ops.moments import segment_normalize, segment_std, segment_var
from jsegment._ops.ranks import segment_argmax, segment_argmin, segment_median, segment_quantile
from jsegment._ops.reductions import (
    segment_max,
    segment_mean,
    segment_min,
    segment_prod,
    segment_sqrt_n,
    segment_sum,
    unsorted_segment_max,
    unsorted_segment_mean,
    unsorted_segment_min,
    unsorted_segment_prod,
    unsorted_segment_sqrt_n,
    unsorted_segment_sum,
)
from jsegment._ops.rows import segment_count, segment_cumsum, segment_gather
from jsegment._ops.selection import segment_from_dense, segment_to_dense, segment_top_k
from jsegment._ops.softmax import segment_log_softmax, segment_logsumexp, segment_softmax
from jsegment._programs.api.accelerate import accelerate
from jsegment._programs.api.explain import explain
from jsegment._programs.api.layers import edge_map, edge_reduce

__version__ = "0.1.0"

__all__ = [
    "Segments",
    "accelerate",
    "edge_map",
    "edge_reduce",
    "explain",
    "gather_dot",
    "gather_reduce",
    "load_kernels",
    "ops",
    "segment_argmax",
    "segment_argmin",
    "segment_attention",
    "segment_count",
    "segment_cumsum",
    "segment_from_dense",
    "segment_gather",
    "segment_log_softmax",
    "segment_logsumexp",
    "segment_matmul",
    "segment_max",
    "segment_mean",
    "segment_median",
    "segment_min",
    "segment_normalize",
    "segment_prod",
    "segment_quantile",
    "segment_softmax",
    "segment_sqrt_n",
    "segment_std",
    "segment_sum",
    "segment_to_dense",
    "segment_top_k",
    "segment_var",
    "unsorted_segment_max",
    "unsorted_segment_mean",
    "unsorted_segment_min",
    "unsorted_segment_prod",
    "unsorted_segment_sqrt_n",
    "unsorted_segment_sum",
]
