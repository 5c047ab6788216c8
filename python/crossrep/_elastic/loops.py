"""Which of its script's loops a job is in, and which a member is in."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from .._arrays import Array


@dataclasses.dataclass
class Loops:
    # The part of the job's state that has the entries "loops" and "has left loop".
    parts: dict[str, Any]
    # How many loops this member has ended. A newcomer passes over loops until it has caught up.
    of_member: int = 0
    # How many of the job's loops were left by `break` or `return`.
    breaks: int = 0
    # How many of those the other members had not left, when they last compared their counts.
    lone_breaks: int = 0

    @property
    def of_job(self) -> int:
        """How many loops the job has ended."""
        return int(self.parts["loops"])

    @property
    def has_job_left(self) -> bool:
        """Whether the job has left its present loop by `break` or `return`. It is true only in and after a checkpoint of that moment."""
        return bool(self.parts["has left loop"])

    @has_job_left.setter
    def has_job_left(self, has_left: bool) -> None:
        self.parts["has left loop"] = has_left

    @property
    def is_member_behind(self) -> bool:
        """Whether the job has already ended the loop that this member is in."""
        return self.of_member < self.of_job

    def end(self, is_break: bool) -> None:
        """Counts the end of a loop that this member has run, or has passed over."""
        if not self.is_member_behind:
            self.parts["loops"] = self.of_member + 1
            self.has_job_left = False
            self.breaks += is_break
        self.of_member += 1

    def counts(self) -> list[int]:
        """The loops that ran to their end, and those that were left."""
        return [self.of_job - self.breaks, self.breaks]

    def agree(self, counts: Array, is_holder: bool, is_state_sent: bool) -> None:
        """Takes the `counts` of the members that have the state."""
        ended, breaks = int(counts[:, 0].max(initial=0)), int(min(counts[:, 1], default=0))
        if not is_holder:
            self.breaks, self.lone_breaks = breaks, 0
            return
        # A member that left a loop alone has entered it again. Its count must not reach the others.
        if is_state_sent:
            self.of_member -= self.breaks - breaks
            self.breaks = breaks
        self.lone_breaks = self.breaks - breaks
        # The call at a loop's end may have failed on some members only. They now pass over that loop.
        self.parts["loops"] = ended + self.breaks

    @contextlib.contextmanager
    def as_agreed(self) -> Iterator[None]:
        """Meanwhile the state counts only the loops that all members have ended, as a checkpoint must."""
        self.parts["loops"] -= self.lone_breaks
        try:
            yield
        finally:
            self.parts["loops"] += self.lone_breaks
