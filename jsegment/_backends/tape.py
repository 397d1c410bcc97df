"""A tape, as kernels/cpu/tapes/tape.h reads it, and the primitive that runs one."""

import ctypes
import dataclasses
import enum
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jsegment._backends import cpu, native

# A port has a row for each of the tape's, or rows that ids pick, or values that all rows share. It
# is written by row, or reduced into by ids, or is the gradient of a matrix.
Access = enum.IntEnum("Access", "rows table shared written sum max min gradient", start=0)
MOST_ITEMS, MOST_TERMS, OUTER_ROWS, OUTER_COLUMNS = 16, 8, 8, 32


class Port(NamedTuple):
    """A matrix that a tape reads or writes."""

    access: Access
    dtype: np.dtype
    rows: int
    width: int
    part: int = 0
    parts: int = 1  # An operand may hold several such matrices, one after the other.


class Code(NamedTuple):
    """`Form` in kernels/cpu/tapes/opcodes.h says what an instruction's fields and operands are."""

    headers: np.ndarray  # The opcode, items, terms, result, port and place of each.
    operands: np.ndarray
    factors: np.ndarray
    slots: int


@dataclasses.dataclass(frozen=True, eq=False)
class Tape:
    dtype: np.dtype  # Of its lanes.
    rows: int
    task_rows: int
    ports: tuple[Port, ...]
    code: Code

    def __repr__(self) -> str:
        return f"Tape({len(self.code.headers)} instructions on {self.code.slots} slots)"

    def listing(self) -> Iterator[str]:
        """Its ports and the headers of its instructions."""
        for number, port in enumerate(self.ports):
            yield f"port {number}: {port.access.name} {port.dtype}[{port.rows},{port.width}]"
        names = list(opcodes())
        for opcode, items, terms, result, number, place in self.code.headers.tolist():
            yield f"s{result} = {names[opcode]} items={items} terms={terms} port={number}+{place}"


@functools.cache
def opcodes() -> dict[str, int]:
    """The kernels have the one list."""
    names = native.load_library(f"cpu_{cpu.load()}").jsegment_opcodes
    names.restype = ctypes.c_char_p
    return {name: number for number, name in enumerate(names().decode().split())}


def run(tape: Tape, operands: Sequence[Array], likes: Sequence[ShapedArray]) -> list[Array]:
    """Gives the matrix of each port that is written, which varies over devices like its type."""
    ports = (port for port in tape.ports if port.access >= Access.written)
    types = tuple(
        like.update(
            shape=(port.rows, port.width),
            dtype=port.dtype,
            weak_type=False,
            sharding=like.sharding.update(spec=jax.P(None, None)),
        )
        for port, like in zip(ports, likes, strict=True)
    )
    return primitive.bind(*operands, tape=tape, types=types)


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, tape: Tape, types: object) -> Any:
    ports = [
        (x.access, cpu.type_number(x.dtype), x.rows, x.width, x.part, x.parts) for x in tape.ports
    ]
    return jax.ffi.ffi_lowering(cpu.TAPE_TARGET)(
        ctx,
        *values,
        version=np.int64(native.LAYOUT_VERSION),
        wide=np.bool_(tape.dtype == np.float64),
        rows=np.int64(tape.rows),
        task_rows=np.int64(tape.task_rows),
        slots=np.int64(tape.code.slots),
        ports=np.array(ports, np.int64).tobytes(),
        headers=tape.code.headers.astype(np.int32).tobytes(),
        operands=tape.code.operands.astype(np.uint32).tobytes(),
        factors=tape.code.factors.astype(np.float64).tobytes(),
    )


primitive = Primitive("jsegment_tape")
primitive.multiple_results = True
primitive.def_abstract_eval(lambda *_, tape, types: types)
mlir.register_lowering(primitive, _lower, "cpu")
