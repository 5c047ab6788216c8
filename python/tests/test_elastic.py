"""The elastic loop on NumPy's arrays."""

import collections
import contextlib
import itertools
import os
import random
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import crossrep
import numpy as np
import pytest
from crossrep._elastic import snapshot
from elastic_harness import (
    FORKING,
    Members,
    address_of,
    coordinator,
    fresh_name,
    in_own_process,
    is_waiting,
)
from harness import Process, wait_for


def counts(tell, server, name, settings, steps=None):
    """Its total grows by one in each step, through a mean."""
    job = crossrep.Elastic(name, {"total": np.zeros(3)}, server=server, **settings)
    for step in job.steps(steps):
        one = job.average(np.ones(3))
        if job.commit():
            job.state["total"] += one
            tell("step", step, job.world_size)
        else:
            tell("repeated", step)
        time.sleep(0.002)
    tell("done", job.step, job.state["total"].tolist())


def is_slow_between_steps(tell, server, name):
    job = crossrep.Elastic(name, {}, server=server, min_size=2, timeout=2)
    for step in job.steps(2):
        tell("commit", job.commit(), job.group.epoch.number)
        if (step, job.rank) == (0, 0):
            time.sleep(4)


@in_own_process
def test_waiting_for_a_member_that_is_busy_between_steps_is_no_lateness(server):
    with Members() as members:
        name = fresh_name()
        members.start_several(2, is_slow_between_steps, server, name)
        members.finish()
        assert members.news("commit") == [(True, 0)] * 4


def hangs_between_steps(tell, server, name, folder):
    """Rank 0 hangs once it is not alone."""
    job = crossrep.Elastic(name, {}, server=server, timeout=10, busy_timeout=11, checkpoint=folder)
    for _ in job.steps():
        job.commit()
        tell("size", job.world_size)
        if (job.rank, job.world_size) == (0, 2):
            tell("hangs")
            signal.pause()
        time.sleep(0.002)


@in_own_process
def test_a_member_that_hangs_between_steps_is_left_out_in_the_end_and_holds_up_no_replacement(
    server, tmp_path
):
    with Members() as members:
        settings = server, fresh_name(), tmp_path
        both = members.start_several(2, hangs_between_steps, *settings)
        members.until(lambda: (2,) in members.news("size") and members.news("size")[-3:] == [(1,)] * 3)
        next(it for it in both if not members.news("hangs", it)).kill()
        assert members.expect("size", members.start(hangs_between_steps, *settings)) == (1,)


@in_own_process
def test_a_member_that_gets_sigterm_costs_the_others_no_step_and_skips_what_follows_the_loop(server):
    with Members() as members:
        settings = server, fresh_name(), {"min_size": 2}
        stayer, _, leaver = (members.start(counts, *settings) for _ in range(3))
        members.expect("step", leaver)
        members.until(lambda: members.news("step", stayer)[-1:] and members.news("step", stayer)[-1][1] == 3)
        leaver.terminate()
        members.until(lambda: members.news("step", stayer)[-1][1] == 2 and leaver.exitcode is not None)
        assert (leaver.exitcode, members.news("repeated"), members.news("done")) == (0, [], [])


@in_own_process
def test_a_job_whose_members_are_all_lost_resumes_from_its_checkpoint_or_raises(server, tmp_path):
    for ending, has_folder in itertools.product([signal.SIGKILL, signal.SIGTERM], [False, True]):
        name = fresh_name()
        every = 0 if ending == signal.SIGKILL else 300
        settings = {"checkpoint": Path(tmp_path, name), "checkpoint_every": every} if has_folder else {}
        with Members() as members:
            first = members.start(counts, server, name, settings)
            members.until(lambda: len(members.news("step")) > 20)
            os.kill(first.pid, ending)
            members.finish()
            reached = members.news("step")[-1][0] + 1
            second = members.start(counts, server, name, settings, reached + 5)
            members.finish()
            if not has_folder:
                assert members.expect("raised", second)[0] == "StateLostError"
                members.start(counts, server, name, {"start_over": True}, 2)
                assert members.expect("done") == (2, [2.0] * 3)
                continue
            resumed = members.news("step", second)[0][0]
            assert resumed == reached if ending == signal.SIGTERM else abs(resumed - reached) <= 1
            assert members.news("done") == [(reached + 5, [reached + 5.0] * 3)]


