"""Runs a function on a route of the CPU kernels, and proves that it took that."""

from unittest import mock

import jax
import numpy as np
import pytest

from jsegment._backends import cpu
from jsegment._backends.cpu import Routes
from tests.support import KERNELS

MARKS = [KERNELS, pytest.mark.once, pytest.mark.usefixtures("on_cpu")]
NATIVE = {"implementation": "native"}
REDUCTIONS = [Routes.sweep, Routes.sort_and_sweep, Routes.scatter]
each_reduction = pytest.mark.parametrize("route", REDUCTIONS, ids=lambda route: route.name)


def observed(function, *arguments, forced=0):
    """The results, and the routes that ran."""
    with mock.patch.object(cpu, "forced", Routes(forced)):
        program = jax.jit(lambda *x: function(*x)).lower(*arguments).compile()
    cpu.routes_that_ran()
    results = jax.tree.map(np.asarray, program(*arguments))
    return results, cpu.routes_that_ran()


def on(route, function, *arguments, besides=0):
    """Only this route may run, and those `besides`."""
    results, ran = observed(function, *arguments, forced=route)
    assert ran & ~Routes(besides) == route & ~Routes(besides)
    assert route in ran
    return results


def in_order_for(route, ids):
    """A sweep needs sorted ids. Padding stays where it is."""
    if route & (Routes.sweep | Routes.paired_sweep):
        ids = ids.copy()
        ids[ids >= 0] = np.sort(ids[ids >= 0])
    return ids
