"""Random problems, with sizes on both sides of a kernel's vector, block, panel and chunk."""

import dataclasses

import numpy as np
from hypothesis import strategies as st

ROWS = [1, 2, 15, 17, 33, 127, 129, 160, 161, 257, 513, 1023, 1025, 2100, 5000, 70_000, 140_000]
WIDTHS = [
    (),
    (),
    (1,),
    (2,),
    (3,),
    (4,),
    (5,),
    (8,),
    (3, 4),
    (16,),
    (17,),
    (33,),
    (4, 16),
    (65,),
    (100,),
    (515,),
    (3, 350),
]
SEGMENTS = [1, 2, 7, 100, 3000, 300_000]
ORDERS = [
    "sorted",
    "sorted",
    "shuffled",
    "shuffled",
    "skewed",
    "one swap",
    "two halves",
    "distinct",
]
PADDINGS = ["none", "none", "some", "most", "tail", "hostile"]


@dataclasses.dataclass
class Problem:
    rows: int
    features: tuple
    segments: int
    order: str
    padding: str
    seed: int

    def ids(self, bound=None, salt=0):
        rng, bound = np.random.default_rng([self.seed, salt]), bound or self.segments
        ids = rng.integers(bound, size=self.rows)
        if self.order == "skewed":
            ids = rng.zipf(1.3, self.rows) % bound
        if self.order == "distinct":
            ids = np.arange(self.rows) * min(bound, self.rows) // self.rows
        if self.order in ("sorted", "one swap") or (self.order == "skewed" and self.seed % 2):
            ids.sort()
        if self.order == "one swap":
            a, b = rng.integers(self.rows, size=2)
            ids[[a, b]] = ids[[b, a]]
        if self.order == "two halves":
            ids = np.concatenate([np.sort(half) for half in np.array_split(ids, 2)])
        chance = {"some": 0.1, "most": 0.95, "hostile": 0.2}.get(self.padding, 0)
        dropped = rng.random(self.rows) < chance
        if self.padding == "tail":
            dropped = np.arange(self.rows) > self.rows // 3
        marks = [-(2**31), -7, bound, bound + 1, 2**31 - 1] if self.padding == "hostile" else [-1]
        return np.where(dropped, rng.choice(marks, self.rows), ids).astype(np.int32)

    def values(self, dtype, rows=None, salt=0, *, specials=False, coarse=False, features=None):
        """`coarse` values tie often, and their short sums and products are exact."""
        rng = np.random.default_rng([self.seed, 100 + salt])
        shape = (
            self.rows if rows is None else rows,
            *(self.features if features is None else features),
        )
        if np.dtype(dtype).kind == "i":
            return rng.integers(-(2**31), 2**31, shape).astype(dtype)
        values = rng.integers(-3, 4, shape) / 2 if coarse else rng.standard_normal(shape)
        if specials:
            places = rng.integers(values.size, size=6)
            values.flat[places] = rng.choice([np.nan, np.inf, -np.inf, -np.inf, 0.0], 6)
        return values.astype(dtype)


@st.composite
def problems(draw, most=600_000):
    features = draw(st.sampled_from(WIDTHS))
    fits = lambda sizes: st.sampled_from([n for n in sizes if n * np.prod(features) <= most])  # noqa: E731
    return Problem(
        draw(fits(ROWS)),
        features,
        draw(fits(SEGMENTS)),
        draw(st.sampled_from(ORDERS)),
        draw(st.sampled_from(PADDINGS)),
        draw(st.integers(0, 1000)),
    )
