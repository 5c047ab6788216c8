"""What a script may do on four of crossrep's devices. `test_jax_platform.py` runs these in a process of their own."""

import concurrent.futures
import contextlib
import functools

import jax
import jax.numpy as jnp
import jax_calls
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.sharding import Mesh
from numpy.testing import assert_allclose, assert_array_equal

CPU = jax.devices("cpu")[0]
GRID = Mesh(np.array(jax.devices())[[3, 1, 0, 2]].reshape(2, 2), ("a", "b"))
X = np.arange(64, dtype=np.float32).reshape(8, 8)


def on_grid(*spec):
    return jax.NamedSharding(GRID, jax.P(*spec))


def test_the_pool_is_the_default_and_the_cpu_is_there_too():
    assert [device.platform for device in jax.devices()] == ["crossrep"] * 4
    assert jnp.ones(3).devices() == {jax.devices()[0]}
    assert_array_equal(jax.device_put(jax.device_put(jnp.arange(3), CPU) + 1, jax.devices()[2]), [1, 2, 3])


@pytest.mark.parametrize("rows", [8, 1 << 14], ids=["carried", "uploaded"])
def test_arrays_move_between_any_shardings(rows):
    given = np.random.default_rng(0).normal(size=(8, 2 * rows)).astype(np.float32).T[::-2]
    pair = jax.NamedSharding(Mesh(np.array(jax.devices()[1:3]), ("i",)), jax.P(None, "i"))
    array = jnp.asarray(given)
    for number, place in enumerate(
        [on_grid("a", "b"), on_grid(), pair, jax.devices()[3], on_grid(("b", "a"))]
    ):
        array = jax.device_put(array, place) * 2
        assert_array_equal(array, given * 2 ** (number + 1))
        assert_array_equal(jax.device_put(given, place), given)


@pytest.mark.parametrize(
    "dtype", ["bool", "int4", "uint8", "bfloat16", "float8_e4m3fn", "float4_e2m1fn", "complex64"]
)
def test_every_kind_of_element_goes_there_and_back(dtype):
    given = np.float32([[0, 1, 3], [2, 0, 1]]).astype(getattr(jnp, dtype))
    assert_array_equal(np.asarray(jnp.tile(jnp.asarray(given), (1, 9))), np.tile(given, (1, 9)), strict=True)
    assert jnp.flip(jnp.asarray(given[:0])).shape == (0, 3)


def test_jit_takes_and_gives_shardings():
    product = jax.jit(lambda x, w: jnp.tanh(x @ w / 1e4))(
        jax.device_put(X, on_grid("a")), jax.device_put(X, on_grid(None, "b"))
    )
    assert product.sharding.is_equivalent_to(on_grid("a", "b"), 2)
    assert_allclose(product, np.tanh(X @ X / 1e4), rtol=1e-5)
    assert float(product.sum()) == pytest.approx(np.tanh(X @ X / 1e4).sum(), rel=1e-5)
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))):
        assert_array_equal(jax.device_put(X, jax.P("x")).sum(0), X.sum(0))


def test_shards_of_different_programs_make_one_array():
    rows = jax.NamedSharding(Mesh(np.array(jax.devices()), ("i",)), jax.P("i"))
    first, second = jax.device_put(X, rows) + 0, jax.device_put(X, rows) * -1
    shards = [
        each.addressable_shards[number].data for number, each in enumerate([first, second, second, first])
    ]
    mixed = jax.make_array_from_single_device_arrays(X.shape, rows, shards)
    assert_array_equal(mixed + 1, X * np.repeat([1, -1, -1, 1], 2)[:, None] + 1)


