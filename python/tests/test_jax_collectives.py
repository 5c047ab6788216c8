"""Multi-process JAX on crossrep's collectives. `jax_job.py` has what the processes run."""

import contextlib
import signal
import socket

import jax_job
import pytest
from harness import all_succeed, calling, output_of, started


@contextlib.contextmanager
def job(function, devices, **settings):
    """`devices` has the number of devices in each process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        common = {"COORDINATOR": f"127.0.0.1:{free.getsockname()[1]}", "DEVICES": devices} | settings
    # A busy machine must not look like a frozen process.
    common["CROSSREP_HEARTBEAT_TIMEOUT"] = "5m"
    with started(function, [common | {"PROCESS": number} for number in range(len(devices))]) as processes:
        try:
            yield processes
        finally:
            # JAX takes SIGTERM for a notice of preemption, and goes on.
            for process in processes:
                process.child.kill()


def succeed_quietly(function, devices, **settings):
    outputs = all_succeed(job(function, devices, **settings))
    for output in outputs:
        assert "Warning" not in output and "Traceback" not in output, output
    return outputs


@pytest.mark.oldest
@pytest.mark.parametrize("devices", [[1, 1], [2, 2]], ids=str)
def test_every_op_type_and_kind_of_control_flow(devices):
    succeed_quietly(jax_job.every_op, devices)


def test_sub_meshes_and_sub_groups_over_tcp():
    succeed_quietly(jax_job.sub_meshes, [2, 1, 2], CROSSREP_TRANSPORT="tcp")


def test_conformance_cases_give_their_bits_and_match_gloo():
    for output in succeed_quietly(jax_job.conformance, [4, 4]):
        assert "189 cases, of which 142 ran on Gloo" in output


@pytest.mark.oldest
def test_the_variable_and_the_persistent_cache(tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": tmp_path, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
    # Gloo's program is cached first, and must not serve crossrep. Nor may one order of devices serve the other.
    succeed_quietly(jax_job.with_persistent_cache, [1, 1], **cache)
    assert any(tmp_path.iterdir())
    for hits in "0 hits", "2 hits":
        assert (
            hits
            in succeed_quietly(jax_job.with_persistent_cache, [1, 1], CROSSREP_REPLACE_GLOO=1, **cache)[0]
        )


def test_threads_share_a_job():
    succeed_quietly(jax_job.calls_from_threads, [1, 2])


def test_a_late_call_leaves_nothing_on_gloo():
    succeed_quietly(jax_job.late_call, [1, 1])


@pytest.mark.parametrize("devices", [[1, 1], [2, 2]], ids=str)
def test_a_killed_process_is_named(devices):
    with job(jax_job.sum_without_process_1, devices) as (survivor, victim):
        survivor.expect("ready")
        victim.expect("ready")
        victim.child.kill()
        message = survivor.expect("failed: (.*)\n")[1]
        assert "of JAX process 1" in message and "JAX process 0" not in message


def test_a_late_process_is_named():
    with job(jax_job.sum_with_timeout, [1, 1]) as (waiting, _):
        message = waiting.expect("failed: (.*)\n")[1]
        assert "timed out after 200ms" in message and "of JAX process 1" in message


@pytest.mark.parametrize("devices", [[1, 1], [2, 2]], ids=str)
def test_ctrl_c_ends_a_blocked_collective(devices):
    with job(jax_job.interrupted_sum, devices) as (interrupted, peer):
        interrupted.expect("(?m)^KeyboardInterrupt")
        peer.go_on()
        peer.finish()
        interrupted.finish(-signal.SIGINT)


def test_a_process_that_has_exited_is_named():
    succeed_quietly(jax_job.exit_of_process_1, [1, 1])


def test_different_programs_are_named():
    succeed_quietly(jax_job.different_programs, [1, 1])


def test_a_ragged_slice_out_of_range_fails_on_all_processes():
    succeed_quietly(jax_job.ragged_slice_out_of_range, [1, 1])


def test_a_fatal_exception_reaches_the_peers():
    with job(jax_job.exception_in_process_1, [1, 1]) as (peer, failing):
        peer.finish()
        failing.finish(1)


@pytest.mark.oldest
@pytest.mark.parametrize("devices", [[1, 1], [2, 2]], ids=str)
def test_an_exit_finishes_a_program_in_flight(devices):
    with job(jax_job.exit_with_program_in_flight, devices) as (late, early):
        early.expect("dispatched")
        late.go_on()
        for process in late, early:
            assert process.finish() == "dispatched\n"


def test_a_process_that_does_not_ask_is_named():
    succeed_quietly(jax_job.only_process_0_asks, [1, 1])


def test_a_missing_hook_fails_with_the_known_versions():
    succeed_quietly(jax_job.without_a_hook, [1], CROSSREP_REPLACE_GLOO=1)


def test_a_script_that_is_not_distributed_is_left_alone():
    output_of(calling(jax_job.without_a_job), CROSSREP_REPLACE_GLOO=1)


def test_the_example_trains():
    for output in succeed_quietly(jax_job.example, [1, 1], CROSSREP_REPLACE_GLOO=1):
        # Gloo would also print its connections.
        assert output == "slope [ 1. -2.  3.]\n"
