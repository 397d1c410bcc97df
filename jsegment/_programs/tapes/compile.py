"""Takes a region through the compiler's steps, and calls its tape."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal

from jsegment._backends import tape
from jsegment._backends.tape import Access, Tape
from jsegment._programs import cost
from jsegment._programs.ir.atoms import Atom, dtype_of, shape_of
from jsegment._programs.primitives.regions import Region
from jsegment._programs.tapes.allocate import allocate
from jsegment._programs.tapes.ports import Ports
from jsegment._programs.tapes.scalarize import scalarize
from jsegment._programs.tapes.schedule import find_blocks, schedule
from jsegment._programs.tapes.simplify import simplify
from jsegment._programs.tapes.vectorize import vectorize


def compile_region(region: Region) -> tuple[Tape, Ports]:
    scalars, ports = scalarize(region)
    instructions = vectorize(simplify(scalars), ports.ports)
    blocks = find_blocks(instructions, scalars.size)
    order = schedule(instructions, blocks, keeps_pieces=bool(region.pinned))
    code = allocate(instructions, blocks, order)

    summed = [x for x in ports.ports if Access.sum <= x.access <= Access.min and x.rows > 1]
    rows = cost.task_rows(
        region.length,
        row_flops=max(region.flops / region.length, 1),
        totals=[(x.rows, max(x.width, 4) * x.dtype.itemsize) for x in summed],
        has_gradients=any(x.access is Access.gradient for x in ports.ports),
    )
    return Tape(scalars.dtype, region.length, rows, tuple(ports.ports), code), ports


def run_region(region: Region, *arrays: Array) -> list[Array]:
    compiled, ports = compile_region(region)
    given = dict(zip(region.body.invars, arrays, strict=True))

    def lookup(atom: Atom) -> Array:
        return jnp.asarray(atom.val, dtype_of(atom)) if isinstance(atom, Literal) else given[atom]

    types: dict[int, Any] = {x.port: x.value.aval for x in ports.results}
    fed = {feed: feed(lookup) for feed in dict.fromkeys(ports.feeds)}
    order, feeds = sorted(types), [fed[x] for x in ports.feeds]
    written = dict(zip(order, tape.run(compiled, feeds, [types[x] for x in order]), strict=True))
    results: dict[Atom, Array] = {
        x.value: x.finish(written[x.port][:, x.columns], lookup)
        .astype(dtype_of(x.value))
        .reshape(shape_of(x.value))
        for x in ports.results
    }
    return [results[x] for x in region.body.outvars]
