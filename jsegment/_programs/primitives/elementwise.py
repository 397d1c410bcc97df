"""Primitives that treat each element on its own."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, primitives

from jsegment._dtypes import is_inexact
from jsegment._programs.ir.atoms import atoms_of, dtype_of
from jsegment._programs.ir.symbols import ONE, ZERO, Symbols, constants
from jsegment._programs.primitives.rule import Kind, Rule, ScalarForm, Site, aligned, first, names

_BOOL = np.dtype(bool)
_QUICK, _SLOW = 6, 20  # The costs of a division and of an exponential, and their like.
_HIGHEST_PRODUCT = 16  # A constant power up to this is multiplied out, and is within 8 ulps.


def _is_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "iu"


def instruction(opcode: str, fold: Callable[..., Any]) -> ScalarForm:
    """That of integers has `int_` before its name. `fold` does the same in NumPy."""

    def scalar(site: Site, *operands: Symbols) -> Symbols:
        dtype = site.operand_dtypes[-1]
        name = f"int_{opcode}" if _is_integer(dtype) else opcode
        own = dtype if _is_integer(dtype) else site.scalars.dtype
        return site.scalars.apply(name, fold, operands, [own] * len(operands))

    return scalar


def _or_on_integers(on_floats: ScalarForm, opcode: str, fold: Callable[..., Any]) -> ScalarForm:
    on_integers = instruction(opcode, fold)
    return lambda site, *xs: (on_integers if _is_integer(site.dtype) else on_floats)(site, *xs)


def _swapped(scalar: ScalarForm) -> Any:
    return lambda site, a, b: scalar(site, b, a)


def _truncated_quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(b == 0, np.array(-1).astype(a.dtype), (a - np.fmod(a, b)) // b)


def _shifted_right(a: np.ndarray, b: np.ndarray, kind: str) -> np.ndarray:
    own = f"{kind}{a.itemsize}"
    return (a.view(own) >> b.view(own)).view(a.dtype)


add: Any = _or_on_integers(lambda site, a, b: site.scalars.plus(a, b), "add", np.add)
subtract: Any = _or_on_integers(lambda site, a, b: site.scalars.plus(a, b, -1), "sub", np.subtract)
multiply: Any = _or_on_integers(lambda site, a, b: site.scalars.times(a, b), "mul", np.multiply)
maximum: Any = instruction("max", np.maximum)
minimum: Any = instruction("min", np.minimum)
less: Any = instruction("lt", np.less)
at_most: Any = instruction("le", np.less_equal)
differs: Any = instruction("ne", np.not_equal)
both: Any = _or_on_integers(multiply, "and", np.bitwise_and)
either: Any = _or_on_integers(maximum, "or", np.bitwise_or)
exclusive_or: Any = _or_on_integers(differs, "xor", np.bitwise_xor)
_quotient: Any = instruction("div", np.divide)
_integer_quotient: Any = instruction("div", _truncated_quotient)
_nearest: Any = instruction("round_to_even", np.rint)
_FOLDS = {x: getattr(np, x) for x in names("exp exp2 expm1 log log2 log1p cbrt")}
_FOLDS |= {x: getattr(np, x) for x in names("sin cos tan sinh cosh tanh")}
_FOLDS |= {f"a{x}": getattr(np, f"arc{x}") for x in names("sin cos tan sinh cosh tanh tan2")}
_FOLDS |= {x: jax.ensure_compile_time_eval()(getattr(lax, x)) for x in ("erf", "erfc")}
_FOLDS["logistic"] = lambda x: 1 / (1 + np.exp(-x))


def select(site: Site, which: Symbols, *cases: Symbols) -> Symbols:
    if site.operand_dtypes[0] != _BOOL:
        result = cases[0]
        for number, case in enumerate(cases[1:], 1):
            asked = site._replace(operand_dtypes=site.operand_dtypes[:1])
            reached = at_most(asked, constants(number), which)
            result = select(site._replace(operand_dtypes=(_BOOL,)), reached, result, case)
        return result
    which, a, b = np.broadcast_arrays(which, cases[0], cases[-1])
    result = np.where(which["scale"] != 0, b, a)
    if (is_open := (which["node"] != 0) & (a != b)).any():
        own = site.dtype if _is_integer(site.dtype) else site.scalars.dtype
        operands = which[is_open], a[is_open], b[is_open]
        result[is_open] = site.scalars.apply("select", None, operands, (_BOOL, own, own))
    return result


def convert(site: Site, x: Symbols) -> Symbols:
    scalars, before, after = site.scalars, site.operand_dtypes[0], site.dtype
    if after == _BOOL:
        return x if before == _BOOL else differs(site, x, ZERO)
    if _is_integer(after):
        if _is_integer(before):
            return x
        bounds = np.iinfo(after)
        saturate = lambda y: np.clip(np.nan_to_num(np.trunc(np.float64(y))), bounds.min, bounds.max)  # noqa: E731
        return scalars.apply("to_int32", saturate, [x], [scalars.dtype])
    if _is_integer(before):
        x = scalars.apply("from_int32", lambda y: y.astype(after), [x], [before])
    return (
        x
        if before in (_BOOL, after) or (is_inexact(before) and before.itemsize < after.itemsize)
        else rounded(site, x)
    )


def rounded(site: Site, x: Symbols) -> Symbols:
    """To a float that is narrower than the lanes."""
    lanes = site.scalars.dtype
    if not is_inexact(site.dtype) or site.dtype.itemsize >= lanes.itemsize:
        return x
    return site.scalars.apply(f"to_{site.dtype}", lambda y: y.astype(site.dtype), [x], [lanes])


def _bitcast(site: Site, x: Symbols) -> Symbols:
    opcode = "to_bits" if _is_integer(site.dtype) else "from_bits"
    return site.scalars.apply(opcode, lambda y: y.view(site.dtype), [x], site.operand_dtypes)


def _divide(site: Site, a: Symbols, b: Symbols) -> Symbols:
    if _is_integer(site.dtype):
        return _integer_quotient(site, a, b)
    sizes = np.abs(b["scale"])
    if a["node"].any() and not b["node"].any() and np.all((sizes > 1e-30) & (sizes < 1e30)):
        return multiply(site, a, constants(1 / b["scale"]))  # As XLA does.
    return _quotient(site, a, b)


def _remainder(site: Site, a: Symbols, b: Symbols) -> Symbols:
    if _is_integer(site.dtype):
        return subtract(site, a, multiply(site, _integer_quotient(site, a, b), b))
    return instruction("rem", np.fmod)(site, a, b)  # type: ignore[return-value]


def _negative(site: Site, x: Symbols) -> Symbols:
    if _is_integer(site.dtype):
        return subtract(site, ZERO, x)
    x = x.copy()
    x["scale"] *= -1
    return x


def _absolute(site: Site, x: Symbols) -> Any:
    if site.dtype.kind == "i":
        return maximum(site, x, _negative(site, x))
    return x if site.dtype.kind == "u" else instruction("abs", np.abs)(site, x)


def _sign(site: Site, x: Symbols) -> Any:
    if _is_integer(site.dtype):
        return minimum(site, x if site.dtype.kind == "u" else maximum(site, x, constants(-1)), ONE)
    return instruction("sign", np.sign)(site, x)


def _integer_power(site: Site, x: Symbols, y: int) -> Symbols:
    if y < 0:
        return _quotient(site, ONE, _integer_power(site, x, -y))
    if y < 2:
        return x if y else ONE
    rest = _integer_power(site, multiply(site, x, x), y // 2)
    return multiply(site, x, rest) if y % 2 else rest


def _power(site: Site, x: Symbols, y: Symbols) -> Any:
    if _is_integer(site.operand_dtypes[1]):
        y = convert(site._replace(operand_dtypes=site.operand_dtypes[1:]), y)
    site, (x, y) = site._replace(operand_dtypes=(site.dtype,)), np.broadcast_arrays(x, y)
    is_whole = (y["node"] == 0) & np.isin(y["scale"], range(_HIGHEST_PRODUCT + 1))
    powers = x.copy()
    for exponent in np.unique(y["scale"][is_whole]):
        chosen = is_whole & (y["scale"] == exponent)
        powers[chosen] = _integer_power(site, x[chosen], int(exponent))
    powers[~is_whole] = instruction("pow", np.power)(site, x[~is_whole], y[~is_whole])
    return powers


def _round(site: Site, x: Symbols) -> Any:
    is_even = site.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return (_nearest if is_even else instruction("round_away", _rounded_away))(site, x)


def _rounded_away(x: np.ndarray) -> np.ndarray:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def has_any_accuracy(equation: JaxprEqn) -> bool:
    """Whether it names no tolerance. JAX's own rules ask for the highest accuracy."""
    return not isinstance(equation.params.get("accuracy"), lax.Tolerance)


