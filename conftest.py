"""Settings for the tests and the doctests."""

import gc
import os

import jax
import jax.numpy as jnp
import pytest

import jsegment

if jax.__version_info__ < (0, 11):  # This XLA's older code generator compiles twice as fast.
    os.environ["XLA_FLAGS"] = (
        f"--xla_cpu_use_fusion_emitters=false {os.environ.get('XLA_FLAGS', '')}"
    )
jax.config.update("jax_num_cpu_devices", 4)
# JAX caches so many objects that frequent collections would slow a long run down.
gc.set_threshold(100_000, 50, 100)


def pytest_collection_finish() -> None:
    gc.freeze()  # The modules and the tests live to the end.


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace: dict[str, object]) -> None:
    doctest_namespace.update(jax=jax, jnp=jnp, jsegment=jsegment)
