"""Times a gradient step of untouched models on a GPU, at a size that fits and one that does not."""

import argparse
import functools
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

from benchmarks import inputs, packages, published, report, timing, untouched
from benchmarks.published import Model
from benchmarks.timing import BASELINE, OURS
from jsegment._programs import cost
from jsegment._programs.api.accelerate import within

_UNIT = 20e9  # About what plain JAX holds for each model but the GCN, at a scale of 1.
_TOLERANCE = 0.05  # A GPU's matrix products round their operands to 10 bits.


class Form(NamedTuple):
    """A way to accelerate a step."""

    kernels: bool = False
    max_edge_bytes: int | None = None
    block_elements: int = cost.DEVICE.block_elements


def _graph_network(layer: str, width: int, depth: int, scale: float) -> tuple[int, Model]:
    edges = max(int(4e6 * scale), 640)
    given = untouched.arguments(inputs.random_graph(edges, edges // 64), width, depth)
    return edges, Model(untouched.loss_of(untouched.LAYERS[layer]), given)


def _simulator(scale: float) -> tuple[int, Model]:
    edges = max(int(440e3 * scale), 640)
    return edges, published.simulator(edges // 18, edges)


_crystal, _water = functools.cache(published.potential), functools.cache(packages.e3x)


def _copies(cell: Model, edges: float) -> tuple[int, Model]:
    """A potential on as many copies of its atoms as have about so many edges."""
    positions, p, *others, senders, receivers = cell.arguments
    copies = max(round(edges / len(senders)), 1)
    starts = len(positions) * np.arange(copies, dtype=np.int32)[:, None]
    positions, *others = (np.concatenate([x] * copies) for x in (positions, *others))
    ends = ((x + starts).ravel() for x in (senders, receivers))
    return copies * len(senders), Model(cell.loss, (positions, p, *others, *ends))


def _potential(scale: float) -> tuple[int, Model]:
    return _copies(_crystal(6 if scale > 0.1 else 3), 182e3 * scale)


def _e3x(scale: float) -> tuple[int, Model]:
    return _copies(_water(5 if scale > 0.1 else 2), 530e3 * scale)


GCN = "jraph's GCN × 2, width 128"
MODELS: dict[str, Callable[[float], tuple[int, Model]]] = {
    GCN: functools.partial(_graph_network, "jraph.GraphConvolution", 128, 2),
    "jraph's GAT, width 512": functools.partial(_graph_network, "jraph.GAT", 512, 1),
    "particle simulator": _simulator,
    "potential, forces": _potential,
    "e3x, forces": _e3x,
}


def _lowered(model: Model, form: Form | None) -> jax.stages.Lowered:
    step = jax.grad(model.loss)
    if form is None:
        return jax.jit(step).lower(*model.arguments)
    on_cpu = jax.default_backend() == "cpu"
    machine = (cost.Machine() if on_cpu else cost.DEVICE)._replace(
        block_elements=form.block_elements
    )
    limits = cost.Limits(form.max_edge_bytes, machine=machine)
    jax.clear_caches()  # JAX does not know that this setting changes a program.
    with mock.patch.dict(os.environ, JSEGMENT_CUDA=f"{form.kernels:d}"):
        return jax.jit(within(limits, step)).lower(*model.arguments)


def _compiled(lowered: jax.stages.Lowered) -> jax.stages.Compiled | None:
    try:
        return lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None


def _cells(model: Model, forms: Mapping[str, Form | None], memory: float) -> list[str]:
    with ThreadPoolExecutor(len(forms)) as pool:
        jobs = {name: pool.submit(_compiled, _lowered(model, x)) for name, x in forms.items()}
    given, cells = jax.device_put(model.arguments), dict.fromkeys(forms, "does not fit")
    runs: dict[str, timing.Run] = {}
    held = {}
    for name, job in jobs.items():
        if (program := job.result()) and (sizes := program.memory_analysis()):
            held[name] = f" ({sizes.temp_size_in_bytes / 1e9:.2g})"
            if sizes.temp_size_in_bytes + sizes.argument_size_in_bytes < memory:
                runs[name] = functools.partial(program, *given)
    if OURS not in runs:
        raise MemoryError("the accelerated step does not fit")
    case = timing.Case("the gradient", lambda: timing.Job(runs, tolerance=_TOLERANCE))
    seconds = timing.measure(case, rounds=5).seconds
    cells |= {name: report.milliseconds(taken) for name, taken in seconds.items()}
    return [cell + held.get(name, "") for name, cell in cells.items()]


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.models", description=__doc__)
    parser.add_argument("--blocks", action="store_true", help="compare sizes of blocks instead")
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes, on any device")
    arguments = parser.parse_args()
    device = jax.devices()[0] if arguments.dry_run else jax.devices("cuda")[0]
    memory = 2e8 if arguments.dry_run else device.memory_stats()["bytes_limit"]

    # The first is under the default `max_edge_bytes`. Plain JAX holds no rows for a GCN.
    rows = [(name, 0.2 * memory / _UNIT) for name in MODELS]
    forms = {BASELINE: None, OURS: Form()}
    if arguments.blocks:
        rows, limit = rows[1:], int(memory / 10)
        forms |= {f"blocks of 2^{x}": Form(False, limit, 2**x) for x in (20, 22, 24, 26)}
    else:
        rows += [(name, 1.5 * memory / _UNIT) for name in MODELS if name != GCN]
        forms |= {"with kernels": Form(kernels=True), "in blocks": Form(False, int(memory / 50))}
    print(
        f"A gradient step under `accelerate`: ms (GB of temporaries), on {device.device_kind}, "
        f"using up to {memory / 1e9:.2g} GB, with jax {version('jax')}."
        + (" This is a dry run, and its times mean nothing." if arguments.dry_run else "")
    )
    print(f"\n| Model | Edges | {' | '.join(forms)} |\n|---|--:|{'--:|' * len(forms)}")
    passed = True
    for name, scale in rows:
        try:
            edges, model = MODELS[name](scale)
            cells = [inputs.short(edges), *_cells(model, forms, memory)]
        except Exception as error:  # The other rows are still worth their time.
            traceback.print_exc()
            passed, cells = False, [f"**{type(error).__name__}**"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return passed


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
