"""The second operation: rows times the matrix of their segment, and its form in `lax`.

With `rows` `[N, D]`, `matrices` `[S, D, C]` and `results` `[N, C]`, any two give the third, as the
gradient of `Σ rows[i] × matrices[segment of i] × results[i]`. So it is its own transpose. The
segments come as `order`, the sort of the rows by segment with padding last, and their `counts`.
"""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsegment._backends.spec import Shaped
from jsegment._dtypes import accumulator

Part = enum.IntEnum("Part", ["rows", "matrices", "results"], start=0)  # As in kernels/cpu/matmul.h.
_SUBSCRIPTS = ("trd", "tdc", "trc")
# A segment of average length is cut into this many tiles, so that the unfilled end of its last one
# costs little. Tiles taller than _TALLEST_TILE multiply no faster.
_TILES_PER_SEGMENT, _TALLEST_TILE, _SYMBOLIC_TILE = 2, 1024, 64


class Product(NamedTuple):
    """Everything static about a call. Its two operands are the other parts, in their order."""

    gives: Part
    dtype: np.dtype
    precision: lax.PrecisionLike
    implementation: str | None

    def takes(self) -> list[Part]:
        return [part for part in Part if part is not self.gives]

    def shape(self, counts: Shaped, a: Shaped, b: Shaped) -> tuple[int, ...]:
        if self.gives is Part.matrices:
            return (*counts.shape, a.shape[1], b.shape[1])
        return (b.shape[0], a.shape[1]) if self.gives is Part.rows else (a.shape[0], b.shape[2])


def evaluate(product: Product, order: Array, counts: Array, a: Array, b: Array) -> Array:
    """Sorts the rows into tiles of one segment each, and takes one batched product."""
    segments, picks = _tiles(order, counts)
    wide = accumulator(product.dtype)
    a, b = (
        x.at[segments if part is Part.matrices else picks].get(mode="fill", fill_value=0)
        for part, x in zip(product.takes(), (a, b), strict=True)
    )
    a, b = (x if a.dtype == b.dtype else x.astype(wide) for x in (a, b))
    first, second = (_SUBSCRIPTS[part] for part in product.takes())
    subscripts = f"{first},{second}->{_SUBSCRIPTS[product.gives]}"
    tiles = jnp.einsum(subscripts, a, b, precision=product.precision, preferred_element_type=wide)
    if product.gives is Part.matrices:
        return jax.ops.segment_sum(tiles, segments, counts.shape[0]).astype(product.dtype)
    slots = lax.iota(np.int32, picks.size).reshape(picks.shape)
    places = jnp.full_like(order, picks.size).at[picks].set(slots, mode="drop")
    rows = lax.collapse(tiles.astype(product.dtype), 0, 2)
    return rows.at[places].get(mode="fill", fill_value=0)


def _tiles(order: Array, counts: Array) -> tuple[Array, Array]:
    """Each tile's segment, and its rows. Those that are left over are out of range."""
    (rows,), (size,), height = order.shape, counts.shape, _SYMBOLIC_TILE
    if isinstance(rows, int) and isinstance(size, int):
        height = min(
            1 << max(rows // size // _TILES_PER_SEGMENT, 1).bit_length() - 1, _TALLEST_TILE
        )
    tiles = -(-counts // height)
    ends, tile_ends = (jnp.cumsum(x, dtype=np.int32) for x in (counts, tiles))
    # Each segment that has rows leaves at most one tile unfilled.
    unfilled = jax.core.min_dim(size, rows) if height > 1 else 0
    numbers = lax.iota(np.int32, rows // height + unfilled)
    segments = jnp.searchsorted(tile_ends, numbers, "right").astype(np.int32)
    own = jnp.minimum(segments, size - 1)
    starts = (ends - counts)[own] + (numbers - (tile_ends - tiles)[own]) * height
    places = starts[:, None] + lax.iota(np.int32, height)[None]
    return segments, jnp.where(places < ends[own][:, None], order.at[places].get(mode="clip"), rows)
