"""An elastic job that splits into two sides, and becomes one again."""

import contextlib
import itertools
import json
import logging
import os
import signal
import time

import crossrep
import pytest
from elastic_harness import (
    FORKING,
    Members,
    address_of,
    coordinator,
    in_own_process,
    is_waiting,
    port_of,
    relay,
)
from harness import CROSSREP, output_of, wait_for


def signs_each_step(tell, server, mark, pause, settings, has_two_loops=False):
    """The state shows which member was rank 0 in each step. A first loop ends once member 2 has been."""
    logging.getLogger("crossrep").addFilter(lambda record: tell("warning", record.getMessage()) or True)
    job = crossrep.Elastic("job", {"marks": ""}, server=server, **settings)
    first_loop = job.steps(until=lambda: "2" in job.state["marks"]) if has_two_loops else []
    for _ in itertools.chain(first_loop, job.steps()):
        first = job.average(float(mark * job.world_size if job.rank == 0 else 0))
        if job.commit():
            job.state["marks"] += str(int(first))
            tell("step", job.world_size, job.state["marks"])
        time.sleep(pause.value)


class Split:
    """A member that was cut off as its coordinator restarted, and another that has taken steps under the new one.

    The other is one that the first had `left out`, or a replacement that has `resumed` from a checkpoint, or starts a `new job`.
    It starts while the first is frozen. If that is `running` instead, the other has only come to wait for it.
    """

    def __init__(self, stack, other, folder, has_two_loops=False, running=False):
        self.members = members = stack.enter_context(Members())
        self.pauses = {side: FORKING.RawValue("d", 0.002) for side in ("cut off", "other")}
        self.sides, settings = {}, {"checkpoint": folder} if other == "resumed" or running else {}

        def start(side, server, mark):
            self.sides[side] = members.start(
                signs_each_step, server, mark, self.pauses[side], settings, has_two_loops
            )

        with coordinator() as server:
            self.address = address_of(server)
            way = members.start(relay, 0, self.address)
            (self.port,) = members.expect("port")
            start("cut off", f"127.0.0.1:{self.port}", 1)
            self.latest("cut off")
            if other == "left out":
                start("other", self.address, 2)
                members.until(lambda: self.latest("other")[0] == self.latest("cut off")[0] == 2)
                os.kill(self.sides["other"].pid, signal.SIGSTOP)
                members.until(lambda: self.latest("cut off")[0] == 1)
            way.kill()
        if not running:
            os.kill(self.sides["cut off"].pid, signal.SIGSTOP)
        stack.enter_context(coordinator(port_of(self.address)))
        if other == "left out":
            os.kill(self.sides["other"].pid, signal.SIGCONT)
        else:
            start("other", self.address, 2)
        if running:
            members.until(lambda: any("is cut off from" in text for (text,) in members.news("warning")))
            return
        members.until(lambda: self.latest("other")[1].endswith("2"))
        os.kill(self.sides["cut off"].pid, signal.SIGCONT)

    def latest(self, side):
        """The size of its group, and its history."""
        return self.members.expect("step", self.sides[side])

    def groups(self):
        """Those that the coordinator lists."""
        return json.loads(output_of([CROSSREP, "status", "--json", "--server", self.address])).get(
            "groups", []
        )

    def heal(self, ahead, behind, pause_ahead=0.002):
        """Ends the partition once one side is far ahead. Returns that side's history."""
        self.pauses[behind].value = 0.3
        self.members.until(lambda: len(self.latest(ahead)[1]) > len(self.latest(behind)[1]) + 200)
        self.pauses[ahead].value = pause_ahead
        self.members.start(relay, self.port, self.address)
        return self.latest(ahead)[1]


@pytest.mark.parametrize("sides", [("cut off", "other"), ("other", "cut off")])
@pytest.mark.parametrize("other", ["left out", "resumed"])
@in_own_process
def test_the_sides_of_a_split_job_become_one_and_keep_the_longer_history(other, sides, tmp_path):
    with contextlib.ExitStack() as stack:
        split = Split(stack, other, tmp_path)
        history = split.heal(*sides)
        for side in sides:
            split.members.until(
                lambda it=side: split.latest(it)[0] == 2 and len(split.latest(it)[1]) > len(history)
            )
            assert split.latest(side)[1].startswith(history)


@pytest.mark.parametrize("other", ["left out", "resumed"])
@in_own_process
def test_no_second_side_starts_while_the_checkpoint_folder_shows_the_first(other, tmp_path):
    with contextlib.ExitStack() as stack:
        split = Split(stack, other, tmp_path, running=True)
        split.members.start(relay, split.port, split.address)
        split.members.until(lambda: split.latest("cut off")[0] == 2)
        history = split.latest("cut off")[1]
        split.members.until(lambda: len(split.latest("other")[1]) >= len(history))
        assert {mark for _, marks in split.members.news("step") for mark in marks[-1:]} == {"1"}


