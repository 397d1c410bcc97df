"""A loop over independent blocks, whose derivatives of every order are such loops too.

Each operand is shared by the blocks or split among them, and each result is their sum or their
stack. The transpose swaps those roles. So nothing passes from one loop to the next but operands and
results, where a checkpointed `lax.scan` would hold every block's insides for a second derivative.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun, mapped_aval, unmapped_aval
from jax.interpreters import ad, batching, mlir

from jsegment._dtypes import accumulator, is_inexact
from jsegment._primitive.core import varying_alike

PyTree = Any  # JAX has no type for one.
Body = Callable[..., Sequence[Array]]


class Roles(NamedTuple):
    blocks: int
    split: tuple[bool, ...]  # For each operand.
    stacked: tuple[bool, ...]  # For each result.


_primitive = Primitive("jsegment_loop")
_primitive.multiple_results = True


def over_blocks(
    function: Callable[[PyTree, PyTree], PyTree], shared: PyTree, split: PyTree, *, stacks: bool
) -> PyTree:
    """Sums or stacks `function(shared, block)` over axis 0 of `split`. It may close over arrays."""
    blocks, given = jax.tree.leaves(split), jax.tree.leaves(shared)
    one = jax.tree.map(lambda x: mapped_aval(len(x), 0, jax.typeof(x)), split)
    program, results = jax.make_jaxpr(function, return_shape=True)(shared, one)
    # The blocks' gradients must be added before they are rounded.
    closed = [x.astype(accumulator(x.dtype)) if is_inexact(x.dtype) else x for x in program.consts]

    def body(*arrays: Array) -> Sequence[Array]:
        pairs = zip(arrays, program.consts, strict=False)
        constants = [x if x.dtype == own.dtype else x.astype(own.dtype) for x, own in pairs]
        return jax.core.eval_jaxpr(program.jaxpr, constants, *arrays[len(closed) :])

    kinds = (False,) * (len(closed) + len(given)) + (True,) * len(blocks)
    roles = Roles(len(blocks[0]), kinds, (stacks,) * len(program.out_avals))
    outputs = _bind(body, [*closed, *given, *blocks], roles)
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def _for_one_block(aval: Any, split: bool) -> Any:
    return mapped_aval(aval.shape[0], 0, aval) if split else aval


def _bind(body: Body, operands: Sequence[Array], roles: Roles) -> list[Array]:
    avals = map(_for_one_block, map(jax.typeof, operands), roles.split)
    return _primitive.bind(*operands, program=jax.make_jaxpr(body)(*avals), roles=roles)


def _with(values: Sequence[Any], places: Sequence[int], others: Sequence[Any]) -> list[Any]:
    changed = dict(zip(places, others, strict=True))
    return [changed.get(place, value) for place, value in enumerate(values)]


def _at(values: Sequence[Any], places: Sequence[int]) -> tuple[Any, ...]:
    return tuple(values[place] for place in places)


@_primitive.def_impl
def _run(*operands: Array, program: ClosedJaxpr, roles: Roles) -> list[Array]:
    split = [place for place, each in enumerate(roles.split) if each]
    summed = [place for place, each in enumerate(roles.stacked) if not each]

    def step(totals: list[Array], own: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        results = jaxpr_as_fun(program)(*_with(operands, split, own))
        totals = list(map(jnp.add, totals, _at(results, summed)))
        return totals, _with(results, summed, [None] * len(summed))

    zeros = [
        varying_alike([jnp.zeros(x.shape, x.dtype)], x.manual_axis_type.varying)[0]
        for x in _at(program.out_avals, summed)
    ]
    totals, stacks = lax.scan(step, zeros, _at(operands, split), roles.blocks)
    return _with(stacks, summed, totals)


@_primitive.def_effectful_abstract_eval
def _result_types(*avals: ShapedArray, program: ClosedJaxpr, roles: Roles) -> tuple[Any, Any]:
    pairs = zip(program.out_avals, roles.stacked, strict=True)
    return [unmapped_aval(roles.blocks, 0, x) if each else x for x, each in pairs], program.effects


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, program: ClosedJaxpr, roles: Roles
) -> tuple[list[Array], list[Any]]:
    results = _primitive.bind(*primals, program=program, roles=roles)
    moved = [place for place, x in enumerate(tangents) if not isinstance(x, ad.Zero)]
    floats = [place for place, x in enumerate(results) if is_inexact(x.dtype)]

    def body(*arrays: Array) -> Sequence[Array]:
        own, directions = arrays[: len(primals)], arrays[len(primals) :]

        def varied(*some: Array) -> Sequence[Array]:
            return _at(jaxpr_as_fun(program)(*_with(own, moved, some)), floats)

        return jax.jvp(varied, _at(own, moved), directions)[1]

    wider = Roles(roles.blocks, roles.split + _at(roles.split, moved), _at(roles.stacked, floats))
    slopes = _bind(body, [*primals, *_at(tangents, moved)], wider)
    return results, _with(
        [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results], floats, slopes
    )


def _transpose(
    cotangents: Sequence[Any], *operands: Any, program: ClosedJaxpr, roles: Roles
) -> list[Array | None]:
    linear = [place for place, x in enumerate(operands) if isinstance(x, ad.UndefinedPrimal)]
    known = [place for place in range(len(operands)) if place not in linear]
    given = [place for place, x in enumerate(cotangents) if not isinstance(x, ad.Zero)]

    def body(*arrays: Array) -> Sequence[Array]:
        own = _with(operands, known, arrays[: len(known)])

        def forward(*some: Array) -> Sequence[Array]:
            return _at(jaxpr_as_fun(program)(*_with(own, linear, some)), given)

        return jax.linear_transpose(forward, *_at(program.in_avals, linear))(arrays[len(known) :])

    split = _at(roles.split, known) + _at(roles.stacked, given)
    swapped = Roles(roles.blocks, split, _at(roles.split, linear))
    results = _bind(body, _at(operands, known) + _at(cotangents, given), swapped)
    return _with([None] * len(operands), linear, results)


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, program: ClosedJaxpr, roles: Roles
) -> tuple[list[Array], list[int]]:
    moved = [
        x if axis is None else jnp.moveaxis(x, axis, int(split))
        for x, axis, split in zip(operands, axes, roles.split, strict=True)
    ]
    body = jax.vmap(jaxpr_as_fun(program), tuple(None if axis is None else 0 for axis in axes))
    return _bind(body, moved, roles), list(map(int, roles.stacked))


ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, mlir.lower_fun(_run))
