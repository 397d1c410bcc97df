"""The options that the public functions share, and the checks of static options."""

import dataclasses
from collections.abc import Hashable
from typing import Literal

import jax
import numpy as np
from jax.typing import ArrayLike

Implementation = Literal["xla", "native"] | None
Validate = bool | Literal["checkify"]
OutSharding = jax.P | jax.NamedSharding | None
TieRule = Literal["all", "split", "first"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """One call's options. `name` is that of its function."""

    name: str
    axis: int = 0
    fill_value: ArrayLike | None = None
    validate: Validate = True
    implementation: Implementation = None
    axis_name: Hashable = None
    out_sharding: OutSharding = None
    where: ArrayLike | None = None

    def __post_init__(self) -> None:
        one_of(self.validate, "validate", (True, False, "checkify"))
        one_of(self.implementation, "implementation", (None, "xla", "native"))
        if not isinstance(self.out_sharding, OutSharding):
            raise TypeError(
                "out_sharding must be a PartitionSpec or a NamedSharding, but is "
                f"{self.out_sharding!r}."
            )


def one_of(value: object, name: str, choices: tuple[object, ...]) -> None:
    if not isinstance(value, str | bool | np.bool_ | None) or value not in choices:
        raise ValueError(
            f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}."
        )


def non_negative(value: float, name: str) -> float:
    """A static number that is at least 0."""
    if isinstance(value, jax.core.Tracer) or np.ndim(value) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a Python number, but is {value!r}.")
    if not value >= 0:
        raise ValueError(f"{name} must be at least 0, but is {value!r}.")
    return float(value)