def test_pmap_and_the_collectives_that_the_cpu_lacks():
    scaled = jax.pmap(lambda x, n: lax.psum(x, "i") * n, "i", static_broadcasted_argnums=1)
    assert_array_equal(scaled(jnp.arange(4), 3), [18] * 4)
    by_rows = functools.partial(jax.shard_map, mesh=GRID, in_specs=jax.P("a"), out_specs=jax.P("a"))
    assert_array_equal(jax.jit(by_rows(lambda x: lax.pbroadcast(x, "a", 1)))(np.arange(4)), [2, 3, 2, 3])
    ragged = by_rows(functools.partial(lax.ragged_all_to_all, axis_name="a"))
    offsets_and_sizes = np.int32([[0, 1, 0, 1], [1, 2, 1, 1], [0, 0, 1, 2], [1, 1, 2, 1]])
    moved = jax.jit(ragged)(np.int32([1, 2, 2, 3, 4, 0]), np.zeros(8, np.int32), *offsets_and_sizes)
    assert_array_equal(moved, [1, 3, 0, 0, 2, 2, 4, 0])


@pytest.mark.parametrize("place", [jax.devices()[1], on_grid("a")], ids=["one device", "sharded"])
def test_a_donated_array_is_deleted_and_no_other_changes(place):
    @functools.partial(jax.jit, donate_argnums=0)
    def bump(x):
        return x.at[0, 0].add(1)

    given = jax.device_put(X, place) + 0
    kept = [bump(given)]
    for _ in range(50):
        kept.append(jax.jit(lambda x: x.at[0, 0].add(1))(kept[-1]) if len(kept) == 1 else bump(kept[-1] + 0))
    assert given.is_deleted()
    assert [float(array[0, 0]) for array in kept] == list(range(1, 52))


def test_refs_and_typed_keys():
    total = jax.new_ref(jnp.zeros(3))

    @jax.jit
    def add(key):
        total[...] += jax.random.uniform(key, (3,))

    keys = jax.random.split(jax.random.key(0), 4)
    for key in keys:
        add(key)
    sharded = jax.vmap(lambda key: jax.random.uniform(key, (3,)))(jax.device_put(keys, on_grid(("a", "b"))))
    with jax.default_device(CPU):
        expected = [jax.random.uniform(key, (3,)) for key in jax.random.split(jax.random.key(0), 4)]
    assert_array_equal(sharded, expected)
    assert_allclose(total[...], np.sum(expected, 0), rtol=1e-6)


def test_prints_come_once_and_in_order(capsys):
    @jax.jit
    def report(x):
        jax.debug.print("{}", x.sum(), ordered=True)
        return x + 1

    x = jnp.zeros(2, int)
    for _ in range(5):
        x = report(x)
    jax.effects_barrier()
    # This one has no result to wait for.
    jax.jit(lambda x: jax.debug.print("{}", x.sum()))(jax.device_put(X, on_grid("a")))
    jax.effects_barrier()
    assert capsys.readouterr().out.split() == ["0", "2", "4", "6", "8", "2016.0"]


def test_a_callback_can_give_results():
    def flip(x):
        return jax.pure_callback(lambda x: (np.asarray(x).T[::-1].T, np.int32(7)), (x, jnp.int32(0)), x)

    rows = jax.device_put(X, on_grid("a", "b"))
    for given in [X, rows]:
        assert_array_equal(jax.jit(lambda x: jnp.multiply(*flip(x + 1)))(given), 7 * (X[:, ::-1] + 1))
    each = jax.shard_map(
        lambda x: flip(x)[0], mesh=GRID, in_specs=jax.P("a", "b"), out_specs=jax.P("a", "b"), check_vma=False
    )
    assert_array_equal(jax.jit(each)(rows), X[:, [3, 2, 1, 0, 7, 6, 5, 4]])

    numbers = iter(np.arange(100, dtype=np.int32))
    add_next = lambda _, total: 2 * total + io_callback(lambda: next(numbers), total, ordered=True)
    assert lax.fori_loop(0, 4, add_next, jnp.int32(0)) == 0 * 8 + 1 * 4 + 2 * 2 + 3


def test_a_failure_reaches_only_what_depends_on_it():
    equinox = pytest.importorskip("equinox")
    count = jax.jit(lambda x: equinox.error_if(x, x[0] == 40, "it has reached forty") + 1)
    steps, others = [jnp.zeros(8)], [jnp.zeros(8)]
    for _ in range(60):
        steps.append(count(steps[-1]))
        others.append(others[-1] + 2)
    assert (steps[40][0], others[60][0]) == (40, 120)
    for failed in [steps[41], steps[60]]:
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"crossrep: .*it has reached forty"):
            np.asarray(failed)


