"""Settings for the tests and the doctests."""

import gc
import os
import re
from collections.abc import Generator

import jax
import jax.numpy as jnp
import pytest

import jsegment

if jax.__version_info__ < (0, 11):  # This XLA's older code generator compiles twice as fast.
    os.environ["XLA_FLAGS"] = (
        f"--xla_cpu_use_fusion_emitters=false {os.environ.get('XLA_FLAGS', '')}"
    )
os.environ["JSEGMENT_POISON_SCRATCH"] = "1"  # The kernels read it when they load.
jax.config.update("jax_num_cpu_devices", 4)
# JAX caches so many objects that frequent collections would slow a long run down.
gc.set_threshold(100_000, 50, 100)

# The reasons for which `.ci/run` lets a test skip: what its machine or its JAX may lack.
_EXPECTED_SKIPS = (
    "on a GPU|two GPUs|CUDA toolkit|paired sweep|is not narrower|could not import 'flax.nnx'"
)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--strict-skips", action="store_true", help="fail on an unexpected skip")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    strict = report.skipped and item.config.getoption("--strict-skips")
    if strict and not re.search(_EXPECTED_SKIPS, str(report.longrepr)):
        report.outcome, report.longrepr = "failed", f"An unexpected skip: {report.longrepr}"
    return report


def pytest_collection_finish() -> None:
    gc.freeze()  # The modules and the tests live to the end.


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace: dict[str, object]) -> None:
    doctest_namespace.update(jax=jax, jnp=jnp, jsegment=jsegment)
