"""Seeded programs in plain JAX, of the forms that `accelerate` takes apart and of others."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import sparse

NODES, EDGES, HEADS, WIDTH = 9, 351, 3, 8
MODES = [None, "clip", "fill", "promise_in_bounds"]


def arguments(seed):
    """Floats, and two vectors of indices that run past both ends. No edge has node 4."""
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


@jax.custom_jvp
def _steeper(x):
    return jnp.sin(x)


_steeper.defjvp(lambda x, t: (jnp.sin(*x), 2 * jnp.cos(*x) * t[0]))


def _square(p):
    return p["m"].reshape(WIDTH, -1) @ p["m"].reshape(WIDTH, -1).T / 8


def _attended(p, x, ids):
    scores = x.sum(-1)
    shares = jnp.exp(scores - jax.ops.segment_max(scores, ids % NODES, NODES)[ids % NODES])
    return x * (shares / jax.ops.segment_sum(shares, ids % NODES, NODES)[ids % NODES])[..., None]


_CROSS = np.cross(np.eye(3)[:, None], np.eye(3)) / 2**0.5
# Each takes the rows of the edges to others of their shape.
BY_ROW = [
    lambda p, x, i: jnp.tanh(x @ _square(p) + p["a"]),
    lambda p, x, i: jax.nn.standardize(x + p["a"]),
    lambda p, x, i: jax.nn.softmax(x, 1) + jax.nn.relu(x),
    lambda p, x, i: jnp.maximum(x, p["e"] / 3) + x.max(-1, keepdims=True),
    lambda p, x, i: jnp.sin(x.reshape(-1, WIDTH) @ _square(p)).reshape(x.shape),
    lambda p, x, i: jnp.einsum("hed,dc->ceh", jnp.cos(x).swapaxes(0, 1), _square(p)).transpose(
        1, 2, 0
    ),
    lambda p, x, i: jnp.concatenate([x[..., 5:], jnp.sin(x[..., 4::-1])], -1),
    lambda p, x, i: jnp.stack([x[:, 2], x[:, 0] * x[:, 1], -x[:, 1]], 1),
    lambda p, x, i: jnp.cumsum(x, -1)[..., np.arange(WIDTH) * 3 % WIDTH] / 3,
    lambda p, x, i: x.at[:, 1].set(p["w"][:, :1]) + jax.nn.one_hot(i, WIDTH)[:, None],
    lambda p, x, i: jnp.sort(x + p["e"], -1),
    lambda p, x, i: jnp.einsum("ehd,egd,egc->ehc", x, jnp.sin(x), p["e"]) / 9,
    lambda p, x, i: jnp.einsum("ehd,eg,hgk->ekd", x, p["w"], _CROSS) + x @ np.eye(WIDTH, k=2),
    lambda p, x, i: jax.jit(_steeper)(x) * p["y"][i],
    lambda p, x, i: jax.checkpoint(lambda x: jnp.sin(jnp.sin(x) @ _square(p)))(x),
    lambda p, x, i: (
        jnp.where(x > 0, x, p["a"][0, 0] * x) / jnp.sqrt(1 + (x * x).sum((1, 2)))[:, None, None]
    ),
]
ACROSS_ROWS = [
    _attended,
    lambda p, x, i: x - jnp.sin(x).mean(0),
    lambda p, x, i: x + jnp.sin(jax.ops.segment_sum(jnp.cos(x), i, NODES))[i],
    lambda p, x, i: jnp.cumsum(x, 0) / 20 + x[::-1],
    lambda p, x, i: jnp.roll(x, 1, 0) * jnp.cos(jnp.arange(EDGES))[:, None, None],
    lambda p, x, i: x * jax.random.bernoulli(jax.random.key(0), 0.8, x.shape),
    lambda p, x, i: jnp.sin(x[:, 0] @ x[:, 1].T @ x[:, 2] / EDGES)[:, None] * x,
    lambda p, x, i: x.reshape(HEADS, EDGES, WIDTH).swapaxes(0, 1),
    lambda p, x, i: x - (1.1 * x + p["e"]).max(0),
    lambda p, x, i: jnp.fft.fft(x).real / 3,
]
# What follows the scatter. Some are singular where a segment is empty.
HEADS_OF_MODELS = [
    lambda h, count: h,
    lambda h, count: jnp.where(count > 0, h / count, 0),
    lambda h, count: h / (jnp.linalg.norm(h, axis=-1, keepdims=True) + 1e-6),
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


def _choice(rng, options):
    return options[rng.integers(len(options))]


def program(seed):
    """An even seed is linear between its gathers and its scatter, and an odd one has a region."""
    pick = functools.partial(_choice, np.random.default_rng(seed))
    first, second, mode, score, message = map(pick, (GATHERS, GATHERS, MODES, SCORES, MESSAGES))
    scatter, head, wrap = map(pick, (SCATTERS, HEADS_OF_MODELS, WRAPPERS))
    steps = [pick(BY_ROW), pick(BY_ROW + ACROSS_ROWS), pick(BY_ROW)] if seed % 2 else []

    def layer(p, senders, receivers):
        k, q = first(p["x"], senders), second(p["y"], receivers)
        for step in steps:
            k = step(p, k, receivers)
        if steps:  # Rounding alone would decide between the equal rows of repeated edges.
            k += p["e"] / 100
        rows = message(p, k, q, jnp.sin(score(p, k, q)))
        h = scatter(rows, receivers, mode).reshape(NODES, -1)
        h = head(h, jax.ops.segment_sum(jnp.ones((EDGES, 1)), receivers, NODES))
        return h + k.sum() / EDGES if seed % 8 == 1 else h

    return wrap(layer)


def linear_program(seed):
    """It is linear in `x`, so that its result is as large or as small as that."""
    pick = functools.partial(_choice, np.random.default_rng(seed))
    gather, message, scatter = (
        pick(GATHERS[3:]),
        pick(MESSAGES[1:5] + MESSAGES[8:]),
        pick(SCATTERS[:3]),
    )
    after = pick([lambda p, x: x / 64, lambda p, x: x * p["a"][0, 0], lambda p, x: x / 1e3 / 1e3])

    def layer(p, senders, receivers):
        return scatter(after(p, message(p, gather(p["x"], senders), None, p["w"])), receivers, None)

    return layer


def _usual(p, s, r, by_row):
    return jax.ops.segment_sum(by_row(p["x"][s]), r, NODES)


# Each is the sum by receiver of a function of the senders' rows.
RESPELLINGS = {
    "a batch of one": lambda p, s, r, f: jax.vmap(lambda x, s, r: _usual({"x": x}, s, r, f))(
        p["x"][None], s[None], r[None]
    )[0],
    "a batch of three": lambda p, s, r, f: jax.vmap(lambda x, s, r: _usual({"x": x}, s, r, f))(
        jnp.stack([p["x"]] * 3), s.reshape(3, -1), r.reshape(3, -1)
    ).sum(0),
    "transposed": lambda p, s, r, f: (
        jnp.zeros_like(p["x"].T)
        .at[..., r]
        .add(f(p["x"].T[..., s].T).T, wrap_negative_indices=False)
        .T
    ),
    "unit axes": lambda p, s, r, f: jax.ops.segment_sum(
        f(p["x"][:, None, :, None][s].squeeze((1, 3)))[:, :, None], r, NODES
    )[:, :, 0],
    "take": lambda p, s, r, f: jax.ops.segment_sum(f(jnp.take(p["x"], s, 0)), r, NODES),
    "einsum": lambda p, s, r, f: _usual(
        p, s, r, lambda x: f(jnp.einsum("ehd,dc,hg->egc", x, np.eye(WIDTH), np.eye(HEADS)))
    ),
    "constant indices": lambda p, s, r, f: _usual(
        p, s, r, lambda x: f(_rearranged(x.reshape(len(x), -1)).reshape(x.shape))
    ),
}


def _rearranged(rows):
    places = np.tile(np.arange(rows.shape[1]), 8)
    return jnp.zeros_like(rows).at[:, places].add(rows[:, places] * np.full(len(places), 1 / 8))


def respelled(seed, name):
    pick = functools.partial(_choice, np.random.default_rng(seed))
    steps = [pick(BY_ROW[:3]), pick(BY_ROW[6:9]), BY_ROW[0]]

    def layer(p, senders, receivers):
        def by_row(x):
            return functools.reduce(lambda x, step: step(p, x, None), steps, x)

        return RESPELLINGS.get(name, _usual)(p, senders, receivers, by_row)

    return layer


BAGS = 27, 13


def _bagged(p, s, mode):
    return p["x"].at[s.reshape(BAGS)].get(mode=mode, fill_value=0.5 if mode == "fill" else None)


def _weights(p):
    return p["w"].reshape(*BAGS, HEADS, 1)


def _large_table(p, s, r, mode):
    table = jnp.tile(p["x"], (40, 1, 1))
    rows = table.at[s.reshape(BAGS) * 31].get(mode=mode, fill_value=2 if mode == "fill" else None)
    return (rows * _weights(p)).sum(1) + rows.sum(1)


def _grid(p, s, r, mode):
    """Every index has its own bound."""
    rows = p["y"].at[r, s // 3].get(mode=mode, fill_value=0 if mode == "fill" else None)
    rows = jnp.tile(rows, 3) * p["w"][:, :1]
    return jnp.ones((2, 5, 4, 3 * WIDTH)).at[r // 5, s, s % 5].add(rows, mode=mode)


def _experts(p, s, r, mode):
    """The groups fall short of the rows, or run past them."""
    sizes = jnp.zeros(NODES, np.int32).at[r].add(2 if mode == "clip" else 1)
    return jax.lax.ragged_dot(p["e"].reshape(EDGES, -1), jnp.tile(p["x"], (1, WIDTH, 1)), sizes)


def _coordinates(p, s, r, mode):
    matrix = sparse.BCOO((p["w"][:, 0], jnp.stack([r, s], 1)), shape=(NODES, NODES))
    x = p["x"].reshape(NODES, -1)
    return matrix @ x if mode in (None, "clip") else x.T @ matrix


def _compressed(p, s, r, mode):
    offsets = jnp.cumsum(jnp.zeros(NODES + 1, np.int32).at[r % NODES + 1].add(s < 99))
    columns = jnp.where(jnp.arange(EDGES) < offsets[-1], s % NODES, NODES)
    matrix = sparse.BCSR((p["w"][:, 0], columns, offsets), shape=(NODES, NODES))
    return matrix @ jnp.tile(p["x"].reshape(NODES, -1), 2)


def _counts(p, s, r, mode):
    many = jnp.tile(r, 13)
    bins = jnp.bincount(many, length=NODES)
    return p["x"][:, 0, 0] / bins.clip(1) * jnp.zeros(NODES).at[many].add(p["a"][0, 0], mode=mode)


def _solved(p, s, r, mode):
    def times(x):
        once = _zeros(x).at[r % NODES].add(x[s % NODES])
        return 9999 * x + _zeros(x).at[s % NODES].add(once[r % NODES])

    return jax.scipy.sparse.linalg.cg(times, 9999 * p["x"], tol=1e-14)[0]


# Segment ops under other names. Each takes the floats, both ends and a mode.
SPELLINGS = {
    "bags": lambda p, s, r, mode: _bagged(p, s, mode).mean(1),
    "bags by column": lambda p, s, r, mode: (_bagged(p, s, mode) * _weights(p)).sum((0, 3)),
    "bags by einsum": lambda p, s, r, mode: jnp.einsum(
        "bl,blhd->bhd", p["w"][:, 0].reshape(BAGS), _bagged(p, s, mode)
    ),
    "bags of a large table": _large_table,
    "neighbour lists": lambda p, s, r, mode: (_bagged(p, s, mode) * p["e"][:27, None]).sum(-1),
    "cells": lambda p, s, r, mode: (
        _zeros(p["x"]).at[r.reshape(BAGS)].add(_bagged(p, s, mode) * _weights(p), mode=mode)
    ),
    "max over cells": lambda p, s, r, mode: (
        jnp.full_like(p["x"], -jnp.inf)
        .at[r.reshape(BAGS)]
        .max(_bagged(p, s, mode), mode="drop")
        .clip(-9)
    ),
    "unsigned ids": lambda p, s, r, mode: (
        _zeros(p["x"]).at[r.astype(np.uint32)].add(p["x"][s.astype(np.int8)], mode=mode)
    ),
    "grid": _grid,
    "lookup": lambda p, s, r, mode: p["x"].at[s].get(mode=mode) * p["e"],
    "experts": _experts,
    "BCOO": _coordinates,
    "BCSR": _compressed,
    "counts": _counts,
    "cg": _solved,
}
