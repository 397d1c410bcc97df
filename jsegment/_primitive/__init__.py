"""The one JAX primitive, for the operation in `_backends/spec.py`, and its rules."""

from jsegment._primitive import derivatives, lowering  # noqa: F401 - They register their rules.
