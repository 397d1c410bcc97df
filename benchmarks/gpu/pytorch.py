"""PyTorch's forms of the jobs, on the kind of device that JAX is using."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np

from benchmarks import pytorch
from benchmarks.timing import Run

if pytorch.INSTALLED:
    import torch


def available() -> bool:
    return pytorch.INSTALLED and (jax.default_backend() == "cpu" or torch.cuda.is_available())


@dataclasses.dataclass
class Pending:
    """A tensor that can be waited for and read as a JAX array is."""

    tensor: Any

    def block_until_ready(self) -> None:
        if self.tensor.is_cuda:
            torch.cuda.synchronize()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.tensor.float().cpu().numpy()


@contextlib.contextmanager
def _on_device() -> Iterator[None]:
    """Makes the CPU benchmarks' builders put their tensors on the device."""
    device, on_host = "cpu" if jax.default_backend() == "cpu" else "cuda", pytorch.tensor
    with (
        torch.device(device),
        mock.patch.object(pytorch, "tensor", lambda x: on_host(x).to(device)),
    ):
        yield


def _peers(build: Callable[[], dict[str, Run]]) -> dict[str, Run]:
    if not available():
        return {}
    with _on_device():
        return {name: lambda run=run: Pending(run()) for name, run in build().items()}


def _csr(table: np.ndarray, indices: np.ndarray, ids: np.ndarray, segments: int) -> dict[str, Run]:
    offsets = np.searchsorted(ids, np.arange(segments + 1)).astype(np.int32)
    parts = map(pytorch.tensor, (offsets, indices, np.ones(len(ids), table.dtype)))
    matrix = torch.sparse_csr_tensor(*parts, (segments, len(table)), check_invariants=False)
    dense = pytorch.tensor(table)
    return {"CSR product": lambda: matrix @ dense}


def reductions(
    op: str, data: np.ndarray, ids: np.ndarray, segments: int, ordered: bool
) -> dict[str, Run]:
    runs = _peers(lambda: pytorch.reductions(op, data, ids, segments, ordered))
    if op == "sum" and ordered and data.dtype == np.float32:
        runs |= _peers(lambda: _csr(data, np.arange(len(ids), dtype=np.int32), ids, segments))
    return runs


def bags(table: np.ndarray, indices: np.ndarray, ids: np.ndarray, segments: int) -> dict[str, Run]:
    return _peers(
        lambda: (
            pytorch.bags(table, indices, ids, segments, None) | _csr(table, indices, ids, segments)
        )
    )
