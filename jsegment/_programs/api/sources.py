"""Finds the line of a model's own code that an equation came from."""

import os
import sysconfig
from typing import Any

from jax.extend.core import JaxprEqn

from jsegment._programs.ir.builder import LIBRARY_FOLDERS

_STANDARD, _INSTALLED = (sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib"))
# Models are built from these, so a line in one says less than that of its caller.
_PACKAGES = ("e3j", "e3nn_jax", "e3x", "equinox", "flax", "haiku", "optax")
_FRAMEWORKS = (
    *(os.path.join(_INSTALLED, name, "") for name in _PACKAGES),
    os.path.join(_INSTALLED, "jraph", "_src", "utils.py"),
)


def source_of(equation: JaxprEqn) -> str | None:
    """The innermost such line, even in an installed package."""
    frames = [x for x in _frames(equation) if not x.file_name.startswith(LIBRARY_FOLDERS)]
    frames = [
        x for x in frames if _package(x) or not x.file_name.startswith((_STANDARD, "<frozen"))
    ]
    frame = next(
        (x for x in frames if not x.file_name.startswith(_FRAMEWORKS)), next(iter(frames), None)
    )
    if frame is None:
        return None
    return "/".join(
        filter(None, (_package(frame), f"{os.path.basename(frame.file_name)}:{frame.line_num}"))
    )


def is_ours(equation: JaxprEqn) -> bool:
    """Whether jsegment itself asked JAX for it."""
    callers = (
        x.file_name for x in _frames(equation) if not x.file_name.startswith(LIBRARY_FOLDERS[0])
    )
    return next(callers, "").startswith(LIBRARY_FOLDERS[1])


def _frames(equation: JaxprEqn) -> Any:
    return getattr(equation.source_info.traceback, "frames", ())


def _package(frame: Any) -> str | None:
    name = frame.file_name
    return name.removeprefix(_INSTALLED).split(os.sep)[0] if name.startswith(_INSTALLED) else None
