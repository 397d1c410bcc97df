"""The geometry of a window that slides over images."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsegment.nd4j._static import read_flag, read_ints


class Sweep(NamedTuple):
    """A window's path along one axis. It starts `before` elements ahead of the image."""

    kernel: int
    stride: int
    dilation: int
    before: int
    positions: int


def _pair(value: object, name: str, least: int) -> tuple[int, int]:
    sizes = read_ints(value, name, least=least)
    if len(sizes) not in (1, 2):
        raise ValueError(f"{name} is {value!r}. Pass an int, or a pair (height, width).")
    return sizes[0], sizes[-1]


def plan_sweeps(
    image: tuple[int, ...],
    kernel: object,
    stride: object,
    padding: object,
    dilation: object,
    same_mode: object,
) -> tuple[Sweep, ...]:
    """The sweeps down and across an image. In same mode, no `padding` centres the windows."""
    same = read_flag(same_mode, "same_mode")
    kernels, strides = _pair(kernel, "kernel", 1), _pair(stride, "stride", 1)
    pads = _pair(0 if padding is None else padding, "padding", 0)
    dilations = _pair(dilation, "dilation", 1)
    sweeps = []
    for size, taps, step, before, gap in zip(image, kernels, strides, pads, dilations, strict=True):
        span = (taps - 1) * gap + 1
        positions = -(-size // step) if same else (size + 2 * before - span) // step + 1
        if positions < 1:
            raise ValueError(
                f"kernel {kernels} with dilation {dilations} does not fit the images of x, of size "
                f"{image} with padding {pads}. Pass a smaller kernel, or more padding."
            )
        if same and padding is None:
            # As in libnd4j, this is negative where a long stride leaves a margin, and rounds to 0.
            before = int(((positions - 1) * step + span - size) / 2)
        sweeps.append(Sweep(taps, step, gap, before, positions))
    return tuple(sweeps)


def _taps(x: Array, axis: int, sweep: Sweep, fill: Array) -> list[Array]:
    """For each element of the kernel along `axis`, what it meets at each position."""
    reach = (sweep.positions - 1) * sweep.stride + 1
    starts = range(0, sweep.kernel * sweep.dilation, sweep.dilation)
    margins = [(0, 0, 0)] * x.ndim
    margins[axis] = (sweep.before, starts[-1] + reach - sweep.before - x.shape[axis], 0)
    x = lax.pad(x, fill, margins)
    return [lax.slice_in_dim(x, start, start + reach, sweep.stride, axis) for start in starts]


@functools.partial(jax.jit, static_argnums=1)
def windows(x: Array, sweeps: tuple[Sweep, ...], fill: Array) -> Array:
    """`[batch, channels, H, W]` as `[batch, channels, kernel H, kernel W, out H, out W]`."""
    down, across = sweeps
    rows = jnp.stack(_taps(x, 2, down, fill), axis=2)
    return jnp.stack(_taps(rows, 4, across, fill), axis=3)
