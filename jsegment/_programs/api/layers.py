"""Any function of the two ends of an edge, with no array of all the edges inside it."""

import functools
from collections.abc import Hashable
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jsegment._frontend import explicit
from jsegment._frontend.arrays import values
from jsegment._frontend.canonical import Graph
from jsegment._frontend.ids import checked, static_size
from jsegment._frontend.options import Implementation, Options, Validate, one_of
from jsegment._frontend.segments import Segments, read_ends
from jsegment._ops.gather import REDUCTIONS
from jsegment._programs.api import messages
from jsegment._programs.api.messages import Ending, Inputs, Message, PyTree
from jsegment._programs.cost import Limits


def edge_map(
    fn: Message,
    senders: ArrayLike | Segments,
    receivers: ArrayLike | Segments,
    *,
    sources: PyTree = None,
    targets: PyTree = None,
    edges: PyTree = None,
    block_size: int | None = None,
    fill_value: ArrayLike | None = 0,
    validate: Validate = True,
    implementation: Implementation = None,
) -> PyTree:
    """Computes `fn(sources[senders], targets[receivers], edges)`, a block of edges at a time.

    What treats each row on its own runs in blocks, forward and backward. What mixes rows or numbers
    them, as a batch norm or dropout does, is computed over all the edges.

    Args:
        fn: A function that returns a pytree of arrays with a row for each edge. It may close over
            parameters, which get their gradients.
        senders: A vector. An edge with a negative end is padding: it changes no gradient, even if
            its data is NaN, and `fn` gets the first real edge's rows in its place.
        sources: A pytree of arrays with rows on axis 0, or `None`. So are `targets` and `edges`.
        block_size: The edges in a block. `None` chooses from the platform and from the widest rows
            in `fn`, and takes all the edges at once if that holds little.
        fill_value: The result for padding.

    Examples:
        >>> x = jnp.array([1.0, 5.0])
        >>> gaps = lambda source, target, _: target - source
        >>> jsegment.edge_map(gaps, [0, 1, -1], [1, 0, 0], sources=x, targets=x).tolist()
        [4.0, -4.0, 0.0]
    """
    options = Options(
        name="edge_map", fill_value=fill_value, validate=validate, implementation=implementation
    )
    graph, inputs = _read(fn, senders, receivers, None, Inputs(sources, targets, edges), options)
    rows = jax.P(*explicit.spec_of(jax.tree.leaves(graph)[0]))
    return _run(
        functools.partial(messages.mapped, fill_value), fn, graph, inputs, block_size, rows, options
    )


def edge_reduce(
    fn: Message,
    senders: ArrayLike | Segments,
    receivers: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    sources: PyTree = None,
    targets: PyTree = None,
    edges: PyTree = None,
    op: Literal["sum", "mean", "sqrt_n", "max", "min"] = "sum",
    block_size: int | None = None,
    fill_value: ArrayLike | None = 0,
    validate: Validate = True,
    implementation: Implementation = None,
    axis_name: Hashable = None,
) -> PyTree:
    """Reduces the messages of `edge_map` by receiver, without holding them.

    `num_segments` defaults to the rows of `targets`, if there are any. A receiver with no edge gets
    `fill_value`, and messages that tie split their gradient. The other arguments are those of
    `edge_map` and `unsorted_segment_sum`.

    Examples:
        >>> x = jnp.array([1.0, 5.0, 2.0])
        >>> gaps = lambda source, target, _: (target - source) ** 2
        >>> jsegment.edge_reduce(gaps, [1, 2, 0], [0, 0, 2], sources=x, targets=x).tolist()
        [17.0, 0.0, 1.0]
    """
    options = Options(
        name="edge_reduce",
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
        axis_name=axis_name,
    )
    one_of(op, "op", tuple(REDUCTIONS))
    reduction = REDUCTIONS[op].with_ties("split", None)
    inputs = Inputs(sources, targets, edges)
    graph, inputs = _read(fn, senders, receivers, num_segments, inputs, options, reduces=True)
    ending = functools.partial(messages.reduced, reduction, fill_value)
    return _run(ending, fn, graph, inputs, block_size, jax.P(), options)


def _run(
    ending: Ending,
    fn: Message,
    graph: Graph,
    inputs: Inputs,
    block_size: int | None,
    sharding: jax.P,
    options: Options,
) -> PyTree:
    size = None if block_size is None else static_size(block_size, "block_size")
    if size == 0:
        raise ValueError("block_size is 0. Pass at least 1, or None.")
    limits = Limits(block_size=size, wants_blocks=True, implementation=options.implementation)

    def whole(graph: Graph, inputs: Inputs) -> PyTree:
        edges = graph.edges(options.implementation, options.axis_name)
        return messages.run(ending, fn, edges, inputs, limits)

    with jax.named_scope(options.name):
        return explicit.sharded(whole, None, sharding)(graph, inputs)


def _rows(tree: PyTree, name: str) -> tuple[PyTree, int | None]:
    """The arrays of a pytree, and their number of rows. A list of numbers is one array."""

    def is_array(node: object) -> bool:
        numbers = (isinstance(leaf, int | float | complex) for leaf in jax.tree.leaves(node))
        return isinstance(node, list) and bool(node) and all(numbers)

    tree = jax.tree.map(lambda leaf: jnp.asarray(values(leaf, name)[0]), tree, is_leaf=is_array)
    sizes = {leaf.shape[0] for leaf in jax.tree.leaves(tree)}
    if len(sizes) > 1:
        raise ValueError(f"The arrays of {name} have {sizes} rows. Give them all the same number.")
    return tree, next(iter(sizes), None)


def _read(
    fn: Message,
    senders: ArrayLike | Segments,
    receivers: ArrayLike | Segments,
    num_segments: int | None,
    inputs: Inputs,
    options: Options,
    reduces: bool = False,
) -> tuple[Graph, Inputs]:
    if not callable(fn):
        raise TypeError(f"fn must be a function of (sources, targets, edges), but is {fn!r}.")
    trees, (sources, targets, edges) = zip(*map(_rows, inputs, inputs._fields), strict=True)
    tables = ("sources", sources), ("targets", targets)
    indices, ids = read_ends(senders, receivers, *tables, options.validate, num_segments, reduces)
    if ids.array.ndim != 1 or edges not in (None, ids.array.shape[0]):
        raise ValueError(
            f"senders has shape {ids.array.shape}, and edges has {edges} rows. Pass a vector of "
            "senders, and a row of any edges for each."
        )
    if targets is not None and targets != ids.bound:
        checked(ids.array, targets, options.validate, names=("receivers", "targets.shape[0]"))
    return jax.tree.map(jnp.asarray, Graph(ids, indices)), Inputs(*trees)
