"""The primitive refuses a call, or a derivative, that it would get wrong."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jsegment._backends.spec import Factor, Op, Operands, Scale, Slot, Spec
from jsegment._primitive.core import bind
from tests.support import assert_close, member, normal

SUM = Spec(slot=Slot.segments, dtype=np.dtype(np.float32), num_segments=2)
IDS, ROWS, CENTER = np.int32([0, 1, 1]), normal(3, 4), normal(2, 4)


@pytest.mark.parametrize("role", ["probe", "center", "offset"])
def test_a_tangent_is_never_dropped(role):
    spec = dataclasses.replace(SUM, factor=Factor.square)
    operands = Operands(IDS, probe=ROWS, center=CENTER, offset=CENTER)
    with pytest.raises(NotImplementedError, match=f"square in its {role}"):
        jax.jacfwd(lambda x: bind(spec, operands._replace(**{role: x})))(getattr(operands, role))


def test_only_a_sum_is_linear():
    with pytest.raises(NotImplementedError, match="derivative of max"):
        jax.jacfwd(lambda x: bind(dataclasses.replace(SUM, op=Op.max), Operands(IDS, table=x)))(
            ROWS
        )


@pytest.mark.parametrize("name", ["std", "normalize", "softmax", "max"])
def test_second_derivatives_pass_through_control_flow(name):
    # Two rows would normalize to opposites, and leave only rounding errors to compare.
    x, ids = np.float32([0.5, 0.003, -0.004, 0.001]), np.int32([0, 1, 1, 1])

    def plain(x):
        return (member(name)(x, ids) ** 3).sum()

    def looped(x):
        step = jax.checkpoint(lambda x: jax.lax.cond(x[0] < 99, plain, jnp.sum, x))
        return jax.lax.map(step, x[None]).sum()

    assert_close(*jax.jit(lambda x: [jax.hessian(f)(x) for f in (looped, plain)])(x))


@pytest.mark.parametrize(
    ("fields", "arrays", "message"),
    [
        ({}, {"table": ROWS[:2]}, r"table should have shape \(3, 4\)"),
        ({}, {"weights": ROWS[:, :2]}, "weights should have shape"),
        ({}, {"ids": ROWS[:, 0]}, "ids must hold integers"),
        ({"table_rows": 9}, {"indices": IDS}, r"table should have shape \(9, 4\)"),
        ({"factor": Factor.exp}, {}, "the probe does not suit"),
        ({"factor": Factor.exp}, {"probe": ROWS, "center": ROWS}, "center should have shape"),
        ({"op": Op.max, "scale": Scale.mean}, {}, "only a sum"),
        ({"op": Op.cumsum}, {}, "cumsum does not suit"),
        ({}, {"mask": ROWS[:, :2] > 0}, "mask should have shape"),
        ({"scale": Scale.mean}, {"mask": ROWS > 0}, "the mask does not suit"),
        ({"batch_rank": 1}, {}, "ids must be a vector"),
    ],
)
def test_a_malformed_call_is_refused(fields, arrays, message):
    with pytest.raises(ValueError, match=message):
        bind(dataclasses.replace(SUM, **fields), Operands(IDS, table=ROWS)._replace(**arrays))
