"""Host callbacks: those that only report run in the client, and any other is refused."""

import inspect
import threading
import time

import crossrep
import diffrax
import equinox as eqx
import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from jax_harness import GRID, on_grid


@pytest.fixture(scope="module")
def client(server):
    return crossrep.Client(server)


def line_above(count=1):
    return f"test_callbacks.py:{inspect.currentframe().f_back.f_lineno - count}"


@pytest.mark.parametrize("ordered", [False, True])
def test_a_loop_prints_every_line_in_order_before_the_call_returns(client, capsys, ordered):
    def count(x):
        def step(i, x):
            jax.debug.print("step {} has {x}", i, x=x, ordered=ordered)
            return x + 2

        return jax.lax.fori_loop(0, 3000, step, x)

    assert client.compile(count, 0)(1) == 6001
    assert capsys.readouterr().out.splitlines() == [f"step {i} has {1 + 2 * i}" for i in range(3000)]


def test_each_shard_reports_its_own_values_and_a_whole_array_is_reported_once(client):
    seen = []

    def report(x):
        jax.debug.callback(lambda x: seen.append(x.tolist()), x)
        return x

    everywhere = PartitionSpec(("data", "model"))
    x = np.arange(4, dtype=np.int32)
    client.compile(jax.shard_map(report, mesh=GRID, in_specs=everywhere, out_specs=everywhere), x)(x)
    assert sorted(seen) == [[0], [1], [2], [3]]
    seen.clear()
    client.compile(jax.jit(lambda x: report(x.sum()), in_shardings=on_grid("data")), x)(x)
    assert seen == [6]


def test_a_callback_runs_while_its_run_goes_on_and_its_exception_ends_that(client):
    def complain(i):
        if i == 5:
            raise KeyError("enough")

    def for_ever(x):
        return jax.lax.while_loop(
            lambda x: x >= 0, lambda x: (jax.debug.callback(complain, x), (x + 1) % 9)[1], x
        )

    with pytest.raises(KeyError, match="enough"):
        client.compile(for_ever, 0)(0)
    assert client.compile(lambda x: x + 1, 0)(1) == 2


def test_threads_that_share_a_program_each_get_all_their_callbacks(client):
    seen = []
    program = client.compile(
        lambda x: jax.debug.callback(lambda x: seen.append(int(x[0])), x), np.zeros(1 << 18, "i4")
    )
    threads = [threading.Thread(target=program, args=[np.full(1 << 18, i, "i4")]) for i in range(6)]
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, threads))
    assert sorted(seen) == list(range(6))


def test_error_if_raises_its_message_after_what_was_printed(client, capsys):
    def root(x):
        jax.debug.print("checking {}", x)
        messages = ["a little negative", "very negative"]
        return jnp.sqrt(eqx.branched_error_if(x, x < 0, (x < -10).astype(int), messages))

    place = line_above(2)
    program = client.compile(root, 1.0)
    assert program(4.0) == 2
    for x, message in (-1.0, "a little negative"), (-20.0, "very negative"):
        with pytest.raises(crossrep.Error, match=f"(?s){message}.*{place}"):
            program(x)
    assert capsys.readouterr().out.split() == ["checking", "4.0", "checking", "-1.0", "checking", "-20.0"]


def test_a_slow_handler_gets_all_that_came_before_a_failure(client):
    seen = []

    def handle(i):
        # Longer than a run that is stopped from outside would wait.
        time.sleep(1.5 if i == 0 else 0)
        seen.append(int(i))

    def count(x):
        end = jax.lax.fori_loop(0, 5000, lambda i, x: (jax.debug.callback(handle, i), x + 1)[1], x)
        return eqx.error_if(end, end > 0, "the end")

    with pytest.raises(crossrep.Error, match="the end"):
        client.compile(count, 0)(0)
    assert seen == list(range(5000))


def test_a_solve_that_runs_out_of_steps_raises(client):
    def solve(end):
        term = diffrax.ODETerm(lambda t, y, _: -y)
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0, end, 0.1, 1.0, max_steps=8).ys

    with pytest.raises(crossrep.Error, match="maximum number of solver steps"):
        client.compile(solve, 1.0)(5.0)


@pytest.mark.parametrize("call", [jax.pure_callback, jax.experimental.io_callback])
def test_a_callback_with_results_is_refused_by_its_file_and_line(client, call):
    with pytest.raises(crossrep.InvalidArgumentError, match="cannot give results") as refusal:
        client.compile(lambda x: call(np.sin, x, x), np.float32(1))
    assert line_above() in str(refusal.value)
