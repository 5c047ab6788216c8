"""The client, with JAX itself as the oracle."""

import functools

import crossrep
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import CROSSREP, ROOT, Process
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax_harness import GRID, assert_same, on_grid
from numpy.testing import assert_array_equal
from wire_model import WIRES, assert_bits, of_ranks, reduced

X, W = np.arange(32, dtype=np.float32).reshape(8, 4) / 9, np.arange(24, dtype=np.float32).reshape(4, 6) / 7


@pytest.fixture(scope="module", params=["embedded", "remote"])
def client(request, server):
    return crossrep.Client(server if request.param == "remote" else None, timeout=120)


def step(state, unused, batch):
    loss, gradient = jax.value_and_grad(lambda w: jnp.log1p(batch @ w).mean())(state["w"])
    return {"w": state["w"] - gradient, "steps": state["steps"] + 1}, loss


def parallel_step(*args):
    return jax.lax.pmean(step(*args)[0]["w"], "data")


FUNCTIONS = {
    "plain": step,
    "shard_map": jax.shard_map(
        parallel_step, mesh=GRID, in_specs=(P(), P(), P("data")), out_specs=P(), check_vma=False
    ),
    "shardings": jax.jit(
        step, in_shardings=({"w": on_grid(None, "model"), "steps": on_grid()}, None, on_grid("data"))
    ),
    "transposed mesh": jax.jit(
        lambda state, _, x: (x * 2, x.T),
        in_shardings=(None, None, on_grid(("model", "data"))),
        out_shardings=on_grid("model", "data"),
    ),
    "no arguments": lambda *_: jnp.arange(3),
}


@pytest.mark.oldest
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_gives_jaxs_answer_in_its_own_nesting(client, name):
    arguments = {"w": W, "steps": 0}, 1.5, X.astype(np.float64)
    program, expected = client.compile(FUNCTIONS[name], *arguments), jax.jit(FUNCTIONS[name])(*arguments)
    assert_same(program(*arguments), expected)
    assert_same(program.resident(*program.upload(*arguments)), expected)


@pytest.mark.parametrize("name", ["plain", "shardings"])
def test_results_stay_on_the_workers_between_steps(client, name):
    ours = theirs = {"w": W, "steps": np.int32(0)}
    program = client.compile(FUNCTIONS[name], ours, 0.0, X)
    for _ in range(3):
        ours, theirs = program.resident(ours, 0.0, X)[0], step(theirs, 0.0, X)[0]
    assert isinstance(ours["w"], crossrep.Buffer) and (ours["w"].shape, ours["w"].dtype) == (W.shape, W.dtype)
    assert_same(ours, theirs)
    total = jax.jit(jnp.sum, **({"in_shardings": on_grid("data")} if name == "shardings" else {}))
    assert_same(client.compile(total, ours["w"])(ours["w"]), theirs["w"].sum())


def test_a_loop_with_two_copies_outlives_a_worker_and_keeps_to_its_labels(server):
    worker = [CROSSREP, "worker", "--server", server, "--labels=pool=spot"]
    with Process(worker) as one, Process(worker) as other:
        for process in one, other:
            process.expect("joined")
        client = crossrep.Client(server, copies=2, selector={"pool": "spot"})
        program = client.load(ROOT / "examples/sgd_step.txtpb")
        weights, gradient = program.upload(np.zeros(3, np.float32), np.ones(3, np.float32))
        for number in range(10):
            if number == 5:
                one.child.kill()
            weights = program.resident(weights, gradient)[0]
        assert_array_equal(np.asarray(weights), np.full((2, 3), -5.0))
        other.child.kill()
        with pytest.raises(crossrep.Error, match="was lost with worker"):
            program(weights, gradient)


def test_arguments_that_are_sharded_already_give_the_mesh(client):
    x = jax.device_put(X, on_grid("data", "model"))
    assert_same(client.compile(lambda x: x.T @ x, x)(x), X.T @ X)


