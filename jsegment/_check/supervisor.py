"""Runs the check in a process of its own, so that a crash or a hang is reported too."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence

WORKER = (sys.executable, "-m", "jsegment._check.worker")
# The worker's last line starts with one of these.
PASSED, FAILED = "PASSED", "FAILED"

# A row is a few compilations of about a second each, so this long a silence is a hang.
_PATIENCE_SECONDS = 120.0
_SHOWN_ERROR_LINES = 30


def supervise(command: Sequence[str] = WORKER, patience: float = _PATIENCE_SECONDS) -> bool:
    """Prints the worker's report as it comes, and says whether the check passed."""
    # The GPU may be shared, and JAX would otherwise ask for most of its memory.
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
    environment |= {"PYTHONIOENCODING": "utf-8", "PYTHONFAULTHANDLER": "1"}
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as errors,
        subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=environment,
            encoding="utf-8",
            errors="replace",
        ) as worker,
    ):
        hung = threading.Event()
        last = _relay(worker, patience, hung)
        status = worker.wait()
        if status == 0 and last.startswith(PASSED):
            return True
        errors.seek(0)
        if tail := errors.read().splitlines()[-_SHOWN_ERROR_LINES:]:
            print("\nThe end of its error output:\n\n```", *tail, "```", sep="\n")
    if hung.is_set():
        print(f"\n{FAILED}: the check was stopped after {patience:g} s of silence.")
    elif status < 0:
        print(f"\n{FAILED}: the check crashed ({signal.strsignal(-status)}).")
    elif not last.startswith(FAILED):
        print(f"\n{FAILED}: the check ended with status {status}, and no verdict.")
    return False


def _relay(worker: subprocess.Popen[str], patience: float, hung: threading.Event) -> str:
    """Prints the worker's lines until it ends or falls silent, and returns the last."""

    def stop() -> None:
        hung.set()
        worker.kill()

    assert worker.stdout is not None
    last = ""
    while True:
        watchdog = threading.Timer(patience, stop)
        watchdog.start()
        try:
            line = worker.stdout.readline()
            if not line:
                worker.wait()
                return last
        finally:
            watchdog.cancel()
        last = line
        # The worker names a row before it runs it.
        print(line[:-1] if line.endswith("\n") else f"{line}**ended here** |", flush=True)
