"""Runs a sum on the kernels where `jit` has split its edges, or its columns, over devices.

XLA cannot split a custom call by itself. Here it is told how, once it knows the shardings.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jsegment._backends.spec import Operands, Scale, Spec
from jsegment._backends.xla_scatter import align, scaled
from jsegment._dtypes import INT32, accumulator
from jsegment._primitive.core import bind

_Letters = tuple[str, ...]  # A name for each axis of an array.


def mesh_of(ctx: mlir.LoweringRuleContext) -> AbstractMesh | None:
    """The mesh that `jit` splits a call over, if its operands name one with no manual axis."""
    devices = getattr(ctx.module_context.axis_context, "num_devices", None)
    meshes = (cast(ShapedArray, aval).sharding.mesh for aval in ctx.avals_in)
    whole = (mesh for mesh in meshes if mesh.size == devices and not mesh.manual_axes)
    return next(whole, None) if getattr(jax.config, "jax_use_shardy_partitioner", True) else None


def with_devices(ctx: mlir.LoweringRuleContext, mesh: AbstractMesh) -> mlir.LoweringRuleContext:
    """`custom_partitioning` wants the mesh, which JAX supplies only if it saw that in the trace.

    The devices only give the mesh its shape, so any will do.
    """
    devices = tuple(jax.devices("cpu")[: mesh.size])
    context = cast(type, type(ctx.module_context.axis_context))(mesh.size, devices, mesh)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=context))


def evaluate(spec: Spec, operands: Operands[Array]) -> Array:
    bare = operands._replace(ids_order=None, indices_order=None, fill=None)
    summing = dataclasses.replace(spec, scale=Scale.none)
    if spec.scale is Scale.none and operands.fill is None:
        return _partitioned(summing, bare)
    totals = _partitioned(dataclasses.replace(summing, dtype=accumulator(spec.dtype)), bare)
    counting = dataclasses.replace(summing, dtype=INT32, head_rank=0)
    counted = Operands(operands.ids, indices=operands.indices, mask=operands.mask)
    counts = _partitioned(counting, counted)
    result = scaled(totals, counts, spec.scale).astype(spec.dtype)
    fill = operands.fill
    return result if fill is None else jnp.where(align(counts > 0, result), result, fill)


def _letters(spec: Spec, operands: Operands[Array]) -> list[_Letters]:
    """The axes of each operand, and then of the result: edges, table rows, segments and columns."""
    rows = {"table": "e" if operands.indices is None else "v", "segments": "s"}
    arrays = [(role, x.ndim) for role, x in operands.present().items()]
    arrays.append((spec.slot.name, len(spec.shape(operands))))
    return [(rows.get(role, "e"), *(f"c{i}" for i in range(rank - 1))) for role, rank in arrays]


def _partitioned(spec: Spec, operands: Operands[Array]) -> Array:
    roles, letters = tuple(operands.present()), _letters(spec, operands)
    named = dict.fromkeys(letter for array in letters for letter in array)  # In Shardy's order.
    whole = tuple(letter for letter in named if letter in ("v", "s"))
    summed = tuple(letter for letter in named if letter not in (*whole, *letters[-1]))

    def local(axes: tuple[str, ...], *arrays: Array) -> Array:
        own = dataclasses.replace(spec, dtype=accumulator(spec.dtype)) if axes else spec
        partial = bind(own, Operands.named(roles, arrays))
        return lax.psum(partial, axes).astype(spec.dtype) if axes else partial

    def share(axes: tuple[str, ...], *arrays: Array) -> Array:
        # Under an explicit mesh, JAX would mark shardings in code that XLA has already split.
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            return local(axes, *arrays)

    def partition(
        mesh: Mesh, given: Sequence[jax.ShapeDtypeStruct], result: jax.ShapeDtypeStruct
    ) -> tuple[Mesh, Callable[..., Array], NamedSharding, tuple[NamedSharding, ...]]:
        split = _splits(mesh, letters, (*given, result))
        *inputs, output = (NamedSharding(mesh, jax.P(*map(split.get, each))) for each in letters)
        axes = tuple(axis for letter in summed for axis in split.get(letter, ()))
        return mesh, functools.partial(share, axes), output, tuple(inputs)

    function = custom_partitioning(lambda *arrays: local((), *arrays))
    *inputs, output = map(" ".join, letters)
    function.def_partition(
        partition,
        sharding_rule=f"{', '.join(inputs)} -> {output}",
        reduction_factors=summed,
        need_replication_factors=whole,
    )
    return function(*operands.present().values())


def _splits(
    mesh: Mesh, letters: list[_Letters], arrays: Sequence[jax.ShapeDtypeStruct]
) -> dict[str, tuple[str, ...]]:
    """The mesh axes of each letter. The largest array has its way, and shares must be even."""
    split: dict[str, tuple[str, ...]] = {}
    for names, array in sorted(zip(letters, arrays, strict=True), key=lambda each: -each[1].size):
        for letter, size, entry in zip(names, array.shape, array.sharding.spec, strict=False):
            axes = tuple(jax.tree.leaves(entry))
            free = letter not in ("v", "s", *split) and set(axes).isdisjoint(jax.tree.leaves(split))
            if axes and free and size % math.prod(mesh.shape[axis] for axis in axes) == 0:
                split[letter] = axes
    return split
