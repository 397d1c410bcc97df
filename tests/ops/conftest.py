import pytest

from tests.support import KERNELS


@pytest.fixture(params=["xla", pytest.param("native", marks=[KERNELS, pytest.mark.once])])
def implementation(request):
    """An op traces alike for both, so its values on the kernels are not about JAX's version."""
    return request.param
