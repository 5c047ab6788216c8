"""DiLoCo, in which a step of the job is a *round* of local steps.

Each member trains on its own from the round's starting weights. The mean of how far the members have moved then serves an
*outer optimizer* as the gradient. So they communicate once in a round.
"""

from typing import Any, get_args

from .._errors import InvalidArgumentError
from .._group import Group, Wire
from .part import Part
from .sharing import Replica
from .snapshot import Snapshot

# The outer optimizer of the paper (Douillard et al., 2023) is SGD with Nesterov momentum.
OUTER_RATE, OUTER_MOMENTUM = 0.7, 0.9


class Rounds(Part):
    """What the frameworks share. A round that fails is undone whole, with its inner optimizer's steps."""

    def __init__(self, replica: Replica, wire: Wire | None) -> None:
        if wire not in (None, *get_args(Wire)):
            raise InvalidArgumentError(f"wire is {wire!r}, but must be one of {', '.join(get_args(Wire))}")
        self._replica, self.wire = replica, wire
        self._before: Snapshot | None = None
        self._start: Any = None
        self._gradient: Any = None

    def copy_weights(self) -> Any:
        raise NotImplementedError

    def mean_movement(self, group: Group, start: Any) -> Any:
        """The mean over the members of `start` less their weights."""
        raise NotImplementedError

    def take_outer_step(self, start: Any, gradient: Any) -> None:
        raise NotImplementedError

    def begin(self) -> None:
        self._replica.may_differ = True
        self._before, self._start = self._replica.take().copy(), self.copy_weights()

    def exchange(self, group: Group) -> None:
        # Members end their local steps at different times, which is no lateness.
        group.changes()
        self._gradient = self.mean_movement(group, self._start)

    def end(self, is_committed: bool) -> None:
        if is_committed:
            self.take_outer_step(self._start, self._gradient)
        elif self._before:
            self._replica.restore(self._before)
        self._before = self._start = self._gradient = None