@in_own_process
def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_never_to_a_new_start(server, tmp_path):
    def run(steps):
        members.start(counts, server, fresh_name(), {"checkpoint": tmp_path, "checkpoint_every": 0}, steps)
        members.finish()

    with Members() as members:
        run(5)
        earlier, latest = sorted(Path(tmp_path).iterdir())
        state = {"total": None}
        assert crossrep.Elastic.load_checkpoint(tmp_path, state) == 5 == state["total"][0]
        latest.write_bytes(latest.read_bytes().replace(np.float64(5).tobytes(), np.float64(7).tobytes()))
        run(5)
        assert [step for step, _ in members.news("step")] == [0, 1, 2, 3, 4, 4]
        for path in earlier, latest:
            path.write_bytes(path.read_bytes()[:100])
        run(5)
        assert members.expect("raised")[0] == "StateLostError"


def runs_until(tell, server, name, stop):
    job = crossrep.Elastic(name, {}, server=server, max_size=1)
    for _ in job.steps(until=stop.is_set):
        job.commit()
        tell("step")
        time.sleep(0.01)
    tell("done")


@in_own_process
def test_a_spare_exits_when_the_job_finishes_and_the_name_then_serves_a_new_job(server):
    with Members() as members:
        name, stop = fresh_name(), FORKING.Event()
        members.expect("step", members.start(runs_until, server, name, stop))
        spare = members.start(runs_until, server, name, stop)
        wait_for(lambda: is_waiting(server, name))
        stop.set()
        members.finish()
        assert (spare.exitcode, members.news("done", spare), len(members.news("done"))) == (0, [], 1)
        assert members.expect("done", members.start(counts, server, name, {}, 3)) == (3, [3.0] * 3)


@in_own_process
def test_one_of_two_goes_on_when_the_other_freezes_and_that_comes_back_when_it_wakes():
    with coordinator() as server, Members() as members:
        settings = address_of(server), "job", {}
        one, other = (members.start(counts, *settings) for _ in range(2))

        def await_size(size):
            seen = len(members.news("step", one))
            members.until(lambda: any(it == size for _, it in members.news("step", one)[seen:]))

        await_size(2)
        os.kill(other.pid, signal.SIGSTOP)
        await_size(1)
        os.kill(other.pid, signal.SIGCONT)
        await_size(2)


class Ledger:
    """A job whose state shows every step that was applied, with its members' batches."""

    def __init__(self, server, name, **settings):
        state = {
            "history": [],
            "seen": np.zeros(40, int),
            "ballast": np.zeros(100_000),
            "has_one_left": False,
        }
        self.job = crossrep.Elastic(name, state, server=server, **settings)
        self.sampler = self.job.sampler(40, 3)

    def take_step(self, step):
        job, drawn = self.job, np.zeros(40)
        np.add.at(drawn, next(self.sampler), 1)
        total = np.rint(job.average(drawn) * job.world_size).astype(int)
        if not job.commit():
            return False
        job.state["history"].append((step, job.world_size))
        job.state["seen"] += total
        job.state["ballast"] += step
        return True

    def check(self):
        """Returns a digest, once it has seen that no step and no example was lost or doubled."""
        state, count = self.job.state, self.job.step
        assert [step for step, _ in state["history"]] == list(range(count))
        assert set(state["ballast"]) == {sum(range(count))}
        assert state["seen"].sum() == self.sampler.position == 3 * sum(size for _, size in state["history"])
        assert set(state["seen"]) <= {self.sampler.epoch, self.sampler.epoch + 1}
        return snapshot.take(count, {"state": state}).digest()


def cut_a_link(group):
    """Breaks the group with all members alive. An abort stands in for the cut, and is raised here as the peers raise it."""
    crossrep._errors._CLASSES["Cancelled"] = crossrep.PeerLostError
    group._native.abort("a fault")


