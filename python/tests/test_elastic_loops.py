"""Elastic scripts that have several loops, or leave one and enter it again."""

import contextlib
import os
import signal
import time

import crossrep
import numpy as np
import pytest
from elastic_harness import (
    Members,
    fresh_name,
    in_own_process,
)


def outcomes_of_two(member, server):
    """What two members of a new job tell when they are done."""
    with Members() as members:
        name = fresh_name()
        members.start_several(2, member, server, name)
        members.finish()
        return members.news("done")


def has_three_loops(tell, server, name):
    job = crossrep.Elastic(name, {"total": np.zeros(1), "shared": 0}, server=server)
    for amount, is_over in [(1, lambda: job.step == 3), (10, None), (100, lambda: job.state["shared"] == 5)]:
        for step in job.steps(until=is_over):
            added = job.average(np.full(1, float(amount)))
            assert job.commit() and added == amount
            job.state["total"] += added
            job.state["shared"] += job.world_size > 1
            tell("step", amount)
            if step == 5:
                break
            time.sleep(0.002)
    tell("done", job.state["total"][0] - 100 * (job.step - 6))


@in_own_process
def test_a_newcomer_passes_over_the_loops_that_have_ended(server):
    with Members() as members:
        name = fresh_name()
        members.start(has_three_loops, server, name)
        members.until(lambda: (100,) in members.news("step"))
        newcomer = members.start(has_three_loops, server, name)
        members.finish()
        assert members.news("done") == [(33,)] * 2 and members.news("step", newcomer) == [(100,)] * 5


def fails_as_a_loop_ends(tell, server, name):
    """The last call of the first loop fails on rank 1 alone."""
    job = crossrep.Elastic(name, {"total": 0.0}, server=server, min_size=2)
    settle, failures = job._settle, [crossrep.PeerLostError("its link was cut")]

    def settle_or_fail(group, is_done):
        is_settled = settle(group, is_done)
        if is_done() and group.rank == 1 and failures:
            # It ends once rank 0 is in the second loop.
            group.changes()
            group.abort()
            raise failures.pop()
        return is_settled

    job._settle = settle_or_fail
    for count, amount in [(2, 1.0), (4, 10.0)]:
        for _ in job.steps(count):
            added = job.average(amount)
            if job.commit():
                job.state["total"] += float(added)
    tell("done", job.state["total"])


@in_own_process
def test_members_go_on_in_one_loop_though_the_last_ended_only_on_some(server):
    assert outcomes_of_two(fails_as_a_loop_ends, server) == [(22,)] * 2


def test_a_member_cannot_go_back_to_a_loop_that_it_has_ended(server, tmp_path):
    with crossrep.Elastic(fresh_name(), {}, server=server, checkpoint=tmp_path) as job:
        for _ in job.steps(2):
            job.commit()
        # As if it had been left out. Only the checkpoint of the first loop is left then.
        job._membership.leave()
        with pytest.raises(crossrep.StateLostError, match="gone back to a loop"):
            next(job.steps(4))


def lowers_its_rate(tell, server, name, folder, death=None, last_size=1):
    """Its first loop ends by `break`, and its rate then falls. Its second has two steps with `last_size` members."""
    state = {"total": np.zeros(1), "rate": np.full(1, 8.0), "late": 0}
    job = crossrep.Elastic(name, state, server=server, checkpoint=folder, checkpoint_every=0)

    def reach(place):
        tell(place)
        if place == death:
            os.kill(os.getpid(), signal.SIGKILL)

    for step in job.steps(30):
        state["total"] += state["rate"] * job.commit()
        if step == 2:
            break
    state["rate"] /= 2
    reach("between loops")
    for _ in job.steps(until=lambda: state["late"] == 2):
        reach("second loop")
        if job.commit() and job.world_size == last_size:
            state["total"] += state["rate"]
            state["late"] += 1
        time.sleep(0.002)
    tell("done", state["total"][0])


@pytest.mark.parametrize("death", ["between loops", "second loop"])
@in_own_process
def test_a_job_that_resumes_repeats_neither_a_loop_that_it_has_left_nor_a_change_after_it(
    server, tmp_path, death
):
    with Members() as members:
        for place in death, None:
            members.start(lowers_its_rate, server, fresh_name(), tmp_path, place)
            members.finish()
        assert members.news("done") == [(3 * 8 + 2 * 4,)]


