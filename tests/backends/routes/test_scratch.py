"""No result depends on what scratch memory held before."""

import pytest

from tests.support import KERNELS, run_python

# With fewer segments, their counts would be on the stack.
_WEIGHTED_SUM = """
import jax, jsegment, numpy as np
jax.config.update("jax_enable_x64", True)
ids, table, weights = np.arange(9) % 3, np.ones((3, 6)), np.full(9, 2.0)
with jax.default_device(jax.devices("cpu")[0]):
    sums = jsegment.gather_reduce(table, ids, ids, 3000, weights=weights, implementation="native")
print(sums.dtype, np.unique(sums[:3]))
"""


@KERNELS
@pytest.mark.once
def test_a_weighted_float64_sum_reads_no_counts():
    """Under these settings, glibc fills what it hands out with a count that is about to carry."""
    settings = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.perturb=1"}
    assert run_python("-c", _WEIGHTED_SUM, **settings).split() == ["float64", "[6.]"]
