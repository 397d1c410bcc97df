"""Inputs and comparisons that several test modules use."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jsegment
from jsegment._backends import cpu
from jsegment._backends.protocol import UnavailableError
from jsegment._programs.api.accelerate import within
from jsegment._programs.cost import Limits, Machine

ROOT = Path(__file__).parents[1]
KINDS = ["sum", "mean", "sqrt_n", "prod", "max", "min"]
NAMES = [f"{prefix}segment_{kind}" for prefix in ("", "unsorted_") for kind in KINDS]
SMOOTH = ["var", "std", "normalize", "softmax", "log_softmax", "logsumexp", "cumsum", "median"]
FAMILY = [*SMOOTH, "argmax", "argmin"]
FLOATS = [np.float32, np.float64, jnp.bfloat16, np.float16]


def _why_no_kernels():
    try:
        cpu.load()
    except UnavailableError as error:
        return str(error)
    return ""


# `make test` fails before it gets here if the kernels are missing.
KERNELS = pytest.mark.skipif(bool(_why_no_kernels()), reason=_why_no_kernels())


def unsorted(kind):
    return getattr(jsegment, f"unsorted_segment_{kind}")


def member(name):
    return getattr(jsegment, f"segment_{name}")


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def integers(*shape, dtype=np.float32, seed=0):
    """Small ones, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def random_ids(rows, segments, *, seed=0, ordered=False, padding=0.0):
    rng = np.random.default_rng(seed + 1000)
    ids = rng.integers(max(segments, 1), size=rows).astype(np.int32)
    ids = np.sort(ids) if ordered else ids
    return np.where((rng.random(ids.shape) < padding) | (segments == 0), np.int32(-1), ids)


def couple(rows, directions):
    """Each channel's dot and cross product with a direction, as in an equivariant convolution."""
    cross = np.cross(np.eye(3)[:, None], np.eye(3)).astype(rows.dtype)
    paths = [
        jnp.einsum("eui,ei->eu", rows, directions)[..., None],
        jnp.einsum("eui,ej,ijk->euk", rows, directions, cross),
    ]
    return jnp.concatenate(paths, -1)


def coupled(x, directions, senders, receivers):
    return jax.ops.segment_sum(couple(x[senders], directions), receivers, len(x))


def assert_close(got, expected, *, scale=None):
    """Within one rounding of `got`'s dtype, plus the accumulator's error on `scale`."""
    dtype = np.asarray(got).dtype
    assert np.shape(got) == np.shape(expected)
    if not jnp.issubdtype(dtype, jnp.inexact):
        np.testing.assert_array_equal(got, expected)
        return
    info = jnp.finfo(dtype)
    wide = np.result_type(np.float64, dtype if dtype.kind == "c" else float)
    with np.errstate(all="ignore"):
        got, expected = np.asarray(got).astype(wide), np.asarray(expected).astype(wide)
        rounded = expected.astype(dtype).astype(wide)
        if scale is None:
            scale = np.abs(expected).max(initial=0, where=np.abs(expected) < 1e30)
        slack = (1e-5 if info.bits < 64 else 1e-12) * np.nan_to_num(scale) + float(info.tiny)
        close = np.abs(got - expected) <= float(info.eps) * np.abs(expected) + slack
    good = (close & np.isfinite(expected)) | (got == rounded) | (np.isnan(got) & np.isnan(expected))
    assert good.all(), (
        f"at {np.argwhere(~good)[:5].tolist()}: {got[~good][:5]} != {expected[~good][:5]}"
    )


def pull_back(function, x, cotangent):
    return jax.vjp(function, jnp.asarray(x))[1](jnp.asarray(cotangent))[0]


def check_second_order(function, *arguments):
    """Each pair of modes against finite differences, in a few programs and not one for each."""

    @jax.jit
    def with_derivatives(arguments, tangents, cotangent):
        value, backward = jax.vjp(function, *arguments)
        return value, backward(cotangent), jax.jvp(function, arguments, tangents)[1]

    def like(array):
        return normal(*array.shape, seed=7, dtype=array.dtype)

    directions = jax.tree.map(like, (arguments, jax.eval_shape(function, *arguments)))
    check_grads(with_derivatives, (arguments, *directions), order=1)


def lowered(function, *arguments):
    return jax.jit(function).lower(*arguments).as_text()


def accelerate_for(fn, max_edge_bytes=None, **machine):
    """`accelerate`, for a CPU with these fields of its `Machine` changed."""
    return within(Limits(max_edge_bytes, machine=Machine(**machine)), fn)


def told(report):
    """All that the steps of an `explain` say, a line for each."""
    return "\n".join(f"{x.function}: {x.work} runs on {x.runs_on}: {x.reason}" for x in report)


def temporary_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def run_python(*arguments, **environment):
    """Runs Python in the project's folder, and returns what it prints."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
