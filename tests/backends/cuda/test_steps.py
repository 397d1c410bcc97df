"""`make gpu` keeps to its time, and reports each outcome."""

import sys

from benchmarks.gpu.steps import Step, run

# Its child holds the pipe open, so the run ends only if both are stopped.
HANGS = "import os, time; print('begun'); os.fork(); time.sleep(999)"


def python(script, **options):
    return Step((sys.executable, "-S", "-c", script), **options)


def outcomes(report):
    rows = report.read_text().partition("|--:|\n")[2].splitlines()
    return [row.split(" | ")[1] for row in rows]


def test_a_failure_or_a_hang_does_not_stop_the_later_steps(tmp_path):
    steps = {
        "fails": python("1 / 0"),
        "hangs": python(HANGS, share=0.02),
        "is missing": Step(("no-such-program",)),
        "passes": python("import os; print(os.environ['WORD'])", environment={"WORD": "→ said"}),
    }
    assert not run(steps, 100, report := tmp_path / "out/report.md")
    assert outcomes(report) == [
        "failed with status 1",
        "stopped for lack of time",
        "failed, since no-such-program is not installed",
        "passed",
    ]
    assert all(x in report.read_text() for x in ("ZeroDivisionError", "begun", "→ said"))


def test_a_vital_failure_or_the_limit_does(tmp_path):
    report = tmp_path / "report.md"
    assert run({"only": python("")}, 100, report)
    for first, seconds in (python("1 / 0", vital=True), 100), (python(HANGS), 0.1):
        assert not run({"first": first, "second": python("")}, seconds, report)
        assert outcomes(report)[1] == "not run"
