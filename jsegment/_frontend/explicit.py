"""Explicit sharding, where an array's type says how it is split over a mesh."""

from collections.abc import Callable, Hashable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, auto_axes
from jax.typing import ArrayLike

from jsegment._frontend.options import OutSharding

T = TypeVar("T")


def spec_of(array: ArrayLike) -> tuple[Hashable, ...]:
    """The mesh axes of each of an array's axes."""
    spec = tuple(jax.typeof(array).sharding.spec)
    return spec + (None,) * (jnp.ndim(array) - len(spec))


def sharded(
    function: Callable[..., T], out_sharding: OutSharding, default: object
) -> Callable[..., T]:
    """Lets XLA split the work, and gives the result `out_sharding`, or else the specs `default`."""

    def call(*arguments: object) -> T:
        meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arguments)]
        meshes = [jax.sharding.get_abstract_mesh(), *meshes]
        if isinstance(out_sharding, NamedSharding):
            meshes.append(out_sharding.mesh)
        mesh = next((mesh for mesh in meshes if not mesh.empty), None)
        if mesh is None or not mesh.explicit_axes:
            if out_sharding is not None:
                raise ValueError(
                    f"out_sharding is {out_sharding}, but there is no mesh with explicit axes. "
                    "Enter one with jax.set_mesh, or use jax.lax.with_sharding_constraint on the "
                    "result."
                )
            return function(*arguments)
        sharding = jax.tree.map(
            lambda each: NamedSharding(mesh, each) if isinstance(each, jax.P) else each,
            default if out_sharding is None else out_sharding,
        )
        auto = auto_axes(function, axes=mesh.explicit_axes, out_sharding=sharding)
        # JAX cannot carry a residual of `auto_axes` out of a `shard_map` over other axes.
        return (jax.checkpoint(auto) if mesh.manual_axes else auto)(*arguments)

    return call


def replicated(array: ArrayLike) -> jax.Array:
    """The whole array on every device, for ops that refuse a sharded axis."""
    return sharded(lambda x: x, None, jax.P())(jnp.asarray(array))
