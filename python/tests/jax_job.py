"""What each process of a multi-process JAX job runs in the tests of crossrep's collectives."""

import json
import os
import re
import runpy
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import ROOT, hold
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

PROCESS = int(os.environ.get("PROCESS", "0"))
# JAX raises the second if a program fails while it is dispatched.
FAILURE = jax.errors.JaxRuntimeError, ValueError
XLA_COLLECTIVE = re.compile(r" (all-[a-z-]+|reduce-scatter|collective-[a-z-]+|ragged-all-to-all)\(")


def initialize():
    jax.config.update("jax_num_cpu_devices", json.loads(os.environ["DEVICES"])[PROCESS])
    address = os.environ["COORDINATOR"]
    count = len(json.loads(os.environ["DEVICES"]))
    jax.distributed.initialize(address, count, PROCESS, coordinator_bind_address=address)


def use_collectives(**settings):
    import crossrep.jax

    crossrep.jax.use_collectives(**settings)


def start():
    initialize()
    use_collectives()


def store():
    return jax._src.distributed.global_state.client


def line(devices=None):
    return Mesh(np.array(jax.devices() if devices is None else devices), ("x",))


def place(mesh, whole, spec=None):
    sharding = NamedSharding(mesh, P(mesh.axis_names) if spec is None else spec)
    return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__, whole.dtype)


def assert_shards(array, whole):
    assert (array.shape, array.dtype) == (whole.shape, whole.dtype)
    assert array.addressable_shards
    for shard in array.addressable_shards:
        assert_array_equal(np.asarray(shard.data), whole[shard.index], strict=True)


def on_each(mesh, function):
    """A jitted function whose arguments and results have a leading axis of devices, which `function` does not see."""

    def on_blocks(*blocks):
        return jax.tree.map(lambda it: it[None], function(*(block[0] for block in blocks)))

    on_blocks.__name__ = getattr(function, "__name__", "f")
    spec = P(mesh.axis_names)
    return jax.jit(jax.shard_map(on_blocks, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))


def run(jitted, *arguments):
    """Also checks that the program has crossrep's calls, and none of XLA's own collectives."""
    text = jitted.lower(*arguments).compile().as_text()
    assert "crossrep_collective" in text and not XLA_COLLECTIVE.search(text), text
    return jitted(*arguments)


def check(mesh, function, *wholes, expected=None):
    """By default the answer is that of `vmap`, which runs the same collectives as local ops on one device."""
    if expected is None:
        expected = jax.vmap(function, axis_name="x")(*wholes)
    results = run(on_each(mesh, function), *(place(mesh, whole) for whole in wholes))
    for result, whole in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert_shards(result, np.asarray(whole))


