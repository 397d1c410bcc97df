"""Times other people's models as their packages ship them, in plain JAX and under `accelerate`."""

import argparse
import re
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path

import jax

from benchmarks import inputs, packages, published, pytorch, report, timing, untouched
from benchmarks.packages import Step, gradient
from benchmarks.timing import BASELINE, OURS, Case, Job, Run
from jsegment import accelerate, explain

_PACKAGES = ("mlip", "e3x", "jax-md", "jraphx", "torch", "mace-torch", "torch-geometric")


def _case(name: str, build: Callable[[], Step], peers: Callable[[], dict[str, Run]] = dict) -> Case:
    def job() -> Job:
        function, arguments = build()
        forms = {OURS: accelerate(function), BASELINE: function}
        own = untouched.compiled(forms, arguments, 1e-3)
        own.unchecked = peers()
        return own

    return Case(name, job)


def _mace() -> Step:
    return packages.mlip("Mace", node_symmetry=1)


def _mace_torch() -> dict[str, Run]:
    config = import_module("mlip.models").Mace.Config(node_symmetry=1)
    return pytorch.mace(packages.water_for_ase(4), config, published.CUTOFF)


def _jraphx(layer: str, name: str, graph: inputs.Graph) -> Case:
    return _case(
        f"jraphx: {layer} × 2, {name}, gradient",
        lambda: gradient(packages.jraphx(layer, graph)),
        lambda: pytorch.attention_layers(layer, graph),
    )


def shown() -> Case:
    """The one whose package installs quickly."""
    return _case("e3x: MessagePass × 3, 375 atoms, forces", lambda: gradient(packages.e3x(5)))


def cases() -> Iterator[Case]:
    yield _case("mlip: MACE, 192 atoms, forces", _mace, _mace_torch)
    yield _case("mlip: NequIP, 192 atoms, forces", lambda: packages.mlip("Nequip"))
    yield _case(
        "mlip: ViSNet, 192 atoms, forces", lambda: packages.mlip("Visnet", num_channels=128)
    )
    yield shown()
    yield _case(
        "e3x: MessagePass × 3, 192 atoms, training on forces",
        lambda: gradient(packages.e3x(4, training=True)),
    )
    yield _case("jax-md: NequIP, 512 atoms, forces", lambda: gradient(published.nequip(8)))
    yield _case(
        "jax-md: Lennard-Jones, 8,000 atoms, sparse list, forces",
        lambda: gradient(packages.lennard_jones(20)),
    )
    yield _case(
        "jax-md: Lennard-Jones, 8,000 atoms, dense list, forces",
        lambda: gradient(packages.lennard_jones(20, dense=True)),
    )
    yield _case(
        "jax-md: Stillinger-Weber, 4,096 atoms, forces",
        lambda: gradient(packages.stillinger_weber(8)),
    )
    yield _jraphx("GATConv", "1M edges", inputs.tolokers())
    yield _jraphx("GATv2Conv", "1M edges", inputs.tolokers())
    yield _jraphx("GATv2Conv", "1,000 edges", inputs.random_graph(1000, 100))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ecosystem", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--only", default="", help="a regular expression for the rows' names")
    choice.add_argument("--write", type=Path, metavar="DIR", help="write results-models.md")
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 2)
    from benchmarks import charts, recipes  # These import packages that `make demo` lacks.

    setting = report.machine(timing.bandwidth(), _PACKAGES)
    print(f"On {setting}.\n\n{report.HEADER}")
    results: dict[str, list[timing.Result]] = {"Models": [], "Recipes": []}
    for own, suite in zip(results.values(), (cases, recipes.cases), strict=True):
        for case in (x for x in suite() if re.search(arguments.only, x.name)):
            own.append(timing.measure(case, rounds=7))
            print(report.row(own[-1]), flush=True)
    if folder := arguments.write:
        parts = {heading: report.table(own) for heading, own in results.items()}
        function, given = _mace()
        parts["What explain says of MACE"] = (
            f"```text\n{explain(accelerate(function), *given)}\n```"
        )
        page = folder / "results-models.md"
        report.write_page(page, "Published models on CPU", "bench-published", setting, parts)
        charts.speedups(page.with_suffix(".svg"), setting, results["Models"])


if __name__ == "__main__":
    main()
