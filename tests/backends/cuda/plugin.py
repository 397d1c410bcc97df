"""`pytest -p tests.backends.cuda.plugin` runs the suite on a GPU, and fails if there is none.

`--kernels` sends every call that has a CUDA kernel to it, and `--emulate` uses the CPU for a GPU.
"""

import contextlib
import re

import pytest

# A GPU machine may be offline, so a test that needs one of these is skipped if it is missing.
OPTIONAL = ("chex", "e3nn_jax", "equinox", "flatbuffers", "flax", "jraph", "optax", "tqdm")

# These assert what only the CPU's kernels do.
ABOUT_THE_CPU = (
    "tests/primitive/test_columns.py",
    "tests/backends/test_kernels.py",
    "tests/ops/test_family.py::test_the_default_is_the_kernel[cumsum]",
    "tests/ops/test_family.py::test_the_default_is_the_kernel[median]",
)
# These ask for the CPU, so they hold beside a GPU, but not where the CPU stands in for one.
ON_THE_CPU = (
    "tests/primitive/test_export.py::test_a_kernel_that_is_asked_for_by_name",
    "tests/primitive/test_export.py::test_exporting_a_function_and_running_it",
    "tests/test_migration.py::test_an_input_gives_what_the_page_says",
)
# These assert that the default is a kernel.
ABOUT_KERNELS = (
    "tests/primitive/test_devices.py::test_the_kernels_run_inside_shard_map",
    "tests/ops/test_family.py::test_the_default_is_the_kernel",
    "tests/ops/test_gather_reduce.py::test_memory",
)


def pytest_addoption(parser):
    parser.addoption("--kernels", action="store_true", help="make the CUDA kernels the default")
    parser.addoption("--emulate", action="store_true", help="run the CUDA back end on the CPU")
    parser.addoption("--part", default="1/1", metavar="I/N", help="run the I-th of N parts")


def pytest_sessionstart(session):
    # Imported late: the suite's own conftest must configure JAX before a backend starts.
    import jax

    from jsegment._backends import cuda, native
    from jsegment._backends.protocol import UnavailableError

    # Otherwise tests would skip, or run on the CPU, and count as a pass.
    try:
        if session.config.getoption("emulate"):
            native.load_library("gpu_cuda")
            return
        cuda.load()
    except UnavailableError as error:
        raise pytest.UsageError(f"The CUDA kernels cannot run: {error}.") from error
    if jax.default_backend() != "gpu":
        raise pytest.UsageError(f"JAX's default back end is {jax.default_backend()}, not a GPU.")


def pytest_collection_modifyitems(config, items):
    left_out = ABOUT_THE_CPU + (() if config.getoption("kernels") else ABOUT_KERNELS)
    left_out += ON_THE_CPU if config.getoption("emulate") else ()
    part, parts = map(int, config.getoption("part").split("/"))
    kept = [item for item in items if not item.nodeid.startswith(left_out)][part - 1 :: parts]
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    missing = re.search(r"No module named '(\w+)'", report.longreprtext) if report.failed else None
    if missing and missing[1] in OPTIONAL:
        report.outcome = "skipped"
        report.longrepr = str(collector.path), 1, f"Skipped: needs {missing[1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ImportError as error:
        # JAX raises its own error from the one that names the package.
        cause = error.__cause__ if isinstance(error.__cause__, ImportError) else error
        if cause.name in OPTIONAL:
            pytest.skip(f"needs {cause.name}")
        raise


@pytest.fixture(autouse=True, scope="session")
def _on_cuda(request):
    from jsegment._backends import choice
    from jsegment._backends.spec import Op
    from tests.backends.cuda.emulation import emulating

    machine = emulating() if request.config.getoption("emulate") else contextlib.nullcontext()
    with pytest.MonkeyPatch.context() as patch, machine:
        # Tests that draw these among other ops must go on, where "native" would refuse.
        patch.setattr(choice, "XLA_STEPS", choice.XLA_STEPS | {Op.cumsum, Op.rank})
        if request.config.getoption("kernels"):
            patch.setattr(choice, "_on_cuda", lambda *_: (choice.Route.cuda, "--kernels asks"))
        yield
