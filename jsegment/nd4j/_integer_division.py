"""The exact mean and sqrt_n of integers, truncated toward zero, with no wider type for the sum."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsegment._backends.xla_scatter import align
from jsegment._dtypes import bound
from jsegment._ops.reductions import unsorted_segment_sum


class _Sum(NamedTuple):
    """Each segment's sum, as `±(quotient × rows + remainder)`, in unsigned words."""

    negative: Array
    quotient: Array
    remainder: Array
    rows: Array  # 1 for an empty segment.


@functools.partial(jax.jit, static_argnums=2)
def integer_mean(data: Array, ids: Array, num_segments: int) -> Array:
    total = _divided(data, ids, num_segments)
    return jnp.where(total.negative, -total.quotient, total.quotient).astype(data.dtype)


@functools.partial(jax.jit, static_argnums=2)
def integer_sqrt_n(data: Array, ids: Array, num_segments: int) -> Array:
    """The largest `r` with `r² × count ≤ sum²`, found a bit at a time. It saturates."""
    total = _divided(data, ids, num_segments)
    word, count = total.quotient.dtype, _bytes(total.rows.astype(np.uint32))
    remainder = _bytes(total.remainder)
    _, size = _carried(_times(_bytes(total.quotient), count) + _shifted(remainder, 0, len(count)))
    square = _times(size, size)

    def try_bit(root: Array, bit: Array) -> tuple[Array, None]:
        trial = _bytes(root | bit)
        needed = _times(_times(trial, trial), count)
        borrow, _ = _carried(square - _shifted(needed, 0, len(square) - len(needed)))
        return jnp.where(borrow < 0, root, root | bit), None

    bits = word.type(1) << np.arange(8 * word.itemsize, dtype=word)[::-1]
    root, _ = lax.scan(try_bit, jnp.zeros_like(total.quotient), bits)
    root = jnp.minimum(root, word.type(bound(data.dtype, upper=True)) + total.negative.astype(word))
    return jnp.where(total.negative, -root, root).astype(data.dtype)


def _divided(data: Array, ids: Array, num_segments: int) -> _Sum:
    """Long division, on digits so short that their sums cannot overflow."""
    word = np.dtype(np.uint64 if data.dtype.itemsize == 8 else np.uint32)
    bits, signed = 8 * word.itemsize, data.dtype.kind == "i"
    rows = 2**30 if jax.export.is_symbolic_dim(ids.size) else ids.size
    digit_bits = max(1, bits - 1 - rows.bit_length())
    # Signed values are moved up by half the range, and their mean is moved back.
    shift = word.type(signed << (bits - 1))
    unsigned = data.astype(word) + shift

    counts = unsorted_segment_sum(jnp.ones(ids.shape, word), ids, num_segments, validate=False)
    quotient = remainder = jnp.zeros((num_segments, *data.shape[ids.ndim :]), word)
    counts = align(counts, quotient)
    for low in reversed(range(0, bits, digit_bits)):
        digits = (unsigned >> low) & word.type(2**digit_bits - 1)
        sums = unsorted_segment_sum(digits, ids, num_segments, validate=False)
        digit, remainder = jnp.divmod((remainder << digit_bits) + sums, jnp.maximum(counts, 1))
        quotient = (quotient << digit_bits) + digit
    negative = (quotient < shift) & (counts > 0)
    rounded_down = negative & (remainder > 0)
    size = jnp.where(negative, shift - quotient - rounded_down.astype(word), quotient - shift)
    remainder = jnp.where(rounded_down, counts - remainder, remainder)
    return _Sum(negative, jnp.where(counts > 0, size, 0), remainder, jnp.maximum(counts, 1))


# A long number has its digits in base 256 along axis 0, lowest first. They are int32, which holds
# a product of three numbers before any carry.


def _bytes(x: Array) -> Array:
    return jnp.stack([x >> 8 * place & 255 for place in range(x.dtype.itemsize)]).astype(np.int32)


def _shifted(x: Array, below: int, above: int) -> Array:
    return jnp.pad(x, [(below, above)] + [(0, 0)] * (x.ndim - 1))


def _times(a: Array, b: Array) -> Array:
    rows = (_shifted(a * b[place][None], place, len(b) - place) for place in range(len(b)))
    return functools.reduce(jnp.add, rows)


def _carried(x: Array) -> tuple[Array, Array]:
    """What is carried out of the top, and the digits from 0 to 255."""
    return lax.scan(lambda c, digit: ((c + digit) >> 8, (c + digit) & 255), x[0] * 0, x)
