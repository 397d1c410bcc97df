"""The examples learn what they say they learn, at small sizes."""

import functools

import jax
import numpy as np
import pytest

import jsegment
from benchmarks.layers import parameter_shapes, trained
from examples import (
    cora,
    embedding_bag,
    graph_attention,
    layers,
    molecular_forces,
    packed_sequences,
    plain_layers,
)
from tests.support import normal

pytestmark = [pytest.mark.lenient, pytest.mark.optimized]


@pytest.mark.once
def test_mutag_reaches_the_accuracy_of_the_demo():
    from examples import mutag

    assert mutag.main() >= 0.8


def test_graph_attention_beats_a_vote():
    accuracy, by_vote = graph_attention.main(nodes=300, steps=100)
    assert accuracy > 0.9
    assert by_vote < 0.7


def test_embedding_bag_learns_topics_and_discounts_filler():
    accuracy, topical, filler = embedding_bag.main(batch=64, steps=100)
    assert accuracy > 0.95
    assert topical > 0.5 > filler


def test_packed_sequences_pool_as_they_do_alone():
    with jax.default_matmul_precision("highest"):
        errors = packed_sequences.main(count=40)
    assert errors.keys() == {"mean", "max", "attention", "last"}
    assert all(error < 1e-5 for error in errors.values())


def test_forces_teach_the_energy():
    energy_error, force_error = molecular_forces.main(molecules=32, steps=300)
    assert energy_error < 0.1
    assert force_error < 0.15


def test_the_forces_need_the_fill_on_padded_edges(monkeypatch):
    rng = np.random.default_rng(0)
    parameters, (batch, _, force) = (
        molecular_forces.initial(rng),
        molecular_forces.synthetic(rng, 2),
    )
    gather = jsegment.segment_gather
    monkeypatch.setattr(jsegment, "segment_gather", lambda *given, **fill: gather(*given))
    value, gradient = jax.jit(jax.value_and_grad(molecular_forces.loss))(parameters, batch, force)
    assert np.isfinite(value)
    assert np.isnan(gradient["filters"]).any()


@functools.cache
def synthetic_citations():
    """Three classes of 30 papers. Each class has its own words, and cites only itself."""
    rng, labels = np.random.default_rng(0), np.arange(90) % 3
    features = rng.random((90, 24)) < np.where(np.arange(24) % 3 == labels[:, None], 0.3, 0.08)
    features[0] = False
    cites = (rng.random((90, 90)) < 0.07) & (labels == labels[:, None])
    receivers, senders = np.nonzero((cites | cites.T) & ~np.eye(90, dtype=bool))
    splits = zip(
        ("train_idx", "val_idx", "test_idx"), np.split(np.arange(90), [15, 45]), strict=True
    )
    return dict(splits, features=features, labels=labels, senders=senders, receivers=receivers)


def test_cora_computes_the_papers_formula():
    data, weights = synthetic_citations(), (normal(24, 16), normal(16, 3, seed=1))
    adjacency = np.eye(90)
    adjacency[data["receivers"], data["senders"]] = 1
    adjacency /= np.sqrt(np.outer(adjacency.sum(1), adjacency.sum(1)))
    features = data["features"] / np.maximum(data["features"].sum(1, keepdims=True), 1)
    expected = adjacency @ np.maximum(adjacency @ features @ weights[0], 0) @ weights[1]
    with jax.default_matmul_precision("highest"):
        got = jax.jit(cora.logits)(weights, cora.prepare(data))
    np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.once
def test_cora_learns_and_uses_the_test_labels_only_to_score(tmp_path):
    data = synthetic_citations()
    np.savez(tmp_path / "right.npz", **data)
    assert cora.main(tmp_path / "right.npz", seeds=1) > 0.9

    wrong = data["labels"].copy()
    wrong[data["test_idx"]] = 0
    # On a GPU, XLA's sums differ from run to run.
    with jax.default_device(jax.devices("cpu")[0]):
        first, second = (
            cora.train(cora.prepare(each), data["train_idx"], data["val_idx"], seed=0)
            for each in (data, data | {"labels": wrong})
        )
    jax.tree.map(np.testing.assert_array_equal, first, second)


@functools.cache
def small_graph():
    ends = [np.random.default_rng(seed).integers(9, size=40) for seed in (0, 1)]
    shapes = parameter_shapes(8) | {"u": (8, 8), "b": (4, 2), "relations": (3, 8, 8)}
    p = {name: normal(*shape, seed=seed) / 3 for seed, (name, shape) in enumerate(shapes.items())}
    return p, normal(10, 8), layers.Graph(ends[0], np.sort(ends[1]))


@pytest.mark.once
@pytest.mark.parametrize("name", ["transformer", "gatv2", "pna", "edge_mlp"])
def test_a_layer_agrees_with_its_plain_form(name):
    with jax.default_matmul_precision("highest"):
        ours, plain = (
            jax.jit(trained(getattr(x, name)))(*small_graph()) for x in (layers, plain_layers)
        )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), ours, plain)


def test_the_other_layers_agree_with_their_dense_formulas():
    p, x, graph = small_graph()
    inbox, relations = np.eye(10)[graph.receivers].T, np.arange(40) % 3
    a, degree = inbox @ np.eye(10)[graph.senders], inbox.sum(1, keepdims=True)
    values = np.tensordot(x, p["value"], 1)
    scores = (values * p["a"]).sum(-1)[None] + (values * p["b"]).sum(-1)[:, None]
    shares = a[..., None] * np.exp(np.maximum(scores, 0.2 * scores))
    sent = np.einsum("ed,edc->ec", x[graph.senders], p["relations"][relations])
    expected = {
        layers.gcn: (a + np.eye(10)) / np.sqrt((degree + 1) * (degree + 1).T) @ x @ p["w"],
        layers.sage: x @ p["u"] + a @ x / degree.clip(1) @ p["w"],
        layers.gin: np.maximum((x + a @ x) @ p["u"], 0) @ p["w"],
        layers.gat: np.einsum(
            "rsh,shc->rhc", shares / shares.sum(1, keepdims=True).clip(1e-30), values
        ),
        functools.partial(layers.rgcn, relations=relations): x @ p["u"]
        + inbox @ sent / degree.clip(1),
    }
    with jax.default_matmul_precision("highest"):
        for layer, right in expected.items():
            np.testing.assert_allclose(jax.jit(layer)(p, x, graph), right, atol=1e-4)


@pytest.mark.once
def test_the_graph_transformer_learns_on_a_sample_of_the_edges():
    from examples import graph_transformer

    data, graph = graph_transformer.load()
    sample = layers.Graph(*(end[::50] for end in graph))
    assert graph_transformer.train(data, sample, width=8, steps=25, compare=False) > 68


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:Creating NamedTuple classes")  # e3nn_jax, on Python 3.13.
def test_the_equivariant_convolution_agrees_with_its_plain_form():
    from examples import equivariant_forces as example

    rng = np.random.default_rng(0)
    parameters, (batch, _, force) = example.initial(rng), molecular_forces.synthetic(rng, 2)
    models = (
        functools.partial(example.energies, x) for x in (example.convolve, example.convolve_plainly)
    )
    slopes = jax.jit(jax.grad(molecular_forces.loss), static_argnums=3)
    with jax.enable_x64():
        arrays = jax.tree.map(
            lambda x: x.astype(float) if x.dtype == np.float32 else x, (parameters, batch, force)
        )
        ours, plain = (slopes(*arrays, model) for model in models)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-9), ours, plain)
