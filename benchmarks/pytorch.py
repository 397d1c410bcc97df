"""The same jobs in PyTorch, where it is installed. It gets its lengths and offsets ready-made."""

import functools
import importlib.util
import warnings
from typing import Any

import numpy as np

from benchmarks.inputs import Graph
from benchmarks.timing import Run

INSTALLED = importlib.util.find_spec("torch") is not None
if INSTALLED:
    import torch
    from torch.nn.functional import embedding_bag


def tensor(array: np.ndarray) -> Any:
    if array.dtype.name == "bfloat16":
        return tensor(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array)


def reductions(
    op: str, data: np.ndarray, ids: np.ndarray, segments: int, ordered: bool
) -> dict[str, Run]:
    if not INSTALLED or op not in ("sum", "max"):
        return {}
    x, index = tensor(data), tensor(ids).long()
    shape = (segments, *x.shape[1:])
    spread = index.view(-1, *[1] * (x.ndim - 1)).expand_as(x)
    if op == "sum":
        runs = {
            "index_add_": lambda: x.new_zeros(shape).index_add_(0, index, x),
            "scatter_add_": lambda: x.new_zeros(shape).scatter_add_(0, spread, x),
        }
    else:
        runs = {
            "scatter_reduce_": lambda: x.new_full(shape, -np.inf).scatter_reduce_(
                0, spread, x, "amax"
            )
        }
    if ordered:
        offsets = tensor(np.searchsorted(ids, np.arange(segments + 1)))
        runs["segment_reduce"] = lambda: torch.segment_reduce(x, op, offsets=offsets, unsafe=True)
        if op == "sum":
            rows, table = torch.arange(len(x)), x.view(len(x), -1)
            runs["embedding_bag"] = lambda: embedding_bag(rows, table, offsets[:-1], mode="sum")
    return runs


def bags(
    table: np.ndarray, indices: np.ndarray, ids: np.ndarray, bags: int, weights: np.ndarray | None
) -> dict[str, Run]:
    if not INSTALLED:
        return {}
    rows, picks = tensor(table).view(len(table), -1), tensor(indices)
    offsets = tensor(np.searchsorted(ids, np.arange(bags + 1)).astype(indices.dtype))
    options = {"mode": "sum", "include_last_offset": True}
    if weights is not None:
        options["per_sample_weights"] = tensor(weights.ravel())
    return {"embedding_bag": lambda: embedding_bag(picks, rows, offsets, **options)}


def products(data: np.ndarray, weights: np.ndarray, counts: np.ndarray) -> dict[str, Run]:
    if not INSTALLED:
        return {}
    pairs = list(zip(tensor(data).split(counts.tolist()), tensor(weights), strict=True))
    return {"PyTorch loop": lambda: torch.cat([rows @ matrix for rows, matrix in pairs])}


def geometric(
    parameters: list[dict[str, np.ndarray]],
    rate: float,
    nodes: np.ndarray,
    senders: np.ndarray,
    receivers: np.ndarray,
    norm: np.ndarray,
) -> dict[str, Run]:
    """The training step of `models.py` in PyTorch Geometric, with the same parameters."""
    if importlib.util.find_spec("torch_geometric") is None:
        return {}
    from torch_geometric.nn import GATConv, GCNConv

    x, width = tensor(nodes), nodes.shape[1]
    edges = tensor(np.stack([senders, receivers])).long()
    graphs = {"PyG": (edges,)}
    layers, leaves = [], []
    for given in parameters:
        if "in" in given:
            heads, channels = given["in"].shape
            layer = GATConv(width, channels, heads, add_self_loops=False, bias=False)
            layer.att_dst.data, layer.att_src.data = (tensor(given[k])[None] for k in ("in", "out"))
            leaves += [layer.lin.weight, layer.att_dst, layer.att_src]
        else:
            layer = GCNConv(width, width, normalize=False, bias=False)
            leaves.append(layer.lin.weight)
        layer.lin.weight.data = tensor(given["dense"].T.copy())
        layers.append(layer)
    if "in" not in parameters[0]:
        with warnings.catch_warnings(action="ignore"):  # PyTorch calls its sparse support beta.
            matrix = torch.sparse_coo_tensor(edges.flip(0), tensor(norm), (len(x), len(x)))
            matrix = matrix.coalesce().to_sparse_csr()
        graphs = {"PyG": (edges, tensor(norm)), "PyG, CSR": (matrix,)}

    def step(*graph: Any) -> list[Any]:
        loss = (layers[1](layers[0](x, *graph).relu(), *graph) - x).square().mean()
        return [-rate * (g.T if g.ndim == 2 else g[0]) for g in torch.autograd.grad(loss, leaves)]

    return {name: functools.partial(step, *graph) for name, graph in graphs.items()}


def attention_layers(name: str, graph: Graph, heads: int = 4, width: int = 16) -> dict[str, Run]:
    """The gradient of `packages.attention_layers` in PyTorch Geometric, with its own weights."""
    if importlib.util.find_spec("torch_geometric") is None:
        return {}
    layer = getattr(importlib.import_module("torch_geometric.nn"), name)
    first, second = (layer(heads * width, width, heads) for _ in range(2))
    x, edges = torch.randn(graph.nodes, heads * width), tensor(np.stack(graph[1:])).long()
    return {"PyG": lambda: second(first(x, edges).tanh(), edges).tanh().square().mean().backward()}


def mace(atoms: Any, config: Any, cutoff: float) -> dict[str, Run]:
    """The forces from mace-torch, with the sizes in mlip's `config` and weights of its own."""
    if importlib.util.find_spec("mace") is None:
        return {}
    from mace import data, modules, tools  # isort: skip  # It must come before e3nn.
    from e3nn import o3

    hidden = o3.Irreps(
        [(config.num_channels, (x, (-1) ** x)) for x in range(config.node_symmetry + 1)]
    )
    model = modules.MACE(
        r_max=cutoff,
        num_bessel=8,
        num_polynomial_cutoff=5,
        max_ell=config.l_max,
        interaction_cls=modules.RealAgnosticResidualInteractionBlock,
        interaction_cls_first=modules.RealAgnosticInteractionBlock,
        num_interactions=config.num_layers,
        num_elements=2,
        hidden_irreps=hidden,
        MLP_irreps=o3.Irreps("16x0e"),
        atomic_energies=np.zeros(2),
        avg_num_neighbors=50,
        atomic_numbers=[1, 8],
        correlation=config.correlation,
        gate=torch.nn.functional.silu,
    ).requires_grad_(False)
    elements = tools.AtomicNumberTable([1, 8])
    system = data.AtomicData.from_config(data.config_from_atoms(atoms), elements, cutoff)
    batch = tools.torch_geometric.Batch.from_data_list([system])
    return {"mace-torch": lambda: model(batch.to_dict())["forces"]}