@pytest.mark.oldest
@pytest.mark.parametrize("options", [{}, {"out_shardings": (on_grid(), on_grid("data"))}])
def test_typed_keys_and_static_arguments(client, options):
    @functools.partial(jax.jit, static_argnums=1, **options)
    def draw(key, count):
        key, used = jax.random.split(key)
        return key, jax.random.normal(used, (count,), jnp.bfloat16)

    program, (key, expected) = client.compile(draw, jax.random.key(0), 4), draw(jax.random.key(5), 4)
    our_key, values = program(jax.random.key(5))
    assert (
        our_key.dtype == key.dtype
        and (jax.random.key_data(our_key) == np.asarray(jax.random.key_data(key))).all()
    )
    assert_array_equal(values, np.asarray(expected), strict=True)
    assert_array_equal(program(program.resident(jax.random.key(5))[0])[1], np.asarray(draw(key, 4)[1]))


def test_a_resident_key_of_another_kind_is_refused(client):
    program = client.compile(jax.random.key_data, jax.random.key(0, impl="rbg"))
    other = jax.random.key(0, impl="unsafe_rbg")
    identity = client.compile(lambda key: key, other)
    for key in (other, identity.resident(other), *identity.upload(other)):
        with pytest.raises(crossrep.InvalidArgumentError, match="takes a key<rbg>, but got a key<urbg>"):
            program(key)


def test_keyword_arguments(client):
    program = client.compile(lambda x, *, scale: x * scale, X, scale=2.0)
    assert_same(program(X, scale=3.0), 3 * X)


def test_graphs_and_modules_load_with_a_leading_axis_of_devices(client):
    descent = client.load(ROOT / "examples/sgd_step.txtpb")
    weights, _ = descent(np.float32([10, 20, 30]), gradient=np.float32([[1, 2, 3], [3, 6, 9]]))
    assert weights.tolist() == [[9, 18, 27]] * 2
    assert client.load("ENTRY e { id = u32[] replica-id() }", replicas=3)()[0].tolist() == [0, 1, 2]


def test_mistakes_name_their_cause(client):
    program = client.compile(jnp.negative, X)
    for call, cause in [
        (lambda: program(W), r"takes float32\[8, 4\], but got float32\[4, 6\]"),
        (lambda: program(X.astype(np.int32)), r"but got int32\[8, 4\]"),
        (lambda: program([X]), "the program takes"),
        (lambda: client.compile(lambda x: jax.lax.rng_uniform(x, x, ()), 1.0), 'op "rng"'),
        (lambda: client.load("ENTRY e {\n x = f32[] replica-id() }"), "line 2"),
    ]:
        with pytest.raises(crossrep.InvalidArgumentError, match=cause):
            call()


@pytest.mark.oldest
@pytest.mark.parametrize("wire", WIRES)
def test_metadata_gives_a_sum_a_wire_format(client, wire):
    def sums(values):
        with set_xla_metadata(crossrep_wire=wire):
            lossy = jax.lax.psum(values, "all"), jax.lax.psum_scatter(values, "all", tiled=True)
        return *lossy, jax.lax.psum(values, "all")

    mesh = Mesh(np.array(jax.devices()), ("all",))
    function = jax.shard_map(sums, mesh=mesh, in_specs=P("all"), out_specs=(P(), P("all"), P()))
    inputs = of_ranks(4, (600,))
    argument = np.concatenate(inputs)
    whole, scattered, exact = client.compile(function, argument)(argument)
    assert_bits(whole, reduced(inputs, "sum", wire))
    assert_bits(scattered, whole)
    assert_bits(exact, inputs[0] + inputs[1] + inputs[2] + inputs[3])


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "float8_e4m3fn"])
def test_floats_that_numpy_lacks_are_read_from_jax_and_pytorch(name):
    torch = pytest.importorskip("torch")
    values = [0.5, -2.0, 3.0]
    with crossrep.join() as group:
        array = group.all_gather(jnp.array(values, name))
        assert (array.dtype.name, array.astype(float).ravel().tolist()) == (name, values)
        tensor = group.all_gather(torch.tensor(values).to(getattr(torch, name)))
        assert (tensor.dtype, tensor.float().ravel().tolist()) == (getattr(torch, name), values)