@in_own_process
def test_a_newcomer_does_not_repeat_a_change_between_loops(server):
    with Members() as members:
        settings = server, fresh_name(), None, None, 2
        members.start(lowers_its_rate, *settings)
        members.until(lambda: members.news("second loop"))
        members.start(lowers_its_rate, *settings)
        members.finish()
        assert members.news("done") == [(3 * 8 + 2 * 4,)] * 2


def test_a_script_that_is_run_again_takes_steps_only_in_loops_that_it_has_not_left(server, tmp_path):
    for loops, expected in (2, [0, 1, 2, 3]), (2, []), (3, [4, 5]):
        with crossrep.Elastic(fresh_name(), {}, server=server, checkpoint=tmp_path) as job:
            taken = []
            for _ in range(loops):
                for step in job.steps():
                    job.commit()
                    taken.append(step)
                    if step % 2:
                        break
        assert taken == expected


def counts_its_loops_in_the_state(tell, server, folder, dies, closes):
    job = crossrep.Elastic(fresh_name(), {"loops": 0}, server=server, checkpoint=folder, checkpoint_every=0)
    while job.state["loops"] < 4:
        for step in job.steps(job.step + 1):
            if dies and step == 3:
                os.kill(os.getpid(), signal.SIGKILL)
            job.commit()
        job.state["loops"] += 1
    if closes:
        job.close()


@in_own_process
def test_a_member_whose_script_ends_before_the_job_s_loop_fails(server, tmp_path):
    with Members() as members:
        for dies, closes in (True, False), (False, False), (False, True):
            members.start(counts_its_loops_in_the_state, server, tmp_path, dies, closes)
            members.finish()
        assert [it.exitcode for it in members.processes] == [-signal.SIGKILL, 1, 1]
        assert "has ended before the loop" in members.expect("raised")[1]


def leaves_alone_and_dies(tell, server, name, folder, dies):
    job = crossrep.Elastic(name, {}, server=server, min_size=1 + dies, checkpoint=folder)
    faults = [1] if dies else []

    def train():
        for step in job.steps(5):
            if job.rank == 0 and step in faults:
                return faults.clear()
            if dies and step == 3:
                os.kill(os.getpid(), signal.SIGKILL)
            job.commit()
        return True

    while not train():
        pass
    tell("done", job.step)


@in_own_process
def test_a_checkpoint_does_not_count_a_loop_that_rank_0_left_alone(server, tmp_path):
    with Members() as members:
        name = fresh_name()
        for deaths in [True, True], [False]:
            for dies in deaths:
                members.start(leaves_alone_and_dies, server, name, tmp_path, dies)
            members.finish()
        assert members.news("done") == [(5,)]


def leaves_a_loop_alone(tell, server, name):
    """Rank 0 returns from a step once, and then enters the loop again. The job ends soon after a third member has come."""
    job, faults = crossrep.Elastic(name, {"shared": 0}, server=server, min_size=2), [1]

    def train():
        for step in job.steps(until=lambda: job.state["shared"] == 3):
            if job.rank == 0 and step in faults:
                return faults.clear()
            if job.commit():
                job.state["shared"] += job.world_size == 3
                tell("step", step)
            time.sleep(0.002)
        return True

    while not train():
        pass
    tell("done", job.state["shared"])


@in_own_process
def test_a_member_that_leaves_a_loop_alone_does_not_end_it_for_the_others(server):
    with Members() as members:
        name = fresh_name()
        members.start_several(2, leaves_a_loop_alone, server, name)
        members.until(lambda: (3,) in members.news("step"))
        members.start(leaves_a_loop_alone, server, name)
        members.finish()
        assert members.news("done") == [(3,)] * 3


def tries_again(tell, server, name):
    job, has_failed = crossrep.Elastic(name, {"total": 0.0}, server=server, min_size=2), False
    while job.step < 4:
        with contextlib.suppress(OSError):
            for step in job.steps(4):
                if (step, job.rank, has_failed) == (2, 1, False):
                    has_failed = True
                    raise OSError("a file could not be read")
                one = job.average(1.0)
                if job.commit():
                    job.state["total"] += float(one)
    tell("done", job.state["total"])


@in_own_process
def test_a_member_may_catch_an_exception_and_enter_the_loop_again(server):
    assert outcomes_of_two(tries_again, server) == [(4,)] * 2
