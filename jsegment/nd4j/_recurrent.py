"""The simple recurrent unit, in one direction and in two.

Both layouts are brought to one: sequences `[time, batch, units]`, weights `[gate, unit, input]`
and bias `[gate, unit]`.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jsegment._dtypes import accumulator
from jsegment.nd4j._inputs import check_rank, check_shape, floats

Gradients = tuple[Array, Array, Array, Array]


class _Arrays(NamedTuple):
    """A call's checked inputs. Only the gradients have the last three."""

    x: Array
    weights: Array
    bias: Array
    init: Array
    mask: Array | None = None
    state: Array | None = None
    grad_output: Array | None = None
    grad_last_state: Array | None = None


def _checked(both_ways: bool, mask: object, **named: object) -> _Arrays:
    if mask is not None:
        named["mask"] = mask
    arrays = dict(zip(named, floats(**named), strict=True))
    x = arrays["x"]
    if both_ways:
        check_rank(x, "time", "batch", "2K")
        _, batch, units = x.shape
        if units % 2:
            raise ValueError(
                f"x has shape {x.shape}, but each direction takes half of its last axis. "
                "Pass an even number of features."
            )
        weights, bias, row = ((units, 3 * units), "[2K, 6K]"), "[4K]", "[batch, 2K]"
    else:
        check_rank(x, "batch", "K", "time")
        batch, units, _ = x.shape
        weights, bias, row = ((3 * units, units), "[3K, K]"), "[2K]", "[batch, K]"
    bias_shape = (1, 2 * units) if arrays["bias"].ndim == 2 else (2 * units,)
    expected = {"weights": weights, "bias": (bias_shape, bias)}
    expected |= dict.fromkeys(["init", "mask", "grad_last_state"], ((batch, units), row))
    for name, given in arrays.items():
        shape, layout = expected.get(name, (x.shape, "one value for each element"))
        check_shape(given, name, shape, f"{layout} for x of shape {x.shape}")
    return _Arrays(**arrays)


def _time_major(sequence: Array, both_ways: bool) -> Array:
    return sequence if both_ways else jnp.moveaxis(sequence, 2, 0)


def _callers_layout(sequence: Array, both_ways: bool) -> Array:
    return sequence if both_ways else jnp.moveaxis(sequence, 0, 2)


def _turned(sequence: Array, both_ways: bool) -> Array:
    """Swaps the order of time for the order in which each unit runs, or back."""
    if not both_ways:
        return sequence
    ahead, back = jnp.split(sequence, 2, axis=-1)
    return jnp.concatenate([ahead, back[::-1]], axis=-1)


class _Cell(NamedTuple):
    """All that does not depend on the state, and so is computed for every step at once."""

    x: Array
    weights: Array
    z: Array
    f: Array
    r: Array
    input_mask: Array | int
    tanh_mask: Array | int


def _cell(arrays: _Arrays, both_ways: bool) -> _Cell:
    mask: Array | int = 1 if arrays.mask is None else arrays.mask[None]
    x = _time_major(arrays.x, both_ways) * mask
    units = x.shape[-1]
    if both_ways:
        weights = arrays.weights.reshape(units, units, 3).T
    else:
        weights = arrays.weights.reshape(3, units, units)
    z, f, r = jnp.einsum("tbi,gui->gtbu", x, weights)
    f_bias, r_bias = arrays.bias.reshape(2, 1, 1, units)
    f, r = jax.nn.sigmoid(f + f_bias), jax.nn.sigmoid(r + r_bias)
    return _Cell(
        x=x, weights=weights, z=z, f=f, r=r, input_mask=mask, tanh_mask=mask if both_ways else 1
    )


def _widened(arrays: _Arrays) -> _Arrays:
    return jax.tree.map(lambda given: given.astype(accumulator(given.dtype)), arrays)


@functools.partial(jax.jit, static_argnums=1)
def _forward(arrays: _Arrays, both_ways: bool) -> tuple[Array, Array]:
    dtype, arrays = arrays.x.dtype, _widened(arrays)
    x, _, z, f, r, _, tanh_mask = _cell(arrays, both_ways)

    def step(state: Array, gates: tuple[Array, Array]) -> tuple[Array, Array]:
        z, f = gates
        state = f * state + (1 - f) * z
        return state, state

    _, state = lax.scan(step, arrays.init, (_turned(z, both_ways), _turned(f, both_ways)))
    state = _turned(state, both_ways)
    output = r * jnp.tanh(state) * tanh_mask + (1 - r) * x
    output, state = (_callers_layout(part, both_ways).astype(dtype) for part in (output, state))
    return output, state


