"""Gives all members of a new epoch the same state.

A *holder* is a member that has the job's state. The holders that agree with the first are the *donors*. Each sends an equal
share of the bytes to every other member.
"""

import dataclasses
import logging
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._arrays import Array
from .._errors import Error, StateLostError
from .._group import Group
from . import snapshot
from .beacon import Beacon
from .checkpoints import Checkpoints
from .loops import Loops
from .snapshot import Snapshot

_log = logging.getLogger("crossrep")
# The tag of the state's messages, which is far from those that a script would use.
_TAG = (1 << 63) + 0x57A7E
# What a member that is no holder says of starting the job from its own values.
MAY_START, NEUTRAL, MUST_NOT_START = 1, 0, -1


class RunningElsewhere(Exception):
    """Another side of the job takes steps, and the members of this epoch must wait until they can join it."""


@dataclasses.dataclass
class Replica:
    """One member's copy of a job's state."""

    name: str
    trees: dict[str, dict[Any, Any]]
    checkpoints: Checkpoints | None
    beacon: Beacon | None
    may_start_over: bool
    step: int = 0
    # It tells the job from others that have had its name.
    job_id: int = dataclasses.field(default_factory=lambda: secrets.randbits(63))
    is_holder: bool = False
    has_been_holder: bool = False
    # Whether it has left a side of a split job, with its state. That still serves if the other side is then lost.
    has_yielded: bool = False
    # Whether the state is as it was loaded, so that the script has not worked on it since.
    is_as_loaded: bool = False
    stance: int = MUST_NOT_START
    # Whether this member has ever entered a job that had begun without it.
    has_seen_job: bool = False
    # Whether members are meant to differ between joins, as their inner optimizers do with local steps.
    may_differ: bool = False

    def begin_membership(self, is_fresh: bool) -> None:
        """`is_fresh` says that the member has founded a group, under a name whose last job was not lost."""
        self.is_holder = False
        self.has_seen_job |= self.has_been_holder or not is_fresh
        if self.may_start_over:
            self.stance = NEUTRAL if self.has_been_holder else MAY_START
        else:
            self.stance = (MUST_NOT_START if is_fresh else NEUTRAL) if self.has_seen_job else MAY_START

    def take(self) -> Snapshot:
        return snapshot.take(self.step, self.trees, self.job_id)

    def restore(self, state: Snapshot) -> None:
        self.step, self.job_id = snapshot.restore(state, self.trees), state.job_id()
        self.is_as_loaded = True

    def hold(self) -> None:
        self.is_holder = self.has_been_holder = True
        self.has_yielded = False


def share(group: Group, replica: Replica, loops: Loops) -> None:
    """All members call it. If it fails, each is still a holder or not, and it can be called in the next epoch."""
    members = group.all_gather(np.array([[replica.is_holder, *loops.counts()]]))
    # One that has yet to end a loop lacks what the script does after that, so it comes last.
    holders = sorted(np.flatnonzero(members[:, 0]).tolist(), key=lambda rank: -members[rank, 1])
    if not holders or group._native.may_have_split():
        _check_for_other_side(group, replica, loops)
    loops.agree(members[holders, 1:], replica.is_holder, is_state_sent=len(holders) < group.world_size)
    if len(holders) == group.world_size:
        return
    holders = holders or [_find_first_holder(group, replica, loops)]
    own = replica.take() if replica.is_holder else None
    # Loading or copying a large state takes time, which is no lateness.
    group.changes()
    digests = group.all_gather(np.frombuffer(own.digest() if own else bytes(16), np.uint8)[None])
    digest = digests[holders[0]].tobytes()
    donors = [rank for rank in holders if digests[rank].tobytes() == digest]
    is_donor = group.rank in donors
    if replica.is_holder and not is_donor and not replica.may_differ:
        _log.warning(
            "job %r: this member's state had drifted from rank %d's, which it now takes",
            replica.name,
            donors[0],
        )

    layout = own.layout if own and is_donor else b""
    layout_size = int(group.broadcast(len(layout), donors[0]))
    layout = group.broadcast(layout or bytes(layout_size), donors[0])
    if own and is_donor:
        _send(group, own, donors)
        return
    received = _receive(group, layout, donors)
    if received.digest() != digest:
        raise Error(
            f"job {replica.name!r}: the state that ranks {donors} sent does not have their digest", donors
        )
    if replica.has_been_holder and received.job_id() != replica.job_id:
        if not replica.may_start_over:
            raise StateLostError(
                f"another job now has the name {replica.name!r}, so this member cannot go on with its own from step {replica.step}"
            )
        _log.warning(
            "job %r has started over, and this member takes its state in place of its own of step %d",
            replica.name,
            replica.step,
        )
    replica.restore(received)
    if replica.take().digest() != digest:
        raise Error(
            f"job {replica.name!r}: {_first_difference(replica.take(), received)} changed as it was loaded"
        )
    replica.hold()


