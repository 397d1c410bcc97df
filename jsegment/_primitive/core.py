"""Binds the primitive, and gives it a type, an eager form and a batching rule."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching

from jsegment._backends.spec import Operands, Roles, Spec
from jsegment._primitive import validity

primitive = Primitive("jsegment")
_compiled = jax.jit(primitive.bind, static_argnames=("roles", "spec"))


def bind(spec: Spec, operands: Operands[Array]) -> Array:
    """Runs the operation. `derivatives.py` says what is differentiable without a `custom_jvp`."""
    present = operands.present()
    return primitive.bind(*varying_alike([*present.values()]), roles=tuple(present), spec=spec)


def varying_alike(values: list[Array], axes: Iterable[Hashable] = ()) -> list[Array]:
    """Inside `shard_map`, makes the values vary over `axes` and over all of each other's."""
    varying = [jax.typeof(value).manual_axis_type.varying for value in values]
    everywhere = frozenset(axes).union(*varying)
    return [
        value if own == everywhere else lax.pcast(value, tuple(everywhere - own), to="varying")
        for value, own in zip(values, varying, strict=True)
    ]


@primitive.def_impl
def _run(*values: Array, roles: Roles, spec: Spec) -> Array:
    with jax.disable_jit(False):
        return _compiled(*values, roles=roles, spec=spec)


@primitive.def_abstract_eval
def result_type(*avals: ShapedArray, roles: Roles, spec: Spec) -> ShapedArray:
    shapes = Operands.named(roles, avals)
    validity.check(spec, shapes)
    shape = spec.shape(shapes)
    sharding = avals[0].sharding.update(spec=jax.P(*[None] * len(shape)))
    return avals[0].update(shape=shape, dtype=spec.dtype, weak_type=False, sharding=sharding)


def batch(
    values: Sequence[Array], axes: Sequence[int | None], *, roles: Roles, spec: Spec
) -> tuple[Array, int]:
    values = [
        value[None] if axis is None else jnp.moveaxis(value, axis, 0)
        for value, axis in zip(map(jnp.asarray, values), axes, strict=True)
    ]
    return bind(replace(spec, batch_rank=spec.batch_rank + 1), Operands.named(roles, values)), 0


batching.primitive_batchers[primitive] = batch
