"""Primitives that only rearrange elements, and so leave nothing on a tape."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, primitives

from jsegment._programs.ir.atoms import shape_of
from jsegment._programs.ir.symbols import Symbols, constants
from jsegment._programs.primitives.rule import (
    Kind,
    Rule,
    ScalarForm,
    Site,
    Tiling,
    aligned,
    aligned_except,
    first,
    names,
    sized_by,
)


def _rank(equation: JaxprEqn) -> int:
    return len(shape_of(equation.outvars[0]))


def _broadcast_tilings(equation: JaxprEqn) -> Iterator[Tiling]:
    before, places = shape_of(equation.invars[0]), equation.params["broadcast_dimensions"]
    for axis, size in enumerate(shape_of(equation.outvars[0])):
        kept = axis in places and before[places.index(axis)] == size
        yield Tiling((places.index(axis) if kept else None,), axis)


def _broadcast(site: Site, x: Symbols) -> Symbols:
    places = site.params["broadcast_dimensions"]
    sizes = dict(zip(places, x.shape, strict=True))
    shape = [sizes.get(axis, 1) for axis in range(len(site.shape))]
    return np.broadcast_to(x.transpose(np.argsort(places)).reshape(shape), site.shape)


def _reshape_tilings(equation: JaxprEqn) -> Iterator[Tiling]:
    """Axes match if as much lies before them. One may have merged with those that follow it."""
    before, after = shape_of(equation.invars[0]), shape_of(equation.outvars[0])
    if equation.primitive is lax.reshape_p and equation.params["dimensions"] is not None:
        return
    starts = {math.prod(after[:place]): place for place, size in enumerate(after) if size > 1}
    for axis, size in enumerate(before):
        place = starts.get(math.prod(before[:axis]))
        if place is not None and max(size, after[place]) % min(size, after[place]) == 0:
            yield Tiling((axis,), place)


def _reshape(site: Site, x: Symbols) -> Symbols:
    return x.transpose(site.params["dimensions"] or range(x.ndim)).reshape(site.shape)


def _slice(site: Site, x: Symbols) -> Symbols:
    params = site.params
    steps = params["strides"] or (1,) * x.ndim
    index: Any = (*map(slice, params["start_indices"], params["limit_indices"], steps), ...)
    return x[index]


def _window(x: Symbols, sizes: Iterable[int], starts: Iterable[Symbols]) -> tuple[Any, ...]:
    bounds = zip(x.shape, sizes, (int(start["scale"]) for start in starts), strict=True)
    firsts = ((min(max(start, 0), whole - size), size) for whole, size, start in bounds)
    return (*(slice(start, start + size) for start, size in firsts), ...)


def _update_slice(_: Site, x: Symbols, update: Symbols, *starts: Symbols) -> Symbols:
    x = x.copy()
    x[_window(x, update.shape, starts)] = update
    return x


def _pad_tilings(equation: JaxprEqn) -> Iterator[Tiling]:
    widths = enumerate(equation.params["padding_config"])
    return aligned(equation, *(axis for axis, width in widths if any(width)))


def _pad(site: Site, x: Symbols, fill: Symbols) -> Symbols:
    for axis, (low, high, gap) in enumerate(site.params["padding_config"]):
        if low or high or gap:
            places, rest = np.divmod(np.arange(site.shape[axis]) - low, gap + 1)
            inside = (rest == 0) & (places >= 0) & (places < x.shape[axis])
            extra = np.broadcast_to(fill, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
            x = np.concatenate([x, extra], axis).take(np.where(inside, places, -1), axis)
    return x


def _pads_with_zeros(equation: JaxprEqn) -> list[int]:
    fill = equation.invars[1]
    return [0] if isinstance(fill, Literal) and fill.val == 0 else []


def _stack_tilings(equation: JaxprEqn) -> Iterator[Tiling]:
    new, count = equation.params["axis"], len(equation.invars)
    return (Tiling((x,) * count, x + int(x >= new)) for x in range(_rank(equation) - 1))


def _unstack_tilings(equation: JaxprEqn) -> Iterator[Tiling]:
    gone = equation.params["axis"]
    return (Tiling((x + int(x >= gone),), x) for x in range(_rank(equation)))


def _iota(site: Site) -> Symbols:
    numbers = np.indices(site.shape, sparse=True)[site.params["dimension"]]
    return np.broadcast_to(constants(numbers), site.shape)


def _move(
    params: str, tilings: Callable[[JaxprEqn], Iterable[Tiling]], scalar: ScalarForm, **more: Any
) -> Rule:
    fields: dict[str, Any] = {"linear": first, "keeps_zeros": True, "cost": 0} | more
    return Rule(kind=Kind.move, params=names(params), tilings=tilings, scalar=scalar, **fields)


def _identity(params: str = "") -> Rule:
    return _move(params, aligned, lambda _, x: x)


def _never(_: JaxprEqn) -> list[int]:
    return []


RULES: dict[Any, Rule] = {
    lax.copy_p: _identity(),
    lax.stage_p: _identity(),
    primitives.stop_gradient_p: _identity(),
    primitives.name_p: _identity("name"),
    "pvary": _move("axes", aligned, lambda _, x: x, linear=_never),
    lax.broadcast_in_dim_p: _move(
        "shape broadcast_dimensions sharding",
        _broadcast_tilings,
        _broadcast,
        resize=sized_by("shape"),
    ),
    lax.reshape_p: _move(
        "new_sizes dimensions sharding", _reshape_tilings, _reshape, resize=sized_by("new_sizes")
    ),
    lax.squeeze_p: _move("dimensions", _reshape_tilings, lambda site, x: x.reshape(site.shape)),
    lax.transpose_p: _move(
        "permutation",
        lambda equation: (Tiling((x,), y) for y, x in enumerate(equation.params["permutation"])),
        lambda site, x: x.transpose(site.params["permutation"]),
    ),
    lax.rev_p: _move(
        "dimensions",
        aligned_except("dimensions"),
        lambda site, x: np.flip(x, tuple(site.params["dimensions"])),
    ),
    lax.tile_p: _move("reps", aligned, lambda site, x: np.tile(x, site.params["reps"])),
    lax.slice_p: _move(
        "start_indices limit_indices strides", aligned, _slice, resize=sized_by("limit_indices")
    ),
    lax.dynamic_slice_p: _move(
        "slice_sizes",
        aligned,
        lambda site, x, *starts: x[_window(x, site.shape, starts)],
        resize=sized_by("slice_sizes"),
        indices=slice(1, None),
    ),
    lax.dynamic_update_slice_p: _move(
        "",
        lambda equation: (x for x in aligned(equation) if x.operands[1] is not None),
        _update_slice,
        indices=slice(2, None),
        linear=_never,
    ),
    lax.pad_p: _move("padding_config", _pad_tilings, _pad, linear=_pads_with_zeros),
    lax.concatenate_p: _move(
        "dimension",
        aligned_except("dimension"),
        lambda site, *parts: np.concatenate(parts, site.params["dimension"]),
        linear=_never,
    ),
    lax.split_p: _move(
        "sizes axis",
        aligned_except("axis"),
        lambda site, x: np.split(x, np.cumsum(site.params["sizes"])[:-1], site.params["axis"]),
    ),
    lax.stack_p: _move(
        "axis",
        _stack_tilings,
        lambda site, *parts: np.stack(parts, site.params["axis"]),
        linear=_never,
    ),
    lax.unstack_p: _move(
        "axis",
        _unstack_tilings,
        lambda site, x: [
            x.take([i], site.params["axis"]).reshape(site.shape)
            for i in range(x.shape[site.params["axis"]])
        ],
    ),
    lax.iota_p: _move(
        "dtype shape dimension sharding",
        lambda equation: (Tiling((), axis) for axis in range(_rank(equation))),
        _iota,
        resize=sized_by("shape"),
        linear=_never,
        keeps_zeros=False,
    ),
}