def numbers(*shape, dtype=np.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(0, 8, shape).astype(dtype)


def summing(mesh):
    return on_each(mesh, lambda x: lax.psum(x, "x"))


def check_ops(mesh):
    n = mesh.size
    ring = [(i, (i + 1) % n) for i in range(n)]

    def ops(x):
        return (
            lax.psum((x, x[0], x[0, 0, 0].astype(np.int32)), "x"),
            lax.pmax(x.T, "x"),
            lax.pmin(x, "x"),
            lax.ppermute(x.T, "x", ring),
            [lax.all_gather(x, "x", axis=axis, tiled=True) for axis in range(3)],
            [lax.psum_scatter(x, "x", scatter_dimension=axis, tiled=True) for axis in (0, 2)],
            lax.all_to_all(x, "x", 2, 1, tiled=True),
        )

    # The larger arrays take other paths in an all-to-all and in an all-reduce of a tuple.
    for rows in 3, 5000:
        check(mesh, ops, numbers(n, 2 * n, rows, n))

    x = numbers(n, 3, 2)
    check(mesh, lambda x: lax.pbroadcast(x.T, "x", n - 1), x, expected=np.stack([x[-1].T] * n))
    if hasattr(jax._src.lax.parallel, "pbroadcast_dynamic_p"):
        roots = np.full(n, n - 1, np.int32)
        check(mesh, lambda x, root: lax.pbroadcast(x, "x", root), x, roots, expected=np.stack([x[-1]] * n))


def check_types(mesh):
    def ops(x):
        swapped = lax.all_to_all(x, "x", 0, 0, tiled=True)
        return lax.pmax(x, "x"), lax.all_gather(x, "x"), swapped, lax.pbroadcast(x, "x", 1)

    def answers(x):
        largest = x.astype(np.float32).max(0).astype(x.dtype)
        return np.stack([largest] * n), np.stack([x] * n), x.swapaxes(0, 1), np.stack([x[1]] * n)

    n = mesh.size
    types = [
        jnp.bfloat16,
        jnp.float16,
        jnp.float8_e4m3fn,
        jnp.float8_e5m2,
        jnp.float4_e2m1fn,
        jnp.int4,
        jnp.uint4,
    ]
    wholes = [numbers(n, n, 3, dtype=dtype) for dtype in types]
    check(mesh, lambda *arrays: list(map(ops, arrays)), *wholes, expected=list(map(answers, wholes)))
    with jax.enable_x64():
        check(mesh, lambda x: lax.psum(x, "x"), numbers(n, 5, dtype=np.complex128) * (1 + 2j))


def check_bits(mesh):
    """A sum is the left fold in the mesh's order, and keeps the subnormals that XLA's threads would flush."""
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((mesh.size, 3000)) * 10.0 ** rng.integers(0, 5, (mesh.size, 3000))).astype(
        np.float32
    )
    x[:, ::7] = 1e-42
    check(mesh, lambda x: lax.psum(x, "x"), x, expected=np.stack([np.cumsum(x, 0)[-1]] * mesh.size))


def ragged_case(n):
    """The operands of a ragged all-to-all on `n` devices, and its result."""
    rows, blank = numbers(n, 3 * n, 2), np.full((n, 3 * n + 1, 2), -1, np.float32)
    sizes = np.random.default_rng(1).integers(1, 4, (n, n)).astype(np.int32)
    sizes[0, 0] = 0
    read_at, write_at = ((sizes.cumsum(axis) - sizes).astype(np.int32) for axis in (1, 0))
    result = blank.copy()
    for (source, target), size in np.ndenumerate(sizes):
        result[target, write_at[source, target] :][:size] = rows[source, read_at[source, target] :][:size]
    return [rows, blank, read_at, sizes, write_at, sizes.T.copy()], result


def check_ragged(mesh):
    operands, result = ragged_case(mesh.size)
    ragged = partial(lax.ragged_all_to_all, axis_name="x")
    check(mesh, ragged, *operands, expected=result)

    def in_loop(rows, blank, *places):
        return lax.fori_loop(0, 3, lambda i, out: ragged(rows + i, out, *places), blank)

    check(mesh, in_loop, *operands, expected=np.where(result < 0, result, result + 2))


def check_own_reducer(mesh):
    """The partitioner makes an all-reduce of a reducer for which crossrep has no kernel, and which Gloo refuses."""

    def largest_magnitude(x):
        return lax.reduce(x, np.float32(0), lambda a, b: jnp.where(abs(a) >= abs(b), a, b), [0])

    x = (np.random.default_rng(2).permutation(mesh.size * 12) * (-1) ** np.arange(mesh.size * 12)).astype(
        np.float32
    )
    x = x.reshape(-1, 2, 3)
    expected = np.take_along_axis(x, abs(x).argmax(0)[None], 0)[0]
    replicated = NamedSharding(mesh, P())
    assert_shards(run(jax.jit(largest_magnitude, out_shardings=replicated), place(mesh, x)), expected)


