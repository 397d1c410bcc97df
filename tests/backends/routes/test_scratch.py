"""No result depends on what scratch memory held before. conftest.py has it filled with a poison."""

import numpy as np
import pytest

import jsegment
from jsegment._backends import cpu, native
from tests.backends.routes.forcing import MARKS, NATIVE

pytestmark = MARKS


def test_the_suite_runs_on_poisoned_memory():
    assert native.load_library(f"cpu_{cpu.load()}").jsegment_poisons_scratch()


@pytest.mark.usefixtures("x64")
def test_a_weighted_float64_sum_reads_no_counts():
    ids, table, weights = np.arange(9) % 3, np.ones((3, 6)), np.full(9, 2.0)
    sums = jsegment.gather_reduce(table, ids, ids, 3000, weights=weights, **NATIVE)
    assert sums.dtype == np.float64
    assert np.unique(sums[:3]).tolist() == [6]
