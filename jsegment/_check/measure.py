"""Runs one case on the default device: for its results, its bits, or its time."""

import functools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsegment._check import inputs
from jsegment._check.cases import Case, Graph, Implementation, Race, Values

Program = Callable[[Values, Graph], list[Array]]

_REPEATS = 3
# Several calls share a wait, so that the GPU does not idle between them.
_BATCHES, _CALLS = 5, 5


class Faults(NamedTuple):
    """Each entry names a layout of the ids."""

    wrong: list[str]
    unrepeatable: list[str]


class Times(NamedTuple):
    """In seconds."""

    kernel: float
    xla: float
    plain: float
    difference: str | None


def find_faults(case: Case) -> Faults:
    kernel, xla = _ours(case, "native"), _ours(case, "xla")
    faults = Faults([], [])
    with jax.enable_x64(case.dtype == np.float64):
        for layout in inputs.layouts(case):
            values, graph = inputs.values(case, layout), inputs.graph(case, layout)
            # In float64, XLA's own rounding cannot be taken for a fault of the kernel.
            with jax.enable_x64():
                expected = xla(jax.tree.map(_widened, values), graph)
            if difference := _difference(kernel(values, graph), expected, case.operation.slack):
                faults.wrong.append(f"{layout.name}: {difference}")
            if layout.ordered or case.prepared:
                values = inputs.values(case, layout, on_grid=False)
                if len({_promised_bits(case, kernel(values, graph)) for _ in range(_REPEATS)}) > 1:
                    faults.unrepeatable.append(layout.name)
    return faults


def time_race(race: Race) -> Times:
    case, layout = race.case, inputs.ordinary(race.case, ordered=race.ordered)
    arguments = inputs.values(case, layout), inputs.graph(case, layout)
    kernel, xla = _ours(case, "native"), _ours(case, "xla")
    plain = _program(
        case, lambda values, graph, size: race.plain(values, graph, size, race.ordered)
    )
    difference = _difference(kernel(*arguments), xla(*arguments), case.operation.slack)
    seconds = functools.partial(_seconds, *arguments)
    return Times(seconds(kernel), seconds(xla), seconds(plain), difference)


def _ours(case: Case, implementation: Implementation) -> Program:
    return _program(
        case, lambda values, graph, size: case.operation.ours(values, graph, size, implementation)
    )


def _program(case: Case, function: Callable[[Values, Graph, int], Array]) -> Program:
    """Gives the result, and then any gradients."""

    @jax.jit
    def program(values: Values, graph: Graph) -> list[Array]:
        if not case.gradient:
            return [function(values, graph, case.segments)]
        result, pull_back = jax.vjp(lambda values: function(values, graph, case.segments), values)
        cotangent = jnp.arange(result.size).reshape(result.shape) % 7 - 3
        return [result, *jax.tree.leaves(pull_back(cotangent.astype(result.dtype)))]

    return program


def _widened(array: Array) -> Array:
    return array.astype(np.float64) if jnp.issubdtype(array.dtype, jnp.floating) else array


def _promised_bits(case: Case, results: list[Array]) -> bytes:
    # The gradient of a table is a sum over the indices, which are in no order.
    promised = results[:1] if case.operation.gathers and not case.prepared else results
    return b"".join(np.asarray(result).tobytes() for result in promised)


def _difference(results: list[Array], references: list[Array], slack: float) -> str | None:
    """Describes the first array that is off by more than one rounding and the slack."""
    for number, (result, reference) in enumerate(zip(results, references, strict=True)):
        floating = jnp.issubdtype(result.dtype, jnp.floating)
        eps = float(jnp.finfo(result.dtype).eps) if floating else 0.0
        got, expected = np.asarray(result, np.float64), np.asarray(reference, np.float64)
        largest = np.abs(expected).max(initial=0, where=np.isfinite(expected))
        wrong = ~np.isclose(got, expected, rtol=eps, atol=slack * largest, equal_nan=True)
        if wrong.any():
            at = np.unravel_index(wrong.argmax(), wrong.shape)
            return (
                f"{'gradient' if number else 'result'}{list(map(int, at))} is {got[at]:.9g}, "
                f"not {expected[at]:.9g} ({wrong.sum()} of {wrong.size} differ)"
            )
    return None


def _seconds(values: Values, graph: Graph, program: Program) -> float:
    jax.block_until_ready(program(values, graph))
    best = math.inf
    for _ in range(_BATCHES):
        start = time.perf_counter()
        for _ in range(_CALLS):
            results = program(values, graph)
        jax.block_until_ready(results)
        best = min(best, time.perf_counter() - start)
    return best / _CALLS
