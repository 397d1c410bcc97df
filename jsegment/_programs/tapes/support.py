"""Says which equations a tape can run."""

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jsegment._dtypes import is_inexact
from jsegment._programs import cost
from jsegment._programs.analysis.constants import Constants
from jsegment._programs.analysis.families import runs_along_ids
from jsegment._programs.ir.atoms import Atom, atoms_of, dtype_of, shape_of, size_of
from jsegment._programs.primitives import indexing_of, products, rule_of
from jsegment._programs.primitives.rule import Kind, Tiling

_STORED = frozenset(jnp.dtype(x) for x in ("bool", "int32", "float32", "bfloat16", "float16"))
# A scatter adds its totals to what it starts from, where XLA works in place. That pass costs little
# beside so many times as many rows.
ROWS_FOR_A_COPY = 4
# In caches. A tape reads all of a matrix, and of its gradient, for each chunk. A thin one may be
# larger, since XLA would write out the wide rows on its long side.
_LARGEST_MATRIX, _LARGEST_THIN, _THIN_SIDE = 4, 16, 512


def why_not(
    equation: JaxprEqn,
    tiling: Tiling,
    length: int,
    wide: bool,
    constants: Constants,
    machine: cost.Machine,
) -> str | None:
    """The reason, if a tape cannot. `wide` says whether its lanes may be float64."""
    rule, name = rule_of(equation), equation.primitive.name
    atoms = atoms_of(equation)
    if runs_along_ids(equation, tiling):
        indexing = indexing_of(equation)
        if indexing is None or indexing.of_ids.examples > 1 or len(indexing.of_table.rows) > 1:
            return f"{name} does not move whole rows"
        if indexing.of_ids.length > cost.MOST_IDS * length:
            return f"{name} has more than {cost.MOST_IDS} ids for each row"
        if (
            indexing.of_table.length > ROWS_FOR_A_COPY * indexing.of_ids.length
            and tiling.result is None
        ):
            return f"{name} touches few of its operand's rows, which XLA does in place"
        atoms = [x for x in atoms if x is not indexing.ids]
    elif rule.scalar is None:
        return f"a tape has no instruction for {name}"
    elif not rule.takes(equation):
        dtypes = " and ".join(dict.fromkeys(dtype_of(x).name for x in equation.invars))
        return f"a tape cannot take {name} on {dtypes} with these options"
    elif rule.indices:
        indices = equation.invars[rule.indices]
        if not all(map(constants.has, indices)) or any(
            x is not None for x in tiling.operands[rule.indices]
        ):
            return f"the indices of {name} within a row are not constant"
        atoms = [x for x in atoms if not any(x is y for y in indices)]
    for x in atoms:
        if dtype_of(x) not in _STORED and not (wide and dtype_of(x) == np.float64):
            return f"a tape cannot take the {dtype_of(x)} of {name}"
        if size_of(x) >= 2**30 and not any(x is y for y, _ in tiling.axes(equation)):
            return f"an array of {name} has more than a billion elements"
    if tiling.result is None and not is_inexact(dtype_of(equation.outvars[0])):
        return f"{name} sums integers"
    if rule.kind is Kind.product and (matrix := _matrix(equation, tiling)):
        batch, *_, summed = products.sizes_of(equation)
        size = size_of(matrix) // batch
        is_thin = tiling.result is not None and (
            summed <= _THIN_SIDE or size <= summed * _THIN_SIDE
        )
        if size * 4 > (_LARGEST_THIN if is_thin else _LARGEST_MATRIX) * machine.cache_bytes:
            return f"XLA is faster with a matrix of shape {list(shape_of(matrix))}"
    return None


def _matrix(equation: JaxprEqn, tiling: Tiling) -> Atom | None:
    if tiling.result is None:
        return equation.outvars[0]
    return equation.invars[tiling.operands.index(None)] if None in tiling.operands else None
