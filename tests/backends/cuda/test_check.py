"""`python -m jsegment --check-gpu` passes right kernels, and reports every other outcome."""

import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest

from jsegment._backends import choice, cuda
from jsegment._backends.spec import Op, Slot
from jsegment._check import cases, inputs, supervisor, worker
from tests.backends.cuda.emulation import BUILT
from tests.support import ROOT


def shrunk(case):
    """Few rows, but too many for the single launch of a small call."""
    edges = min(case.edges, 2111 if case.width <= 4 else 521)
    return dataclasses.replace(case, edges=edges, segments=min(case.segments, edges // 20))


def raced(race):
    return dataclasses.replace(race, case=dataclasses.replace(race.case, edges=60, segments=5))


@BUILT
@pytest.mark.once
def test_the_kernels_pass_and_each_is_reached(emulator, capsys):
    emulator.restart()
    passed = worker.report([*map(shrunk, cases.CASES)], [*map(raced, cases.RACES)])
    printed = capsys.readouterr().out
    print(printed)
    assert passed
    assert printed.count("| yes | yes |") == len(cases.CASES)
    assert printed.endswith(f"PASSED: all {len(cases.CASES) + len(cases.RACES)} rows.\n")
    reductions = {"reduce_small", "reduce_edges", "reduce_partials", "scatter_edges"}
    assert {*reductions, "map_edges", "dot_edges"} <= set(emulator.events())


@BUILT
@pytest.mark.once
@pytest.mark.usefixtures("emulator")
class TestFaults:
    def test_a_wrong_result(self, monkeypatch, capsys):
        right = cuda.lower

        def wrong(ctx, values, spec, operands):
            return right(ctx, values, dataclasses.replace(spec, op=Op.max), operands)

        monkeypatch.setattr(cuda, "lower", wrong)
        assert not worker.report([cases.CASES[0]], [raced(cases.RACES[0])])
        printed = capsys.readouterr().out
        assert "| **no**: sorted: result[0, 0] is " in printed
        assert printed.endswith("FAILED: 2 of 2 rows.\n")

    def test_bits_that_change(self, monkeypatch, capsys):
        # Shuffled ids reach the atomics, and the emulator runs warps in a new order each time.
        case = cases.Case(cases.SUM, 4, np.float64, edges=3000, segments=3)
        layout = dataclasses.replace(inputs.ordinary(case, ordered=False), ordered=True)
        monkeypatch.setattr(inputs, "layouts", lambda case: [layout])
        assert not worker.report([case], [])
        assert "| yes | **no**: shuffled |" in capsys.readouterr().out

    def test_an_error_spoils_only_its_row(self, monkeypatch, capsys):
        def unsupported(spec, shapes, platform):
            return "no gathers" if spec.slot is Slot.table else None

        monkeypatch.setattr(choice, "_missing_kernel", unsupported)
        case = cases.CASES[0]
        assert not worker.report([dataclasses.replace(case, gradient=True), case], [])
        printed = capsys.readouterr().out
        assert "gradient | **NotImplementedError: " in printed
        assert printed.endswith("FAILED: 1 of 2 rows.\n")


CRASH = """
import os, resource, signal
from jsegment._check import cases, worker

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
crash = cases.Operation("crash", lambda *_: os.kill(os.getpid(), signal.SIGSEGV))
worker.report([cases.Case(crash, 1, edges=9, segments=2)], [])
"""


def test_a_crash_is_reported_with_its_row(capsys, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert not supervisor.supervise([sys.executable, "-c", CRASH])
    printed = capsys.readouterr().out
    assert "| float32 crash, 9 x 1 into 2 | **ended here** |" in printed
    assert "in find_faults" in printed
    assert "FAILED: the check crashed (Segmentation fault" in printed


@pytest.mark.parametrize(
    ("script", "patience", "verdict"),
    [
        ("print('PASSED: all.')", 60, "PASSED: all."),
        ("print('FAILED: one.'); exit(1)", 60, "FAILED: one."),
        ("print('| a row |')", 60, "FAILED: the check ended with status 0"),
        ("print('PASSED: all.'); exit(3)", 60, "FAILED: the check ended with status 3"),
        ("import time; time.sleep(60)", 0.2, "FAILED: the check was stopped after 0.2 s"),
    ],
)
def test_only_a_clean_exit_with_a_verdict_passes(capsys, script, patience, verdict):
    passed = supervisor.supervise([sys.executable, "-c", script], patience)
    assert passed == verdict.startswith("PASSED")
    assert capsys.readouterr().out.splitlines()[-1].startswith(verdict)


def test_with_no_gpu_it_says_so_and_fails():
    command = [sys.executable, "-m", "jsegment", "--check-gpu"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "jaxlib" in done.stdout
    assert "FAILED: nothing was checked, since JAX finds no CUDA GPU." in done.stdout
