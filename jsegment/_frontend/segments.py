"""Ids that are checked and sorted once, for use in many calls."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import checkify
from jax.typing import ArrayLike

from jsegment._backends.spec import Op
from jsegment._backends.xla import narrow
from jsegment._dtypes import INT32, INT32_MAX
from jsegment._frontend import explicit
from jsegment._frontend import ids as checks
from jsegment._frontend.arrays import HostOrDevice, is_concrete
from jsegment._frontend.ids import Ids
from jsegment._frontend.options import Options, Validate
from jsegment._primitive.edges import Edges


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Segments:
    """A grouping of rows that every function takes in place of `segment_ids`.

    It is an immutable pytree. Only its shapes and `num_segments` are static, so a new graph of the
    same size does not retrace. Rows keep the caller's order. Build one with a `from_` method.

    Attributes:
        ids: Each row's segment, or -1 for padding.
        counts: The number of rows in each segment.
        order: The stable sort of the flattened rows by segment, with the padding last.
        offsets: `num_segments + 1` pointers into `order`.
        num_segments: The number of segments.

    Examples:
        >>> segments = jsegment.Segments.from_ids([2, 0, -1, 2])
        >>> segments.order.tolist(), segments.offsets.tolist()
        ([1, 0, 3, 2], [0, 1, 1, 3])
        >>> jsegment.segment_sum([1, 2, 4, 8], segments).tolist()
        [2, 0, 9]
        >>> jsegment.Segments.from_offsets([0, 2, 2, 3]).ids.tolist()
        [0, 0, 2]
        >>> jsegment.Segments.from_lengths([2, 1], 5).ids.tolist()
        [0, 0, 1, -1, -1]
    """

    ids: Array
    counts: Array
    order: Array
    offsets: Array
    num_segments: int = dataclasses.field(metadata={"static": True})

    @staticmethod
    def from_ids(
        segment_ids: ArrayLike, num_segments: int | None = None, *, validate: Validate = True
    ) -> Segments:
        """From ids in any order and of any rank. The arguments are those of `segment_sum`."""
        Options(name="Segments", validate=validate)
        ids = checks.integers(segment_ids, "segment_ids")
        size = checks.infer_num_segments(ids) if num_segments is None else num_segments
        size = checks.static_size(size, "num_segments")
        return _build(grouped, checks.checked(ids, size, validate), size)

    @staticmethod
    def from_lengths(
        lengths: ArrayLike, num_rows: int | None = None, *, validate: Validate = True
    ) -> Segments:
        """From the lengths of consecutive segments. Rows past their total are padding.

        Args:
            lengths: A vector with the number of rows in each segment.
            num_rows: The number of rows, which is static. `None` means the total, and needs
                concrete lengths.
            validate: As in `segment_sum`. Unchecked, a negative length counts as 0, and segments
                end at `num_rows`.
        """
        vector, rows = _checked(lengths, "lengths", num_rows, validate)
        return _build(_from_lengths, vector, rows)

    @staticmethod
    def from_offsets(
        offsets: ArrayLike, num_rows: int | None = None, *, validate: Validate = True
    ) -> Segments:
        """From CSR pointers: segment `s` has the rows from `offsets[s]` up to `offsets[s + 1]`.

        Rows before the first pointer and from the last on are padding. The other arguments are
        those of `from_lengths`. Unchecked, a pointer that decreases is raised to the one before.
        """
        vector, rows = _checked(offsets, "offsets", num_rows, validate)
        return _build(_from_offsets, vector, rows)


Segments.__module__ = "jsegment"  # Pickles name the public path.


def read_ids(
    given: ArrayLike | Segments,
    bound: int | None,
    validate: Validate,
    check_shape: Callable[[tuple[int, ...]], None] = lambda shape: None,
    *,
    names: tuple[str, str] = ("segment_ids", "num_segments"),
    sorted_op: str | None = None,
) -> Ids:
    """Checks ids, or takes them from a `Segments`. `sorted_op` is a function that needs order."""
    name, bound_name = names
    if bound is not None:
        bound = checks.static_size(bound, bound_name)
    if isinstance(given, Segments):
        if bound is not None and bound != given.num_segments:
            raise ValueError(
                f"{bound_name} is {bound}, but {name} is a Segments with num_segments "
                f"{given.num_segments}. Make them agree."
            )
        if given.order.ndim != 1:
            raise ValueError(
                f"{name} is a batch of Segments, of shape {given.order.shape[:-1]}. Map over it "
                "with vmap."
            )
        check_shape(given.ids.shape)
        return Ids(given.ids, given.num_segments, given.order)
    ids = checks.integers(given, name)
    if sorted_op and ids.ndim != 1:
        raise ValueError(
            f"{sorted_op} needs a vector of {name}, but they have shape {ids.shape}. "
            + (
                checks.column_advice(ids.shape, name)
                or f"Use unsorted_{sorted_op}, or vmap for a result for each example."
            )
        )
    check_shape(ids.shape)
    if bound is None:
        bound = checks.infer_num_segments(ids)
    ids = checks.checked(ids, bound, validate, names=names, sorted_op=sorted_op)
    return Ids(ids, bound, known_sorted=checks.known_sorted(ids, validate))


def read_ends(
    senders: ArrayLike | Segments,
    receivers: ArrayLike | Segments,
    sources: tuple[str, int | None],
    targets: tuple[str, int | None],
    validate: Validate,
    num_segments: int | None = None,
    reduces: bool = False,
) -> tuple[Ids, Ids]:
    """Checks both ends of some edges against their tables, each given as its name and its rows."""

    def read(given: ArrayLike | Segments, name: str, table: str, rows: int | None) -> Ids:
        needed = isinstance(given, Segments) or (reduces and name == "receivers")
        bound = INT32_MAX if rows is None and not needed else rows
        return read_ids(given, bound, validate, names=(name, table))

    indices = read(senders, "senders", f"{sources[0]}.shape[0]", sources[1])
    if num_segments is None:
        ids = read(receivers, "receivers", f"{targets[0]}.shape[0]", targets[1])
    else:
        ids = read(receivers, "receivers", "num_segments", num_segments)
    if indices.array.shape != ids.array.shape or not ids.array.shape:
        raise ValueError(
            f"senders has shape {indices.array.shape}, but receivers has shape {ids.array.shape}. "
            "Pass one of each for every edge; nothing broadcasts."
        )
    return indices, ids


def _checked(
    given: ArrayLike, name: str, num_rows: int | None, validate: Validate
) -> tuple[HostOrDevice, int]:
    """Checks lengths or offsets, and gives them with the number of rows."""
    Options(name="Segments", validate=validate)
    vector, pointers = checks.integers(given, name), name == "offsets"
    if vector.ndim != 1 or (pointers and vector.shape[0] == 0):
        raise ValueError(
            f"{name} has shape {vector.shape}, but must be a vector with an entry for each "
            f"segment{', and one more' if pointers else ''}."
        )
    if num_rows is not None:
        num_rows = checks.static_size(num_rows, "num_rows")
    elif not is_concrete(vector):
        raise TypeError(f"num_rows is None, but {name} is traced. Pass num_rows as a Python int.")
    fault = "must not be negative or decrease" if pointers else "must not be negative"
    negative = f"{name} {fault}, but {name}[{{position}}] is {{value}}."
    too_many = f"{name} covers {{total}} rows, but num_rows is {{rows}}. Raise num_rows."

    if is_concrete(vector) and (validate or num_rows is None):
        host = np.asarray(vector)
        bad = host < 0
        if pointers:
            bad[1:] |= host[1:] < host[:-1]
        if validate and bad.any():
            raise ValueError(negative.format(position=bad.argmax(), value=host[bad.argmax()]))
        # float64 is exact far past the limit on rows, and cannot wrap.
        total = int(host.max(initial=0) if pointers else host.sum(dtype=np.float64, where=~bad))
        if num_rows is None:
            checks.check_size(num_rows := total, f"The number of rows in {name}")
        if not jax.export.is_symbolic_dim(num_rows) and total > num_rows:
            raise ValueError(too_many.format(total=total, rows=num_rows))
    elif validate == "checkify" and vector.shape[0] != 0:
        whole = explicit.replicated(vector)
        small, rows = narrow(whole), jnp.asarray(num_rows, np.uint32)
        wrong = small < (jnp.pad(small[:-1], (1, 0)) if pointers else 0)
        at = jnp.argmax(wrong)
        checkify.debug_check(~wrong[at], negative, position=at, value=whole[at])
        ends = (
            small.astype(np.uint32)
            if pointers
            else jnp.cumsum(small.astype(np.uint32), dtype=np.uint32)
        )
        checkify.debug_check(ends.max() <= rows, too_many, total=ends.max(), rows=rows)
    assert num_rows is not None
    return checks.safe(vector), num_rows


@functools.partial(jax.jit, static_argnums=(0, 2))
def _build(constructor: Callable[[Array, int], Segments], given: Array, size: int) -> Segments:
    given = jnp.asarray(given)
    from_ids = constructor is grouped
    specs = jax.P(*explicit.spec_of(given)) if from_ids else jax.P(), jax.P(), jax.P(), jax.P()
    arrays = operator.attrgetter("ids", "counts", "order", "offsets")
    ids, counts, order, offsets = explicit.sharded(
        lambda x: arrays(constructor(x, size)), None, specs
    )(given)
    return Segments(
        ids=ids, counts=counts, order=order, offsets=offsets, num_segments=counts.shape[0]
    )


def grouped(ids: Array, size: int, implementation: str | None = None) -> Segments:
    """`from_ids`, with no checks."""
    ids = narrow(ids)
    ids = jnp.where((ids >= 0) & (ids < size), ids, -1)
    counts = Edges(ids.ravel(), size, implementation=implementation).counts()
    offsets = jnp.pad(jnp.cumsum(counts, dtype=np.int32), (1, 0))
    keys = jnp.where(ids < 0, size, ids).ravel()
    # Inside `shard_map`, both branches below must vary over the same axes as the keys.
    rows = jnp.zeros_like(keys) + lax.iota(np.int32, keys.shape[0])

    def by_counting() -> Array:
        """XLA's sort on CPU is a comparison sort on one thread."""
        edges = Edges(keys, size + 1, implementation=implementation)
        ranks = edges.scan(INT32, jnp.ones_like(keys), Op.cumsum, exclusive=True)
        return jnp.zeros_like(keys).at[offsets[keys] + ranks].set(rows, unique_indices=True)

    order = lax.platform_dependent(cpu=by_counting, default=lambda: lax.sort_key_val(keys, rows)[1])
    return Segments(ids=ids, counts=counts, order=order, offsets=offsets, num_segments=size)


def _from_lengths(lengths: Array, rows: int) -> Segments:
    # The sums pass `rows` before they can wrap, and `_from_offsets` keeps them there.
    lengths = jnp.maximum(narrow(lengths), 0).astype(np.uint32)
    return _from_offsets(jnp.pad(jnp.cumsum(lengths, dtype=np.uint32), (1, 0)), rows)


def _from_offsets(offsets: Array, rows: int) -> Segments:
    offsets = lax.cummax(jnp.clip(narrow(offsets), 0, rows))
    first, last, row = offsets[0], offsets[-1], lax.iota(np.int32, rows)
    starts = Edges(ids=offsets, num_segments=rows).counts()
    ids = jnp.where(row < last, jnp.cumsum(starts, dtype=np.int32) - 1, -1)
    live = last - first
    order = jnp.where(row < live, row + first, jnp.where(row < last, row - live, row))
    return Segments(
        ids=ids,
        counts=jnp.diff(offsets),
        order=order,
        offsets=offsets - first,
        num_segments=offsets.shape[0] - 1,
    )
