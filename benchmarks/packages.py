"""Steps of published models, built as their packages ship them, with random weights."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks import inputs

CUTOFF = 5.0
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


class Step(NamedTuple):
    """`around(wrap)` is the step, with `wrap` around the function that it differentiates."""

    around: Callable[[Wrap], Callable[..., Any]]
    arguments: tuple[Any, ...]

    @property
    def plain(self) -> Callable[..., Any]:
        return self.around(lambda function: function)


def gradient(loss: Callable[..., Array], *arguments: Any) -> Step:
    return Step(lambda wrap: jax.grad(wrap(loss)), arguments)


def water(side: int) -> Any:
    """A periodic box of side³ molecules at the density of the liquid, as `ase.Atoms`."""
    rng, spacing = np.random.default_rng(0), 3.1
    molecule, atoms = import_module("ase.build").molecule("H2O"), import_module("ase").Atoms()
    for site in np.ndindex(side, side, side):
        turned = molecule.copy()
        turned.euler_rotate(*rng.uniform(0, 360, 3))
        turned.translate(spacing * (np.array(site) + rng.normal(0, 0.03, 3)))
        atoms += turned
    atoms.cell, atoms.pbc = [side * spacing] * 3, True
    return atoms


def force_field(name: str, **config: Any) -> Any:
    models = import_module("mlip.models")
    data = import_module("mlip.data").DatasetInfo(
        atomic_energies_map={1: 0.0, 8: 0.0}, graph_cutoff_angstrom=CUTOFF, avg_num_neighbors=50
    )
    network = getattr(models, name)
    return models.ForceField.from_mlip_network(network(network.Config(**config), data))


def mlip(name: str, side: int = 4, **config: Any) -> Step:
    """The forces, on the padded graph that mlip's calculator for ASE makes."""
    field, atoms = force_field(name, **config), water(side)
    front = import_module("mlip.simulation.ase.mlip_ase_calculator")
    calculator = front.MLIPForceFieldASECalculator(atoms, 1.25, field, allow_nodes_to_change=True)
    graph = calculator._prepare_graph(atoms)

    def forces(parameters: Any, graph: Any) -> Array:
        return field.predictor.apply(parameters, graph).nodes.forces

    return Step(lambda wrap: wrap(forces), (field.params, graph))


def e3x(side: int, training: bool = False, features: int = 32, degree: int = 2) -> Step:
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

    atoms, network = water(side), Network()
    receivers, senders, cells = import_module("ase.neighborlist").neighbor_list(
        "ijS", atoms, CUTOFF
    )
    positions, shifts = np.float32(atoms.positions), np.float32(cells @ atoms.cell)
    graph = np.int32(atoms.numbers), shifts, np.int32(senders), np.int32(receivers)
    parameters = jax.jit(network.init)(jax.random.key(0), positions, *graph)

    def energy(positions: Array, parameters: Any, *graph: Array) -> Array:
        return network.apply(parameters, positions, *graph)

    def loss(parameters: Any, positions: Array, *graph: Array) -> Array:
        return (jax.grad(energy)(positions, parameters, *graph) ** 2).mean()

    if training:
        return gradient(loss, parameters, positions, *graph)
    return gradient(energy, positions, parameters, *graph)


def lennard_jones(side: int, dense: bool = False) -> Step:
    """jax-md's forces on side³ atoms, with their neighbour list given."""
    md = import_module("jax_md")
    displacement, _ = md.space.periodic(1.1 * side)
    lattice = 1.1 * np.indices((side,) * 3, np.float32).reshape(3, -1).T
    positions = lattice + inputs.values(*lattice.shape) / 20
    lists, energy = md.energy.lennard_jones_neighbor_list(
        displacement, 1.1 * side, format=md.partition.Dense if dense else md.partition.Sparse
    )
    return gradient(lambda x, near: energy(x, neighbor=near), positions, lists.allocate(positions))


def jraphx(name: str, graph: inputs.Graph, heads: int = 4, width: int = 16) -> Step:
    """The gradient of two attention layers."""
    nnx, layer = import_module("flax.nnx"), getattr(import_module("jraphx.nn"), name)
    layers = [layer(heads * width, width, heads=heads, rngs=nnx.Rngs(seed)) for seed in range(2)]
    structure, parameters, rest = nnx.split(layers, nnx.Param, ...)

    def loss(parameters: Any, x: Array, edges: Array) -> Array:
        for convolution in nnx.merge(structure, parameters, rest, copy=True):
            x = jnp.tanh(convolution(x, edges))
        return (x**2).mean()

    x = inputs.values(graph.nodes, heads * width)
    return gradient(loss, parameters, x, np.stack([graph.senders, graph.receivers]))
