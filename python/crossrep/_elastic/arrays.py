"""The elastic loop for trees of NumPy or JAX arrays."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from .. import _trees
from .._errors import InvalidArgumentError
from .._group import Group, Wire
from .job import Job
from .rounds import OUTER_MOMENTUM, OUTER_RATE, Rounds

T = TypeVar("T")


def _flatten(tree: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """A tree's leaves, and a function that makes the same tree of other leaves. JAX knows more kinds of node."""
    if "jax" in sys.modules:
        leaves, shape = sys.modules["jax"].tree.flatten(tree)
        return leaves, shape.unflatten
    return list(_trees.leaves(tree)), lambda leaves: _trees.rebuild(tree, iter(leaves))


def _map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    leaves, rebuild = _flatten(tree)
    return rebuild(list(map(function, leaves, *(_flatten(other)[0] for other in others))))


def _like(value: Any, array: Any) -> Any:
    """A NumPy array as the kind of thing that `value` is."""
    jax = sys.modules.get("jax")
    if jax and isinstance(value, jax.Array):
        return jax.device_put(array, value.sharding if value.committed else None)
    return array


def _mean(group: Group, tree: Any, wire: Wire | None) -> Any:
    leaves, rebuild = _flatten(tree)
    means = group.all_reduce([np.asarray(leaf) for leaf in leaves], "mean", wire=wire)
    return rebuild(list(map(_like, leaves, means)))


class _Nesterov:
    """The default outer optimizer, with the interface of Optax."""

    def init(self, weights: Any) -> Any:
        return _map(lambda array: array * 0, weights)

    def update(self, gradient: Any, momentum: Any, weights: Any) -> tuple[Any, Any]:
        momentum = _map(lambda old, new: OUTER_MOMENTUM * old + new, momentum, gradient)
        return _map(
            lambda ahead, new: -OUTER_RATE * (OUTER_MOMENTUM * ahead + new), momentum, gradient
        ), momentum


class _Rounds(Rounds):
    def __init__(self, job: Job, key: Any, optimizer: Any, wire: Wire | None) -> None:
        super().__init__(job._replica, wire)
        self._state, self._key, self._optimizer = job.state, key, optimizer
        self.outer = {"optimizer": optimizer.init(job.state[key])}

    def copy_weights(self) -> Any:
        return _map(lambda array: array.copy(), self._state[self._key])

    def mean_movement(self, group: Group, start: Any) -> Any:
        return _mean(group, _map(lambda old, new: old - new, start, self._state[self._key]), self.wire)

    def take_outer_step(self, start: Any, gradient: Any) -> None:
        def moved(present: Any, old: Any, update: Any) -> Any:
            new = (old + update).astype(old.dtype)
            if isinstance(present, np.ndarray) and present.flags.writeable:
                present[...] = new
                return present
            return new

        updates, self.outer["optimizer"] = self._optimizer.update(gradient, self.outer["optimizer"], start)
        self._state[self._key] = _map(moved, self._state[self._key], start, updates)


class Elastic(Job):
    """Training of NumPy or JAX arrays that goes on through lost and new members.

        job = crossrep.Elastic("job", state={"weights": weights}, min_size=2)
        for step in job.steps(1000):
            gradient = job.average(gradient_of(job.state["weights"], batch(step, job.rank, job.world_size)))
            if job.commit():
                job.state["weights"] -= 0.01 * gradient

    Read the arrays from `job.state` in each step, since a newcomer's are replaced there.
    """

    def diloco(self, key: Any, optimizer: Any = None, *, wire: Wire | None = None) -> None:
        """Makes each step a round of local steps on the weights in `state[key]`, which `commit` merges or undoes.

        The outer `optimizer` has Optax's `init` and `update`. By default it is SGD with Nesterov momentum.
        """
        if key not in self.state:
            raise InvalidArgumentError(f"the state has no {key!r}, only {list(self.state)}")
        rounds = _Rounds(self, key, optimizer or _Nesterov(), wire)
        self._add(rounds, "outer optimizer", rounds.outer)

    def _mean(self, group: Group, value: T, wire: Wire | None) -> T:
        mean: T = _mean(group, value, wire)
        return mean
