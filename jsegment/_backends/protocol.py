"""What a back end of kernels provides. The modules `cpu` and `cuda` each do."""

from collections.abc import Sequence
from typing import Protocol

from jax.interpreters import mlir
from jaxlib.mlir import ir

from jsegment._backends.spec import Shapes, Spec

Lowered = Sequence[ir.Value | Sequence[ir.Value]]


class UnavailableError(RuntimeError):
    """There are no kernels for a platform. The message says why."""


class Backend(Protocol):
    def load(self) -> str:
        """Gets ready to run and names the build, or raises `UnavailableError`."""

    def lower(
        self, ctx: mlir.LoweringRuleContext, values: Sequence[ir.Value], spec: Spec, shapes: Shapes
    ) -> Lowered:
        """Emits a call that `choose` gave to this back end."""
