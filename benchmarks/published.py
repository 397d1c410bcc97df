"""Whole models with work on each edge, written as their papers give them, in plain JAX."""

import functools
import itertools
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jraph
import numpy as np
from jax import Array

from benchmarks import inputs

Weights = list[tuple[Array, Array]]
CUTOFF = 5.0


class Model(NamedTuple):
    """The step is the gradient of `loss` in the first of its arguments."""

    loss: Callable[..., Array]
    arguments: tuple[Any, ...]


def _dense(seed: int, *sizes: int) -> Weights:
    return [
        (inputs.values(a, b, seed=seed + place) / a**0.5, inputs.values(b, seed=seed) / 10)
        for place, (a, b) in enumerate(itertools.pairwise(sizes))
    ]


def _mlp(weights: Weights, x: Array, activation: Callable[[Array], Array] = jax.nn.relu) -> Array:
    for matrix, bias in weights[:-1]:
        x = activation(x @ matrix + bias)
    return x @ weights[-1][0] + weights[-1][1]


def _ends(nodes: int, edges: int) -> tuple[np.ndarray, np.ndarray]:
    ends = np.random.default_rng(0).integers(nodes, size=(2, edges), dtype=np.int32)
    return ends[0], np.sort(ends[1])


def gatv2(nodes: int, edges: int, heads: int = 4, width: int = 16) -> Model:
    """Brody, Alon and Yahav, "How Attentive are Graph Attention Networks?"."""

    def loss(p: Sequence[Array], x: Array, senders: Array, receivers: Array) -> Array:
        left, right = ((x @ matrix).reshape(nodes, heads, width) for matrix in p[:2])
        scores = (jax.nn.leaky_relu(left[senders] + right[receivers], 0.2) * p[2]).sum(-1)
        shares = jraph.segment_softmax(scores, receivers, nodes)
        return (
            jax.ops.segment_sum(shares[..., None] * left[senders], receivers, nodes) ** 2
        ).mean()

    size = heads * width
    p = [_dense(seed, size, size)[0][0] for seed in (1, 2)] + [inputs.values(heads, width) / 4]
    return Model(loss, (p, inputs.values(nodes, size), *_ends(nodes, edges)))


def edge_mlp(nodes: int, edges: int, width: int = 64) -> Model:
    """Gilmer and others, "Neural Message Passing for Quantum Chemistry", with a pair message."""

    def loss(p: Sequence[Weights], x: Array, senders: Array, receivers: Array) -> Array:
        x = _mlp(p[0], x)
        messages = _mlp(p[1], jnp.concatenate([x[senders], x[receivers]], -1), jax.nn.silu)
        return (jax.ops.segment_sum(jax.nn.silu(messages), receivers, nodes) ** 2).mean()

    p = _dense(1, width, width), _dense(2, 2 * width, width, width)
    return Model(loss, (p, inputs.values(nodes, width), *_ends(nodes, edges)))


def simulator(nodes: int, edges: int, width: int = 128, steps: int = 10) -> Model:
    """Sanchez-Gonzalez and others, "Learning to Simulate Complex Physics with Graph Networks"."""

    def normed(p: Any, *parts: Array) -> Array:
        weights, (scale, offset) = p
        return jax.nn.standardize(_mlp(weights, jnp.concatenate(parts, -1))) * scale + offset

    def loss(p: dict[str, Any], graph: jraph.GraphsTuple) -> Array:
        graph = graph._replace(
            nodes=normed(p["nodes"], graph.nodes), edges=normed(p["edges"], graph.edges)
        )
        for on_edges, on_nodes in p["steps"]:
            update = (functools.partial(normed, each) for each in (on_edges, on_nodes))
            new = jraph.InteractionNetwork(*update)(graph)
            graph = graph._replace(nodes=graph.nodes + new.nodes, edges=graph.edges + new.edges)
        return (_mlp(p["out"], graph.nodes) ** 2).mean()

    def block(seed: int, size: int) -> Any:
        return _dense(seed, size, width, width, width), (np.ones(width, "f"), np.zeros(width, "f"))

    p = {"nodes": block(1, 30), "edges": block(2, 4), "out": _dense(3, width, width, 3)}
    p["steps"] = [(block(10 + i, 3 * width), block(40 + i, 2 * width)) for i in range(steps)]
    senders, receivers = _ends(nodes, edges)
    features = inputs.values(nodes, 30), inputs.values(edges, 4, seed=1)
    sizes = np.int32([[nodes], [edges]])
    return Model(loss, (p, jraph.GraphsTuple(*features, receivers, senders, None, *sizes)))


