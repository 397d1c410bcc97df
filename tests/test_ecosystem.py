"""The ops inside Flax NNX, Equinox and jraph models.

Each test imports its own library, so that the others can run on a machine that lacks it.
"""

import functools
import importlib.metadata

import jax
import numpy as np
import pytest

import jsegment
from tests.support import assert_close

pytestmark = pytest.mark.lenient


def test_a_flax_module_learns_from_its_neighbours():
    importlib.metadata.distribution("flax")  # Its absence is an error, and no reason to skip.
    # Flax imports private parts of JAX, so its newest release can lag behind JAX's.
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    from examples import flax_nnx

    accuracy, by_hint = flax_nnx.main(members=60, steps=40)
    assert accuracy > 0.9
    assert by_hint < 0.7


def test_an_equinox_module_that_holds_segments_recovers_the_gains():
    from examples import equinox_module

    assert equinox_module.main(stations=10, steps=200) < 1e-2


def test_a_jraph_network_learns_on_a_padded_batch():
    from examples import jraph_network

    assert jraph_network.main(count=64, steps=200) > 0.9


def test_a_jraph_network_has_the_values_and_gradients_of_jraphs_own_aggregations():
    import jraph

    from examples import jraph_network

    rng = np.random.default_rng(0)
    parameters, (graphs, targets) = jraph_network.initial(rng), jraph_network.synthetic(rng, 12)
    assert graphs.n_node[-1] == 0 < graphs.n_edge[-2]
    attention = {
        "attention_logit_fn": lambda edges, *_: edges[:, :1],
        "attention_reduce_fn": lambda edges, weights: edges * weights,
    }
    ours = jraph_network.AGGREGATIONS | {"attention_normalize_fn": jsegment.segment_softmax}
    theirs = {
        "aggregate_nodes_for_globals_fn": jraph.segment_max_or_constant,
        "aggregate_edges_for_globals_fn": jraph.segment_mean,
    }

    def results(aggregations, parameters):
        predict = functools.partial(
            jraph_network.predict, graphs=graphs, aggregations=aggregations | attention
        )
        values, pull_back = jax.vjp(predict, parameters)
        return values, pull_back(targets)

    got, expected = (
        jax.jit(functools.partial(results, each))(parameters) for each in (ours, theirs)
    )
    jax.tree.map(assert_close, got, expected)
