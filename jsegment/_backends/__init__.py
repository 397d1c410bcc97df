"""The back ends, and the choice between them."""

import functools
import warnings
from typing import Any

import jax

from jsegment._backends import cpu, cuda, xla, xla_flags
from jsegment._backends.choice import Choice, Platform, Route, choose, choose_product
from jsegment._backends.products import Product
from jsegment._backends.protocol import Backend, UnavailableError
from jsegment._backends.spec import Shapes, Spec

BACKENDS: dict[Route, Backend] = {Route.xla: xla, Route.cpu: cpu, Route.cuda: cuda}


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


def serves_default_device() -> bool:
    """Whether the default may take kernels where arrays go unless they are placed."""
    device = jax.default_device.value
    device = device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]
    name = platform_name(device)
    try:
        offered = name == "cpu" or (name == "cuda" and cuda.enabled())
        return offered and bool(BACKENDS[Route[name]].load())
    except UnavailableError as error:
        _warn_once(str(error))
        return False


@functools.cache
def _warn_once(reason: str) -> None:
    message = f"jsegment is running on XLA, and not on its faster kernels: {reason}."
    warnings.warn(message, RuntimeWarning, stacklevel=1)
