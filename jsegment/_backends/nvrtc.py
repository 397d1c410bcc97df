"""Finds an NVRTC whose machine code this machine's driver and GPUs can run."""

import ctypes
import importlib.metadata
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from jsegment._backends.protocol import UnavailableError

# The versions of CUDA that the kernels work with, newest first. cuCtxGetId came with 12.
MAJORS = (13, 12)

# What jax[cuda13] and jax[cuda12] bring.
_PACKAGES = ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")
_TOOLKIT_VARIABLES = ("CUDA_HOME", "CUDA_PATH")
_USUAL_TOOLKIT = "/usr/local/cuda"


class Nvrtc(NamedTuple):
    """A library that has been loaded."""

    path: str  # As dlopen takes it: only a name, if it came from the loader's path.
    version: str


class _Candidate(NamedTuple):
    major: int
    folder: Path | None  # None leaves the search to the loader.

    @property
    def path(self) -> str:
        name = f"libnvrtc.so.{self.major}"
        return name if self.folder is None else str(self.folder / name)


def find(driver_major: int = MAJORS[0], capabilities: Collection[int] = ()) -> Nvrtc:
    """The first NVRTC that suits a driver for this CUDA, and GPUs such as 90 for sm_90."""
    if driver_major < MAJORS[-1]:
        raise UnavailableError(f"the kernels need a driver for CUDA {MAJORS[-1]} or later")
    refusals = []
    for candidate in _candidates():
        try:
            library = _open(candidate)
        except OSError as error:
            if candidate.folder is not None:
                refusals.append(f"{candidate.path} did not load: {error}")
            continue
        # A driver runs machine code from any minor version of its CUDA, and from earlier ones.
        if candidate.major > driver_major:
            refusals.append(f"{candidate.path} is too new for a driver for CUDA {driver_major}")
        elif unknown := set(capabilities) - _architectures(library):
            refusals.append(f"{candidate.path} is too old for sm_{max(unknown)}")
        else:
            return Nvrtc(candidate.path, _version(library))
    problem = f"no NVRTC suits this machine ({'; '.join(refusals)})" if refusals else None
    raise UnavailableError(
        f"{problem or 'NVRTC is missing'}; pip install --upgrade "
        f"'jax[cuda{min(driver_major, MAJORS[0])}]' brings one, or set CUDA_HOME to a toolkit"
    )


def _candidates() -> Iterator[_Candidate]:
    for folder in dict.fromkeys(_folders()):
        candidates = (_Candidate(major, folder) for major in MAJORS)
        yield from (candidate for candidate in candidates if os.path.exists(candidate.path))
    yield from (_Candidate(major, None) for major in MAJORS)


def _folders() -> Iterator[Path]:
    """Packages come before toolkits, as they do for JAX's own CUDA libraries."""
    for name in _PACKAGES:
        try:
            files = importlib.metadata.distribution(name).files or []
        except importlib.metadata.PackageNotFoundError:
            continue
        yield from (Path(file.locate()).parent for file in files if file.match("libnvrtc.so.*"))
    for root in filter(None, (*map(os.environ.get, _TOOLKIT_VARIABLES), _USUAL_TOOLKIT)):
        yield from (Path(os.path.realpath(Path(root, name))) for name in ("lib64", "lib"))


def _open(candidate: _Candidate) -> ctypes.CDLL:
    library = ctypes.CDLL(candidate.path)
    if candidate.folder is not None:
        # NVRTC asks for its builtins by name, which may find them only if they are already loaded.
        builtins = candidate.folder / f"libnvrtc-builtins.so.{_version(library)}"
        ctypes.CDLL(str(builtins))
    return library


def _version(library: ctypes.CDLL) -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def _architectures(library: ctypes.CDLL) -> set[int]:
    count = ctypes.c_int()
    library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    known = (ctypes.c_int * count.value)()
    library.nvrtcGetSupportedArchs(known)
    return set(known)