def check_control_flow(mesh):
    def nested(x):
        def body(state):
            step, total = state
            branches = [lambda it: lax.psum(it, "x") % 16, lambda it: it + 1, lambda it: lax.pmax(it, "x")]
            return step + 1, lax.switch(step % 3, branches, total + x) + lax.pmin(x, "x")

        return lax.while_loop(lambda state: lax.psum(state[0], "x") < 7 * mesh.size, body, (0, x))

    x = numbers(mesh.size, 6)
    total = x
    for step in range(7):
        sums = total + x
        total = [sums.sum(0) % 16, sums + 1, sums.max(0)][step % 3] + x.min(0) + 0 * x
    check(mesh, nested, x, expected=(np.full(mesh.size, 7, np.int32), total))


def check_order(mesh):
    """Independent collectives of one shape, whose operands become ready in opposite orders on different devices."""
    n = mesh.size

    def shift(x):
        return lax.ppermute(x, "x", [(i, (i + 1) % n) for i in range(n)])

    def independent(x, is_slow, ballast):
        # XLA hands a large op to its thread pool, and meanwhile starts whatever else is ready. A buffer that it reused
        # would put the parts in order by accident, so all are results.
        busy = [
            lax.cond(is_slow[i], lambda it: jnp.sin(jnp.exp(it)), jnp.zeros_like, ballast + i)
            for i in range(5)
        ]
        parts = [x[i] + (busy[i][0] > 2) for i in range(5)]
        shifted = [
            shift(parts[0]),
            lax.fori_loop(0, n + 1, lambda _, it: shift(it), parts[1]),
            shift(parts[2]),
            lax.cond(x[0, 0] >= 0, shift, lambda it: it, parts[3]),
            shift(parts[4]),
        ]
        return shifted, parts, busy

    x = numbers(n, 5, 256)
    jitted, placed, ballast = on_each(mesh, independent), place(mesh, x), place(mesh, numbers(n, 1 << 20))
    for slow in range(5):
        is_slow = np.zeros((n, 5), bool)
        is_slow[0, slow] = is_slow[-1, (slow + 2) % 5] = True
        for part, result in enumerate(jitted(placed, place(mesh, is_slow), ballast)[0]):
            assert_shards(result, np.roll(x[:, part], 1, 0))


def check_partitioned_training(mesh):
    """XLA picks the collectives itself, and the weights are donated."""

    def step(weights, batch):
        return weights - jax.grad(lambda it: ((batch @ it) ** 2).sum())(weights) % 8

    weights, batch = numbers(2 * mesh.size, 4), numbers(4 * mesh.size, 2 * mesh.size)
    jitted = jax.jit(step, out_shardings=NamedSharding(mesh, P("x")), donate_argnums=0)
    assert_shards(run(jitted, place(mesh, weights), place(mesh, batch)), np.asarray(step(weights, batch)))


def check_overlapping_programs(meshes):
    """Several programs are in flight at once, on meshes that share devices."""
    own = [mesh for mesh in meshes if mesh.local_devices]
    steps = [on_each(mesh, lambda x: lax.psum(x, "x") % 8) for mesh in own]
    wholes = [numbers(mesh.size, 2000) for mesh in own]
    arrays = [place(mesh, whole) for mesh, whole in zip(own, wholes)]
    for turn in range(30):
        # With dozens of programs in flight on several devices, JAX 0.10.2 can deadlock by itself, also on Gloo.
        if turn % 3 == 0:
            jax.block_until_ready(arrays)
        arrays = [step(array + 1) for step, array in zip(steps, arrays)]
        wholes = [np.stack([(whole + 1).sum(0) % 8] * len(whole)) for whole in wholes]
    for array, whole in zip(arrays, wholes):
        assert_shards(array, whole)


def every_op():
    start()
    mesh = line(jax.devices()[1:] + jax.devices()[:1])
    check_ops(mesh)
    check_types(mesh)
    check_bits(mesh)
    check_ragged(mesh)
    check_own_reducer(mesh)
    check_control_flow(mesh)
    check_order(mesh)
    check_partitioned_training(mesh)
    check_bits(line(jax.local_devices()[:1]))
    check_overlapping_programs([mesh, line()])
    assert_array_equal(multihost_utils.process_allgather(np.int32(PROCESS)), range(jax.process_count()))
    ones = np.ones(jax.local_device_count(), np.float32)
    assert_array_equal(
        jax.pmap(lambda x: lax.psum(x, "i"), "i")(ones).addressable_data(0), jax.device_count()
    )


