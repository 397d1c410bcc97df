"""Where `accelerate` goes in each of several packages. `make bench-published` runs them all."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import haiku as hk
import jax
import jax_md
import numpyro
from ase import Atoms
from flax import linen, nnx
from jax import Array, P
from mlip.models import ForceField
from mlip.simulation.ase.mlip_ase_calculator import MLIPForceFieldASECalculator
from mlip.simulation.jax_md import JaxMDSimulationEngine

import jsegment


class FastForceField(ForceField):
    def calculate(self, graph: Any) -> Any:
        return jsegment.accelerate(super().calculate)(graph)


def fast(field: ForceField) -> ForceField:
    return FastForceField(field.predictor, field.params, field.inference_context)


def ase_calculator(atoms: Atoms, field: ForceField) -> MLIPForceFieldASECalculator:
    return MLIPForceFieldASECalculator(atoms, 1.25, fast(field))


def jax_md_engine(atoms: Atoms, field: ForceField, steps: int) -> JaxMDSimulationEngine:
    config = JaxMDSimulationEngine.Config(num_steps=steps, num_episodes=1)
    return JaxMDSimulationEngine(atoms, fast(field), config)


def simulation(energy: Callable, shift: Callable, steps: int) -> tuple[Callable, Callable]:
    start, advance = jax_md.simulate.nve(jsegment.accelerate(energy), shift, dt=0.005)

    def step(_: int, carry: tuple) -> tuple:
        state, neighbours = carry
        state = advance(state, neighbor=neighbours)
        return state, neighbours.update(state.position)

    return start, jax.jit(lambda *carry: jax.lax.fori_loop(0, steps, step, carry))


def energy_and_gradient(model: linen.Module) -> Callable:
    return jax.jit(jsegment.accelerate(jax.value_and_grad(model.apply, argnums=1)))


def nnx_step(loss: Callable) -> Callable:
    @nnx.jit
    def step(model: nnx.Module, optimizer: nnx.Optimizer, *graph: Array) -> Array:
        value, gradients = jsegment.accelerate(nnx.value_and_grad(loss))(model, *graph)
        optimizer.update(model, gradients)
        return value

    return step


def haiku_gradient(loss: hk.Transformed) -> Callable:
    return jax.jit(jsegment.accelerate(jax.grad(loss.apply)))


def equinox_gradient(loss: Callable) -> Callable:
    return eqx.filter_jit(jsegment.accelerate(eqx.filter_grad(loss)))


def sampler(model: Callable, key: Array, *data: Array) -> tuple[numpyro.infer.NUTS, dict]:
    start, potential, *_ = numpyro.infer.util.initialize_model(key, model, model_args=data)
    return numpyro.infer.NUTS(potential_fn=jsegment.accelerate(potential)), start.z


def gradient_on_devices(loss: Callable, mesh: jax.sharding.Mesh) -> Callable:
    """`graphs` has a leading axis, which is split over the devices."""

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("graphs")), out_specs=P())
    def mean_loss(parameters: Any, graphs: Any) -> Array:
        losses = jax.vmap(loss, (None, 0))(parameters, graphs)
        return jax.lax.pmean(losses.mean(), "graphs")

    return jax.jit(jax.grad(jsegment.accelerate(mean_loss)))
