"""Steps of published models, built as their packages ship them, with random weights."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks import inputs
from benchmarks.published import CUTOFF, Model, in_box


class Step(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


def gradient(model: Model) -> Step:
    return Step(jax.grad(model.loss), model.arguments)


def water(side: int) -> tuple[np.ndarray, np.ndarray, float]:
    """The positions and elements of side³ molecules at the liquid's density, and their box."""
    rng, spacing = np.random.default_rng(0), 3.1
    molecule = np.array([[0, 0, 0.119], [0, 0.763, -0.477], [0, -0.763, -0.477]])
    sites = np.indices((side,) * 3).reshape(3, -1).T + rng.normal(0, 0.03, (side**3, 3))
    turns = np.linalg.qr(rng.normal(size=(side**3, 3, 3))).Q
    positions = spacing * sites[:, None] + molecule @ turns
    return np.float32(positions.reshape(-1, 3)), np.int32([8, 1, 1] * side**3), side * spacing


def water_for_ase(side: int) -> Any:
    positions, numbers, box = water(side)
    return import_module("ase").Atoms(numbers, positions, cell=[box] * 3, pbc=True)


def force_field(name: str, **config: Any) -> Any:
    models = import_module("mlip.models")
    data = import_module("mlip.data").DatasetInfo(
        atomic_energies_map={1: 0.0, 8: 0.0}, graph_cutoff_angstrom=CUTOFF, avg_num_neighbors=50
    )
    network = getattr(models, name)
    return models.ForceField.from_mlip_network(network(network.Config(**config), data))


def mlip(name: str, side: int = 4, **config: Any) -> Step:
    """The forces, on the padded graph that mlip's calculator for ASE makes."""
    field, atoms = force_field(name, **config), water_for_ase(side)
    front = import_module("mlip.simulation.ase.mlip_ase_calculator")
    calculator = front.MLIPForceFieldASECalculator(atoms, 1.25, field, allow_nodes_to_change=True)
    graph = calculator._prepare_graph(atoms)

    def forces(parameters: Any, graph: Any) -> Array:
        return field.predictor.apply(parameters, graph).nodes.forces

    return Step(forces, (field.params, graph))


def e3x_network(features: int = 32, degree: int = 2) -> Any:
    """Three message passes, as in e3x's tutorial on force fields."""
    e3x, linen = import_module("e3x"), import_module("flax.linen")

    class Network(linen.Module):  # type: ignore[misc, name-defined]
        @linen.compact
        def __call__(self, positions: Array, numbers: Array, shifts: Array, *ends: Array) -> Array:
            sent, received = (e3x.ops.gather_src(positions, src_idx=each) for each in ends)
            basis = e3x.nn.basis(
                sent - received + shifts,
                num=16,
                max_degree=degree,
                radial_fn=e3x.nn.reciprocal_bernstein,
                cutoff_fn=lambda r: e3x.nn.smooth_cutoff(r, cutoff=CUTOFF),
            )
            x = e3x.nn.Embed(num_embeddings=9, features=features)(numbers)
            for last in (False, False, True):
                options = {"max_degree": 0, "include_pseudotensors": False} if last else {}
                y = e3x.nn.MessagePass(**options)(x, basis, src_idx=ends[0], dst_idx=ends[1])
                x = e3x.nn.change_max_degree_or_type(x, **options)
                y = e3x.nn.silu(e3x.nn.Dense(features)(e3x.nn.add(x, y / 9)))
                x = e3x.nn.add(x, e3x.nn.Dense(features)(y))
            return e3x.nn.Dense(1, use_bias=False)(x).sum()

    return Network()


def e3x(side: int, training: bool = False) -> Model:
    (positions, numbers, box), network = water(side), e3x_network()
    graph = numbers, *in_box(positions, box)[1:]
    parameters = jax.jit(network.init)(jax.random.key(0), positions, *graph)

    def energy(positions: Array, parameters: Any, *graph: Array) -> Array:
        return network.apply(parameters, positions, *graph)

    def loss(parameters: Any, positions: Array, *graph: Array) -> Array:
        return (jax.grad(energy)(positions, parameters, *graph) ** 2).mean()

    if training:
        return Model(loss, (parameters, positions, *graph))
    return Model(energy, (positions, parameters, *graph))


@functools.cache  # JAX cannot compare two of these lists, which have an array in a static field.
def argon(side: int, dense: bool = False) -> tuple[Any, ...]:
    """The positions of side³ atoms, and jax-md's neighbour list, energy and shift for them."""
    md = import_module("jax_md")
    displacement, shift = md.space.periodic(1.1 * side)
    lattice = 1.1 * np.indices((side,) * 3, np.float32).reshape(3, -1).T
    positions = jnp.asarray(lattice + inputs.values(*lattice.shape) / 20)
    lists, energy = md.energy.lennard_jones_neighbor_list(
        displacement, 1.1 * side, format=md.partition.Dense if dense else md.partition.Sparse
    )
    return positions, lists.allocate(positions), energy, shift


def lennard_jones(side: int, dense: bool = False) -> Model:
    positions, neighbours, energy, _ = argon(side, dense)
    return Model(lambda x, neighbours: energy(x, neighbor=neighbours), (positions, neighbours))


def stillinger_weber(side: int) -> Model:
    """Silicon, in side³ cells of eight atoms."""
    md, cell = import_module("jax_md"), 5.43
    sites = np.indices((4 * side,) * 3).reshape(3, -1).T
    is_diamond = (sites % 2 == sites[:, :1] % 2).all(1) & (
        sites.sum(1) % 4 == 3 * (sites[:, 0] % 2)
    )
    lattice = np.float32((sites[is_diamond] + 0.5) * cell / 4)
    positions = jnp.asarray(lattice + inputs.values(*lattice.shape) / 20)
    displacement, _ = md.space.periodic(side * cell)
    lists, energy = md.energy.stillinger_weber_neighbor_list(displacement, side * cell)
    arguments = positions, lists.allocate(positions)
    return Model(lambda x, neighbours: energy(x, neighbor=neighbours), arguments)


def attention_layers(name: str, heads: int = 4, width: int = 16) -> Any:
    """Two of jraphx's, as an NNX module."""
    nnx, layer = import_module("flax.nnx"), getattr(import_module("jraphx.nn"), name)

    class Network(nnx.Module):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            self.first, self.second = (
                layer(heads * width, width, heads=heads, rngs=nnx.Rngs(seed)) for seed in range(2)
            )

        def __call__(self, x: Array, edges: Array) -> Array:
            return jnp.tanh(self.second(jnp.tanh(self.first(x, edges)), edges))

    return Network()


def jraphx(name: str, graph: inputs.Graph) -> Model:
    nnx = import_module("flax.nnx")
    structure, parameters, rest = nnx.split(attention_layers(name), nnx.Param, ...)

    def loss(parameters: Any, x: Array, edges: Array) -> Array:
        return (nnx.merge(structure, parameters, rest, copy=True)(x, edges) ** 2).mean()

    edges = np.stack([graph.senders, graph.receivers])
    return Model(loss, (parameters, inputs.values(graph.nodes, 64), edges))
