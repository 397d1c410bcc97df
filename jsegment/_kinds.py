"""What each named reduction means: its rule, the dtype of its result, and its empty value."""

from typing import Any

import numpy as np

from jsegment import _rules
from jsegment._backends.spec import Op, Scale
from jsegment._dtypes import bound, sum_dtype
from jsegment._options import tie_options


def reduction(
    name: str, dtype: np.dtype, fill_value: Any, ties: Any, tie_atol: Any
) -> dict[str, Any]:
    """The rule for the public function `name` on data of `dtype`, with that rule's options."""
    kind = name.partition("segment_")[2]
    tie_rule = tie_options(ties, tie_atol, name)
    if kind in ("max", "min"):
        if fill_value is None:
            largest = bound(dtype, upper=True, finite=True)
            if not name.startswith("unsorted") or (kind == "max" and dtype.kind in "ub"):
                fill_value = 0
            else:
                fill_value = largest if kind == "min" else -largest
        elif isinstance(fill_value, float) and fill_value == bound(dtype, upper=kind == "min"):
            fill_value = None  # The identity needs no pass of its own.
        call = {"rule": _rules.extreme, "dtype": dtype, "op": Op[kind], "ties": tie_rule}
        return call | {"fill_value": fill_value}

    # The identity needs no pass of its own, and leaves the sum linear.
    if isinstance(fill_value, int | float) and fill_value == (kind == "prod"):
        fill_value = None
    if kind == "prod":
        return {"rule": _rules.product, "dtype": dtype, "fill_value": fill_value}
    scale = Scale.none if kind == "sum" else Scale[kind]
    dtype = sum_dtype(dtype, scaled=kind != "sum")
    return {"rule": _rules.total, "dtype": dtype, "scale": scale, "fill_value": fill_value}