def _keeps_precision(equation: JaxprEqn) -> bool:
    """A checkpoint marks what it saves with such a one."""
    own, params = jnp.finfo(dtype_of(equation.invars[0])), equation.params
    return params["exponent_bits"] >= own.nexp and params["mantissa_bits"] >= own.nmant


def _on_floats(*operands: int) -> Callable[[JaxprEqn], tuple[int, ...]]:
    return lambda equation: (
        operands if all(is_inexact(dtype_of(x)) for x in atoms_of(equation)) else ()
    )


def _rule(scalar: ScalarForm | None, params: str = "", **more: Any) -> Rule:
    return Rule(kind=Kind.elementwise, params=names(params), tilings=aligned, scalar=scalar, **more)


def _function(scalar: ScalarForm, cost: float = _SLOW, **more: Any) -> Rule:
    return _rule(scalar, "accuracy", **{"cost": cost, "takes": has_any_accuracy} | more)


_BY_NAME: dict[str, Rule] = {
    "add": _rule(add, keeps_zeros=True),
    "sub": _rule(subtract),
    "mul": _rule(multiply, "out_dtype", linear=_on_floats(0, 1), keeps_zeros=True),
    "div": _rule(_divide, cost=_QUICK, linear=_on_floats(0)),
    "rem": _rule(_remainder, cost=2 * _QUICK),
    "neg": _rule(_negative, cost=0, linear=first),
    "abs": _rule(_absolute),
    "sign": _rule(_sign),
    "max": _rule(maximum),
    "min": _rule(minimum),
    "clamp": _rule(lambda site, low, x, high: minimum(site, maximum(site, x, low), high), cost=2),
    "square": _rule(lambda site, x: multiply(site, x, x)),
    "integer_pow": _rule(lambda site, x: _integer_power(site, x, site.params["y"]), "y", cost=2),
    "pow": _rule(_power, cost=3 * _SLOW),
    "floor": _rule(instruction("floor", np.floor)),
    "ceil": _rule(instruction("ceil", np.ceil)),
    "round": _rule(_round, "rounding_method"),
    "sqrt": _function(instruction("sqrt", np.sqrt), _QUICK),
    "rsqrt": _function(instruction("rsqrt", lambda x: 1 / np.sqrt(x)), 2 * _QUICK),
    **{name: _function(instruction(name, fold)) for name, fold in _FOLDS.items()},
    "lt": _rule(less),
    "le": _rule(at_most),
    "gt": _rule(_swapped(less)),
    "ge": _rule(_swapped(at_most)),
    "eq": _rule(instruction("eq", np.equal)),
    "ne": _rule(differs),
    "is_finite": _rule(
        lambda site, x: less(site, instruction("abs", np.abs)(site, x), constants(np.inf))
    ),
    "and": _rule(both),
    "or": _rule(either),
    "xor": _rule(exclusive_or),
    "not": _rule(
        lambda site, x: subtract(
            site, constants(site.dtype == _BOOL or np.invert(site.dtype.type(0))), x
        )
    ),
    "shift_left": _rule(instruction("shift_left", np.left_shift)),
    "shift_right_arithmetic": _rule(
        instruction("shift_right", functools.partial(_shifted_right, kind="i"))
    ),
    "shift_right_logical": _rule(
        instruction("shift_right_logical", functools.partial(_shifted_right, kind="u"))
    ),
    "select_n": _rule(select),
    "convert_element_type": _rule(
        convert, "new_dtype weak_type sharding", linear=_on_floats(0), keeps_zeros=True
    ),
    "bitcast_convert_type": _rule(
        _bitcast,
        "new_dtype",
        takes=lambda x: {y.name for y in map(dtype_of, atoms_of(x))} == {"float32", "int32"},
    ),
    "reduce_precision": _rule(
        lambda _, x: x, "exponent_bits mantissa_bits", takes=_keeps_precision
    ),
}
# These run in blocks, but not on a tape.
_BY_NAME |= dict.fromkeys(
    names(
        "bessel_i0e bessel_i1e clz complex eq_to erf_inv igamma igamma_grad_a igammac imag "
        "le_to lt_to mulhi nextafter polygamma population_count real "
        "regularized_incomplete_beta zeta"
    ),
    _rule(None, "accuracy", cost=3 * _SLOW),
) | {"conj": _rule(None, "input_dtype")}

RULES: dict[Any, Rule] = {
    getattr(lax, f"{name}_p"): rule
    for name, rule in _BY_NAME.items()
    if name != "log2" or hasattr(lax, "log2_p")
} | {primitives.add_jaxvals_p: _BY_NAME["add"]}
