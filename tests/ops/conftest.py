import pytest

from tests.support import KERNELS

XLA = pytest.param("xla", marks=pytest.mark.newest)
NATIVE = pytest.param("native", marks=[KERNELS, pytest.mark.once])


@pytest.fixture(params=[XLA, NATIVE])
def implementation(request):
    """An op traces alike for both, so each of the two versions of JAX in CI takes one."""
    return request.param