def sub_meshes():
    """Three processes have devices 0 and 1, 2, and 3 and 4."""
    start()
    devices = np.array(jax.devices())
    # XLA keeps the order of programs that use one of a process's devices, and of those that use several, but not of both.
    for choices in ([4, 0], [2, 3, 1], [0, 2, 3]), ([1, 0], [0, 1, 2, 3, 4], [4, 3, 2]):
        meshes = [line(devices[chosen]) for chosen in choices]
        for mesh in meshes:
            if mesh.local_devices:
                check_bits(mesh)
        check_overlapping_programs(meshes)

    x = numbers(5, 3)
    groups = [[3, 0], [1, 4, 2]]
    sums = np.stack([x[groups[device not in groups[0]]].sum(0) for device in range(5)])
    check(line(), lambda x: lax.psum(x, "x", axis_index_groups=groups), x, expected=sums)

    grid = Mesh(devices[[3, 1, 0, 2]].reshape(2, 2), ("x", "y"))
    x = numbers(2, 2, 3)
    along_both = [np.broadcast_to(x.sum(axis, keepdims=True), x.shape).reshape(4, 3) for axis in (0, 1)]
    check(grid, lambda x: [lax.psum(x, "x"), lax.psum(x, "y")], x.reshape(4, 3), expected=along_both)


def run_case(text, devices, replicas, arguments):
    """Runs HLO text on devices of all processes. Returns the results of this process's devices, by their numbers."""
    from jaxlib import _hlo, _jax, xla_client

    options = xla_client.CompileOptions()
    options.num_replicas, options.num_partitions = replicas, len(devices) // replicas
    ids = np.array([device.id for device in devices]).reshape(replicas, -1)
    options.device_assignment = xla_client.DeviceAssignment.create(ids)
    if options.num_partitions > 1:
        # XLA wants the partitioner on, and "manual" makes it leave the program alone.
        options.executable_build_options.use_spmd_partitioning = True
        head, entry = text.split("ENTRY")
        text = head + "ENTRY" + re.sub(r"(?m)^(  .* = .*)$", r"\1, sharding={manual}", entry)
    module = _jax.mlir.hlo_to_stablehlo(_hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto())
    program = devices[0].client.compile_and_load(module, xla_client.DeviceList(tuple(devices)), options)
    own = [number for number, device in enumerate(devices) if device.process_index == PROCESS]
    anywhere = NamedSharding(line(devices), P())
    placed = [
        jax.make_array_from_single_device_arrays(
            it.shape[1:], anywhere, [jax.device_put(it[number], devices[number]) for number in own]
        )
        for it in arguments
    ]
    results = program.execute_sharded(placed).disassemble_into_single_device_arrays()
    return program.hlo_modules()[0].to_string(), own, [np.stack(shards) for shards in results]


# JAX cannot hand these to XLA's CPU backend, whichever collectives that has.
UNLOADABLE_CASES = [
    f"collectives/{name}" for name in ("groups-empty-all-to-all", "ragged-all-to-all", "send-recv")
]


