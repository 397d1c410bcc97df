"""Says along which axes an equation can be cut into blocks, with a rule for each primitive."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jsegment._backends.spec import Factor, Op, Scale, Slot
from jsegment._programs.jaxprs import OWN_PRIMITIVES, SCATTER_PRIMITIVES, Atom, is_static, shape_of
from jsegment._programs.policy import is_long

Axes = tuple[int | None, ...]


class Cut(NamedTuple):
    """An axis of each operand, or `None` where every block needs all of it.

    The blocks' results are joined along `result`. Where that is `None`, they are combined into
    totals, and the equation is a *sink*.
    """

    operands: Axes
    result: int | None


def cuts(equation: JaxprEqn) -> list[Cut]:
    """A primitive with no rule has none."""
    rule = _RULES.get(equation.primitive.name)
    static = rule and is_static([*equation.invars, *equation.outvars])
    return list(rule(equation)) if rule and static else []


def resized(equation: JaxprEqn, cut: Cut, rows: int) -> dict[str, Any]:
    """The parameters for a block whose results have so many rows."""
    name, params = equation.primitive.name, equation.params
    if cut.result is None or name not in _SIZES:
        return params
    axis = cut.operands[0] if name == "gather" else cut.result
    if axis is None or axis in getattr(
        params.get("dimension_numbers"), "operand_batching_dims", ()
    ):
        return params
    sizes = params[_SIZES[name]]
    return params | {_SIZES[name]: (*sizes[:axis], rows, *sizes[axis + 1 :])}


def _rank(equation: JaxprEqn) -> int:
    return len(shape_of(equation.outvars[0]))


def _aligned(equation: JaxprEqn, *without: int) -> Iterator[Cut]:
    """Each axis keeps its place and its size. An operand that lacks it is broadcast."""
    for axis, size in enumerate(shape_of(equation.outvars[0])):
        has = [shape_of(x)[axis : axis + 1] == (size,) for x in equation.invars]
        if axis not in without and any(has):
            yield Cut(tuple(axis if each else None for each in has), axis)


def _except(parameter: str) -> Callable[[JaxprEqn], Iterator[Cut]]:
    def rule(equation: JaxprEqn) -> Iterator[Cut]:
        axes = equation.params[parameter]
        return _aligned(equation, *(axes if isinstance(axes, tuple) else [axes]))

    return rule


def _pad(equation: JaxprEqn) -> Iterator[Cut]:
    widths = enumerate(equation.params["padding_config"])
    return _aligned(equation, *(axis for axis, each in widths if any(each)))


def _iota(equation: JaxprEqn) -> Iterator[Cut]:
    return (Cut((), x) for x in range(_rank(equation)) if x != equation.params["dimension"])


def _broadcast(equation: JaxprEqn) -> Iterator[Cut]:
    before, places = shape_of(equation.invars[0]), equation.params["broadcast_dimensions"]
    for axis, size in enumerate(shape_of(equation.outvars[0])):
        kept = axis in places and before[places.index(axis)] == size
        yield Cut((places.index(axis) if kept else None,), axis)


def _transpose(equation: JaxprEqn) -> Iterator[Cut]:
    return (Cut((axis,), place) for place, axis in enumerate(equation.params["permutation"]))


def _reshape(equation: JaxprEqn) -> Iterator[Cut]:
    """Axes match if as much lies before them. One may have merged with those that follow it."""
    before, after = shape_of(equation.invars[0]), shape_of(equation.outvars[0])
    if equation.params.get("dimensions") is not None and equation.primitive.name == "reshape":
        return
    for axis, size in enumerate(before):
        for place, other in enumerate(after):
            few, many = sorted((size, other))
            matches = math.prod(before[:axis]) == math.prod(after[:place])
            if matches and few > 1 and (few == many or (many % few == 0 and is_long(few))):
                yield Cut((axis,), place)


def _stack(equation: JaxprEqn) -> Iterator[Cut]:
    new, count = equation.params["axis"], len(equation.invars)
    return (Cut((x,) * count, x + int(x >= new)) for x in range(_rank(equation) - 1))


def _unstack(equation: JaxprEqn) -> Iterator[Cut]:
    gone = equation.params["axis"]
    return (Cut((x + int(x >= gone),), x) for x in range(_rank(equation)))


def _reduce(equation: JaxprEqn) -> Iterator[Cut]:
    axes, rank = equation.params["axes"], len(shape_of(equation.invars[0]))
    kept = [axis for axis in range(rank) if axis not in axes]
    yield from (Cut((axis,), place) for place, axis in enumerate(kept))
    if equation.primitive.name == "reduce_sum":
        yield from (Cut((axis,), None) for axis in axes)


def _dot_general(equation: JaxprEqn) -> Iterator[Cut]:
    summed, batch = equation.params["dimension_numbers"]
    left, right = (
        [axis for axis in range(len(shape_of(x))) if axis not in (*summed[side], *batch[side])]
        for side, x in enumerate(equation.invars)
    )
    kept = [*zip(*batch, strict=True), *((x, None) for x in left), *((None, x) for x in right)]
    yield from (Cut(axes, place) for place, axes in enumerate(kept))
    yield from (Cut(axes, None) for axes in zip(*summed, strict=True))


class Indexing(NamedTuple):
    """An axis of the rows that a gather or a scatter moves, with that of the table and the ids."""

    rows: int
    table: int | None
    ids: int | None


def indexing(equation: JaxprEqn) -> Iterator[Indexing]:
    """Those axes that are not cut short. Edges run along the ones that the table lacks."""
    windows, collapsed, mapped, batched, ids_batched = equation.params["dimension_numbers"]
    table = shape_of(equation.invars[0])
    gathers = equation.primitive.name == "gather"
    rows = shape_of(equation.outvars[0] if gathers else equation.invars[2])
    for ids, axis in enumerate(x for x in range(len(rows)) if x not in windows):
        yield Indexing(axis, batched[ids_batched.index(ids)] if ids in ids_batched else None, ids)
    spanned = (x for x in range(len(table)) if x not in (*collapsed, *batched))
    for axis, own in zip(windows, spanned, strict=True):
        if own not in mapped and rows[axis] == table[own]:
            yield Indexing(axis, own, None)


def _gather(equation: JaxprEqn) -> Iterator[Cut]:
    return (Cut((x.table, x.ids), x.rows) for x in indexing(equation))


def _scatter(equation: JaxprEqn) -> Iterator[Cut]:
    sums = equation.primitive.name == "scatter-add"
    axes = (x for x in indexing(equation) if sums or x.table is not None)
    return (Cut((x.table, x.ids, x.rows), x.table) for x in axes)


def _ours(equation: JaxprEqn) -> Iterator[Cut]:
    """A plain sum of rows and its transpose. The fused forms already hold no rows."""
    roles, spec = equation.params["roles"], equation.params["spec"]
    axis = spec.batch_rank
    if spec.op is not Op.sum or spec.scale is not Scale.none or spec.factor is not Factor.none:
        return
    order = (None,) * roles.count("ids_order")  # A block does without it.
    others = roles[1 + len(order) :]
    if others == ("table",) and spec.slot is Slot.segments:
        yield Cut((axis, *order, axis), None)
    elif others == ("segments",) and spec.slot is Slot.table:
        yield Cut((axis, *order, None), axis)


def _winners(equation: JaxprEqn) -> Iterator[Cut]:
    yield Cut((equation.params["batch_rank"],) * len(equation.invars), None)


def edge_axes(equation: JaxprEqn, found: list[Cut]) -> list[Cut]:
    """Those of its cuts that run along the ids of a gather or a scatter."""
    name = equation.primitive.name
    if name == "gather" or name in SCATTER_PRIMITIVES:
        return [cut for cut in found if cut.operands[0] is None]
    return found if name in OWN_PRIMITIVES else []


def ids_of(equation: JaxprEqn) -> int:
    """Which operand of a gather or a scatter holds its ids."""
    return 0 if equation.primitive.name in OWN_PRIMITIVES else 1


def edge_count(equation: JaxprEqn) -> int:
    shape = shape_of(equation.invars[ids_of(equation)])
    return math.prod(shape[:-1] if ids_of(equation) else shape)


def indexed(equation: JaxprEqn) -> list[tuple[Atom, int]]:
    """The tables and the totals of a gather or a scatter, with the axes that its ids point into."""
    if not ids_of(equation):
        return []
    tables = [equation.invars[0], *(equation.outvars if equation.invars[2:] else [])]
    return [(x, axis) for x in tables for axis in equation.params["dimension_numbers"][2]]


ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp clz complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp
    exp2 expm1 floor fma ge gt igamma igammac imag integer_pow is_finite le lgamma log log1p log2
    logistic lt max min mul name ne neg nextafter not one_minus_square or polygamma
    population_count pow pvary real reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
    xor""".split()  # noqa: SIM905
)
REDUCTIONS = frozenset(
    ["argmax", "argmin", *(f"reduce_{x}" for x in ("and", "max", "min", "or", "prod", "sum"))]
)
# The parameter that holds the shape of the result, or of what is read.
_SIZES = {
    "broadcast_in_dim": "shape",
    "dynamic_slice": "slice_sizes",
    "gather": "slice_sizes",
    "iota": "shape",
    "reshape": "new_sizes",
    "slice": "limit_indices",
}
_RULES: dict[str, Callable[[JaxprEqn], Iterator[Cut]]] = {
    **dict.fromkeys([*ELEMENTWISE, "dynamic_slice", "slice", "tile"], _aligned),
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(["cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"], _except("axis")),
    **dict.fromkeys(["scatter", "scatter-add", "scatter-max", "scatter-min"], _scatter),
    "broadcast_in_dim": _broadcast,
    "concatenate": _except("dimension"),
    "dot_general": _dot_general,
    "dynamic_update_slice": lambda x: (cut for cut in _aligned(x) if cut.operands[1] is not None),
    "gather": _gather,
    "iota": _iota,
    "jsegment": _ours,
    "jsegment_winners": _winners,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _except("dimensions"),
    "sort": _except("dimension"),
    "split": _except("axis"),
    "squeeze": _reshape,
    "stack": _stack,
    "transpose": _transpose,
    "unstack": _unstack,
}
