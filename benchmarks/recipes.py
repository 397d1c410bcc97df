"""Runs each recipe of `examples/recipes.py` as it is written, and without its `accelerate`."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import jraph
import numpy as np
import numpyro
import optax
from flax import nnx
from jax import Array
from numpyro.distributions import HalfNormal, Normal

import jsegment
from benchmarks import inputs, packages, published
from benchmarks.timing import BASELINE, OURS, Case, Job, Run
from examples import recipes


def _mlip_under_ase() -> Run:
    atoms, rng = packages.water_for_ase(4), np.random.default_rng(0)
    atoms.calc = recipes.ase_calculator(atoms, packages.force_field("Mace", node_symmetry=1))

    def forces() -> np.ndarray:
        atoms.rattle(1e-4, rng=rng)  # Or else ASE would give the last result again.
        return atoms.get_forces()

    return forces


def _mlip_under_jax_md() -> Run:
    field = packages.force_field("Mace", node_symmetry=1)
    engine = recipes.jax_md_engine(packages.water_for_ase(4), field, steps=2)

    def forces() -> np.ndarray:
        engine.run()
        return engine.state.forces[-1]

    return forces


def _jax_md() -> Run:
    positions, neighbours, energy, shift = packages.argon(20)
    start, run = recipes.simulation(energy, shift, steps=20)
    state = start(jax.random.key(0), positions, kT=1.0, neighbor=neighbours)
    return lambda: run(state, neighbours)[0].momentum


def _e3x() -> Run:
    network, arguments = packages.e3x_network(), packages.e3x(4).arguments
    positions, parameters, *graph = jax.device_put(arguments)
    return functools.partial(recipes.energy_and_gradient(network), parameters, positions, *graph)


def _jraphx() -> Run:
    model, graph = packages.attention_layers("GATv2Conv"), inputs.random_graph(200_000, 10_000)
    step = recipes.nnx_step(lambda model, *graph: (model(*graph) ** 2).mean())
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    arrays = jax.device_put((inputs.values(graph.nodes, 64), np.stack(graph[1:])))
    return functools.partial(step, model, optimizer, *arrays)


def _graph() -> jraph.GraphsTuple:
    nodes, senders, receivers = inputs.random_graph(200_000, 10_000)
    sizes = np.int32([[nodes], [len(senders)]])
    graph = jraph.GraphsTuple(inputs.values(nodes, 64), None, receivers, senders, None, *sizes)
    return jax.device_put(graph)


def _haiku() -> Run:
    @hk.transform
    def loss(graph: jraph.GraphsTuple) -> Array:
        updates = (
            jraph.concatenated_args(hk.nets.MLP([64, 64], activation=jax.nn.silu)) for _ in range(2)
        )
        return (jraph.GraphNetwork(*updates)(graph).nodes ** 2).mean()

    graph, key = _graph(), jax.random.key(0)
    return functools.partial(recipes.haiku_gradient(loss), loss.init(key, graph), key, graph)


def _equinox() -> Run:
    def loss(mlp: eqx.nn.MLP, graph: jraph.GraphsTuple) -> Array:
        pairs = jnp.concatenate([graph.nodes[graph.senders], graph.nodes[graph.receivers]], 1)
        totals = jax.ops.segment_sum(jax.vmap(mlp)(pairs), graph.receivers, len(graph.nodes))
        return (totals**2).mean()

    mlp = eqx.nn.MLP(128, 64, 64, 2, jax.nn.silu, key=jax.random.key(0))
    return functools.partial(recipes.equinox_gradient(loss), mlp, _graph())


def _numpyro(rows: int = 200_000, groups: int = 1000) -> Run:
    def model(group: Array, x: Array, y: Array) -> None:
        offsets = numpyro.sample("offsets", Normal().expand([groups]))
        slopes = numpyro.sample("slopes", Normal().expand([groups, 4]))
        noise = numpyro.sample("noise", HalfNormal())
        numpyro.sample("y", Normal(offsets[group] + (slopes[group] * x).sum(-1), noise), obs=y)

    data = inputs.ids(rows, groups, ordered=False), inputs.values(rows, 4), inputs.values(rows)
    kernel, start = recipes.sampler(model, jax.random.key(0), *jax.device_put(data))
    state = kernel.init(jax.random.key(1), 100, start)
    step = jax.jit(lambda state: kernel.sample(state, (), {}).z)
    return functools.partial(
        step, state._replace(adapt_state=state.adapt_state._replace(step_size=jnp.float32(1e-3)))
    )


def _devices() -> Run:
    model, (parameters, *graph) = published.edge_mlp(5000, 100_000)
    mesh = jax.make_mesh((2,), ("graphs",), (jax.sharding.AxisType.Auto,))
    step = recipes.gradient_on_devices(lambda p, graph: model(p, *graph), mesh)
    graphs = [np.stack([x, x]) for x in graph]
    graphs = jax.device_put(graphs, jax.NamedSharding(mesh, jax.P("graphs")))
    parameters = jax.device_put(parameters, jax.NamedSharding(mesh, jax.P()))
    return functools.partial(step, parameters, graphs)


RECIPES: dict[str, Callable[[], Run]] = {
    "mlip under ASE: MACE, 192 atoms, get_forces": _mlip_under_ase,
    "mlip under jax-md: MACE, 192 atoms, 2 steps": _mlip_under_jax_md,
    "jax-md: Lennard-Jones, 8,000 atoms, 20 steps with their neighbour lists": _jax_md,
    "e3x: 192 atoms, energy and forces": _e3x,
    "jraphx with nnx.jit: GATv2Conv × 2, 200k edges, a step of Adam": _jraphx,
    "Haiku: jraph.GraphNetwork, 200k edges, gradient": _haiku,
    "Equinox: an MLP on each of 200k edges, gradient": _equinox,
    "NumPyro: 200k rows in 1,000 groups, a step of NUTS": _numpyro,
    "two CPU devices: an edge MLP, a graph of 100k edges on each, gradient": _devices,
}


def _without_accelerate(function: Callable[[], Any]) -> Callable[[], Any]:
    return mock.patch.object(jsegment, "accelerate", lambda fn: fn)(function)


def cases() -> Iterator[Case]:
    def case(name: str, build: Callable[[], Run]) -> Case:
        def job() -> Job:
            plain = _without_accelerate(_without_accelerate(build)())
            return Job({OURS: build(), BASELINE: plain}, tolerance=1e-2)

        return Case(name, job)

    return itertools.starmap(case, RECIPES.items())
