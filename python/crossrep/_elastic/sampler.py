"""Deals out a data set's examples, so that each is used once in an epoch whoever the members are."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays import Array
from .._errors import InvalidArgumentError, MismatchError
from .._group import Group
from .part import Part


class Sampler(Part):
    """`next(sampler)` gives the indices of this member's next batch. `Elastic.sampler` makes one.

    The epochs' orders stand end to end in one stream. Each draw takes the next batch for every member, and a step that fails
    gives its batches back. So all batches are full, and one may hold the end of an epoch and the start of the next.
    """

    def __init__(
        self, size: int, batch_size: int, seed: int | None, place_in_step: Callable[[], tuple[int, int]]
    ) -> None:
        if size < 1 or batch_size < 1 or not 0 <= (seed or 0) < 1 << 32:
            raise InvalidArgumentError(
                "a sampler needs a size and a batch_size from 1 up, and a seed of 32 bits"
            )
        self._settings: dict[str, Any] = {"size": int(size), "batch_size": int(batch_size), "seed": seed}
        self._place_in_step = place_in_step
        self._position = self._committed = 0
        self._order: tuple[int, Array] | None = None

    @property
    def position(self) -> int:
        """How many examples all members together have drawn."""
        return self._position

    @property
    def epoch(self) -> int:
        """How many passes over the data are complete."""
        return int(self._position // self._settings["size"])

    def __iter__(self) -> "Sampler":
        return self

    def __next__(self) -> Array:
        rank, world_size = self._place_in_step()
        size, batch_size = self._settings["size"], self._settings["batch_size"]
        start = self._position + rank * batch_size
        self._position += world_size * batch_size
        epochs = range(start // size, (start + batch_size - 1) // size + 1)
        return np.concatenate(
            [self._order_of(it)[max(start - it * size, 0) : start + batch_size - it * size] for it in epochs]
        )

    def _order_of(self, epoch: int) -> Array:
        if self._order is None or self._order[0] != epoch:
            order, seed = np.arange(self._settings["size"]), self._settings["seed"]
            if seed is not None:
                # Unlike `Generator`, this gives the same order in every version of NumPy.
                np.random.RandomState([seed, epoch]).shuffle(order)
            self._order = epoch, order
        return self._order[1]

    def exchange(self, group: Group) -> None:
        most, negated_least = group.all_reduce(np.array([self._position, -self._position]), "max")
        if most != -negated_least:
            raise MismatchError("the members drew different numbers of batches from a sampler in one step")

    def end(self, is_committed: bool) -> None:
        self._position = self._committed = self._position if is_committed else self._committed

    def state_dict(self) -> dict[str, Any]:
        return {"settings": self._settings, "position": self._committed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["settings"] != self._settings:
            raise InvalidArgumentError(
                f"its sampler has {self._settings}, but the job's has {state['settings']}"
            )
        self._position = self._committed = state["position"]
