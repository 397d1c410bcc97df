"""Signed zeros and the root mean square, on each path through the CUDA kernels."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.backends.test_kernel_values import ORDERS, check_root_mean_square, check_signed_zeros

pytestmark = [pytest.mark.usefixtures("device", "x64"), pytest.mark.once]
CASES = [
    (np.float32, (40, 1, 16)),
    (np.float32, (5000, 1, 20)),
    (np.float16, (3000, 3, 9)),
    (jnp.bfloat16, (500, 64, 50)),
]


@ORDERS
@pytest.mark.parametrize(("dtype", "shape"), [*CASES, (np.float64, (2100, 8, 9))])
@pytest.mark.parametrize("kind", ["max", "min"])
def test_zero_is_larger_than_minus_zero(kind, dtype, shape, ordered):
    check_signed_zeros(kind, dtype, shape, ordered, gather=dtype == np.float64)


@ORDERS
@pytest.mark.parametrize(("dtype", "shape"), CASES)
def test_root_mean_square(dtype, shape, ordered):
    check_root_mean_square(dtype, 1000, shape, ordered)
