"""`Client.compile` on functions whose arguments JAX does more with than pass them on."""

import crossrep
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax_harness import GRID, assert_same, on_grid
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.oldest
X = np.arange(32, dtype=np.float32).reshape(4, 8)


@pytest.fixture(scope="module")
def client():
    return crossrep.Client()


def test_pmap_leaves_out_its_static_arguments(client):
    def scaled(x, how):
        return lax.psum(x, "i") * len(how)

    mapped = jax.pmap(scaled, "i", static_broadcasted_argnums=1)
    assert_same(client.compile(mapped, X, "abc")(X), mapped(X, "abc"))


def test_refs_get_their_new_values(client):
    large = np.ones(1024, np.float32)
    total, given = jax.new_ref(jnp.zeros(8)), jax.new_ref(jnp.ones(8))

    def add(unused, ref, x):
        total[...] += x.sum(0)
        ref[...] *= 2
        return (large * total[0]).sum()

    program = client.compile(add, 0, given, X)
    assert program(0, given, X) == 1024 * 48
    assert float(program.resident(*program.upload(0, given, X))) == 1024 * 96
    assert_array_equal(total[...], 2 * X.sum(0))
    assert_array_equal(given[...], np.full(8, 4))


def test_pbroadcast_runs_on_crossrep_and_stays_refused_on_the_cpu(client):
    def broadcast():
        second = jax.shard_map(
            lambda x: lax.pbroadcast(x, ("data",), 1),
            mesh=GRID,
            in_specs=jax.P("data"),
            out_specs=jax.P("data"),
        )
        return jax.jit(second)

    assert_array_equal(client.compile(broadcast(), X)(X), X[[2, 3, 2, 3]])
    with pytest.raises(NotImplementedError, match="pbroadcast"):
        broadcast()(X)


def test_a_function_with_no_shardings_runs_where_its_resident_arguments_are(client):
    shardings = [on_grid("data", "model"), on_grid(None, ("data", "model")), on_grid("model"), on_grid()]
    weights = client.compile(
        jax.jit(lambda x: [x, 2 * x, 3 * x, 4 * x], out_shardings=shardings), X
    ).resident(X)
    for some in [weights, weights[1:2], weights[3:]]:
        program = client.compile(
            lambda arrays, scale: sum(array.sum() for array in arrays) * scale, some, 1.0
        )
        assert program(some, 2.0) == 2 * sum(np.asarray(array).sum() for array in some)
    doubled = client.compile(lambda array: 2 * array, weights[0]).resident(weights[0])
    assert doubled._native.tiling() == weights[0]._native.tiling()


def test_nnx_jit_updates_its_modules(client):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError, reason="this Flax does not support this JAX")
    import optax

    class Tied(nnx.Module):
        def __init__(self):
            self.first = self.second = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
            self.norm = nnx.BatchNorm(8, rngs=nnx.Rngs(0))
            self.dropout = nnx.Dropout(0.25, rngs=nnx.Rngs(1))

        def __call__(self, x):
            return self.second(self.dropout(self.norm(self.first(x))))

    def fresh():
        model = Tied()
        return model, nnx.Optimizer(model, optax.sgd(0.01, momentum=0.9), wrt=nnx.Param)

    @nnx.jit(static_argnums=2)
    def step(model, optimizer, power, x):
        loss, gradients = nnx.value_and_grad(lambda model: (model(x) ** power).mean())(model)
        optimizer.update(model, gradients)
        return loss

    theirs, ours = fresh(), fresh()
    program = client.compile(step, *ours, 2, X)
    for run in [program, program.resident, program.resident, program]:
        assert_allclose(np.asarray(run(*ours, X)), step(*theirs, 2, X), rtol=1e-4)
    assert_allclose(ours[0].norm.mean[...], theirs[0].norm.mean[...], atol=1e-4)
    ours[0].eval()
    with pytest.raises(crossrep.InvalidArgumentError, match="other settings"):
        program(*ours, X)