@functools.partial(jax.jit, static_argnums=1)
def _backward(arrays: _Arrays, both_ways: bool) -> Gradients:
    """Written out, because `jax.vjp` would compute its own state, and not take the caller's."""
    dtype, arrays = arrays.x.dtype, _widened(arrays)
    x, weights, z, f, r, input_mask, tanh_mask = _cell(arrays, both_ways)
    assert arrays.state is not None
    assert arrays.grad_output is not None
    assert arrays.grad_last_state is not None
    state, grad_output = (
        _time_major(given, both_ways) for given in (arrays.state, arrays.grad_output)
    )
    turned = functools.partial(_turned, both_ways=both_ways)
    previous = turned(jnp.concatenate([arrays.init[None], turned(state)])[:-1])
    tanh = jnp.tanh(state)

    def step(from_next: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        from_output, f = now
        grad_state = from_next + from_output
        return grad_state * f, grad_state

    steps = turned(grad_output * r * tanh_mask * (1 - tanh**2)), turned(f)
    grad_init, grad_state = lax.scan(step, arrays.grad_last_state, steps, reverse=True)
    grad_z = turned(grad_state) * (1 - f)
    grad_f = grad_z * (previous - z) * f
    grad_r = grad_output * (tanh * tanh_mask - x) * r * (1 - r)
    grad_gates = jnp.stack([grad_z, grad_f, grad_r])

    grad_x = (grad_output * (1 - r) + jnp.einsum("gtbu,gui->tbi", grad_gates, weights)) * input_mask
    grad_weights = jnp.einsum(f"gtbu,tbi->{'tiug' if both_ways else 'bgui'}", grad_gates, x)
    return (
        _callers_layout(grad_x, both_ways).astype(dtype),
        grad_weights.reshape(grad_weights.shape[0], *arrays.weights.shape).astype(dtype),
        grad_gates[1:].sum((1, 2)).reshape(arrays.bias.shape).astype(dtype),
        grad_init.astype(dtype),
    )


def sru(
    x: ArrayLike,
    weights: ArrayLike,
    bias: ArrayLike,
    init: ArrayLike,
    mask: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """A simple recurrent unit. With `x` times `mask` as its input, each step computes:

        z = Wz x,   f = sigmoid(Wf x + bf),   r = sigmoid(Wr x + br)
        state = f * state + (1 - f) * z
        output = r * tanh(state) + (1 - r) * x

    Args:
        x: `[batch, K, time]`.
        weights: `[3K, K]`: the blocks `Wz`, `Wf` and `Wr`, one above another.
        bias: `[2K]` or `[1, 2K]`: `bf`, then `br`.
        init: `[batch, K]`, the state before the first step.
        mask: `[batch, K]`, a dropout mask that is the same at every step.

    Returns:
        The output and the state at every step, both of the shape of `x`.
    """
    return _forward(_checked(False, mask, x=x, weights=weights, bias=bias, init=init), False)


def sru_bi(
    x: ArrayLike,
    weights: ArrayLike,
    bias: ArrayLike,
    init: ArrayLike,
    mask: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """As `sru`, but the last K units run backward in time, and `mask` also scales `tanh(state)`.

    Args:
        x: `[time, batch, 2K]`.
        weights: `[2K, 6K]`. Columns `3u`, `3u + 1` and `3u + 2` give z, f and r of unit `u`.
        bias: `[4K]` or `[1, 4K]`: `bf` of every unit, then `br`.
        init: `[batch, 2K]`, the state before each unit's first step.
        mask: `[batch, 2K]`, a dropout mask that is the same at every step.

    Returns:
        The output and the state at every step, both of the shape of `x`.
    """
    return _forward(_checked(True, mask, x=x, weights=weights, bias=bias, init=init), True)


def _gradients(both_ways: bool, *inputs: object, mask: object) -> Gradients:
    names = "x", "weights", "bias", "init", "state", "grad_last_state", "grad_output"
    return _backward(_checked(both_ways, mask, **dict(zip(names, inputs, strict=True))), both_ways)


def sru_bp(
    x: ArrayLike,
    weights: ArrayLike,
    bias: ArrayLike,
    init: ArrayLike,
    state: ArrayLike,
    grad_last_state: ArrayLike,
    grad_output: ArrayLike,
    mask: ArrayLike | None = None,
) -> Gradients:
    """The gradients of `sru` in `x`, `weights`, `bias` and `init`.

    `state` is the second result of `sru`, and is taken as given. `grad_last_state`, of shape
    `[batch, K]`, is the gradient of its last step. The gradient of `weights` is
    `[batch, 3K, K]`: sum it over the first axis. The others have the shapes of their inputs.
    """
    return _gradients(False, x, weights, bias, init, state, grad_last_state, grad_output, mask=mask)


def sru_bi_bp(
    x: ArrayLike,
    weights: ArrayLike,
    bias: ArrayLike,
    init: ArrayLike,
    state: ArrayLike,
    grad_last_state: ArrayLike,
    grad_output: ArrayLike,
    mask: ArrayLike | None = None,
) -> Gradients:
    """The gradients of `sru_bi`, as `sru_bp` gives them. That of `weights` is `[time, 2K, 6K]`.

    The last state of a unit that runs backward is the one at time 0.

    The gradients of `x` and `bias` are the true ones, and so differ from libnd4j's. There, the
    first omits the path through the weights, and the second mixes the gates in a batch above 1.
    """
    return _gradients(True, x, weights, bias, init, state, grad_last_state, grad_output, mask=mask)
