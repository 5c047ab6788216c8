"""Functions that close over arrays. A newer JAX makes those parameters, ahead of the function's own."""

import crossrep
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from crossrep._jax_binding import Binding
from harness import CROSSREP, Process
from jax.sharding import PartitionSpec as P
from jax_harness import GRID, assert_same, on_grid
from numpy.testing import assert_array_equal

# The arrays have one shape, so that only the values can show a mistake in their order.
FIRST, SECOND, X, UNUSED = np.random.default_rng(0).integers(0, 9, (4, 8, 1024)).astype(np.float32)


def closure(first, second):
    return lambda batch: {"y": (first - batch["x"]) * second + np.arange(1024, dtype=np.float32)}


def with_keys(keys, key):
    def draw(batch):
        bits = jax.vmap(lambda key: jax.random.bits(key, (4,)))(keys)
        return bits, jax.random.bits(key, (4,)), batch["x"]

    return draw


def many_keys():
    return jax.random.split(jax.random.key(1), 512)


def in_region():
    def share(batch):
        rows = jax.lax.dynamic_slice_in_dim(jnp.asarray(FIRST), 4 * jax.lax.axis_index("data"), 4)
        return jax.lax.psum(rows - batch["x"], "data")

    return jax.shard_map(share, mesh=GRID, in_specs=P("data"), out_specs=P())


FUNCTIONS = {
    "numpy": lambda: closure(FIRST, SECOND.astype(np.float64)),
    "jax": lambda: closure(jnp.asarray(FIRST), jnp.asarray(SECOND)),
    "nested": lambda: lambda batch: jax.lax.map(jax.jit(closure(FIRST[0], SECOND)), batch)["y"] + SECOND,
    "shardings": lambda: jax.jit(closure(FIRST, SECOND), in_shardings=on_grid("data")),
    "sharded": lambda: closure(jax.device_put(FIRST, on_grid("data", "model")), SECOND),
    "shard_map": in_region,
    "keys": lambda: with_keys(many_keys(), jax.random.key(2)),
    "sharded keys": lambda: with_keys(jax.device_put(many_keys(), on_grid("model")), jax.random.key(2)),
    "returned": lambda: lambda batch: (FIRST, batch["x"], SECOND),
}


@pytest.fixture(scope="module")
def client():
    return crossrep.Client(timeout=120)


@pytest.mark.oldest
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_closure_with_unused_arguments_gives_jaxs_answer(client, name):
    function, batch = FUNCTIONS[name](), {"before": UNUSED, "x": X, "z": UNUSED}
    program, expected = client.compile(function, batch), jax.jit(function)(batch)
    assert_same(program(batch), expected)
    assert_same(program.resident(*program.upload(batch)), expected)


@pytest.mark.oldest
def test_a_closure_under_pmap(client):
    function = jax.pmap(lambda _, x: jax.lax.psum(FIRST - x, "i") * SECOND, "i")
    assert_same(client.compile(function, UNUSED[:4], X[:4])(UNUSED[:4], X[:4]), function(UNUSED[:4], X[:4]))


@pytest.mark.oldest
@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_closure_may_be_larger_than_a_module(client, is_sharded):
    values = np.arange(17 << 20, dtype=np.int32)
    table = jax.device_put(values, on_grid("data") if is_sharded else None)
    look_up = jax.jit(lambda index: table[index])
    program = client.compile(lambda unused, index: look_up(index) + FIRST, 0, 0)
    assert_array_equal(program(0, 9 << 20), FIRST + (9 << 20))


@pytest.mark.oldest
def test_a_later_change_to_a_closed_over_array_does_not_reach_the_program(client):
    offsets = FIRST.copy()
    program = client.compile(lambda x: x + offsets, X)
    offsets[:] = 0
    assert_same(program(X), X + FIRST)


def test_a_large_constant_is_uploaded_once_and_again_after_its_worker_is_lost(server):
    worker = [CROSSREP, "worker", "--server", server, "--labels=pool=closures"]
    with Process(worker) as first:
        first.expect("joined")
        program = crossrep.Client(server, selector={"pool": "closures"}).compile(lambda x: FIRST * x, 0.0)
        assert_same(program(2.0), 2 * FIRST)
        [uploaded] = program._constants._uploaded
        assert_same(program(3.0), 3 * FIRST)
        assert program._constants._uploaded == [uploaded] and not isinstance(uploaded, np.ndarray)
        with Process(worker) as second:
            second.expect("joined")
            first.child.kill()
            first.child.wait()
            assert_same(program(4.0), 4 * FIRST)


@pytest.mark.oldest
def test_what_cannot_be_bound_is_refused(client):
    draw = client.compile(jax.random.bits, jax.random.key(0))
    for call, cause in [
        (lambda: client.compile(lambda: jax.lax.create_token()), "only arrays"),
        (lambda: draw(jax.random.key(0, impl="rbg")), "but got a key<rbg>"),
    ]:
        with pytest.raises(crossrep.InvalidArgumentError, match=cause):
            call()


def test_facts_that_do_not_add_up_are_refused():
    def lowered():
        return jax.jit(lambda unused, x: x + FIRST).lower(0, X[0])

    extra_constant, other_argument, renamed = lowered(), lowered(), lowered()
    extra_constant._lowering.const_args = [*extra_constant._lowering.const_args, X]
    facts = other_argument._lowering.compile_args
    facts["kept_var_idx"] = set(range(len(facts["kept_var_idx"])))
    del renamed._lowering.compile_args["kept_var_idx"]
    for damaged, cause in [
        (extra_constant, "the number of arguments is 1, not 2"),
        (other_argument, r"is float32\[1024\], not int32\[\]"),
        (renamed, "its private interface has changed"),
    ]:
        with pytest.raises(crossrep.InvalidArgumentError, match=cause):
            Binding(damaged)
    binding = Binding(lowered())
    with pytest.raises(crossrep.InvalidArgumentError, match="the number of parameters is 0"):
        binding.check_parameters([])
    with pytest.raises(crossrep.InvalidArgumentError, match=r"result 0 is float32\[1024\]"):
        binding.nest_results([X[0]], ((), {}))
