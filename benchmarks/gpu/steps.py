"""Runs commands in turn under one time limit, and writes what they print into one report."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

PASSED = "passed"


class Step(NamedTuple):
    command: Sequence[str]
    share: float = 1  # Of the time that is left when it starts.
    vital: bool = False  # Whether the later steps need it.
    environment: Mapping[str, str] = {}


def run(steps: Mapping[str, Step], seconds: float, report: Path) -> bool:
    """Says whether all of them passed. The report is whole up to wherever the run is cut off."""
    end, outcomes, able = time.monotonic() + seconds, {}, True
    report.parent.mkdir(parents=True, exist_ok=True)
    with report.open("w", encoding="utf-8") as file:

        def say(text: str) -> None:
            for stream in (file, None):
                print(text, end="", file=stream, flush=True)

        say("# jsegment on a GPU\n")
        for name, step in steps.items():
            if not able or (start := time.monotonic()) >= end:
                outcomes[name] = "not run", 0.0
                continue
            say(f"\n## {name}\n\n")
            outcome = _outcome(step, (end - start) * step.share, say)
            outcomes[name] = outcome, time.monotonic() - start
            able = outcome == PASSED or not step.vital
        say("\n## Summary\n\n| Step | Outcome | Seconds |\n|---|---|--:|\n")
        for name, (outcome, taken) in outcomes.items():
            say(f"| {name} | {outcome} | {taken:.0f} |\n")
    return all(outcome == PASSED for outcome, _ in outcomes.values())


def _outcome(step: Step, seconds: float, say: Callable[[str], None]) -> str:
    environment = {**os.environ, **step.environment, "PYTHONUNBUFFERED": "1"}
    try:
        process = subprocess.Popen(
            step.command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            encoding="utf-8",
            errors="replace",
            process_group=0,
        )
    except FileNotFoundError:
        return f"failed, since {step.command[0]} is not installed"

    def relay() -> None:
        for line in process.stdout or ():
            say(line)

    reader = threading.Thread(target=relay)
    with process:
        reader.start()
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return "stopped for lack of time"
        finally:
            with contextlib.suppress(ProcessLookupError):  # Its children would keep the GPU.
                os.killpg(process.pid, signal.SIGKILL)
            reader.join()
    return f"failed with status {status}" if status else PASSED
