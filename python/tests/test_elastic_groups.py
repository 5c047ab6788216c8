"""Elastic groups without the loop: founding, entering, and the end of an epoch."""

import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import crossrep
import numpy as np
import pytest
from elastic_harness import (
    Members,
    fresh_name,
    in_own_process,
)
from harness import wait_for


def follows_changes(tell, server, name, settings):
    group = crossrep.join(name, server=server, **settings)
    while True:
        tell("size", group.world_size)
        with contextlib.suppress(crossrep.PeerLostError):
            while not group.changes():
                time.sleep(0.01)
        group = group.reform()


@in_own_process
def test_one_command_founds_a_group_enters_it_or_waits_as_a_spare_past_its_timeout(server):
    settings = server, fresh_name(), {"min_size": 2, "max_size": 3, "timeout": 2}
    with Members() as members:
        first, second = (members.start(follows_changes, *settings) for _ in range(2))
        assert members.expect("size", first) == (2,)
        assert members.expect("size", members.start(follows_changes, *settings)) == (3,)
        spare, outlasted = members.start(follows_changes, *settings), time.monotonic() + 3
        members.until(lambda: time.monotonic() > outlasted)
        assert members.news("size", spare) == members.news("raised") == []
        second.kill()
        assert members.expect("size", spare) == (3,)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"min_size": 0}, "min_size is 0, but must be from 1"),
        ({"min_size": 3, "max_size": 2}, "max_size is 2, but must be from min_size"),
        ({"min_size": -1}, "no group can have"),
        ({"max_size": 2}, "max_size needs min_size"),
        ({"min_size": 2, "world_size": 2}, "no world_size"),
    ],
)
def test_sizes_that_make_no_sense_are_refused(server, arguments, cause):
    with pytest.raises(crossrep.InvalidArgumentError, match=cause):
        crossrep.join("job", server=server, **arguments)


def test_a_sub_group_that_the_script_still_holds_ends_with_its_epoch(server):
    name = fresh_name()
    with crossrep.join(name, min_size=1, server=server) as first:
        kept = [first.split(0).split(0)]
        second = first.reform()
        kept.append(second.split(0))
        second.abort()
        with pytest.raises(crossrep.Error, match="gave up"):
            second.close()
    with crossrep.Elastic(name, {}, server=server, timeout=20) as job:
        kept.append(job.group.split(0))
    crossrep.join(name, min_size=1, server=server, timeout=20).close()
    for sub_group in kept:
        with pytest.raises(crossrep.Error, match="has been closed"):
            sub_group.barrier()


def listens_on_a_sub_group(tell, server, name):
    """Ranks 1 and 2 leave with a receive still blocked, and stay alive. Rank 0 re-forms with one."""
    group = crossrep.join(name, world_size=3, server=server)
    sub_group = group.split(0)
    with ThreadPoolExecutor() as threads:
        listening = threads.submit(sub_group.receive, np.zeros(1))
        wait_for(sub_group._native.is_busy)
        if group.rank == 0:
            group.changes()
            tell("size", group.reform().world_size)
        else:
            group.leave()
        tell("failure", type(listening.exception()))
    signal.pause()


@in_own_process
def test_a_sub_group_with_a_blocked_receive_holds_up_neither_leaving_nor_re_forming(server):
    with Members() as members:
        name = fresh_name()
        members.start_several(3, listens_on_a_sub_group, server, name)
        members.until(lambda: len(members.news("failure")) == 3)
        assert members.news("size") == [(1,)]
        assert all(issubclass(kind, crossrep.Error) for (kind,) in members.news("failure"))
