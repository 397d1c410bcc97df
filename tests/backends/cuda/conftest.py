import jax
import pytest

from jsegment._backends import cuda
from jsegment._backends.protocol import UnavailableError
from tests.backends.cuda.emulation import BUILT, emulating


@pytest.fixture(scope="module")
def gpus():
    try:
        cuda.load()
    except UnavailableError as error:
        pytest.skip(f"needs the CUDA kernels on a GPU, but {error}")
    return jax.local_devices(backend="cuda")


@pytest.fixture(scope="module")
def emulator():
    with emulating() as machine, jax.default_device(jax.devices("cpu")[0]):
        yield machine


@pytest.fixture(scope="module", params=[pytest.param("emulated", marks=BUILT), "real"])
def device(request):
    """Runs a test on the emulator, and again on a GPU."""
    if request.param == "real":
        yield request.getfixturevalue("gpus")[0]
    else:
        with emulating(), jax.default_device(cpu := jax.devices("cpu")[0]):
            yield cpu
