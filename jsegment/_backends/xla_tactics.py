"""How XLA should run a call. `choose` decides that at lowering, and no kernel sees it."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tactics:
    """These change a call's speed and its rounding, but not what its `Spec` means."""

    devices: int = 1  # How many XLA may split the call over.
    hints_order: bool = True  # Whether a scatter is told that its ids are sorted, if they are.
    wide_totals: bool = False  # Whether sums are taken in float64.
    stretch: int = 0  # If not 0, each stretch of so many edges is summed by itself.
    keyed: bool = False  # Whether an extreme with a fill is found among integers, at any shape.