def fail_at(number, fault, job, tell):
    """Has the fault strike at the `number`th distinct point: just before or after a call into the native module."""
    points = set()

    def watch(frame, event, function):
        owner = getattr(function, "__self__", None)
        if event not in ("c_call", "c_return") or type(owner).__name__ not in ("Rank", "Task"):
            return
        frames = [it for it, _ in traceback.walk_stack(frame) if "_elastic/" in it.f_code.co_filename]
        lines = tuple((it.f_code.co_name, it.f_lineno) for it in frames)
        if lines and function.__name__ not in ("epoch", "result_shape", "report_job"):
            points.add((lines, function.__name__, event, job.step > 0))
        if len(points) > number:
            sys.setprofile(None)
            tell("fault", lines[0][0])
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            elif job._membership.group:
                cut_a_link(job._membership.group)

    sys.setprofile(watch)


def lives_through_a_join_and_a_leave(tell, server, name, point, fault):
    ledger = Ledger(server, name, min_size=2, max_size=3)
    job = ledger.job
    if fault:
        fail_at(point, fault, job, tell)

    def is_over():
        return job.state["has_one_left"] and [size for _, size in job.state["history"][-2:]] == [2, 2]

    for step in job.steps(until=is_over):
        if ledger.take_step(step):
            tell("step", step, job.world_size, job.rank)
            if job.world_size == 3:
                job.state["has_one_left"] = True
                if job.rank == 1:
                    job.leave()
        time.sleep(0.002)
    tell("done", ledger.check(), job.state["history"])


def strike(server, role, point, fault):
    """Two members found a job, a third joins it, and one leaves. Returns the function in which the fault struck, if it did."""
    name = fresh_name()
    with Members() as members:

        def start(own_role):
            members.start(lives_through_a_join_and_a_leave, server, name, point, own_role == role and fault)

        def needs_member():
            """The third comes after the first step. One that is killed is replaced, unless the job may be over."""
            living = sum(process.exitcode in (None, 0) for process in members.processes)
            return living < (3 if members.news("step") else 2)

        start("founder")
        start("other")
        while members.until(lambda: members.news("done") or members.news("raised") or needs_member()) is True:
            start("newcomer" if len(members.processes) == 2 else "other")
        assert not members.news("raised"), (role, point, members.news("raised")[0][2])
        _, history = members.news("done")[0]
        last = [it[0] for it in members.told if it[1:3] == ("step", len(history) - 1)]
        members.until(lambda: all(members.news("done", it) or it.exitcode for it in last))
        assert len({digest for digest, _ in members.news("done")}) == 1, (role, point)
        # What any member applied, living or dead, is what the job has.
        assert {(step, size) for step, size, _ in members.news("step")} <= set(history), (role, point)
        return next((place for (place,) in members.news("fault")), None)


@pytest.mark.parametrize("fault", ["kill", "cut"])
@in_own_process
def test_a_fault_at_any_point_of_the_protocol_loses_no_step_and_doubles_none(server, fault):
    def sweep(tell, role, first):
        for point in itertools.count(first, 4):
            place = strike(server, role, point, fault)
            if place is None:
                return
            tell("struck", place)

    with Members() as sweepers:
        for role, first in itertools.product(["founder", "newcomer"], range(4)):
            sweepers.start(sweep, role, first)
        while any(process.is_alive() for process in sweepers.processes):
            sweepers.listen(0.1)
        sweepers.finish()
        assert not sweepers.news("raised"), sweepers.news("raised")[0][2]
        places = collections.Counter(place for (place,) in sweepers.news("struck"))
        assert {"share", "_send", "_receive", "_settle", "reform", "exchange", "_mean", "_attempt"} <= set(
            places
        )
        print(places)