def conformance():
    """Runs each case on Gloo, if XLA's CPU backend has its op, and then on crossrep."""
    from safetensors.numpy import load_file

    initialize()
    jax.config.update("jax_enable_x64", True)
    folder = ROOT / "tests/conformance/cases"
    cases = [
        it for it in json.loads((folder / "cases.json").read_text()) if it["name"].startswith("collectives/")
    ]
    cases = [case for case in cases if case["name"] not in UNLOADABLE_CASES]
    # The processes take turns, so that every group of neighbours spans both.
    devices = list(np.array(jax.devices()).reshape(2, -1).T.flat)

    def arrays(case, side):
        return [
            array for _, array in sorted(load_file(folder / f"{case['name']}.{side}.safetensors").items())
        ]

    def outcome(case):
        count = case["replicas"] * case["partitions"]
        chosen = devices[:count] if count > 1 else jax.local_devices()[:1]
        return run_case(
            (folder / f"{case['name']}.hlo").read_text(), chosen, case["replicas"], arrays(case, "in")
        )

    on_gloo = {case["name"]: outcome(case)[2] for case in cases if case["oracle"] == "xla"}
    use_collectives()
    for case in cases:
        name = case["name"]
        text, own, results = outcome(case)
        assert not XLA_COLLECTIVE.search(text), text
        for result, expected in zip(results, arrays(case, "out"), strict=True):
            assert result.tobytes() == expected[own].tobytes(), (name, result, expected[own])
        for result, gloos in zip(results, on_gloo.get(name, [])):
            assert_like_gloo(name, result, gloos, arrays(case, "in"))
    print(f"{len(cases)} cases, of which {len(on_gloo)} ran on Gloo")


def assert_like_gloo(name, result, gloos, inputs):
    """Gloo adds and multiplies floats in another order, so those may differ by rounding. All else must be equal."""
    text = (ROOT / f"tests/conformance/cases/{name}.hlo").read_text()
    if not jnp.issubdtype(result.dtype, np.inexact) or not re.search(r" (add|multiply)\(", text):
        assert_array_equal(result, gloos, name, strict=True)
        return
    rounding = 8 * float(jnp.finfo(result.dtype).eps)
    largest = max(float(abs(it).max(initial=0)) for it in inputs)
    assert_allclose(result.astype(complex), gloos.astype(complex), rounding, rounding * largest, err_msg=name)


def with_persistent_cache():
    """Runs one program on two orders of devices, and prints how many of those JAX took from its cache."""
    hits = []
    jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("/cache_hits")))
    initialize()
    x = numbers(2, 3)
    for devices in jax.devices(), jax.devices()[::-1]:
        mesh = line(devices)
        placed = place(mesh, x)
        compiled = on_each(mesh, lambda x: lax.all_gather(x, "x")).lower(placed).compile()
        assert ("crossrep_collective" in compiled.as_text()) == ("CROSSREP_REPLACE_GLOO" in os.environ)
        assert_shards(compiled(placed), np.stack([x, x]))
    assert ("crossrep" in sys.modules) == ("CROSSREP_REPLACE_GLOO" in os.environ)
    print(f"{sum(hits)} hits")


def calls_from_threads():
    """Threads take turns at dispatching, in one order on all processes, and wait for their results side by side."""
    start()
    mesh = line()
    jitted, turn, numbering = summing(mesh), threading.Lock(), iter(range(200))

    def one_call(_):
        with turn:
            x = np.full((mesh.size, 5000), next(numbering), np.float32)
            result = jitted(place(mesh, x))
        assert_shards(result, x * mesh.size)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(one_call, range(200)))


def late_call():
    initialize()
    import crossrep

    mesh, x = line(), numbers(2, 3)
    jitted, placed = summing(mesh), place(mesh, x)
    jitted(placed).block_until_ready()
    held = on_each(mesh, lambda x: lax.pmax(x, "x")).lower(placed).compile()
    with pytest.raises(crossrep.Error, match="was compiled before use_collectives"):
        use_collectives()
    del held
    use_collectives()
    use_collectives()
    assert_shards(run(jitted, placed), np.stack([x.sum(0)] * 2))


def warmed_up_sum():
    """Returns a function that makes a sum and waits for it, which all processes have called once."""
    start()
    mesh = line()
    jitted, placed = summing(mesh), place(mesh, numbers(mesh.size, 3))

    def total():
        return np.asarray(jitted(placed).addressable_data(0))

    total()
    store().wait_at_barrier("warm", 180_000)
    return total


def print_failure(function):
    with pytest.raises(FAILURE) as raised:
        function()
    print(f"failed: {raised.value}\n", end="")
    hold()


def sum_without_process_1():
    total = warmed_up_sum()
    print("ready")
    if PROCESS == 1:
        hold()
    else:
        print_failure(total)


