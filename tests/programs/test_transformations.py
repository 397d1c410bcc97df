"""A transformation around `accelerate` has its full effect, or raises."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals
from jax.experimental import checkify

from jsegment import accelerate
from tests.support import KERNELS, assert_close, lowered, normal, random_ids

pytestmark = [KERNELS, pytest.mark.lenient, pytest.mark.usefixtures("on_cpu")]
NODES, EDGES = 200, 3200
SENDERS, RECEIVERS = random_ids((2, EDGES), NODES)
X, W = normal(NODES, 16), normal(16, 24) / 4


def total(rows, receivers=RECEIVERS):
    return jax.ops.segment_sum(rows, receivers, NODES)


def _checked(x, senders):
    checkify.check((x < 99).all(), "too large")
    return total(jnp.tanh(x[senders] @ W))


def test_checkify_with_the_users_checks():
    for checked in checkify.checkify(accelerate(_checked)), accelerate(checkify.checkify(_checked)):
        checked = jax.jit(checked)
        assert checked(X, SENDERS)[0].get() is None
        assert "too large" in checked(X + 999, SENDERS)[0].get()


@pytest.mark.parametrize("errors", ["index_checks", "nan_checks", "div_checks"])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.grad])
def test_automatic_checks_around_it_are_refused(errors, wrap):
    step = wrap(accelerate(lambda x, senders: total(x[senders]).sum()))
    with pytest.raises(TypeError, match=r"Write accelerate\(checkify"):
        checkify.checkify(step, getattr(checkify, errors))(X, SENDERS)


def test_automatic_checks_inside_it_work():
    checked = jax.jit(accelerate(checkify.checkify(_checked, checkify.all_checks)))
    wild = np.where(np.arange(EDGES) == 3, 999, SENDERS)
    assert "index 999 is out of bounds" in checked(X, wild)[0].get()


@pytest.mark.parametrize(
    ("policy", "saved"),
    [
        (None, []),
        (jax.checkpoint_policies.save_only_these_names("h"), ["f32[200,24]"]),
        (jax.checkpoint_policies.save_only_these_names("rows"), ["f32[3200,24]"]),
        (jax.checkpoint_policies.dots_saveable, ["f32[3200,24]"]),
    ],
)
def test_a_checkpoint_saves_what_its_policy_says(policy, saved, capsys):
    def loss(x, w):
        rows = checkpoint_name(jnp.sin(x[SENDERS]) @ w, "rows")
        return jnp.sin(checkpoint_name(total(jnp.sin(rows)), "h")).sum()

    ours = jax.checkpoint(accelerate(loss), policy=policy)
    print_saved_residuals(ours, X, W)
    shapes = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert [x for x in shapes if x in ("f32[200,24]", "f32[3200,24]")] == saved
    assert "jsegment_cpu" in lowered(jax.grad(ours), X, W)
    assert_close(*(jax.jit(jax.grad(f))(X, W) for f in (ours, loss)))
