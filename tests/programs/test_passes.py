"""The table of primitives, and each pass on its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from jax.extend.core import Primitive, check_jaxpr

from jsegment._programs import pipeline, primitives
from jsegment._programs.cost import DEVICE, Machine
from jsegment._programs.ir.jaxprs import evaluate, walk
from jsegment._programs.passes.context import Context
from jsegment._programs.primitives import LEFT_OUT, TABLE, rule_of
from jsegment._programs.primitives.rule import Kind
from tests.support import KERNELS, assert_close, normal, random_ids

pytestmark = [pytest.mark.lenient, pytest.mark.usefixtures("on_cpu")]
X, W, ENDS = normal(2, 30, 16), normal(16, 16) / 4, random_ids((2, 2, 600), 30)


def test_every_primitive_has_a_record_or_a_reason():
    own = {x for x in vars(lax).values() if isinstance(x, Primitive)}
    unknown = {x.name for x in own if x not in TABLE and x.name not in TABLE}
    assert unknown <= LEFT_OUT.keys()
    assert not {x.name for x in own if x in TABLE} & LEFT_OUT.keys()


def test_every_record_that_goes_by_name_is_met():
    def program(x, sizes):
        matrix, rows = sparse.BCOO.fromdense(x, nse=4), sparse.BCSR.fromdense(x, nse=4)
        return (
            jax.grad(lambda data: (sparse.BCOO((data, matrix.indices), shape=x.shape) @ x).sum())(
                matrix.data
            ),
            rows @ x,
            lax.ragged_dot(x, x[None], sizes),
            jax.shard_map(jnp.add, mesh=mesh, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P("x"))(
                x[:1], x
            ),
        )

    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    equations = walk(jax.make_jaxpr(program)(np.eye(2), np.int32([2])).eqns)
    assert {x for x in TABLE if isinstance(x, str)} <= {x.primitive.name for x in equations}


def test_a_parameter_that_a_record_does_not_know_ends_a_region():
    (equation,) = jax.make_jaxpr(lax.sin)(X).eqns
    assert rule_of(equation).kind is Kind.elementwise
    assert rule_of(equation.replace(params=equation.params | {"new": 1})).kind is Kind.other


def _model(x, w, senders, receivers):
    """It gives each pass something to do."""

    def layer(x, senders, receivers):
        rows = jnp.tanh(jax.jit(jnp.matmul)(x[senders], w) - x[receivers])
        x = jax.ops.segment_sum(rows, receivers, len(x))
        return jax.ops.segment_sum(x[senders], receivers, len(x))

    x = jax.vmap(layer)(x, senders, receivers)
    counts = jax.ops.segment_sum(
        jnp.tile(x.cumsum(1), (20, 1, 1)).reshape(-1, 16), senders.ravel(), 9
    )
    return x, counts, x[:1].sum(1)


@KERNELS
@pytest.mark.parametrize(
    "machine",
    [Machine(call_flops=0), DEVICE._replace(limit=0, no_kernels="it is a test")],
    ids=["a CPU", "a GPU"],
)
def test_each_pass_gives_a_valid_program_with_the_same_results(machine):
    jaxpr, changed = jax.make_jaxpr(_model)(X, W, *ENDS).jaxpr, []
    expected = jax.jit(_model)(X, W, *ENDS)
    for name, after in pipeline.stages(jaxpr, Context(machine, [])):
        check_jaxpr(after)
        if str(after) != str(jaxpr):
            changed.append(name)
            got = jax.jit(lambda *x, after=after: evaluate(after, *x))(X, W, *ENDS)
            jax.tree.map(assert_close, tuple(got), expected)
        jaxpr = after
    primitives.clear_caches()
    on_cpu = {"flatten_indexing", "merge_axes", "match_fused_kernels", "squeeze_reductions"}
    common = {"inline_calls", "hoist", "form_regions", "emit_regions"}
    assert {*changed} >= common | (on_cpu if machine.on_cpu else set())
