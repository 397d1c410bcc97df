"""Two real processes on loopback, with two CPU devices each."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from examples import sharded_edges
from tests.support import run_python

pytestmark = pytest.mark.lenient


def test_the_example_learns():
    _, accuracy = sharded_edges.main(steps=30)
    assert accuracy > 0.9


def loss_on_four_cpu_devices(module, *arguments):
    printed = run_python("-m", module, *arguments, JAX_PLATFORMS="cpu")
    return float(re.search(r"4 devices: loss ([\d.]+)", printed)[1])


def test_two_processes_agree_with_one():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with ThreadPoolExecutor(2) as pool:
        losses = list(
            pool.map(
                lambda n: loss_on_four_cpu_devices("tests.primitive.two_processes", address, n),
                (0, 1),
            )
        )
    expected = loss_on_four_cpu_devices("examples.sharded_edges", "--steps", 5)
    assert losses == pytest.approx([expected] * 2, 1e-5)
