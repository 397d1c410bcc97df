"""A tape, as kernels/cpu/ops/tape.h reads it."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jsegment._backends import cpu

Code = enum.IntEnum(
    "Code",
    "load store products combine select div pow max min lt le eq "
    "sqrt abs floor exp expm1 log log1p tanh sin cos erf",
    start=0,
)
# A matrix has a row for each edge, or one row for all, or rows that ids pick or add to.
Access = enum.IntEnum("Access", "rows shared clamped or_zero written summed", start=0)
ZERO = 1
MOST_ITEMS, MOST_TERMS = 16, 8


class Port(NamedTuple):
    """A matrix that a tape reads or writes."""

    access: Access
    width: int

    def is_read(self) -> bool:
        return self.access < Access.written


class Instruction(NamedTuple):
    """One operation on several items. Each has a result, unless it is stored, and its operands.

    An item of `products` is its first operand plus the products of the pairs that follow, each
    times its factor. In `combine`, the second of each pair is that of `shared`.
    """

    code: Code
    results: np.ndarray
    operands: np.ndarray
    factors: tuple[float, ...] = ()
    shared: tuple[int, ...] = ()
    place: tuple[int, ...] = ()  # The port and the first column of a load or a store.

    def reads(self) -> list[int]:
        return [*self.shared, *self.operands.ravel().tolist()]

    def words(self) -> list[int]:
        head = (len(self.factors), *self.shared) if self.factors else self.place
        items = np.concatenate([self.results.reshape(len(self.operands), -1), self.operands], 1)
        return [self.code, len(items), *head, *items.ravel().tolist()]

    def __str__(self) -> str:
        def named(slots: Sequence[int] | np.ndarray) -> str:
            return " ".join(f"s{x}" for x in slots)

        if self.place:
            slots = named([*self.results, *self.operands.ravel()])
            return f"{self.code.name} port {self.place[0]} from column {self.place[1]}: {slots}"
        head = [self.code.name, *(f"{x:g}" for x in self.factors), *(f"s{x}" for x in self.shared)]
        items = (
            f"s{x} <- {named(row)}" for x, row in zip(self.results, self.operands, strict=True)
        )
        return f"{' '.join(head)}: {', '.join(items)}"


class Tape(NamedTuple):
    """Slot 0 holds 1, and slot `ZERO` holds -0, which changes no sum. A comparison gives 0 or 1."""

    ports: tuple[Port, ...]
    instructions: tuple[Instruction, ...]
    slots: int

    def __str__(self) -> str:
        lines = [f"port {i}: {x.access.name} × {x.width}" for i, x in enumerate(self.ports)]
        return "\n".join([*lines, *map(str, self.instructions)])


def run(tape: Tape, edges: int, dtype: np.dtype, operands: Sequence[Array]) -> list[Array]:
    """Gives the matrix of each port that is written or summed.

    Args:
        operands: For each port, a column of its ids if it has any, and then the matrix that it
            reads, or the float64 totals that it adds to.
    """
    results: list[jax.ShapeDtypeStruct] = []
    wanted, aliases, taken = [], {}, 0
    for access, width in tape.ports:
        taken += {Access.rows: 1, Access.shared: 1, Access.written: 0}.get(access, 2)
        if access >= Access.written:
            wanted.append(len(results))
            if access is Access.summed:
                aliases[taken - 1] = len(results)
                results.append(jax.ShapeDtypeStruct(operands[taken - 1].shape, np.float64))
            results.append(jax.ShapeDtypeStruct((edges, width), dtype))
    made = jax.ffi.ffi_call(cpu.TAPE_TARGET, results, input_output_aliases=aliases)(
        *operands,
        words=np.array([x for each in tape.instructions for x in each.words()], np.int32),
        factors=np.array([x for each in tape.instructions for x in each.factors], np.float64),
        ports=np.array(tape.ports, np.int64).ravel(),
        slots=np.int64(tape.slots),
        edges=np.int64(edges),
        wide=np.bool_(dtype == np.float64),
    )
    return [made[x] for x in wanted]
