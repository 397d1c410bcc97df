"""A matrix for each segment."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jsegment._backends.products import Part, Product
from jsegment._dtypes import summed
from jsegment._frontend.arrays import HostOrDevice, values
from jsegment._frontend.canonical import Graph, Layout, check_rows, run
from jsegment._frontend.options import Implementation, Options, Validate
from jsegment._frontend.segments import Segments, grouped, read_ids
from jsegment._primitive.edges import Edges
from jsegment._primitive.matrices import multiply
from jsegment._pytree import pytree, static


def segment_matmul(
    data: ArrayLike,
    weights: ArrayLike,
    segment_ids: ArrayLike | Segments,
    *,
    precision: lax.PrecisionLike = None,
    validate: Validate = True,
    implementation: Implementation = None,
) -> Array:
    """Multiplies each row by its segment's matrix: `out[i] = data[i] @ weights[segment_ids[i]]`.

    `[N, D]` and `[S, D, C]` give `[N, C]`, for ids in any order. A padding row gives 0. A
    `Segments` saves a sort. `precision` is that of `jnp.matmul`. The other arguments are
    those of `unsorted_segment_sum`.

    Examples:
        >>> weights = jnp.array([[[1.0], [1.0]], [[1.0], [-1.0]]])
        >>> jsegment.segment_matmul([[3, 2], [3, 2], [3, 2]], weights, [1, 0, -1]).tolist()
        [[1.0], [5.0], [0.0]]
    """
    options = Options(name="segment_matmul", validate=validate, implementation=implementation)
    (rows, own), (matrices, other) = values(data, "data"), values(weights, "weights")
    if rows.ndim < 2 or matrices.ndim != 3 or rows.shape[-1] != matrices.shape[1]:
        raise ValueError(
            f"data has shape {rows.shape}, and weights has shape {matrices.shape}. Pass [N, D] and "
            "[S, D, C]."
        )

    def check_shape(shape: tuple[int, ...]) -> None:
        check_rows(rows.shape, 0, shape)
        if len(shape) != rows.ndim - 1:
            raise ValueError(f"segment_ids has shape {shape}. Pass shape {rows.shape[:-1]}.")

    names = ("segment_ids", "weights.shape[0]")
    ids = read_ids(segment_ids, matrices.shape[0], validate, check_shape, names=names)
    layout = Layout(0, rows.ndim - 1, rows.shape[:-1], like_edges=True, same_columns=False)
    dtype = summed(jnp.result_type(own, other))
    return run(_Matmul(matrices, precision), Graph(ids), rows, None, dtype, layout, options)


@pytree
class _Matmul:
    weights: HostOrDevice
    precision: lax.PrecisionLike = static()

    def __call__(self, edges: Edges, data: Array, fill: Array | None, dtype: np.dtype) -> Array:
        matrices = jnp.asarray(self.weights).astype(dtype)
        if 0 in (*data.shape, *matrices.shape):
            return jnp.zeros((data.shape[0], matrices.shape[2]), dtype)
        order = edges.ids_order
        if order is None:
            order = grouped(edges.ids, edges.num_segments, edges.implementation).order
        product = Product(Part.results, dtype, self.precision, edges.implementation)
        return multiply(product, order, edges.counts(), data.astype(dtype), matrices)
