"""The contract as plain NumPy loops in float64. It shares no code with the library."""

import numpy as np


def widen(data):
    data = np.asarray(data)
    return data if data.dtype.kind in "iubc" else data.astype(np.float64)


def members(ids, size):
    """Each segment that has rows, with their numbers in order."""
    rows = {}
    for row, segment in enumerate(np.asarray(ids).tolist()):
        if 0 <= segment < size:
            rows.setdefault(segment, []).append(row)
    return rows.items()


def per_segment(function, data, ids, size, fill, dtype=None):
    data = widen(data)
    out = np.full((size, *data.shape[1:]), fill, dtype or data.dtype)
    with np.errstate(all="ignore"):
        for segment, rows in members(ids, size):
            out[segment] = function(data[rows])
    return out


def per_row(function, data, ids, size, fill=0):
    """`function(rows of one segment, that segment)` gives those rows of the result."""
    data = widen(data)
    out = np.full(data.shape, fill, data.dtype)
    with np.errstate(all="ignore"):
        for segment, rows in members(ids, size):
            out[rows] = function(data[rows], segment)
    return out


REDUCTIONS = {
    "sum": lambda rows: rows.sum(0, dtype=rows.dtype),
    "mean": lambda rows: rows.sum(0) / len(rows),
    "sqrt_n": lambda rows: rows.sum(0) / np.sqrt(len(rows)),
    "prod": lambda rows: rows.prod(0, dtype=rows.dtype),
    "max": lambda rows: rows.max(0),
    "min": lambda rows: rows.min(0),
}


def reduce(kind, data, ids, size, fill=None):
    """Empty segments are as in the sorted ops, unless there is a `fill`."""
    data = widen(data)
    if kind in ("mean", "sqrt_n"):
        data = data.astype(np.result_type(data, np.float64))
    return per_segment(REDUCTIONS[kind], data, ids, size, kind == "prod" if fill is None else fill)


def magnitude(kind, data, ids, size):
    """What the accumulator's rounding errors are relative to."""
    if kind in ("max", "min"):
        return 0
    return reduce(kind, np.abs(widen(data).astype(np.float64)), ids, size)


def gradient(kind, data, ids, cotangent, ties="all", tolerance=0.0):
    def share(rows, segment):
        g, count = cotangent[segment], len(rows)
        if kind == "prod":
            ones = np.ones_like(rows[:1])
            before = np.cumprod(np.concatenate([ones, rows[:-1]]), 0)
            after = np.cumprod(np.concatenate([ones, rows[:0:-1]]), 0)[::-1]
            return g * before * after
        if kind in ("max", "min"):
            best = REDUCTIONS[kind](rows)
            tied = (rows == best) | (np.abs(rows - best) <= tolerance) | np.isnan(rows)
            if ties == "first":
                tied &= tied.cumsum(0) == 1
            return np.where(tied, g / tied.sum(0) if ties == "split" else g, 0)
        return g / {"sum": 1, "mean": count, "sqrt_n": np.sqrt(count)}[kind]

    cotangent = widen(cotangent)
    return per_row(share, data, ids, len(cotangent))


def _logsumexp(rows):
    top = np.where(np.isfinite(rows.max(0)), rows.max(0), 0)
    return np.log(np.exp(rows - top).sum(0)) + top


def _log_softmax(rows):
    total = _logsumexp(rows)
    return np.where(np.isneginf(total), -np.inf, np.where(np.isposinf(total), np.nan, rows - total))


def _normalize(rows):
    deviations = rows - rows.mean(0)
    deviations -= deviations.mean(0)  # A large mean is rounded, even in float64.
    return deviations / np.sqrt(deviations.var(0) + 1e-5)


# For each function of the family: whether it is row-shaped, its default fill, and itself.
FAMILY = {
    "var": (False, 0, lambda rows: rows.var(0)),
    "std": (False, 0, lambda rows: rows.std(0)),
    "logsumexp": (False, -np.inf, _logsumexp),
    "median": (False, 0, lambda rows: np.median(rows, 0)),
    "normalize": (True, 0, _normalize),
    "softmax": (True, 0, lambda rows: np.exp(_log_softmax(rows))),
    "log_softmax": (True, -np.inf, _log_softmax),
    "cumsum": (True, 0, lambda rows: rows.cumsum(0)),
}


def family(name, data, ids, size, fill=None):
    if name in ("argmax", "argmin"):
        out = np.full((size, *np.shape(data)[1:]), -1 if fill is None else fill)
        for segment, rows in members(ids, size):
            out[segment] = np.array(rows)[getattr(np, name)(widen(data)[rows], 0)]
        return out
    row_shaped, default, function = FAMILY[name]
    fill = default if fill is None else fill
    if row_shaped:
        return per_row(lambda rows, _: function(rows), data, ids, size, fill)
    return per_segment(function, data, ids, size, fill)


def gather_reduce(op, table, indices, ids, size, weights, cotangent, ties="split"):
    """The result, and the gradients in the table and in the weights."""
    table, indices, ids = widen(table), np.int64(indices), np.int64(ids)
    live = (indices >= 0) & (indices < len(table)) & (ids >= 0) & (ids < size)
    ids, rows = np.where(live, ids, -1), table[np.where(live, indices, 0)]
    factor = np.ones(len(ids)) if weights is None else widen(weights)
    shared = tuple(range(factor.ndim, rows.ndim))
    factor = np.expand_dims(factor, shared).copy()
    rows[~live] = factor[~live] = 0
    shares = gradient(op, factor * rows, ids, cotangent, ties)
    return (
        reduce(op, factor * rows, ids, size),
        reduce("sum", factor * shares, np.where(live, indices, -1), len(table)),
        (rows * shares).sum(shared),
    )
