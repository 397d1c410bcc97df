"""Settings for the tests and the doctests."""

import gc

import jax
import jax.numpy as jnp
import pytest

import jsegment

jax.config.update("jax_num_cpu_devices", 4)
# JAX caches so many objects that frequent collections would slow a long run down.
gc.set_threshold(100_000, 50, 100)


def pytest_collection_finish() -> None:
    gc.freeze()  # The modules and the tests live to the end.


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace: dict[str, object]) -> None:
    doctest_namespace.update(jax=jax, jnp=jnp, jsegment=jsegment)
