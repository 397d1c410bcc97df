"""What every pass is given, and what it notes for `explain`."""

from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jsegment._programs.cost import Load, Machine
from jsegment._programs.primitives.regions import Region


class Moved(NamedTuple):
    equation: JaxprEqn
    when: str


class PassedOver(NamedTuple):
    equation: JaxprEqn
    reason: str
    is_scatter: bool = True  # Otherwise it was left out of a region.


class Planned(NamedTuple):
    region: Region
    edges: int
    is_of_edges: bool
    load: Load
    kept: dict[Var, JaxprEqn | str]  # The values that it makes for all the rows, and who for.
    reason: str | None  # Why it has no tape.
    trips: int = 1  # How often the loops around it run it.


Note = Moved | PassedOver | Planned


class Context(NamedTuple):
    machine: Machine
    notes: list[Note]
    compiles: bool = True  # Otherwise tapes and loops stay regions, as is enough for `explain`.