def sum_with_timeout():
    total = warmed_up_sum()
    use_collectives(timeout=0.2)
    if PROCESS == 1:
        hold()
    else:
        print_failure(total)


def interrupted_sum():
    total = warmed_up_sum()
    if PROCESS == 1:
        hold()
        with pytest.raises(FAILURE, match="KeyboardInterrupt.*JAX process 0"):
            total()
        return
    has_ended = threading.Event()

    def press_ctrl_c():
        # Nothing tells when the collective has begun to wait, and one that has not misses the signal. So this repeats it.
        while not has_ended.wait(0.5):
            stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident])
            if any(frame.f_code is total.__code__ for frame, _ in stack):
                signal.raise_signal(signal.SIGINT)

    presser = threading.Thread(target=press_ctrl_c, daemon=True)
    presser.start()
    try:
        total()
    finally:
        has_ended.set()
        presser.join()


def exit_of_process_1():
    start()
    mesh = line()
    if PROCESS == 0:
        with pytest.raises(FAILURE, match="JAX process 1"):
            summing(mesh)(place(mesh, numbers(2, 3))).block_until_ready()


def different_programs():
    start()
    mesh = line()

    def first(x):
        return lax.psum(x, "x")

    def second(x):
        return lax.psum(x, "x")

    with pytest.raises(FAILURE, match=r"(?s)(?=.*jit_first\(f32)(?=.*jit_second\(f32)"):
        on_each(mesh, [first, second][PROCESS])(place(mesh, numbers(2, 3))).block_until_ready()


def ragged_slice_out_of_range():
    start()
    mesh = line()
    operands, _ = ragged_case(2)
    operands[4][0, 1] = 100
    ragged = on_each(mesh, partial(lax.ragged_all_to_all, axis_name="x"))
    with pytest.raises(FAILURE, match="at row 100, but its output has 7 rows"):
        ragged(*(place(mesh, it) for it in operands)).block_until_ready()
        summing(mesh)(place(mesh, numbers(2, 3))).block_until_ready()


def exception_in_process_1():
    total = warmed_up_sum()
    if PROCESS == 1:
        raise KeyError("no such data set")
    with pytest.raises(FAILURE, match="no such data set.*JAX process 1"):
        total()


def exit_with_program_in_flight():
    """Process 1 drops a result and exits, while its program still waits for process 0 in the first of three sums."""
    start()
    mesh = line()
    x = numbers(mesh.size, 64, 64)
    jitted = on_each(mesh, lambda x: lax.fori_loop(0, 3, lambda _, it: lax.psum(it @ it, "x") % 2, x))
    placed = place(mesh, x)
    jitted(placed).block_until_ready()
    if PROCESS == 0:
        hold()
        for _ in range(3):
            x = np.stack([(x @ x).sum(0) % 2] * mesh.size)
        assert_shards(jitted(placed), x)
    else:
        jitted(placed)
    print("dispatched")


def only_process_0_asks():
    initialize()
    jax.devices()
    if PROCESS == 0:
        with pytest.raises(
            TimeoutError, match="JAX process 1 did not start crossrep's collectives within 0.2 s"
        ):
            use_collectives(timeout=0.2)


def without_a_hook():
    initialize()
    del sys.modules["jaxlib._xla"].register_xla_transform
    known = "has no jaxlib._xla.register_xla_transform.* known to work with JAX 0.10.2 and 0.12.2"
    with pytest.raises(RuntimeError, match=known):
        use_collectives()
    with pytest.raises(RuntimeError, match=known):
        jax.devices()


def without_a_job():
    jax.config.update("jax_num_cpu_devices", 2)
    text = summing(line()).lower(place(line(), numbers(2, 3))).compile().as_text()
    assert XLA_COLLECTIVE.search(text) and "crossrep_collective" not in text


def example():
    sys.argv[1:] = os.environ["COORDINATOR"], "2", str(PROCESS)
    runpy.run_path(str(ROOT / "examples/jax/multi_process.py"))