def is_cut_off_at_random(tell, server, name, seed):
    ledger, chance = Ledger(server, name, min_size=3), random.Random(seed)
    job, reform = ledger.job, ledger.job._membership.reform

    def counted_reform(failure=None):
        has_passed = reform(failure)
        late_passes.append(has_passed)
        return has_passed

    def cut_soon(group):
        threading.Timer(chance.uniform(0, 0.002), cut_a_link, [group]).start()

    late_passes, job._membership.reform, job.state["late passes"], struck = [], counted_reform, 0.0, None
    for step in job.steps(until=lambda: job.state["late passes"] > 1):
        passes = job.average(float(sum(late_passes)))
        if ledger.take_step(step):
            job.state["late passes"] = float(passes)
            if job.rank == 0 and struck is not job.group:
                cut_soon(struck := job.group)
    tell("done", ledger.check())


@in_own_process
def test_a_vote_that_passed_on_some_members_and_failed_on_others_counts_on_all(server):
    with Members() as members:
        name = fresh_name()
        for seed in range(3):
            members.start(is_cut_off_at_random, server, name, seed)
        members.finish()
        assert len(members.news("done")) == 3 and len(set(members.news("done"))) == 1, members.told


Pair = collections.namedtuple("Pair", "left right")


def test_every_kind_of_state_comes_back_as_it_was_and_arrays_stay_the_same_objects():
    import ml_dtypes

    def state(seed):
        numbers = np.random.default_rng(seed)
        return {
            "arrays": [numbers.random((3, 4)).T, np.float32(seed), np.zeros((0, 2)), np.array([seed], ">i2")],
            "narrow": numbers.random(3).astype(ml_dtypes.bfloat16),
            "plain": {seed: (None, True, 2**70 + seed, float("inf"), "é", bytes([seed]), {seed}), (1, 2): []},
            "counts": collections.Counter({seed: 2}),
            "pair": Pair(numbers.random(2), seed),
            "generators": [numbers, random.Random(seed)],
        }

    sent, own = state(1), state(2)
    held = own["arrays"][0]
    taken = snapshot.take(7, {"state": sent})
    assert snapshot.restore(taken.copy(), {"state": own}) == 7
    assert (
        snapshot.take(7, {"state": own}).digest()
        == taken.digest()
        != snapshot.take(7, {"state": state(2)}).digest()
    )
    assert own["arrays"][0] is held and own["plain"] == sent["plain"] and type(own["pair"]) is Pair
    assert [it.random() for it in own["generators"]] == [it.random() for it in sent["generators"]]


def test_what_would_need_pickling_is_refused_before_the_member_joins():
    job = crossrep.Elastic("job", {"extra": {"call": print}}, server="http://127.0.0.1:1")
    with pytest.raises(
        crossrep.InvalidArgumentError, match=r"state\['extra'\]\['call'\] is a builtin_function"
    ):
        next(job.steps(1))


def test_a_step_without_a_commit_raises(server):
    with pytest.raises(crossrep.InvalidArgumentError, match="step 0 ended without a call to commit"):
        list(crossrep.Elastic(fresh_name(), {}, server=server).steps(1))


def test_arrays_are_one_or_two_as_in_the_job_whatever_the_newcomer_had():
    def taken(job_state, own):
        snapshot.restore(snapshot.take(0, {"state": job_state}).copy(), {"state": own})
        return own

    one, other = np.ones(2), np.zeros(2)
    own = taken({"now": one, "best": one * 2}, {"now": other, "best": other})
    assert own["now"] is other and (own["now"][0], own["best"][0]) == (1, 2)
    own = taken({"now": one, "best": one}, {"now": np.zeros(2), "best": np.zeros(2)})
    assert own["now"] is own["best"]


def ends_by(ending, server, name, folder=None):
    job = crossrep.Elastic(name, {}, server=server, checkpoint=folder)
    for step in job.steps(3):
        job.commit()
        if (step, ending) == (1, "exit"):
            sys.exit(1)
        if (step, ending) == (1, "break"):
            break
    if ending == "raise":
        raise OSError("it cannot save its results")
    return job


