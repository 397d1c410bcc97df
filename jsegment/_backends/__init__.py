"""The back ends, and the choice between them."""

import functools
import warnings
from typing import Any

from jsegment._backends import cpu, cuda, xla_flags
from jsegment._backends.choice import (
    CUDA_OFF,
    EXPORTED,
    Choice,
    Platform,
    Route,
    choose,
    choose_product,
)
from jsegment._backends.products import Product
from jsegment._backends.protocol import Backend, UnavailableError
from jsegment._backends.spec import Shapes, Spec

BACKENDS: dict[Route, Backend] = {Route.cpu: cpu, Route.cuda: cuda}


def decide(spec: Spec, shapes: Shapes, platform: Platform) -> Choice:
    """`choose`, told what this process has. Kernels are loaded only once they are chosen."""
    if platform.name == "cuda" and spec.implementation is None:
        platform = platform._replace(enabled=cuda.enabled(), repeatable=xla_flags.deterministic())
    choice = choose(spec, shapes, platform)
    try:
        if choice.route not in (Route.xla, Route.passes, Route.refused):
            BACKENDS[Route[platform.name]].load()
    except UnavailableError as error:
        if spec.implementation is None:
            _warn_once(str(error))
        return choose(spec, shapes, platform._replace(load_error=str(error)))
    return choice


def decide_product(product: Product, platform: Platform) -> tuple[Route, str]:
    route, reason = choose_product(product, platform)
    try:
        if route is Route.cpu:
            cpu.load()
    except UnavailableError as error:  # The count of its rows has warned already.
        return choose_product(product, platform._replace(load_error=str(error)))
    return route, reason


def platform_name(device: Any) -> str:
    """JAX calls CUDA and ROCm "gpu" alike."""
    return "cuda" if "cuda" in repr(device).lower() else device.platform


def memory_of_device(device: Any) -> int | None:
    stats = device.memory_stats() if hasattr(device, "memory_stats") else None
    return (stats or {}).get("bytes_limit")


def why_no_kernels(platform: Platform) -> str | None:
    """The reason, if the default takes no kernel on this platform whatever the call."""
    if platform.name not in ("cpu", "cuda"):
        return "there are kernels only for cpu and cuda"
    if platform.exporting:
        return EXPORTED
    if platform.name == "cuda" and not cuda.enabled():
        return CUDA_OFF
    try:
        BACKENDS[Route[platform.name]].load()
    except UnavailableError as error:
        _warn_once(str(error))
        return str(error)
    return None


@functools.cache
def _warn_once(reason: str) -> None:
    message = f"jsegment is running on XLA, and not on its faster kernels: {reason}."
    warnings.warn(message, RuntimeWarning, stacklevel=1)
