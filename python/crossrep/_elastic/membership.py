"""A member's place in its job's group, through all epochs."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable
from multiprocessing import util

from .. import _lifetime
from .._errors import Error, ExpelledError, PeerLostError, StateLostError, TimeoutError
from .._group import Group
from .beacon import Beacon

_log = logging.getLogger("crossrep")

# The failures after which a job goes on. Any other is a fault in the script, which would only come again.
LOSSES = (PeerLostError, TimeoutError, ExpelledError)
# A member gives up after so many failures in a row that were not mended by leaving another member out.
_FAILURES_MAX = 10


def _exit_with_failure() -> None:
    sys.stdout.flush()
    os._exit(1)


class Membership:
    def __init__(
        self,
        name: str,
        join: Callable[[], Group],
        accepts_minority: bool,
        busy_timeout: float,
        beacon: Beacon | None,
    ) -> None:
        self.name, self._join, self._accepts_minority, self._beacon = name, join, accepts_minority, beacon
        self._busy_timeout = busy_timeout
        # None before the member has joined, and after it has been left out.
        self.group: Group | None = None
        # Whether the members of this epoch have yet to share the state.
        self.is_new_epoch = False
        # Whether its latest loop has ended, and not by an exception.
        self.has_finished = False
        # Whether it has passed over its latest loop, and has yet to come to the job's.
        self.is_behind = False
        self._failures = 0
        self._has_reported_work = False
        self._older_exceptions = _lifetime.fatal_exceptions()

    def join(self) -> Group:
        try:
            return self._enter(self._join())
        except ExpelledError:
            _log.warning("job %r has finished without this member, which therefore exits", self.name)
            raise SystemExit(0) from None

    def _enter(self, group: Group) -> Group:
        self.group, self.is_new_epoch, self._has_reported_work = group, True, False
        group._native.set_busy_timeout(self._busy_timeout)
        _log.info(
            "job %r: rank %d of %d in epoch %d", self.name, group.rank, group.world_size, group.epoch.number
        )
        return group

    def reform(self, failure: Error | None = None) -> bool:
        """Goes on to the next epoch. Returns whether a vote that failed on this member has passed."""
        assert self.group
        # Re-forming may wait for the coordinator, and a side that takes no steps must not hold up another.
        self.stop_beacon(removes_file=False)
        if failure:
            _log.warning("job %r goes on after a failure: %s", self.name, failure)
        try:
            # The job waits for its least size only afterwards, so that the outcome of the vote is known at once.
            epoch = self._enter(self.group.reform(1, accept_minority=self._accepts_minority)).epoch
        except ExpelledError:
            _log.warning("job %r went on without this member, which joins again", self.name)
            self.group, epoch = None, None
        except BaseException:
            self.group = None
            raise
        if failure and not (epoch and epoch.left):
            self._count(failure)
        return bool(epoch and epoch.vote)

    def step_aside(self, failure: Error) -> None:
        """Leaves a broken group, to join it again. A member with no state must not go on in place of those that have it."""
        _log.warning(
            "job %r failed before this member had its state, so it joins again: %s", self.name, failure
        )
        self.leave()
        self._count(failure)

    def yield_to_other_side(self, step: int) -> None:
        """Breaks the group of a job that has split, so that all its members join the side that has come further."""
        cause = ExpelledError(
            f"job {self.name!r} has split, and another side has come further than this one's step {step}"
        )
        _log.warning("%s, so this member joins that", cause)
        self.leave(cause)

    def start_beacon(self) -> None:
        """Shows in the checkpoint folder that this epoch takes steps."""
        if self._beacon and self.group and self.group.rank == 0:
            self._beacon.start(self.group._native.is_broken)

    def stop_beacon(self, removes_file: bool = True) -> None:
        if self._beacon:
            self._beacon.stop(removes_file)

    def _count(self, failure: Error) -> None:
        self._failures += 1
        if self._failures >= _FAILURES_MAX:
            raise type(failure)(
                f"job {self.name!r} failed {_FAILURES_MAX} times in a row: {failure}", failure.ranks
            )

    def note_commit(self) -> None:
        self._failures = 0
        self.note_work()

    def note_work(self) -> None:
        """Tells the coordinator that the job has something to lose."""
        if self.group and not self._has_reported_work:
            self.group._native.report_job("running")
            self._has_reported_work = True

    def leave(self, cause: BaseException | None = None) -> None:
        """Leaves a job that is not over."""
        self.stop_beacon()
        group, self.group = self.group, None
        if group:
            if cause:
                group.abort(_lifetime.reason_of(cause))
            with contextlib.suppress(Error):
                group._end_epoch()

    def end(self, exception: BaseException | None = None, is_on_purpose: bool = False) -> None:
        """Leaves as the script ends. Unless that may be by an error, a later job may have the name and start afresh."""
        cause = exception or next(iter(_lifetime.fatal_exceptions(self._older_exceptions)), None)
        is_given_up = isinstance(cause, KeyboardInterrupt) if cause else is_on_purpose
        has_finished = self.has_finished and not cause
        if self.group and (has_finished or is_given_up):
            # A forked child has no part in its parent's group.
            with contextlib.suppress(Error):
                self.group._native.report_job("finished" if has_finished else "abandoned")
        if self.group and self.is_behind and not cause:
            error = StateLostError(
                f"this member's script has ended before the loop that job {self.name!r} is in. It must run as many loops as "
                "the job has, so their number cannot depend on the state"
            )
            self.leave(error)
            raise error
        self.leave(cause)

    def end_in_finalizer(self) -> None:
        """An exception from a finalizer is lost, so this sets the process's exit status instead."""
        try:
            self.end()
        except StateLostError as error:
            _log.error("%s", error)
            if util.is_exiting():
                _exit_with_failure()
            util.Finalize(None, _exit_with_failure, exitpriority=-1000)