def _check_for_other_side(group: Group, replica: Replica, loops: Loops) -> None:
    """Raises `RunningElsewhere` on all members if the checkpoint folder shows a side that is ahead of this one."""
    nothing = -1, -1
    other = replica.beacon and replica.beacon.running_side() or nothing
    own = (loops.of_job, replica.step) if replica.is_holder else nothing
    # Watching the folder takes time, which is no lateness.
    group.changes()
    others, owns = group.all_gather(np.array([[other, own]])).swapaxes(0, 1).tolist()
    if max(others) > max(owns):
        raise RunningElsewhere


def _find_first_holder(group: Group, replica: Replica, loops: Loops) -> int:
    """Has one member take up the state that it had yielded, load the latest checkpoint, or start the job. Returns its rank."""
    steps = replica.checkpoints.steps() if replica.checkpoints else []
    own = [steps[0] if steps else -1, replica.step if replica.has_yielded else -1, replica.stance]
    latest, yielded, stances = group.all_gather(np.array([own])).T
    if yielded.max() > latest.max():
        first = int(yielded.argmax())
        if group.rank == first:
            _log.warning(
                "job %r has lost the side that was ahead, and resumes from this member's step %d",
                replica.name,
                replica.step,
            )
    elif latest.max() >= 0:
        first = int(latest.argmax())
        if group.rank == first and replica.checkpoints:
            replica.restore(saved := replica.checkpoints.read_latest())
            if (loaded := replica.take()).digest() != saved.digest():
                # A new release of a library may have added to its objects' state, so this is no error.
                _log.warning(
                    "job %r: %s changed as it was loaded", replica.name, _first_difference(loaded, saved)
                )
            _log.warning("job %r resumes from its checkpoint of step %d", replica.name, replica.step)
            if loops.has_job_left:
                _log.warning("job %r had left its loop there, and takes no more steps in that", replica.name)
    elif stances.max() == MAY_START and stances.min() != MUST_NOT_START:
        first = int(stances.argmax())
        if group.rank == first and replica.checkpoints:
            # It shows that the folder can be written, and tells later members that the job has begun.
            replica.checkpoints.write(0, replica.take())
    else:
        where = (
            f"{replica.checkpoints.folder} has no checkpoint"
            if replica.checkpoints
            else "it has no checkpoint folder"
        )
        ending = ", or has finished without this one" if replica.has_been_holder else ""
        raise StateLostError(
            f"job {replica.name!r} has lost every member that had its state{ending}, and {where}; "
            "unless those are only cut off from the coordinator, start it again with a new name or start_over=True"
        )
    if group.rank == first:
        replica.hold()
    return first


def _share_of(blocks: list[Array], number: int, count: int) -> Iterator[Array]:
    """The pieces of the blocks that lie in one of `count` equal shares of all their bytes."""
    total = sum(block.size for block in blocks)
    start, stop = total * number // count, total * (number + 1) // count
    for block in blocks:
        if (piece := block[max(start, 0) : max(stop, 0)]).size:
            yield piece
        start, stop = start - block.size, stop - block.size


def _send(group: Group, own: Snapshot, donors: list[int]) -> None:
    receivers = sorted(set(range(group.world_size)) - set(donors))
    pieces = _share_of(own.blocks, donors.index(group.rank), len(donors))
    for sending in [group.start_send(piece, receiver, _TAG) for piece in pieces for receiver in receivers]:
        sending.wait()


def _receive(group: Group, layout: bytes, donors: list[int]) -> Snapshot:
    blocks = [np.empty(size, np.uint8) for size in snapshot.read_layout(layout)["blocks"]]
    shares = [(donor, _share_of(blocks, number, len(donors))) for number, donor in enumerate(donors)]
    for receiving in [
        group.start_receive(piece, donor, _TAG) for donor, pieces in shares for piece in pieces
    ]:
        receiving.wait()
    return Snapshot(layout, blocks)


def _first_difference(own: Snapshot, received: Snapshot) -> str:
    """Names the entry of the state in which two snapshots differ."""

    def with_values(node: Any, blocks: list[Array]) -> Any:
        if isinstance(node, dict):
            node = (
                node | {"block": Snapshot(b"{}", [blocks[node["block"]]]).digest()}
                if "block" in node
                else node
            )
            return [with_values(child, blocks) for child in node.values()]
        return [with_values(child, blocks) for child in node] if isinstance(node, list) else repr(node)

    entries = (snapshot.read_layout(it.layout)["trees"]["state"]["dict"] for it in (own, received))
    for (key, ours), (_, theirs) in zip(*entries):
        if with_values(ours, own.blocks) != with_values(theirs, received.blocks):
            return f"state[{key!r}]"
    return "the state"
