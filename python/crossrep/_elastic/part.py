"""What takes part in each step of a job."""

from .._group import Group


class Part:
    """Something that changes during a step, and that a commit makes the same on all members or undoes."""

    def begin(self) -> None:
        """A step begins."""

    def exchange(self, group: Group) -> None:
        """Makes the calls that the step still needs, just before the vote. It changes nothing that `end` cannot undo."""

    def end(self, is_committed: bool) -> None:
        """Applies the step or undoes it. It makes no call, since the group may be broken."""
