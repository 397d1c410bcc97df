"""Seeded programs in plain JAX, of the forms that `accelerate` takes apart and of others."""

import jax
import jax.numpy as jnp
import numpy as np

NODES, EDGES, HEADS, WIDTH = 9, 350, 3, 8
MODES = [None, "clip", "fill", "promise_in_bounds"]


def arguments(seed):
    """Floats, and two vectors of indices that run past both ends. No edge reads node 4."""
    rng = np.random.default_rng(seed)
    shapes = {"x": (NODES, HEADS, WIDTH), "y": (NODES, HEADS, WIDTH), "w": (EDGES, HEADS)}
    shapes |= {"a": (HEADS, WIDTH), "m": (2 * WIDTH, 2), "e": (EDGES, HEADS, WIDTH)}
    floats = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    ends = rng.choice([-99, -10, -9, -1, 0, 1, 2, 3, 5, 6, 7, 8, 9, 10, 2**31 - 1], (2, EDGES))
    return floats, *np.int32(ends)


GATHERS = [
    lambda x, i: x[i],
    lambda x, i: x[i],
    lambda x, i: jnp.take(x, i, 0, fill_value=0.5),
    lambda x, i: x.at[i].get(mode="fill", fill_value=0),
    lambda x, i: x.at[i].get(mode="clip", wrap_negative_indices=False),
    lambda x, i: x.reshape(NODES, -1)[i].reshape(EDGES, HEADS, WIDTH),
    lambda x, i: x.swapaxes(0, 1)[:, i].swapaxes(0, 1),
]
SCORES = [
    lambda p, k, q: p["w"],
    lambda p, k, q: (k * q).sum(-1) / 3,
    lambda p, k, q: (k * q * p["w"][..., None]).sum(-1),
    lambda p, k, q: jnp.einsum("ehd,ehd->eh", k, -q),
    lambda p, k, q: (k * p["a"]).sum(-1) + q.sum(-1),
    lambda p, k, q: jnp.einsum("ehd,hd->eh", k, p["a"]),
    lambda p, k, q: (jnp.concatenate([k, q], -1) @ p["m"]).prod(-1),
    lambda p, k, q: (jnp.concatenate([p["e"], q], -1) @ p["m"])[..., 0],
    lambda p, k, q: k[..., 1] - q[:, :, 2:7:3].mean(-1),
    lambda p, k, q: (k * p["e"]).sum(-1),
]
MESSAGES = [
    lambda p, k, q, w: k,
    lambda p, k, q, w: k * w[..., None],
    lambda p, k, q, w: jnp.einsum("eh,ehd->ehd", w, k),
    lambda p, k, q, w: (k * w[..., None] * p["a"]).reshape(EDGES, -1),
    lambda p, k, q, w: k / (1 + w[:, :1, None] ** 2),
    lambda p, k, q, w: jnp.tanh(k - q) * w[..., None],
    lambda p, k, q, w: k * q * w[:, :1, None] * p["e"][:, :1],
    lambda p, k, q, w: w[..., None] * p["a"],
    lambda p, k, q, w: (k * w[..., None]) @ p["m"].T.repeat(4, 0),
    lambda p, k, q, w: jnp.pad(k * w[..., None], ((0, 0), (0, 0), (1, 2))),
]


def _zeros(rows):
    return jnp.zeros((NODES, *rows.shape[1:]), rows.dtype)


SCATTERS = [
    lambda rows, i, mode: jax.ops.segment_sum(rows, i, NODES, mode=mode),
    lambda rows, i, mode: jax.ops.segment_sum(rows, i, NODES),
    lambda rows, i, mode: _zeros(rows).at[i].add(rows, mode=mode),
    lambda rows, i, mode: (_zeros(rows) + rows[0]).at[i].add(rows, mode=mode),
    lambda rows, i, mode: jnp.maximum(jax.ops.segment_max(rows, i, NODES), -9),
    lambda rows, i, mode: _zeros(rows).at[i].min(rows, mode=mode),
]


def _looped(layer):
    def step(p, *ends):
        return jax.lax.scan(lambda x, _: (x / 2, layer(p | {"x": x}, *ends)), p["x"], length=2)[1]

    return step


def _batched(layer, axes):
    def each(p, s, r):
        ends = (s, r) if axes is None else (jnp.stack([s, r]), jnp.stack([r, s[::-1]]))
        tables = jnp.stack([p["x"], p["y"]])
        return jax.vmap(lambda x, *ends: layer(p | {"x": x}, *ends), (0, axes, axes))(tables, *ends)

    return each


WRAPPERS = [
    lambda layer: layer,
    lambda layer: layer,
    jax.jit,
    jax.checkpoint,
    _looped,
    lambda layer: lambda p, s, r: jax.lax.cond(s[0] > 3, layer, lambda *x: -layer(*x), p, s, r),
    lambda layer: _batched(layer, None),
    lambda layer: _batched(layer, 0),
]


def program(seed):
    """Every score, message and scatter comes up within ten seeds, and is paired anew after."""
    rng = np.random.default_rng(seed)
    first, second, mode = (x[rng.integers(len(x))] for x in (GATHERS, GATHERS, MODES))
    score, message = SCORES[seed % 10], MESSAGES[(seed + seed // 10 + 3) % 10]
    scatter, wrap = SCATTERS[(seed + seed // 100) % 6], WRAPPERS[(seed + seed // 8) % 8]

    def layer(p, senders, receivers):
        k, q = first(p["x"], senders), second(p["y"], receivers)
        return scatter(message(p, k, q, jnp.sin(score(p, k, q))), receivers, mode)

    return wrap(layer)
