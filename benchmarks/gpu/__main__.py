"""Builds, checks and times jsegment on a GPU within a time limit, and writes one report."""

import argparse
import functools
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu.steps import Step, run

SITE = Path("build/gpu-site").resolve()
FIRST = ("check", "models", "ops", "tests")
_CUDA_TESTS = "tests/backends/cuda"


@functools.cache
def _allocator_with_no_pool() -> str:
    """Its name depends on the version of jaxlib, which refuses one that it does not know."""
    options = "from jaxlib.xla_client import generate_pjrt_gpu_plugin_options as f; f()"
    environment = os.environ | {"XLA_PYTHON_CLIENT_ALLOCATOR": "address"}
    tried = subprocess.run([sys.executable, "-c", options], env=environment, capture_output=True)
    return "platform" if b"ValueError: XLA_PYTHON_CLIENT_ALLOCATOR" in tried.stderr else "address"


def steps(emulate: bool, part: str) -> dict[str, Step]:
    python = sys.executable, "-m"
    pytest = *python, "pytest", "-q", "-rfEs", "-p", "no:cacheprovider"
    # The plugin refuses to start with no GPU, where tests would skip and count as a pass.
    plugin = "-p", "tests.backends.cuda.plugin", *(["--emulate"] if emulate else [])
    workers = ("-n", "auto", "--maxprocesses", "8") if find_spec("xdist") else ()
    device = "emulated" if emulate else "real"
    own = pytest if emulate else (*pytest, *plugin)
    results = *own, f"{_CUDA_TESTS}/test_results.py", "-k", device
    suite = *pytest, *plugin, *workers, "--ignore", _CUDA_TESTS, "--part", part
    exact = {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    dry = ("--dry-run",) if emulate else ()
    ops = *python, "benchmarks.gpu.ops", *(dry or ("--need-gpu",))
    models = *python, "benchmarks.gpu.models", *dry
    check = (
        (*pytest, "-rP", f"{_CUDA_TESTS}/test_check.py", "-k", "the_kernels_pass")
        if emulate
        else (*python, "jsegment", "--check-gpu")
    )
    install = "install", "-q", "--no-index", "--no-build-isolation", "--no-deps", "--upgrade"
    # The CPU kernels need Pythran's headers, which a machine with no network may lack.
    on_cpu = "-C", f"cmake.define.JSEGMENT_CPU={'ON' if emulate or find_spec('pythran') else 'OFF'}"

    def sanitized(tool: str) -> Step:
        options = "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"
        # XLA's default allocator would hide an overrun inside its pool.
        return Step(
            results if emulate else ("compute-sanitizer", *options, *results),
            environment={"XLA_PYTHON_CLIENT_ALLOCATOR": _allocator_with_no_pool()},
        )

    return {
        "build": Step((*python, "pip", *install, *on_cpu, "--target", str(SITE), "."), vital=True),
        "check": Step(check, share=0.3),
        "models": Step(models, share=0.6),
        "ops": Step((*ops, "--only", "^Main"), share=0.85),
        "tests": Step((*results, *workers)),
        "hardware": Step((*own, f"{_CUDA_TESTS}/test_hardware.py")),
        "blocks": Step((*models, "--blocks")),
        "cliffs": Step((*ops, "--only", "^No cliffs")),
        "suite": Step(suite, environment=exact),
        "suite-on-kernels": Step((*suite, "--kernels"), environment=exact),
        "memcheck": sanitized("memcheck"),
        "synccheck": sanitized("synccheck"),
    }


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("steps", nargs="*", default=FIRST, help="what to run after the build")
    parser.add_argument("--report", type=Path, default=Path("build/gpu-report.md"))
    parser.add_argument("--seconds", type=float, default=540, help="the limit for the whole run")
    parser.add_argument("--part", default="1/1", metavar="I/N", help="a part of the suite")
    parser.add_argument("--built", action="store_true", help="use the last run's build")
    parser.add_argument("--emulate", action="store_true", help="rehearse, with no GPU")
    arguments = parser.parse_args()
    known = steps(arguments.emulate, arguments.part)
    if unknown := set(arguments.steps) - known.keys():
        parser.error(f"no step is named {', '.join(unknown)}; choose among {', '.join(known)}")

    # The Python sources come from the checkout, and the libraries from the build.
    paths = filter(None, (str(SITE), os.environ.get("PYTHONPATH")))
    os.environ.update(PYTHONPATH=os.pathsep.join(paths), XLA_PYTHON_CLIENT_PREALLOCATE="false")
    chosen = {} if arguments.emulate else {"card": Step(("nvidia-smi", "-L"), vital=True)}
    names = arguments.steps if arguments.built else ("build", *arguments.steps)
    return run(chosen | {name: known[name] for name in names}, arguments.seconds, arguments.report)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
