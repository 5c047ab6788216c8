"""The elastic loop for PyTorch's modules."""

from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._elastic.job import Job
from .._elastic.part import Part
from .._elastic.rounds import OUTER_MOMENTUM, OUTER_RATE, Rounds
from .._errors import InvalidArgumentError
from .._group import Group, Wire
from ._reducer import DataParallel, Reducer

T = TypeVar("T")


def _objects_in(tree: Any, kind: type[T]) -> Iterator[T]:
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, dict | list | tuple):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _objects_in(branch, kind)


class _Scalers(Part):
    """A gradient scaler remembers `unscale_` until its `update`, which a step that fails never reaches."""

    def __init__(self, state: dict[Any, Any]) -> None:
        self._scalers = list(_objects_in(state, torch.amp.GradScaler))

    def end(self, is_committed: bool) -> None:
        for scaler in self._scalers:
            if scaler.is_enabled() and not is_committed:
                scaler._per_optimizer_states.clear()


class _Buffers(Part):
    """The buffers of the state's modules, such as a batch norm's statistics, which each member's forward pass changes.

    A commit gives all members those of rank 0, as DDP would. A step that fails puts the earlier ones back. One that is not
    persistent, such as a cache that grows with the input, is no part of the state and stays each member's own.
    """

    def __init__(self, state: dict[Any, Any]) -> None:
        layers = dict.fromkeys(
            layer for module in _objects_in(state, nn.Module) for layer in module.modules()
        )
        # A layer may replace a buffer, so each is looked up by its name.
        self._places = [
            (layer._buffers, name)
            for layer in layers
            for name in layer._buffers
            if name not in layer._non_persistent_buffers_set
        ]
        self._before: list[Tensor | None] = []
        self._agreed: list[Tensor | None] = []

    def _present(self) -> list[Tensor | None]:
        return [buffers.get(name) for buffers, name in self._places]

    def begin(self) -> None:
        self._before = [it if it is None else it.detach().clone() for it in self._present()]

    def exchange(self, group: Group) -> None:
        if self._places:
            self._agreed = group.broadcast(self._present())

    def end(self, is_committed: bool) -> None:
        for (buffers, name), value in zip(self._places, self._agreed if is_committed else self._before):
            present = buffers.get(name)
            if present is None or value is None or present.shape != value.shape:
                buffers[name] = value
            else:
                present.detach().copy_(value)


class _Rounds(Rounds):
    def __init__(self, job: Job, weights: list[nn.Parameter], optimizer: Any, wire: Wire | None) -> None:
        super().__init__(job._replica, wire)
        self._weights, self._optimizer = weights, optimizer

    def copy_weights(self) -> list[Tensor]:
        return [weight.detach().clone() for weight in self._weights]

    def mean_movement(self, group: Group, start: list[Tensor]) -> Any:
        movements = [old - weight.detach() for old, weight in zip(start, self._weights)]
        return group.all_reduce(movements, "mean", out=movements, wire=self.wire)

    def take_outer_step(self, start: list[Tensor], gradient: list[Tensor]) -> None:
        for weight, old, movement in zip(self._weights, start, gradient):
            weight.detach().copy_(old)
            weight.grad = movement
        self._optimizer.step()

    def end(self, is_committed: bool) -> None:
        super().end(is_committed)
        for weight in self._weights:
            weight.grad = None


class Elastic(Job):
    """Training of PyTorch's modules that goes on through lost and new members.

    job = crossrep.torch.Elastic("job", state={"model": model, "optimizer": optimizer}, min_size=2)
    network = job.ddp(model)
    for step in job.steps(1000):
        optimizer.zero_grad()
        loss(network, batch(step, job.rank, job.world_size)).backward()
        if job.commit():
            optimizer.step()
    """

    def __init__(self, name: str, state: dict[Any, Any], **options: Any) -> None:
        super().__init__(name, state, **options)
        self._add(_Buffers(state), "buffers")
        self._add(_Scalers(state), "scalers")

    def ddp(self, model: nn.Module) -> DataParallel:
        """Wraps a model, so that a backward pass in a step averages its gradients over the members, as it goes."""
        self._check_is_in_state(model)
        if any(isinstance(part, Reducer) and part.shares_weights_with(model) for part in self._parts):
            raise InvalidArgumentError("the job averages the gradients of this model already")
        reducer = Reducer(model, self._attempt)
        self._add(reducer, "DDP")
        return DataParallel(model, reducer)

    def diloco(
        self, model: nn.Module, optimizer: torch.optim.Optimizer | None = None, *, wire: Wire | None = None
    ) -> None:
        """Makes each step a round of local steps on the model, which `commit` merges or undoes.

        The outer `optimizer` has the model's parameters. By default it is SGD with Nesterov momentum.
        """
        self._check_is_in_state(model)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        outer = optimizer or torch.optim.SGD(weights, OUTER_RATE, OUTER_MOMENTUM, nesterov=True)
        self._add(_Rounds(self, weights, outer, wire), "outer optimizer", outer)

    def _check_is_in_state(self, model: nn.Module) -> None:
        shared = {weight for module in _objects_in(self.state, nn.Module) for weight in module.parameters()}
        for name, weight in model.named_parameters():
            if weight.requires_grad and weight not in shared:
                raise InvalidArgumentError(
                    f"the job's state has no module with the model's {name}, so members would differ"
                )
