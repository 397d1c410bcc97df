"""Prints the versions, and the back end that each platform gets."""

import argparse
import platform
import sys
from collections.abc import Sequence
from importlib.metadata import version

import jsegment
from jsegment._backends import BACKENDS, cuda
from jsegment._backends.choice import Route
from jsegment._backends.protocol import UnavailableError
from jsegment._check.supervisor import supervise


def main(arguments: Sequence[str] = ()) -> int:
    parser = argparse.ArgumentParser(prog="python -m jsegment", description=__doc__)
    parser.add_argument(
        "--check-gpu",
        action="store_true",
        help="check and time the CUDA kernels, and print tables for a bug report",
    )
    check_gpu = parser.parse_args(arguments).check_gpu
    print(f"jsegment {jsegment.__version__}")
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "jaxlib", "numpy"))
    print(f"Python {platform.python_version()}, {packages}", flush=True)
    if check_gpu:
        return 0 if supervise() else 1
    for name in ("cpu", "cuda", "tpu"):
        print(f"{name}: {_back_end(name)}")
    return 0


def _back_end(name: str) -> str:
    if name == "tpu":
        return "xla (there are no kernels for this platform)"
    try:
        build = BACKENDS[Route[name]].load()
    except UnavailableError as error:
        return f"xla ({error})"
    if name == "cuda" and not cuda.enabled():
        return (
            "xla (the kernels are untested on a GPU; "
            f"JSEGMENT_CUDA=1 or implementation='native' runs them, with {build})"
        )
    return f"native ({build})"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