@pytest.mark.oldest
def test_only_a_job_that_has_ended_well_frees_its_name(server, tmp_path):
    for ending in ["break", "exit", "raise"]:
        name = fresh_name()
        code = f"import test_elastic; test_elastic.ends_by{ending, server, name}"
        with Process([sys.executable, "-c", code]) as script:
            assert script.child.wait() == (ending != "break")
        with contextlib.nullcontext() if ending == "break" else pytest.raises(crossrep.StateLostError):
            ends_by("break", server, name).close()
    # The first of these is still open when the second begins.
    name = fresh_name()
    jobs = [ends_by("break", server, name, folder) for folder in [None, tmp_path]]
    jobs[1].close()
    assert [job.step for job in jobs] == [2, 2] and crossrep.Elastic.load_checkpoint(tmp_path, {}) == 2


def has_another_state(tell, server, name):
    next(crossrep.Elastic(name, {"other": 1}, server=server).steps())


@in_own_process
def test_a_newcomer_with_another_state_is_told_and_the_job_goes_on(server):
    with Members() as members:
        name = fresh_name()
        members.expect("step", members.start(counts, server, name, {}))
        stranger = members.start(has_another_state, server, name)
        assert "has ['other'], but the job's has ['total']" in members.expect("raised", stranger)[1]
        seen = len(members.news("step"))
        members.until(lambda: len(members.news("step")) > seen + 10)


def takes_local_steps(tell, server, name, wire, is_doomed):
    job = crossrep.Elastic(
        name, {"weights": {"w": np.zeros(4, "f")}, "inner steps": 0}, server=server, min_size=2
    )
    weights = job.state["weights"]["w"]
    job.diloco("weights", wire=wire)
    for step in job.steps(3):
        tell("begun")
        for _ in range(4):
            weights += 0.5 + job.rank
            job.state["inner steps"] += 1
        if is_doomed and step == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        job.commit()
    tell("done", weights.tolist(), job.state["inner steps"])


@pytest.mark.parametrize("wire", [None, "bf16"])
@in_own_process
def test_a_round_of_local_steps_is_merged_by_nesterov_s_rule_or_undone(server, wire):
    with Members() as members:
        name = fresh_name()
        for is_doomed in False, True:
            members.start(takes_local_steps, server, name, wire, is_doomed)
        members.until(lambda: members.processes[1].exitcode)
        members.start(takes_local_steps, server, name, wire, False)
        members.finish()
    weight = momentum = 0
    for _ in range(3):
        momentum = 0.9 * momentum - 4
        weight -= 0.7 * (0.9 * momentum - 4)
    one, other = members.news("done")
    assert one == other == (pytest.approx([weight] * 4), 12)


def trains_with_optax(tell, server, name, seed):
    import jax
    import optax

    weights, optimizer = {"w": jax.random.normal(jax.random.key(seed), [5], "bfloat16")}, optax.adam(0.1)
    state = {
        "weights": weights,
        "optimizer": optimizer.init(weights),
        "key": jax.random.key(seed),
        "together": 0,
    }
    job = crossrep.Elastic(name, state, server=server)
    for _ in job.steps(until=lambda: state["together"] == 3):
        key, own = jax.random.split(state["key"])
        noise = jax.random.normal(jax.random.fold_in(own, job.rank), [5])
        gradient = job.average(
            jax.grad(lambda it, noise=noise: ((it["w"] - noise) ** 2).sum())(state["weights"])
        )
        if job.commit():
            updates, state["optimizer"] = optimizer.update(gradient, state["optimizer"])
            state["weights"], state["key"] = optax.apply_updates(state["weights"], updates), key
            state["together"] += job.world_size == 2
            tell("step")
    assert isinstance(state["weights"]["w"], jax.Array) and state["optimizer"][0].count == job.step
    tell("done", snapshot.take(job.step, {"state": state}).digest())


@in_own_process
def test_the_same_loop_serves_jax_and_optax(server):
    with Members() as members:
        name = fresh_name()
        members.expect("step", members.start(trains_with_optax, server, name, 0))
        members.start(trains_with_optax, server, name, 1)
        members.finish()
        one, other = members.news("done")
        assert one == other
