import hypothesis
import jax
import pytest

from tests.support import KERNELS

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(hypothesis.HealthCheck),
)
for name, examples in (("short", 15), ("long", 1000)):
    hypothesis.settings.register_profile(
        name, hypothesis.settings.get_profile("seeded"), max_examples=examples
    )
hypothesis.settings.load_profile("seeded")


@pytest.fixture(params=["xla", pytest.param("native", marks=KERNELS)])
def implementation(request):
    return request.param


@pytest.fixture
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True)
def _strict_promotion(request):
    """The library must not rely on promotions that users can turn off."""
    if request.node.get_closest_marker("lenient"):
        yield
        return
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture(autouse=True)
def _quick_compilation(request):
    """Most tests run a tiny program once, so LLVM's optimisations would be most of their time."""
    optimized = request.node.get_closest_marker("optimized") is not None
    jax.config.update("jax_disable_most_optimizations", not optimized)
