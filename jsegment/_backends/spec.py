"""The one operation that every back end implements.

An *edge* `e` joins row `indices[e]` of a table to segment `ids[e]`. Without `indices` it is row
`e`. It counts only if both lie in range. Its *term* is

    factor(e) × table[indices[e]] × weights[e] × segments[ids[e]]

where an absent operand is 1. The result takes the place of one of those three operands, its
*slot*, and combines the terms that fall on each of its elements. So the sum into any slot is the
transpose of the sum into any other: a segment sum, a gather and a row dot product are one form.
A `mask` has a bool for each element of each term. What it leaves out is padding, for its column.

Every operand starts with `batch_rank` axes, which broadcast. kernels/call.h mirrors the enums and
the order of the operands.
"""

import dataclasses
import enum
import math
from collections.abc import Iterable
from typing import Generic, NamedTuple, Protocol, TypeVar

import jax.numpy as jnp
import numpy as np

from jsegment._dtypes import is_inexact

Slot = enum.IntEnum("Slot", ["table", "weights", "segments"], start=0)
Scale = enum.IntEnum("Scale", ["none", "mean", "sqrt_n", "rms"], start=0)  # rms: √(sum / count)


class Op(enum.IntEnum):
    """How terms are combined."""

    sum = 0
    prod = 1
    max = 2
    min = 3
    # These two map a table to a table, a segment at a time.
    cumsum = 4
    others = 5  # The product of the other rows of the segment.
    # The edge whose probe comes `center`-th in its segment, in a stable sort with NaN last; or 0.
    rank = 6
    # Three blocks of rows: the probe's mean as a center and an offset, then its squared deviations
    # under the scale. It is defined by other calls, in `_primitive/moments.py`.
    moments = 7
    # `depth` rows for each segment: the edges whose probes come first in that sort, or with
    # `reverse` the largest, where the earlier edge still wins a tie. Past the segment's end, -1.
    # With no probe, all edges tie.
    top = 8


class Factor(enum.IntEnum):
    """A function of `x = probe[indices[e]] × probe_weights[e]` and `c = center[ids[e]]`."""

    none = 0
    tie = 1  # Drops the term unless x equals c, or is within the tolerance.
    first = 2  # Drops the term unless e is c.
    position = 3  # e where x ties with c, and elsewhere the largest int32.
    deviation = 4  # x − c − offset[ids[e]]
    square = 5  # The deviation's square.
    exp = 6  # The exponential of the deviation, which must not be positive.


SMOOTH_FACTORS = (Factor.deviation, Factor.square, Factor.exp)


class Shaped(Protocol):
    """An array, or its abstract value."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...


T = TypeVar("T", covariant=True)
U = TypeVar("U")
Roles = tuple[str, ...]  # The names of the operands that a call has.


class Operands(NamedTuple, Generic[T]):
    """`None` is absent."""

    ids: T
    ids_order: T | None = None  # The stable sort of `ids`, where it is known.
    indices: T | None = None
    indices_order: T | None = None
    table: T | None = None
    weights: T | None = None
    segments: T | None = None
    probe: T | None = None
    probe_weights: T | None = None
    center: T | None = None
    offset: T | None = None
    fill: T | None = None  # For elements of the result with no term, in place of the identity.
    mask: T | None = None

    @staticmethod
    def named(roles: Iterable[str], values: Iterable[U]) -> "Operands[U]":
        return Operands(**dict(zip(roles, values, strict=True)))

    def present(self) -> dict[str, T]:
        return {role: value for role, value in self._asdict().items() if value is not None}

    def graph(self) -> "Operands[T]":
        """Only the operands that say what each edge joins."""
        return Operands(
            ids=self.ids,
            ids_order=self.ids_order,
            indices=self.indices,
            indices_order=self.indices_order,
        )

    def having(self, role: str, value: object) -> "Operands[T]":
        fields = self._asdict()
        fields[role] = value
        return Operands(**fields)


Shapes = Operands[Shaped]
# The operands that have a value for each element of a row.
BY_COLUMN = frozenset({"table", "segments", "probe", "center", "offset", "mask"})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """What a call means, and what its caller asked for. How XLA runs it is in `Tactics`."""

    slot: Slot
    dtype: np.dtype
    num_segments: int = 0
    table_rows: int = 0  # Only with indices.
    op: Op = Op.sum
    scale: Scale = Scale.none
    factor: Factor = Factor.none
    tolerance: float = 0.0
    shrinks: bool = False  # Whether the tolerance is multiplied by min(1, |c|).
    reverse: bool = False
    exclusive: bool = False
    refined: bool = False  # Whether moments need their mean to the last bit.
    depth: int = 0
    # Which of "ids" and "indices" are clamped into range where they are read, as XLA's gather does.
    clamped: tuple[str, ...] = ()
    verbatim: bool = (
        False  # Whether it stands for a scatter of JAX's, which XLA should get as it was.
    )
    repeatable: bool = False  # Whether the ids had a sort, which promised the same bits every run.
    head_rank: int = 0  # How many feature axes a result in the weights' slot keeps.
    batch_rank: int = 0
    ids_sorted: bool = False  # Whether the ids are known never to decrease, with any padding last.
    implementation: str | None = None

    def edges(self, operands: Shapes) -> int:
        return operands.ids.shape[self.batch_rank]

    def features(self, operands: Shapes) -> tuple[int, ...]:
        """The shape of one term."""
        for rows in (operands.table, operands.segments, operands.probe, operands.mask):
            if rows is not None:
                return rows.shape[self.batch_rank + 1 :]
        return ()

    def heads(self, operands: Shapes) -> int:
        """How many weights an edge has."""
        if self.slot is Slot.weights:
            return math.prod(self.features(operands)[: self.head_rank])
        for weights in (operands.weights, operands.probe_weights):
            if weights is not None:
                return math.prod(weights.shape[self.batch_rank + 1 :])
        return 1

    def reduces(self, operands: Shapes) -> bool:
        """Whether several edges can fall on one row of the result."""
        gathers = operands.indices is not None
        return self.slot is Slot.segments or (self.slot is Slot.table and gathers)

    def races(self, operands: Shapes) -> bool:
        """Whether the call could reach atomics whose order changes its bits."""
        if self.slot is Slot.segments:
            ordered = self.ids_sorted or operands.ids_order is not None
        else:
            ordered = operands.indices_order is not None
        rounds = self.op in (Op.sum, Op.prod) and is_inexact(self.dtype)
        return rounds and self.reduces(operands) and not ordered

    def examples(self, operands: Shapes) -> int:
        return math.prod(self.shape(operands)[: self.batch_rank])

    def shape(self, operands: Shapes) -> tuple[int, ...]:
        """The shape of the result."""
        batch = jnp.broadcast_shapes(
            *(value.shape[: self.batch_rank] for value in operands.present().values())
        )
        features = self.features(operands)
        if self.slot is Slot.weights:
            features = features[: self.head_rank]
        if not self.reduces(operands):
            return (*batch, self.edges(operands), *features)
        rows = self.num_segments if self.slot is Slot.segments else self.table_rows
        return (*batch, {Op.moments: 3, Op.top: self.depth}.get(self.op, 1) * rows, *features)

    def clamps(self) -> dict[str, int]:
        """The indices that this call clamps, with their bounds. Those of the result's rows drop."""
        read = {"ids": (Slot.segments, self.num_segments), "indices": (Slot.table, self.table_rows)}
        return {role: read[role][1] for role in self.clamped if read[role][0] is not self.slot}
