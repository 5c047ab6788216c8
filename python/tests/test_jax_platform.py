"""`JAX_PLATFORMS=crossrep`, in scripts that do not import crossrep, on pools of worker processes."""

import re
import signal
import sys
from pathlib import Path

import pytest
from harness import CROSSREP, ROOT, Process, calling, hold, output_of, wait_for
from pool_harness import Pool

HERE = Path(__file__).parent


class JaxPool(Pool):
    def settings(self, **more):
        return {"JAX_PLATFORMS": "crossrep", "CROSSREP_SERVER": self.url} | more


@pytest.fixture(scope="module")
def pool():
    with JaxPool(2, slots=2) as pool:
        yield pool


def run_cases(pool, selection):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "jax_platform_cases.py"]
    with Process([*command, "-k", selection], **pool.settings(CROSSREP_JAX_DEVICES=4)) as process:
        assert process.child.wait(1200) == 0
        return process.output


@pytest.mark.oldest
def test_all_that_a_script_does_works(pool):
    run_cases(pool, "not sampled_call")


def test_a_sample_of_calls_matches_the_cpu(pool):
    assert "300 passed" in run_cases(pool, "sampled_call")


@pytest.mark.parametrize(
    "script",
    [
        [ROOT / "examples/jax/fsdp.py", "--steps=16", "--width=32"],
        [HERE / "jax_scripts/sampler.py"],
        [HERE / "jax_scripts/ode_fit.py"],
    ],
    ids=["flax", "numpyro", "diffrax"],
)
def test_a_script_gives_jaxs_own_losses(pool, script):
    assert "import crossrep" not in script[0].read_text()
    ours = output_of([sys.executable, *script], **pool.settings())
    theirs = output_of([sys.executable, *script], JAX_NUM_CPU_DEVICES=2)
    assert "[CrossrepDevice(id=0), CrossrepDevice(id=1)]" in ours
    assert "CpuDevice" in theirs
    ours, theirs = ([float(loss) for loss in re.findall(r"loss (\S+)", output)] for output in (ours, theirs))
    assert len(theirs) >= 4
    assert ours == pytest.approx(theirs, rel=1e-3)


def uses_jax():
    import jax

    print(jax.numpy.ones(3).sum().device.platform, jax.device_count(), "crossrep" in sys.modules)


@pytest.mark.oldest
def test_only_those_who_ask_get_the_plugin():
    assert output_of(calling(uses_jax)) == "cpu 1 False\n"
    assert output_of(calling(uses_jax), JAX_PLATFORMS="crossrep") == "crossrep 1 True\n"


def uses_a_jax_without_a_hook():
    from jax._src import compiler

    del compiler.backend_compile_and_load
    uses_jax()


def test_a_start_that_cannot_work_says_why(pool):
    for function, settings, cause in [
        (
            uses_a_jax_without_a_hook,
            {},
            "has no jax._src.compiler.backend_compile_and_load.*work with JAX 0.10.2 and",
        ),
        (
            uses_jax,
            {"CROSSREP_JAX_DEVICES": "four"},
            "CROSSREP_JAX_DEVICES is 'four', but must be a whole number",
        ),
        (
            uses_jax,
            {"CROSSREP_JAX_DEVICES": 17},
            "cannot lease 17 devices: the pool of 2 workers has 4 slots",
        ),
    ]:
        with Process(calling(function), **pool.settings(**settings)) as process:
            assert re.search(cause, process.finish(1))


def counts():
    """Adds a sharded constant to a sharded state until it is told to stop, and checks the sum."""
    import select

    import jax
    import numpy as np

    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("i",)), jax.P("i"))
    constant = jax.device_put(np.arange(jax.device_count() << 17, dtype=np.int32) % 7, rows)
    step = jax.jit(lambda state, constant: state + constant + (constant.max() - 6), donate_argnums=0)
    state, count = constant * 0, 0
    while not select.select([sys.stdin], [], [], 0)[0]:
        for _ in range(5):
            state, count = step(state, constant), count + 1
        print("steps", int(state[1]))
    np.testing.assert_array_equal(state, count * np.asarray(constant))


def await_progress(script):
    def steps():
        assert script.child.poll() is None, script.output
        return script.output.count("steps")

    before = steps()
    wait_for(lambda: steps() >= before + 4)


def test_a_script_outlives_its_coordinator_and_a_drained_worker():
    with JaxPool(2) as pool, Process(calling(counts), **pool.settings()) as script:
        await_progress(script)
        assert all(pool.buffer_bytes().values())
        pool.restart_coordinator()
        await_progress(script)
        output_of([CROSSREP, "drain", "w0", f"--server={pool.url}"])
        await_progress(script)
        script.go_on()
        script.finish()
        assert pool.buffer_bytes() == {"w1": 0}


def test_a_killed_worker_costs_nothing_with_two_copies_and_is_named_with_one():
    with (
        JaxPool(3, slots=2, heartbeat_timeout="5s") as pool,
        Process(calling(counts), **pool.settings(CROSSREP_COPIES=2)) as careful,
        Process(calling(counts), **pool.settings()) as careless,
    ):
        await_progress(careful)
        await_progress(careless)
        pool.workers[1].child.kill()
        assert re.search(r'JaxRuntimeError: .*crossrep: .*"w1"', careless.finish(1))
        await_progress(careful)
        careful.go_on()
        careful.finish()


def test_a_killed_script_frees_what_it_held_and_a_stopped_one_does_not():
    with (
        JaxPool(1, heartbeat_timeout="3s") as pool,
        Process(calling(counts), **pool.settings()) as stopped,
        Process(calling(holds_64_mebibytes), **pool.settings()) as killed,
    ):
        await_progress(stopped)
        killed.expect("holding")
        assert pool.buffer_bytes()["w0"] >= 64 << 20
        stopped.child.send_signal(signal.SIGSTOP)
        killed.child.kill()
        try:
            wait_for(lambda: pool.buffer_bytes()["w0"] < 64 << 20)
        finally:
            stopped.child.send_signal(signal.SIGCONT)
        stopped.go_on()
        stopped.finish()


def holds_64_mebibytes():
    import jax.numpy as jnp

    array = jnp.zeros(16 << 20).block_until_ready()
    print("holding", array.nbytes)
    hold()


def waits_for_ever():
    import jax
    import numpy as np

    endless = jax.jit(lambda x: jax.lax.while_loop(lambda x: x[0] >= 0, abs, x))(np.ones(64))
    print("dispatched", endless.is_ready())

    def launch_more():
        x = endless
        while True:
            x = -x

    for number, wait in enumerate([endless.block_until_ready, lambda: np.asarray(endless), launch_more]):
        try:
            print("waiting", number)
            wait()
        except KeyboardInterrupt:
            print("interrupted", number)


def is_asleep(process):
    return Path(f"/proc/{process.child.pid}/stat").read_text().rpartition(") ")[2].startswith("S")


@pytest.mark.oldest
def test_dispatch_does_not_wait_and_ctrl_c_ends_every_wait(pool):
    with Process(calling(waits_for_ever), **pool.settings()) as script:
        script.expect("dispatched False")
        for number in range(3):
            script.expect(f"waiting {number}")
            wait_for(lambda: is_asleep(script))
            script.child.send_signal(signal.SIGINT)
            script.expect(f"interrupted {number}")
        script.finish()
    wait_for(lambda: not any(int(worker["slots_used"]) for worker in pool.status()["workers"]))
