"""What the CPU kernels choose by default, on both sides of each threshold, and their layout."""

import re

import jax
import numpy as np
import pytest

import jsegment
from jsegment._backends import cpu
from jsegment._backends.cpu import Routes
from tests.backends.routes.forcing import MARKS, observed
from tests.support import ROOT, integers, random_ids

pytestmark = MARKS


def plans(edges, segments, width, rows=None, prepared=False, gradient=False):
    def reduce(x, weights, indices, ids):
        ids = jsegment.Segments.from_ids(ids, segments) if prepared else ids
        if rows is None:
            return jsegment.unsorted_segment_sum(x, ids, segments, implementation="native")
        return jsegment.gather_reduce(x, indices, ids, segments, weights=weights)

    function = jax.grad(lambda *x: reduce(*x).sum(), (0, 1)) if gradient else reduce
    floats = (jax.ShapeDtypeStruct(x, np.float32) for x in ((rows or edges, width), (edges,)))
    return jsegment.explain(function, *floats, *[jax.ShapeDtypeStruct((edges,), np.int32)] * 2)


JUMPS = "sort and sweep if neither end is sorted"


@pytest.mark.parametrize(
    ("words", "taken", "not_taken"),
    [
        ("sweep if sorted", (2401, 300, 3), (2400, 300, 3)),  # Short runs in a small call.
        ("sweep if sorted", (24_000, 6000, 8), (24_000, 6001, 8)),
        ("sweep if sorted", (24_000, 12_000, 9), (24_000, 12_001, 9)),
        ("sweep if sorted", (24_000, 24_000, 8), (24_000, 24_001, 8)),
        ("in double", (30_000, 15_000, 1), (30_000, 15_001, 1)),
        ("in double", (10**6, 2**18, 1), (10**6, 2**18 + 1, 1)),
        ("in double", (30_000, 3750, 3), (30_000, 3751, 3)),
        ("in double", (10**6, 2**16, 7), (10**6, 2**16 + 1, 7)),
        ("in double", (30_000, 9, 7), (30_000, 9, 8)),
        ("sort and sweep", (10**5, 2**13 + 1, 64), (10**5, 2**13, 64)),  # Totals beyond L2.
        ("sort and sweep", (10**5, 25_000, 48), (10**5, 25_000, 47)),
        ("sort and sweep", (10**5, 25_000, 48), (10**5, 25_001, 48)),
        ("sort and sweep", (10**6, 10**5, 24), (10**6, 10**5, 23)),  # Totals beyond L3.
        ("sort and sweep", (201_024, 10**5, 24), (201_023, 10**5, 24)),
        (JUMPS, (10**5, 25_000, 32, 999), (10**5, 25_000, 31, 999)),
        (JUMPS, (10**5, 99, 24, 999, True), (10**5, 99, 23, 999, True)),  # A known sort.
        (JUMPS, (2**20, 99, 24, 999, True), (2**20 + 1, 99, 24, 999, True)),
        ("packed", (4097 * 64, 99, 512, 4097), (4097 * 64, 99, 512, 4096)),
        ("packed", (4097 * 64, 99, 512, 4097), (4097 * 64 - 1, 99, 512, 4097)),
        ("packed", (2**17 + 8, 99, 512, 2**14 + 1), (2**17 + 8, 99, 512, 2**14)),
        ("packed", (2**21, 99, 128, 2**17), (2**21, 99, 128, 2**17 + 1)),
    ],
    ids=str,
)
def test_each_threshold(words, taken, not_taken):
    assert words in plans(*taken)[-1].plan
    assert words not in plans(*not_taken)[-1].plan


def test_explain_gives_the_plan_of_a_pair():
    if cpu.load() == "baseline":
        pytest.skip("x86's narrowest vectors have no paired sweep")
    wide, narrow = (
        " ".join(x.plan for x in plans(10**5, 99, n, 25_000, gradient=True)) for n in (48, 47)
    )
    assert "paired sweep if sorted, else sort and paired sweep if neither" in wide
    assert "paired sweep if sorted, else sweep if sorted" in narrow


@pytest.mark.parametrize(
    ("indices_sorted", "ids_sorted", "route"),
    [
        (False, True, Routes.sweep),
        (True, False, Routes.scatter),
        (False, False, Routes.sort_and_sweep),
    ],
)
def test_the_ids_decide_between_the_steps(indices_sorted, ids_sorted, route):
    indices = random_ids(10**5, 9000, ordered=indices_sorted)
    ids, table = random_ids(10**5, 25_000, ordered=ids_sorted, seed=1), integers(9000, 1)
    result, ran = observed(
        lambda *x: jsegment.gather_reduce(*x, 25_000), table.repeat(32, 1), indices, ids
    )
    assert ran == route
    assert (np.bincount(ids, table[indices, 0], 25_000) == result.T).all()


@pytest.mark.parametrize("used", [800, 1000])
def test_columns_are_packed_only_if_the_edges_spread(used):
    indices, ids = random_ids(4097 * 64, used), random_ids(4097 * 64, 99, ordered=True)
    table = integers(4097, 1)
    result, ran = observed(
        lambda *x: jsegment.gather_reduce(*x, 99), table.repeat(512, 1), indices, ids
    )
    assert (Routes.packed in ran) == (used == 1000)
    assert (np.bincount(ids, table[indices, 0], 99) == result.T).all()


SOURCES = sorted(ROOT.glob("kernels/cpu/*/*"))


def test_includes_point_one_way():
    order = ["vectors", "edges", "loops", "reductions", "ops", "tapes", "calls"]
    pairs = {
        (x.parent.name, folder)
        for x in SOURCES
        for folder in re.findall(r'#include "cpu/(\w+)/', x.read_text("utf-8"))
    }
    assert pairs
    assert [pair for pair in pairs if order.index(pair[0]) < order.index(pair[1])] == []


def test_only_the_vectors_know_the_instruction_set():
    knowing = [
        x for x in SOURCES if re.search(r"__AVX|__SSE|__aarch64|\b_mm\d*_", x.read_text("utf-8"))
    ]
    assert {x.parent.name for x in knowing} == {"vectors"}