def test_what_cannot_run_is_refused_in_crossreps_words():
    with pytest.raises(
        jax.errors.JaxRuntimeError, match=r'custom call "my_kernel".*jax_platform_cases.py:\d+'
    ):
        jax.ffi.ffi_call("my_kernel", jax.ShapeDtypeStruct(X.shape, X.dtype))(X)
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED: crossrep: .*would not fit"):
        jnp.arange(1 << 30, dtype=jnp.uint32)[:, None].repeat(64, 1).block_until_ready()


def test_an_exception_in_a_callback_fails_its_step():
    def refuse(x):
        raise ValueError("not this one")

    with pytest.raises(jax.errors.JaxRuntimeError, match="not this one"):
        jax.jit(lambda x: (jax.debug.callback(refuse, x), x + 1))(X)[1].block_until_ready()
    with pytest.raises(jax.errors.JaxRuntimeError):
        jax.effects_barrier()


def test_a_callback_that_would_wait_for_its_own_devices_gets_an_error():
    weights = jnp.arange(8.0)
    total = jax.jit(jnp.sum).lower(weights).compile()
    looks = jax.jit(lambda x: jax.pure_callback(lambda _: np.asarray(total(weights)), x, x))
    with pytest.raises(jax.errors.JaxRuntimeError, match="a host callback cannot compute on the pool"):
        looks(jnp.float32(1)).block_until_ready()
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.effects_barrier()
    assert total(weights) == 28


def test_a_signal_handler_can_use_jax_during_a_compilation(monkeypatch):
    from crossrep.jax import _convert

    convert, seen = _convert.convert, []

    def interrupted(*arguments):
        monkeypatch.undo()
        seen.append(float(jax.jit(lambda x: x * 41)(np.float32(2))))
        return convert(*arguments)

    monkeypatch.setattr(_convert, "convert", interrupted)
    assert (jax.jit(lambda x: x * 43)(np.float32(2)), seen) == (86, [82])


def test_an_exported_function_can_be_called():
    assert_array_equal(jax.export.export(jax.jit(lambda x: x * 2))(X).call(X), X * 2)


def test_threads_share_the_devices():
    def count(number):
        x = jax.device_put(np.zeros(8, np.float32), jax.devices()[number % 4])
        for step in range(100):
            x = jax.device_put(x, jax.devices()[(number + step // 10) % 4]) + number
        return float(x[0])

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert list(pool.map(count, range(6))) == [100 * number for number in range(6)]


def test_a_checkpoint_opens_under_other_shardings(tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")
    tree = {"weights": jax.device_put(X, on_grid("a")) + 1, "step": jnp.int32(7)}
    wanted = {
        "weights": jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=on_grid("b", "a")),
        "step": jax.ShapeDtypeStruct((), jnp.int32, sharding=on_grid()),
    }
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", tree)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "saved", wanted)
    assert restored["weights"].sharding == wanted["weights"].sharding
    assert_array_equal(restored["weights"] * restored["step"], 7 * (X + 1))


@pytest.mark.parametrize(("seed", "call"), list(enumerate(jax_calls.sample(seed=20, count=300))))
def test_a_sampled_call_gives_the_cpus_answer(seed, call):
    def answers(run):
        named = jax.tree.map(jnp.asarray, jax_calls.arrays(seed)) | {"key": jax.random.key(seed)}
        return run(jax_calls.as_function(call))(named)

    with jax.default_device(CPU):
        expected = answers(jax.jit)
    for run in [lambda function: function, jax.jit]:
        for ours, theirs in zip(answers(run), expected, strict=True):
            assert (ours.device.platform, theirs.device) == ("crossrep", CPU)
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            if jnp.issubdtype(ours.dtype, jnp.inexact):
                assert_allclose(np.asarray(ours, complex), np.asarray(theirs, complex), rtol=1e-4, atol=1e-5)
            else:
                assert_array_equal(ours, theirs)
