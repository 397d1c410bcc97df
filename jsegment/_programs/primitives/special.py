"""Elementwise functions that a tape puts together from simpler ones."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from jsegment._programs.ir import jaxprs
from jsegment._programs.ir.atoms import Atom, dtype_of
from jsegment._programs.ir.symbols import Symbols, constants
from jsegment._programs.primitives import elementwise
from jsegment._programs.primitives.rule import Kind, Rule, Site, aligned, names

# The Bernoulli numbers B2, B4 and so on. Their series are exact in float64 from _SHIFT on.
_BERNOULLI, _SHIFT = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6), 10


def _composed(function: Callable[..., Array], cost: float, params: str = "accuracy") -> Rule:
    def scalar(site: Site, *operands: Symbols) -> Symbols:
        program = jaxprs.traced(function, [np.zeros((), site.scalars.dtype)] * len(operands)).jaxpr
        values: dict[Atom, Any] = dict(zip(program.invars, operands, strict=True))

        def read(atom: Atom) -> Symbols:
            return constants(atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in program.eqns:
            (result,), form = equation.outvars, elementwise.RULES[equation.primitive].scalar
            assert form is not None
            dtypes = tuple(map(dtype_of, equation.invars))
            own = Site(site.scalars, equation.params, site.shape, dtype_of(result), dtypes)
            values[result] = form(own, *map(read, equation.invars))
        return read(program.outvars[0])

    return Rule(
        kind=Kind.elementwise,
        params=names(params),
        tilings=aligned,
        scalar=scalar,
        takes=elementwise.has_any_accuracy,
        cost=cost,
    )


def _polynomial(x: Array, *coefficients: Any) -> Array:
    return functools.reduce(lambda total, c: total * x + c, coefficients[::-1])


def _half_turns(x: Array) -> Array:
    """From -1 to 1. It is exact, as a reduction by multiples of π is not."""
    return x - 2 * lax.round(x * 0.5, lax.RoundingMethod.TO_NEAREST_EVEN)


def _sin_pi(x: Array) -> Array:
    turns = lax.min(_half_turns(x), 1 - _half_turns(x))
    return lax.sin(lax.max(turns, -1 - turns) * math.pi)


def _cos_pi(x: Array) -> Array:
    return lax.sin((0.5 - abs(_half_turns(x))) * math.pi)


def _log_gamma(x: Array) -> Array:
    """Stirling's series, the recurrence below that, and the reflection below a half."""
    z = lax.select(x < 0.5, 1 - x, x)
    w = lax.select(z < _SHIFT, z + _SHIFT, z)
    terms = (b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1))
    series = _polynomial(1 / (w * w), *terms) / w + (math.log(2 * math.pi) - 1) / 2
    rising = math.prod(((z + step) / w for step in range(1, _SHIFT)), start=z / w)
    shifted = (z - 0.5) * lax.log(w) - lax.log(rising) - (w - 0.5)
    direct = lax.select(z < _SHIFT, shifted, (w - 0.5) * (lax.log(w) - 1)) + series
    reflected = math.log(math.pi) - lax.log(abs(_sin_pi(x))) - direct
    is_pole = (x <= 0) & (x == lax.floor(x))
    return lax.select(is_pole, x.dtype.type(np.inf), lax.select(x < 0.5, reflected, direct))


def _digamma(x: Array) -> Array:
    """As for `_log_gamma`."""
    z = lax.select(x < 0.5, 1 - x, x)
    w, steps = z + _SHIFT, sum(1 / (z + step) for step in range(_SHIFT))
    series = _polynomial(1 / (w * w), 0, *(b / (2 * n) for n, b in enumerate(_BERNOULLI, 1)))
    direct = lax.log(w) - 0.5 / w - series - steps
    cotangent = lax.select(x == 0, 1 / x, math.pi * _cos_pi(x) / _sin_pi(x))
    is_pole = (x < 0) & (x == lax.floor(x))
    return lax.select(
        is_pole, x.dtype.type(np.nan), lax.select(x < 0.5, direct - cotangent, direct)
    )


RULES: dict[Any, Rule] = {
    lax.lgamma_p: _composed(_log_gamma, 150),
    lax.digamma_p: _composed(_digamma, 150),
}
# JAX 0.10 lacks these.
_NEWER = {
    "fma": Rule(kind=Kind.elementwise, tilings=aligned),  # A tape may round the product.
    "fmuladd": _composed(lambda a, b, c: a * b + c, 1),
    "polynomial": _composed(_polynomial, 6, "unroll"),
    "one_minus_square": _composed(lambda x: (1 + x) * (1 - x), 3),
    "sinpi": _composed(_sin_pi, 25),
    "cospi": _composed(_cos_pi, 25),
    "tanpi": _composed(lambda x: _sin_pi(x) / _cos_pi(x), 50),
    "asinpi": _composed(lambda x: lax.asin(x) / math.pi, 20),
    "acospi": _composed(lambda x: lax.acos(x) / math.pi, 20),
    "atanpi": _composed(lambda x: lax.atan(x) / math.pi, 20),
    "atan2pi": _composed(lambda y, x: lax.atan2(y, x) / math.pi, 20),
    "exp2m1": _composed(
        lambda x: lax.select(x < 1, lax.expm1(x * math.log(2)), lax.exp2(x) - 1), 40
    ),
    "log2p1": _composed(lambda x: lax.log1p(x) / math.log(2), 20),
}
RULES |= {getattr(lax, f"{x}_p"): rule for x, rule in _NEWER.items() if hasattr(lax, f"{x}_p")}