def indexed_product(nodes: int, edges: int, channels: int = 64, terms: int = 353) -> Model:
    """A tensor product as e3j and mlip write it: its terms are picked and added by constants."""
    rng = np.random.default_rng(0)
    i, j, k = (rng.integers(size, size=terms) for size in (40, 16, 16))
    coefficients = inputs.values(terms, 1)

    def loss(p: Sequence[Array], senders: Array, receivers: Array) -> Array:
        products = p[0][senders][:, j] * p[1][:, k, None] * coefficients
        messages = jnp.zeros((edges, 40, channels)).at[:, i].add(products)
        return (jax.ops.segment_sum(messages, receivers, nodes) ** 2).mean()

    p = inputs.values(nodes, 16, channels), inputs.values(edges, 16, seed=1)
    return Model(loss, (p, *_ends(nodes, edges)))


class Crystal(NamedTuple):
    positions: np.ndarray
    shifts: np.ndarray  # What takes each edge's sender to its nearest periodic image.
    senders: np.ndarray
    receivers: np.ndarray


def crystal(side: int, spacing: float) -> Crystal:
    """A shaken cubic lattice in a periodic box, with an edge for each pair within the cutoff."""
    lattice = spacing * np.indices((side,) * 3, np.float32).reshape(3, -1).T
    return in_box(lattice + inputs.values(*lattice.shape) * spacing / 10, side * spacing)


def in_box(positions: np.ndarray, box: float) -> Crystal:
    gaps = positions[:, None] - positions
    shifts = -box * np.round(gaps / box)
    distances = np.linalg.norm(gaps + shifts, axis=-1)
    receivers, senders = np.nonzero((distances > 0) & (distances < CUTOFF))
    return Crystal(positions, shifts[senders, receivers], np.int32(senders), np.int32(receivers))


def nequip(side: int) -> Model:
    """jax-md's own, in its default configuration. The step gives the forces."""
    module = import_module("jax_md._nn.nequip")
    config = module.default_config()
    config.shift, config.scale = 0.0, 1.0
    network, (positions, *edges) = module.model_from_config(config), crystal(side, 2.65)
    kinds = np.eye(config.n_elements, dtype=np.float32)[np.arange(len(positions)) % 7]
    sizes = np.int32([[len(positions) - 1, 1], [len(edges[0]), 0]])

    def graph(positions: Array, shifts: Array, senders: Array, receivers: Array) -> Any:
        gaps = positions[senders] - positions[receivers] + shifts
        return jraph.GraphsTuple(kinds, gaps, receivers, senders, None, *sizes)

    def energy(positions: Array, p: Any, *edges: Array) -> Array:
        return network.apply(p, graph(positions, *edges))[0].sum()

    p = jax.jit(network.init)(jax.random.key(0), graph(positions, *edges))
    return Model(energy, (positions, p, *edges))


def potential(side: int, training: bool = False, layers: int = 4) -> Model:
    """The convolution of Batzner and others, "E(3)-equivariant graph neural networks for
    data-efficient and accurate interatomic potentials", on e3nn-jax, up to degree 3."""
    e3nn, linen = import_module("e3nn_jax"), import_module("flax.linen")
    hidden = e3nn.Irreps("128x0e + 64x1o + 32x2e + 32x3o")
    gated = hidden + f"{hidden.num_irreps - 128}x0e"

    class Network(linen.Module):  # type: ignore[misc, name-defined]
        @linen.compact
        def __call__(
            self, positions: Array, shifts: Array, senders: Array, receivers: Array
        ) -> Array:
            gaps = e3nn.IrrepsArray("1o", positions[senders] - positions[receivers] + shifts)
            lengths = e3nn.norm(gaps).array[:, 0]
            radial = (
                e3nn.bessel(lengths, 8, CUTOFF) * e3nn.poly_envelope(5, 2, CUTOFF)(lengths)[:, None]
            )
            harmonics = e3nn.spherical_harmonics(range(4), gaps, True)
            x = e3nn.IrrepsArray("128x0e", linen.Embed(7, 128)(jnp.arange(len(positions)) % 7))
            for _ in range(layers):
                sent = e3nn.flax.Linear(x.irreps)(x)[senders]
                messages = e3nn.tensor_product(sent, harmonics, filter_ir_out=hidden)
                sizes = (64, 64, messages.irreps.num_irreps)
                messages *= e3nn.flax.MultiLayerPerceptron(
                    sizes, jax.nn.silu, output_activation=False
                )(radial)
                total = e3nn.scatter_sum(messages, dst=receivers, output_size=len(positions)) / 7
                linear = functools.partial(e3nn.flax.Linear, gated.regroup(), force_irreps_out=True)
                x = e3nn.gate(linear()(total) + linear()(x))
            return e3nn.flax.Linear("0e")(x).array.sum()

    network, (positions, *edges) = Network(), crystal(side, 2.25)
    p = jax.jit(network.init)(jax.random.key(0), *crystal(2, 2.25))

    def energy(positions: Array, p: Any, *edges: Array) -> Array:
        return network.apply(p, positions, *edges)

    def loss(p: Any, positions: Array, *edges: Array) -> Array:
        return (jax.grad(energy)(positions, p, *edges) ** 2).mean()

    return (
        Model(loss, (p, positions, *edges)) if training else Model(energy, (positions, p, *edges))
    )