@in_own_process
def test_a_member_that_waits_for_a_running_side_resumes_once_that_is_lost(tmp_path):
    with contextlib.ExitStack() as stack:
        split = Split(stack, "resumed", tmp_path, running=True)
        split.sides["cut off"].kill()
        assert split.latest("other")[0] == 1


@in_own_process
def test_a_folder_that_a_running_job_uses_holds_no_other_up_for_ever(tmp_path):
    with coordinator() as first, coordinator() as second, Members() as members:
        pause = FORKING.RawValue("d", 0.002)
        members.start(signs_each_step, address_of(first), 1, pause, {"checkpoint": tmp_path})
        members.until(lambda: os.path.exists(f"{tmp_path}/.running"))
        for name, error in (
            ("job", "without reaching this member's coordinator"),
            ("other", "a folder of its own"),
        ):
            job = crossrep.Elastic(
                name, {"marks": ""}, server=address_of(second), checkpoint=tmp_path, timeout=5
            )
            pause.value = 0.5
            with pytest.raises(crossrep.Error, match=error):
                next(job.steps())


@in_own_process
def test_a_side_in_a_later_loop_prevails_over_one_with_more_steps(tmp_path):
    with contextlib.ExitStack() as stack:
        split = Split(stack, "resumed", tmp_path, has_two_loops=True)
        split.heal("cut off", "other")
        history = split.latest("other")[1]
        split.members.until(lambda: split.latest("cut off")[0] == 2)
        assert split.latest("cut off")[1].startswith(history)


@in_own_process
def test_a_side_that_has_re_formed_more_often_and_died_does_not_expel_the_other():
    with contextlib.ExitStack() as stack:
        split = Split(stack, "left out", None)
        members, settings = split.members, (split.pauses["other"], {})
        third = members.start(signs_each_step, split.address, 3, *settings)
        members.expect("step", third)
        for member in (split.sides["other"], third):
            member.kill()
        wait_for(lambda: not split.groups())
        members.start(relay, split.port, split.address)
        wait_for(split.groups)
        members.listen()
        history = split.latest("cut off")[1]
        newcomer = members.start(signs_each_step, split.address, 4, *settings)
        size, marks = members.expect("step", newcomer)
        assert size == 2 and marks.startswith(history)


@in_own_process
def test_a_side_that_has_yielded_goes_on_from_its_own_state_if_the_other_is_lost():
    with contextlib.ExitStack() as stack:
        split = Split(stack, "left out", None)
        # The side that is ahead stays between two steps, so it takes nobody in.
        split.heal("cut off", "other", pause_ahead=600)
        wait_for(lambda: is_waiting(split.address, "job"))
        split.sides["cut off"].kill()
        split.members.listen()
        history = split.latest("other")[1]
        split.members.until(lambda: len(split.latest("other")[1]) > len(history) + 3)
        assert split.latest("other")[1].startswith(history)


@in_own_process
def test_a_new_job_never_yields_to_a_member_of_an_earlier_one_of_its_name():
    with contextlib.ExitStack() as stack:
        split = Split(stack, "new job", None)
        split.heal("cut off", "other")
        wait_for(lambda: len(split.groups()) == 2)
        steps = len(split.latest("other")[1])
        split.members.until(lambda: len(split.latest("other")[1]) > steps + 10)
        assert split.latest("other")[0] == 1 and set(split.latest("other")[1]) == {"2"}


@in_own_process
def test_a_member_that_was_left_out_never_enters_another_job_of_its_name():
    with coordinator() as server, Members() as members:
        address, pause = address_of(server), FORKING.RawValue("d", 0.002)
        way = members.start(relay, 0, address)
        (port,) = members.expect("port")
        first = members.start(signs_each_step, address, 1, pause, {})
        stale = members.start(signs_each_step, f"127.0.0.1:{port}", 2, pause, {})
        members.until(lambda: members.expect("step", first)[0] == members.expect("step", stale)[0] == 2)
        os.kill(stale.pid, signal.SIGSTOP)
        way.kill()
        members.until(lambda: members.expect("step", first)[0] == 1)
        first.kill()
        new = members.start(signs_each_step, address, 3, pause, {"start_over": True})
        members.expect("step", new)
        members.start(relay, port, address)
        os.kill(stale.pid, signal.SIGCONT)
        kind, text, _ = members.expect("raised", stale)
        assert kind == "StateLostError" and "another job now has the name" in text
        steps = len(members.news("step", new))
        members.until(lambda: len(members.news("step", new)) > steps + 3)
        assert {size for size, _ in members.news("step", new)} == {1}
