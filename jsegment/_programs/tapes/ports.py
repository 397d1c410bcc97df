"""The arrays that a tape reads and writes, and what XLA does to them before and after the call."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Var

from jsegment._backends.spec import Op
from jsegment._backends.tape import MOST_ITEMS, Access, Port
from jsegment._programs.ir.atoms import Atom, Shape, dtype_of, resized, shape_of, size_of
from jsegment._programs.ir.symbols import NO_NODES, Batch, Scalars

Lookup = Callable[[Atom], Array]  # Gives the array of one of the region's operands.
Feed = Callable[[Lookup], Array]
Finish = Callable[[Array, Lookup], Array]
_TOTALS = {Op.sum: Access.sum, Op.max: Access.max, Op.min: Access.min}
# Narrower tables with the same ids are joined, so that one transpose serves them all. That takes a
# copy, and so several edges for each of their rows.
_NARROW, _EDGES_FOR_A_COPY = 8, 4
_PREFETCHED_BYTES = 2**19  # A smaller table stays in L2.


class Result(NamedTuple):
    value: Var
    port: int
    columns: slice
    finish: Finish


class _Indexed(NamedTuple):
    """A gather or a scatter that waits for others like it."""

    after: int
    nodes: np.ndarray  # A row for each of its ids.
    array: Any  # The `Feed` of a gather, or the value and the `Finish` of a scatter.


class _Group(NamedTuple):
    access: Access
    dtype: np.dtype
    rows: int
    ids: tuple[int, ...]
    fill: tuple[int, ...]
    apart: Hashable  # What else they must have in common.


def one_row(atom: Atom, axis: int | None, length: int) -> Shape:
    shape = shape_of(atom)
    return shape if axis is None else resized(shape, axis, shape[axis] // length)


class Ports:
    def __init__(self, scalars: Scalars, length: int) -> None:
        self._scalars, self._length = scalars, length
        self._shared: list[Atom] = []
        self._shared_size = 1  # It starts with a 1.
        self._groups: dict[_Group, list[_Indexed]] = {}
        # The first two are those of the constants and of the shared values.
        self.ports: list[Port] = [Port(Access.shared, scalars.dtype, 1, 1)] * 2
        self.feeds: list[Feed] = [self._constants, self._shared_values]
        self.results: list[Result] = []

    def load(
        self, atom: Atom, axis: int, prepare: Callable[[Array], Array], dtype: Any
    ) -> np.ndarray:
        """The nodes of one row. Short axes before the rows, as in `[2, edges]`, take no copy."""
        shape = one_row(atom, axis, self._length)
        leading = math.prod(shape[:axis])
        parts = leading if leading <= MOST_ITEMS else 1

        def feed(lookup: Lookup) -> Array:
            rows = prepare(lookup(atom)).reshape(leading, self._length, -1)
            return rows if parts == leading else rows.swapaxes(0, 1)

        nodes = self._scalars.fresh(shape)
        for part, row in enumerate(nodes.reshape(parts, -1)):
            port = self._add(
                Access.rows, dtype, self._length, len(row), feed, part=part, parts=parts
            )
            self._scalars.batches.append(Batch("load", int(row[0]), row, port=port))
        return nodes

    def share(self, atom: Atom) -> np.ndarray:
        first, self._shared_size = self._shared_size, self._shared_size + size_of(atom)
        self._shared.append(atom)
        return -np.arange(first, self._shared_size).reshape(shape_of(atom))

    def matrix(self, atom: Atom, row_axes: Shape, column_axes: Shape) -> int:
        def feed(lookup: Lookup) -> Array:
            return lookup(atom).astype(self._scalars.dtype).transpose(*row_axes, *column_axes)

        width = math.prod(shape_of(atom)[axis] for axis in column_axes)
        return self._add(Access.shared, self._scalars.dtype, size_of(atom) // width, width, feed)

    def gradient(self, value: Var, rows: int, width: int, finish: Finish) -> int:
        port = self._add(Access.gradient, self._scalars.dtype, rows, width)
        self.results.append(Result(value, port, slice(None), finish))
        return port

    def store(self, value: Var, axis: int, nodes: np.ndarray) -> None:
        port = self._add(Access.written, dtype_of(value), self._length, nodes.size)
        self._scalars.batches.append(
            Batch("store", self._scalars.size, operands=nodes.ravel(), port=port)
        )

        def finish(rows: Array, _: Lookup) -> Array:
            return jnp.moveaxis(rows.reshape(self._length, *nodes.shape[:axis], -1), 0, axis)

        self.results.append(Result(value, port, slice(None), finish))

    def gather(
        self, table: Atom, feed: Feed, rows: int, ids: np.ndarray, fill: np.ndarray
    ) -> np.ndarray:
        """A row of nodes for each id. `fill` has a node for ids out of range, unless they clamp."""
        after = self._scalars.size
        nodes = self._scalars.fresh((len(ids), size_of(table) // rows))
        group = _Group(
            Access.table, dtype_of(table), rows, (*ids.tolist(),), (*fill.tolist(),), None
        )
        self._wait(group, _Indexed(after, nodes, feed))
        return nodes

    def scatter(
        self, value: Var, finish: Finish, op: Op, rows: int, ids: np.ndarray, nodes: np.ndarray
    ) -> None:
        group = _Group(_TOTALS[op], self._scalars.dtype, rows, (*ids.tolist(),), (), None)
        self._wait(group, _Indexed(self._scalars.size, nodes, (value, finish)))

    def close(self) -> None:
        """Gives the gathers and the scatters their ports."""
        cursors = 0
        for group, members in self._groups.items():
            nodes = np.concatenate([x.nodes for x in members], 1)
            if group.access is Access.table:
                self._close_gather(group, members, nodes)
                continue
            port = self._add(group.access, group.dtype, group.rows, nodes.shape[1])
            ends = np.cumsum([x.nodes.shape[1] for x in members]).tolist()
            for member, first, end in zip(members, [0, *ends], ends, strict=False):
                value, finish = member.array
                self.results.append(Result(value, port, slice(first, end), finish))
            for ids, row in zip(group.ids, nodes, strict=True):
                batch = Batch(
                    "scatter", members[-1].after, NO_NODES, row, np.array([ids]), port, cursors
                )
                self._scalars.batches.append(batch)
                cursors += 1
        self.ports[0] = self.ports[0]._replace(width=max(len(self._scalars.constants), 1))
        self.ports[1] = self.ports[1]._replace(width=self._shared_size)

    def _close_gather(self, group: _Group, members: list[_Indexed], nodes: np.ndarray) -> None:
        def feed(lookup: Lookup) -> Array:
            return jnp.concatenate([x.array(lookup).reshape(group.rows, -1) for x in members], 1)

        port = self._add(Access.table, group.dtype, group.rows, nodes.shape[1], feed)
        is_far = group.rows * nodes.shape[1] * group.dtype.itemsize > _PREFETCHED_BYTES
        opcode = "gather_or_fill" if group.fill else "gather"
        for ids, row in zip(group.ids, nodes, strict=True):
            common = np.array([ids, *group.fill])
            self._scalars.batches.append(
                Batch(
                    opcode,
                    members[0].after,
                    row,
                    NO_NODES,
                    common,
                    port,
                    ahead=self._ids_behind(ids) if is_far else 0,
                )
            )

    def _ids_behind(self, node: int) -> int:
        """The port of the integers that an id is computed from, or 0 if there is none."""
        nodes, ports = {node}, set[int]()
        for batch in reversed(self._scalars.batches):
            if len(batch.results) == 1 and int(batch.results[0]) in nodes:
                nodes.update(batch.operands.tolist())
                if batch.opcode == "load" and self.ports[batch.port].dtype == np.int32:
                    ports.add(batch.port)
        return ports.pop() if len(ports) == 1 else 0

    def _wait(self, group: _Group, member: _Indexed) -> None:
        joins = member.nodes.shape[1] < _NARROW and group.rows * _EDGES_FOR_A_COPY <= self._length
        apart = None if joins else (member.after, len(self._groups))
        self._groups.setdefault(group._replace(apart=apart), []).append(member)

    def _add(
        self,
        access: Access,
        dtype: Any,
        rows: int,
        width: int,
        feed: Feed | None = None,
        *,
        part: int = 0,
        parts: int = 1,
    ) -> int:
        self.ports.append(Port(access, np.dtype(dtype), rows, width, part, parts))
        self.feeds += [feed] if feed else []
        return len(self.ports) - 1

    def _constants(self, _: Lookup) -> Any:
        dtype = self._scalars.dtype
        return np.frombuffer(b"".join(self._scalars.constants) or bytes(dtype.itemsize), dtype)

    def _shared_values(self, lookup: Lookup) -> Array:
        dtype = self._scalars.dtype

        def as_lanes(x: Array) -> Array:
            has_bits = x.dtype == np.int32 and dtype.itemsize == 4
            return (lax.bitcast_convert_type(x, dtype) if has_bits else x.astype(dtype)).ravel()

        return jnp.concatenate([np.ones(1, dtype), *(as_lanes(lookup(x)) for x in self._shared)])
