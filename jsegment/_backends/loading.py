"""Registers the kernels ahead of their first use."""

import jax

from jsegment._backends import cpu, cuda, platform_name
from jsegment._backends.protocol import UnavailableError


def load_kernels() -> None:
    """Registers the kernels, for a process that loads a serialized executable and traces nothing.

    Other programs need not call it, since compiling does the same. It starts JAX's backend, and may
    be called again. The CUDA kernels are registered too if there is a GPU that can run them.

    Raises:
        RuntimeError: If jsegment was installed without its CPU kernels, or they do not load.

    Examples:
        >>> jsegment.load_kernels()
    """
    cpu.load()
    if platform_name(jax.devices()[0]) == "cuda":
        try:
            cuda.load()
        except UnavailableError:
            if cuda.enabled():  # Otherwise few executables can need them.
                raise
