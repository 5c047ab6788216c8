"""The loop of an elastic job, and its commits.

A step ends with a vote, which passes only if every member has all that it needs to apply the step. Members come and go only
between steps, or by a failure. After either, they share the state before the next step.
"""

import dis
import logging
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from multiprocessing import util
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from .._errors import Error, InvalidArgumentError, StateLostError, TimeoutError
from .._group import Group, Wire, join
from . import sharing, snapshot
from .beacon import Beacon
from .checkpoints import Checkpoints
from .loops import Loops
from .membership import LOSSES, Membership
from .part import Part
from .sampler import Sampler
from .sigterm import Sigterm

if TYPE_CHECKING:
    from typing_extensions import Self

_log = logging.getLogger("crossrep")
# The seconds between two looks for newcomers, while the job has too few members.
_IDLE_PAUSE = 0.02

# The job that each thread has last run a loop of, under each name.
_LATEST_JOBS: "weakref.WeakValueDictionary[tuple[int, str], Job]" = weakref.WeakValueDictionary()

T = TypeVar("T")


def _is_breaking(frame: FrameType | None) -> bool:
    """Whether a frame leaves a loop by `break` or `return`. A generator is not told that from an exception or `sys.exit`."""
    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")


class Job:
    """One member of a job that goes on through lost and new members. Every member runs the same script.

    `state` is a dict of all that a newcomer needs: arrays, numbers, containers of those, and objects with `state_dict`.
    The job takes steps while it has at least `min_size` members, and further ones than `max_size` wait as spares.
    `checkpoint` is a folder, which gets the state every `checkpoint_every` seconds, for when all members are lost.
    With neither that nor a member that has the state, the job raises `StateLostError`, unless it may `start_over`.
    `timeout` is in seconds, for enough members to come and for each call in a step. It and the other options are `join`'s.
    Between steps, a member that is alive has `busy_timeout` seconds, if that is longer, before it is left out.
    """

    _is_in_step: bool

    def __init__(
        self,
        name: str,
        state: dict[Any, Any],
        *,
        min_size: int = 1,
        max_size: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: float = 300,
        start_over: bool = False,
        accept_minority: bool = True,
        timeout: float = 600,
        busy_timeout: float = 3600,
        **options: Any,
    ) -> None:
        if not isinstance(state, dict):
            raise InvalidArgumentError(f"state is a {type(state).__name__}, but must be a dict")
        if not busy_timeout >= 0:
            raise InvalidArgumentError(f"busy_timeout is {busy_timeout}, but must be a number of seconds")
        if (earlier := _LATEST_JOBS.pop((threading.get_ident(), name), None)) and not earlier._is_in_step:
            # It could linger until garbage is collected, and this one would wait to be let into it.
            earlier.close()
        self.state = state
        self._min_size, self._timeout = min_size, timeout
        # The state of the job's own parts, such as a sampler, and how many loops the job has ended.
        self._extras: dict[str, Any] = {"loops": 0, "has left loop": False}
        self._loops = Loops(self._extras)
        # Whether this member has passed over a loop since it met the others, who therefore do not meet again.
        self._has_met = False
        # The state that it had loaded by then. The script's code between the loops must not change that a second time.
        self._state_at_meeting: snapshot.Snapshot | None = None
        self._has_left_step = False
        checkpoints = None if checkpoint is None else Checkpoints(checkpoint)
        trees, loops = {"state": state, "parts": self._extras}, self._loops
        # The beacon's thread must not keep this object alive.
        beacon = (
            Beacon(checkpoints.folder, name, lambda: (loops.of_job, replica.step)) if checkpoints else None
        )
        self._replica = replica = sharing.Replica(name, trees, checkpoints, beacon, start_over)
        self._checkpoint_every, self._saved_at, self._saved_step = checkpoint_every, time.monotonic(), 0
        self._membership = membership = Membership(
            name,
            lambda: join(name, min_size=min_size, max_size=max_size, timeout=timeout, **options),
            accept_minority,
            busy_timeout,
            beacon,
        )
        self._sigterm = Sigterm(lambda: membership.group is not None)
        self._parts: list[Part] = []
        # This member's rank and the number of members, as they were when the latest step began.
        self._place: tuple[int, int] | None = None
        self._is_in_step = False
        # Why the present step cannot be committed, if a call in it has failed.
        self._failure: Error | None = None
        # It runs before the group's own finalizer.
        self._end = util.Finalize(self, membership.end_in_finalizer, exitpriority=1)

    @property
    def group(self) -> Group:
        """The present epoch. The member joins when this is first needed."""
        if self._membership.group:
            return self._membership.group
        if not self._end.still_active():
            raise InvalidArgumentError("the job has been closed")
        group = self._membership.join()
        is_fresh = group.epoch.number == 0 and not group._native.follows_lost_job()
        self._replica.begin_membership(is_fresh)
        return group

    @property
    def rank(self) -> int:
        """It changes only as a step begins, and so does `world_size`."""
        return self._place[0] if self._place else self.group.rank

    @property
    def world_size(self) -> int:
        return self._place[1] if self._place else self.group.world_size

    @property
    def step(self) -> int:
        """How many steps have been committed."""
        return self._replica.step

    def steps(self, count: int | None = None, *, until: Callable[[], bool] | None = None) -> Iterator[int]:
        """Gives each step's number, until `count` are committed or `until` says so. A step that failed comes again.

        Before each step it takes in newcomers and gives them the state. `until` must depend on nothing but the state.
        After SIGTERM or `leave`, the member leaves at that point, and raises `SystemExit(0)`.
        """

        def is_done() -> bool:
            has_all_steps = count is not None and self.step >= count
            return self._loops.has_job_left or has_all_steps or until is not None and bool(until())

        # A state that cannot be sent is refused before any other member depends on this one.
        if not self._replica.has_been_holder:
            self._replica.take()
        self._membership.has_finished = self._membership.is_behind = False
        _LATEST_JOBS[threading.get_ident(), self._replica.name] = self
        with self._sigterm.held():
            try:
                while self._prepare(is_done):
                    self._membership.start_beacon()
                    self._is_in_step, self._failure = True, None
                    for part in self._parts:
                        part.begin()
                    yield self.step
                    if self._is_in_step:
                        raise InvalidArgumentError(f"step {self.step} ended without a call to commit")
            except GeneratorExit:
                self._has_left_step = self._is_in_step
                if self._is_in_step:
                    self._end_step(False)
                if _is_breaking(sys._getframe().f_back):
                    self._end_loop(is_break=True)
                raise
            except Exception as cause:
                self._membership.leave(cause)
                self._end.cancel()
                raise
            finally:
                self._membership.stop_beacon()
                if self._is_in_step:
                    self._end_step(False)
        self._end_loop(is_break=False)

    def commit(self) -> bool:
        """Whether the step counts. Every member gets the same answer, and must then apply the step or not."""
        self._place_in_step()
        for part in self._parts:
            self._attempt(part.exchange)
        is_committed = bool(self._attempt(Group.agree))
        if self._failure:
            is_committed = self._membership.reform(self._failure)
        self._end_step(is_committed)
        return is_committed

    def average(self, value: T, *, wire: Wire | None = None) -> T:
        """The mean of the members' values. If a member is lost, it is this member's own, and the step will not commit."""
        self._place_in_step()
        mean = self._attempt(lambda group: self._mean(group, value, wire))
        return value if mean is None else mean

    def sampler(self, size: int, batch_size: int, *, seed: int | None = 0) -> Sampler:
        """Deals out `size` examples, `batch_size` to each member at a time. With a `seed` of None it keeps their order."""
        sampler = Sampler(size, batch_size, seed, self._place_in_step)
        self._add(sampler, "sampler", sampler)
        return sampler

    def leave(self) -> None:
        """Does what SIGTERM does. Any thread may call it."""
        self._sigterm.is_pending = True

    def close(self) -> None:
        """Leaves the group, as the end of the process would. If the last loop ran to its end, the spares exit too."""
        self.__exit__(None, None, None)

    def __enter__(self) -> "Self":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._end.cancel()
        is_clean_exit = isinstance(exception, SystemExit) and not exception.code
        self._membership.end(None if is_clean_exit else exception, is_on_purpose=True)

    @staticmethod
    def load_checkpoint(folder: str | os.PathLike[str], state: dict[Any, Any]) -> int:
        """Loads the latest checkpoint's entries that `state` has, with no job. Returns its step."""
        return snapshot.restore(Checkpoints(folder).read_latest(), {"state": state}, may_be_partial=True)

    def _mean(self, group: Group, value: T, wire: Wire | None) -> T:
        mean: T = group.all_reduce(value, "mean", wire=wire)
        return mean

    def _add(self, part: Part, kind: str, state: Any = None) -> None:
        """Adds a part to every step. Newcomers get its `state`, if it has one."""
        if self._is_in_step or state is not None and self._replica.has_been_holder:
            raise InvalidArgumentError(f"make the job's {kind} before its first step")
        self._parts.append(part)
        if state is not None:
            self._extras[f"{kind} {len(self._extras)}"] = state

    def _place_in_step(self) -> tuple[int, int]:
        if not (self._is_in_step and self._place):
            raise InvalidArgumentError("this belongs in a step of job.steps(), before its commit")
        return self._place

    def _attempt(self, calls: Callable[[Group], T]) -> T | None:
        """Makes calls of the present step, unless it has failed. A loss fails the step, and raises nothing."""
        try:
            return None if self._failure else calls(self.group)
        except LOSSES as error:
            self._failure = error
            return None

    def _end_step(self, is_committed: bool) -> None:
        self._is_in_step = False
        for part in self._parts:
            part.end(is_committed)
        if is_committed:
            self._replica.step += 1
            self._membership.note_commit()

    def _end_loop(self, is_break: bool) -> None:
        group = self._membership.group
        self._membership.is_behind = self._loops.is_member_behind
        if not self._loops.is_member_behind:
            if is_break:
                self._loops.has_job_left, self._saved_step = True, -1
            if group:
                self._save(group)
            self._membership.has_finished = True
        self._loops.end(is_break)
        if group:
            self._report_progress(group)

    def _prepare(self, is_done: Callable[[], bool]) -> bool:
        """Does all that comes between two steps. Returns whether there is another."""
        deadline = cut_off_deadline = None
        if self._has_left_step and self._membership.group:
            # The others may still be in that step, which a new epoch fails.
            self._membership.reform()
        self._has_left_step = False
        if self._state_at_meeting and not self._loops.is_member_behind:
            self._replica.restore(self._state_at_meeting)
            self._state_at_meeting = None
        while True:
            if self._sigterm.is_pending and not self._membership.group:
                self._sigterm.exit()
            group = self.group
            if not self._has_met and group._native.is_outrun() and not group._native.is_broken():
                self._replica.has_yielded = self._replica.is_holder
                self._membership.yield_to_other_side(self.step)
                continue
            try:
                is_settled, failure = self._has_met or self._settle(group, is_done), None
            except LOSSES as error:
                is_settled, failure = False, error
            except sharing.RunningElsewhere:
                cut_off_deadline = self._await_other_side(cut_off_deadline)
                continue
            if failure and not self._replica.is_holder and self._replica.stance != sharing.MAY_START:
                self._membership.step_aside(failure)
                continue
            if not is_settled:
                self._membership.reform(failure)
                continue
            self._place = group.rank, group.world_size
            self._has_met = self._loops.is_member_behind
            if self._has_met and self._replica.is_as_loaded:
                self._state_at_meeting = self._replica.take().copy()
            self._replica.is_as_loaded = False
            if self._has_met or is_done():
                return False
            if group.world_size >= self._min_size:
                return True
            if deadline is None:
                _log.warning(
                    "job %r has %d of the %d members that it needs",
                    self._replica.name,
                    group.world_size,
                    self._min_size,
                )
                self._save(group)
                deadline = time.monotonic() + self._timeout
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"job {self._replica.name!r} has had fewer than its {self._min_size} members for {self._timeout:g} s"
                )
            time.sleep(_IDLE_PAUSE)

    def _await_other_side(self, deadline: float | None) -> float:
        """Leaves a group that would be a second side of the job, to join again. Returns how long that may go on."""
        self._replica.has_yielded |= self._replica.is_holder
        self._membership.leave()
        name = self._replica.name
        if deadline is None:
            _log.warning(
                "job %r is running, but is cut off from the coordinator, so this member waits for it", name
            )
            return time.monotonic() + self._timeout
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"job {name!r} has been running for {self._timeout:g} s without reaching this member's coordinator"
            )
        return deadline

    def _settle(self, group: Group, is_done: Callable[[], bool]) -> bool:
        """Meets the other members. Returns whether they stay as they are, each with the state."""
        if self._membership.is_new_epoch:
            # A member may still be busy with its last step, and only this call waits long for that.
            group.changes()
            breaks = self._loops.breaks
            sharing.share(group, self._replica, self._loops)
            if self._loops.lone_breaks or self._loops.breaks < breaks:
                # The latest checkpoint may say that the job has left a loop which only this member had.
                self._saved_at, self._saved_step = -math.inf, -1
            if self._loops.of_member > self._loops.of_job:
                raise StateLostError(
                    f"job {self._replica.name!r} has gone back to a loop that this member has ended, so start the member again"
                )
            self._membership.is_new_epoch = False
            if self.step:
                self._membership.note_work()
        self._report_progress(group)
        if time.monotonic() - self._saved_at >= self._checkpoint_every:
            self._save(group)
        is_leaving = self._sigterm.is_pending and not is_done()
        newcomers, leaving = group._native.changes(is_leaving)
        do_all_leave = len(leaving) == group.world_size
        # The last members first hand the state to those that wait.
        if is_leaving and not (do_all_leave and newcomers):
            if do_all_leave:
                self._save(group)
            self._membership.leave()
            self._sigterm.exit()
        return not (newcomers or leaving)

    def _report_progress(self, group: Group) -> None:
        group._native.report_progress(self._replica.job_id, self._loops.of_job, self.step)

    def _save(self, group: Group) -> None:
        """Writes a checkpoint on rank 0. If that fails, the training is still worth going on with."""
        checkpoints = self._replica.checkpoints
        if not checkpoints or group.rank != 0 or self._saved_step == self.step:
            return
        try:
            with self._loops.as_agreed():
                checkpoints.write(self.step, self._replica.take())
            self._saved_step = self.step
        except OSError as cause:
            _log.error(
                "job %r cannot write a checkpoint to %s: %s", self._replica.name, checkpoints.folder, cause
            )
        self._saved_at = time.monotonic()
