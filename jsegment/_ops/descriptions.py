"""What each reduction is. A new one is a `Reduction` here, and a `def` that names it."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jsegment._backends.spec import Op, Scale
from jsegment._backends.xla_scatter import identity
from jsegment._dtypes import bound, floating, summed
from jsegment._frontend import masks
from jsegment._frontend.options import TieRule, non_negative, one_of
from jsegment._ops.extremes import Ties, extreme
from jsegment._ops.products import product
from jsegment._primitive.edges import Edges, Terms


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Reduction:
    op: Op = Op.sum  # What combines the rows.
    scale: Scale = Scale.none  # What then divides them.
    dtype: Callable[[np.dtype], np.dtype] = np.dtype  # The result's, from the data's.
    empty: Callable[[np.dtype], ArrayLike] | None = None  # `None` gives the op's identity.
    ties: Ties | None = None  # Only an extreme has them.

    def __call__(
        self,
        edges: Edges,
        data: Array,
        fill: Array | None,
        dtype: np.dtype,
        weights: Array | None = None,
    ) -> Array:
        if self.ties:
            return extreme(self.op, self.ties, dtype, edges, data, weights, fill)
        if self.op is Op.prod:
            return product(dtype, edges, data, fill)
        # A sum is linear, so the primitive differentiates itself.
        return edges.reduce(dtype, Terms(data, weights), scale=self.scale, fill=fill)

    def masked(
        self, edges: Edges, data: Array, fill: Array | None, dtype: np.dtype, mask: Array
    ) -> Array:
        if data.ndim == 1 and (self.ties or self.scale is not Scale.none or fill is not None):
            return masks.by_element(self, edges, data, fill, dtype, mask)  # That counts for free.
        if self.op is not Op.prod:
            return masks.in_place(self, edges, data, fill, dtype, mask)
        result = self(edges, jnp.where(mask, data, identity(self.op, data.dtype)), None, dtype)
        return dataclasses.replace(edges, mask=mask).fill_empty(result, fill)

    def with_ties(self, rule: TieRule, atol: float | None) -> "Reduction":
        one_of(rule, "ties", ("all", "split", "first"))
        if rule == "all" and atol is None:
            return self
        ties = Ties(rule, 0.0 if atol is None else non_negative(atol, "tie_atol"))
        return dataclasses.replace(self, ties=ties) if self.ties else self

    def fill(self, given: ArrayLike | None, dtype: np.dtype) -> ArrayLike | None:
        """What an empty segment gives. The identity is `None`, which needs no pass of its own."""
        if given is None:
            return self.empty(dtype) if self.empty else None
        plain = isinstance(given, int | float) and given == identity(self.op, dtype).item()
        return None if plain else given


def _zero(dtype: np.dtype) -> ArrayLike:
    return 0


def _largest(dtype: np.dtype) -> np.number:
    return bound(dtype, upper=True, finite=True)


def _minus_largest(dtype: np.dtype) -> ArrayLike:
    return 0 if dtype.kind in "ub" else -_largest(dtype)


def _up_to(tolerance: float) -> Ties:
    return Ties("all", tolerance, shrinks=True)


def _within(tolerance: float) -> Ties:
    return _up_to(math.nextafter(tolerance, 0))


SUM = Reduction(dtype=summed)
MEAN = Reduction(scale=Scale.mean, dtype=floating)
SQRT_N = Reduction(scale=Scale.sqrt_n, dtype=floating)
PROD = Reduction(op=Op.prod)
# The fills and tolerances are libnd4j's. Only its sorted max ties at the tolerance itself.
# There they never shrink, so all small data ties.
SORTED_MAX = Reduction(op=Op.max, empty=_zero, ties=_up_to(1e-6))
SORTED_MIN = Reduction(op=Op.min, empty=_zero, ties=_within(1e-5))
MAX = Reduction(op=Op.max, empty=_minus_largest, ties=_within(1e-5))
MIN = Reduction(op=Op.min, empty=_largest, ties=_within(1e-6))
