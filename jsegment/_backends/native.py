"""What the CPU and CUDA back ends share: their libraries and the form of their custom call."""

import ctypes
import importlib.metadata
import math
import os

import numpy as np

from jsegment._backends.protocol import UnavailableError
from jsegment._backends.spec import Shapes, Spec

LAYOUT_VERSION = 7  # kLayoutVersion in kernels/call.h.


def load_library(name: str) -> ctypes.CDLL:
    # Not beside this file: in a checkout, the sources hide the installed package from `import`.
    try:
        path = importlib.metadata.distribution("jsegment").locate_file(
            f"jsegment/_lib/lib{name}.so"
        )
    except importlib.metadata.PackageNotFoundError:
        raise UnavailableError("jsegment is not installed, so its kernels were not built") from None
    if not os.path.exists(str(path)):
        raise UnavailableError(
            "the kernels were not built; install jsegment again with a C++ compiler on the PATH, "
            "at least GCC 11 or Clang 10"
        )
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise UnavailableError(f"the kernels did not load: {error}") from error
    version = getattr(library, "jsegment_layout_version", None)
    if version is not None:
        version.restype = ctypes.c_int64
    if version is None or version() != LAYOUT_VERSION:
        raise UnavailableError("the kernels are from another version; install jsegment again")
    return library


def attributes(spec: Spec, operands: Shapes) -> dict[str, np.ndarray | np.float64]:
    """The call's attributes, laid out as `Spec` in kernels/call.h."""
    roles = sum(1 << role for role, value in enumerate(operands) if value is not None)
    kinds = (
        spec.slot,
        spec.op,
        spec.scale,
        spec.factor,
        spec.reverse,
        spec.exclusive,
        spec.shrinks,
    )
    sizes = (spec.batch_rank, spec.edges(operands), spec.table_rows, spec.num_segments)
    columns = (math.prod(spec.features(operands)), spec.heads(operands))
    return {
        "spec": np.array([LAYOUT_VERSION, roles, *kinds, *sizes, *columns, spec.depth], np.int64),
        "tolerance": np.float64(spec.tolerance),
    }
