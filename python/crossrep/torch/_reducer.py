"""Averages the gradients of an elastic job's model, while the backward pass goes on.

PyTorch's DDP is bound to one process group, and sorts its buckets anew after its first step, so a newcomer's would not match.
These buckets depend only on the model.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .. import _native
from .._elastic.part import Part
from .._errors import Error, InvalidArgumentError
from .._group import Group
from ._dynamo import never_compiled
from ._tensors import span

# DDP's sizes. The first bucket is small, so that the network has work early.
_FIRST_BUCKET_BYTES, _BUCKET_BYTES = 1 << 20, 25 << 20


class _Bucket:
    """Gradients of one type that travel in one call. After them comes a flag for each, which is 1 if this member has it."""

    def __init__(self, weights: list[nn.Parameter]) -> None:
        self.weights = weights
        counts = [weight.numel() for weight in weights]
        self.values = torch.empty(sum(counts) + len(weights), dtype=weights[0].dtype, device="cpu")
        *pieces, self.flags = self.values.split([*counts, len(weights)])
        self.views = [piece.view(weight.shape) for piece, weight in zip(pieces, weights)]
        # How many gradients the present pass has yet to give.
        self.missing = len(weights)
        self.task: _native.Task | None = None

    def start(self, group: Group) -> None:
        self.flags.fill_(1)
        for number, (weight, view) in enumerate(zip(self.weights, self.views)):
            if (gradient := weight.grad) is None:
                view.zero_()
                self.flags[number] = 0
            else:
                view.copy_(gradient.to_dense() if gradient.is_sparse else gradient)
        memory = span(self.values)
        self.task = group._native.exchange(("all_reduce", "mean"), memory, memory, None, True)

    def finish(self, sparse: set[Tensor]) -> None:
        """Gives the weights their mean gradients. One that no member has used keeps none."""
        for weight, view, is_used in zip(self.weights, self.views, self.flags.tolist()):
            if not is_used:
                continue
            if weight in sparse:
                weight.grad = view.to_sparse(1).to(weight.device)
            elif weight.grad is None or weight.grad.is_sparse:
                weight.grad = torch.empty_like(weight).copy_(view)
            else:
                weight.grad.copy_(view)


def _buckets_of(weights: list[nn.Parameter]) -> list[_Bucket]:
    """The gradients of a model's last layers usually come first."""
    full: list[list[nn.Parameter]] = []
    filling: dict[torch.dtype, tuple[list[nn.Parameter], int]] = {}
    for weight in reversed(weights):
        members, size = filling.pop(weight.dtype, ([], 0))
        members.append(weight)
        if size + weight.nbytes >= (_BUCKET_BYTES if full else _FIRST_BUCKET_BYTES):
            full.append(members)
        else:
            filling[weight.dtype] = members, size + weight.nbytes
    return [_Bucket(members) for members in full + [members for members, _ in filling.values()]]


class Reducer(Part):
    """`attempt` makes calls of the job's present step, and notes a loss in place of raising it."""

    def __init__(self, model: nn.Module, attempt: Callable[[Callable[[Group], object]], object]) -> None:
        self._attempt = attempt
        self._weights = list(model.parameters())
        embeddings = (it for it in model.modules() if isinstance(it, nn.Embedding | nn.EmbeddingBag))
        self._sparse = {embedding.weight for embedding in embeddings if embedding.sparse}
        self._hooked: set[nn.Parameter] = set()
        self._plan: list[object] = []
        self._buckets: list[_Bucket] = []
        self._bucket_of: dict[nn.Parameter, _Bucket] = {}
        # The weights whose gradients the present pass has given.
        self._ready: set[nn.Parameter] = set()
        # How many buckets of that pass have started. All members start them in order.
        self._started = 0
        self._is_in_step = self._is_in_pass = False
        # Whether there are gradients that have not been averaged.
        self._is_behind = False
        self.is_syncing = True

    def shares_weights_with(self, model: nn.Module) -> bool:
        return not set(self._weights).isdisjoint(model.parameters())

    @never_compiled
    def plan(self) -> None:
        """Makes the buckets, if the script has frozen, thawed or cast weights since they were made."""
        plan: list[object] = [weight.requires_grad and weight.dtype for weight in self._weights]
        if plan == self._plan or self._is_in_pass:
            return
        trained = [weight for weight in self._weights if weight.requires_grad]
        self._plan, self._buckets = plan, _buckets_of(trained)
        self._bucket_of = {weight: bucket for bucket in self._buckets for weight in bucket.weights}
        for weight in set(trained) - self._hooked:
            weight.register_post_accumulate_grad_hook(self._take_gradient)
        self._hooked.update(trained)

    @never_compiled
    def watch(self, outputs: Any) -> None:
        """Has a backward pass through these outputs end with the averaging.

        A weight's own hook may run in a nested pass, as under reentrant checkpointing, and that pass ends too soon.
        """
        if self._is_in_step:
            for output in tree_leaves(outputs):
                if isinstance(output, Tensor) and output.grad_fn is not None:
                    output.register_hook(self._begin_pass)

    @never_compiled
    def _begin_pass(self, _: object = None) -> None:
        if self._is_in_step and not self._is_in_pass:
            self._is_in_pass = True
            torch.autograd.Variable._execution_engine.queue_callback(self._end_pass)

    @never_compiled
    def _take_gradient(self, weight: nn.Parameter) -> None:
        if not self._is_in_step or weight not in self._bucket_of:
            return
        self._is_behind = True
        if not self.is_syncing:
            return
        self._begin_pass()
        bucket = self._bucket_of[weight]
        if weight in self._ready:
            if bucket.task:
                raise InvalidArgumentError(
                    "a weight got a second gradient in one backward pass, after its first had been sent; "
                    "use checkpointing with use_reentrant=False"
                )
            return
        self._ready.add(weight)
        bucket.missing -= 1
        while self._started < len(self._buckets) and not self._buckets[self._started].missing:
            self._start_next()

    def _start_next(self) -> None:
        with torch.no_grad():
            self._attempt(self._buckets[self._started].start)
        self._started += 1

    @never_compiled
    def _end_pass(self) -> None:
        # `torch.autograd.grad` makes a pass that gives the weights nothing.
        if self._ready:
            self._average()
        self._is_in_pass = False

    def _average(self) -> None:
        while self._started < len(self._buckets):
            self._start_next()

        def finish(_: Group) -> None:
            for bucket in self._buckets:
                assert bucket.task
                bucket.task.wait()
                bucket.finish(self._sparse)

        with torch.no_grad():
            self._attempt(finish)
        self._reset()

    def _reset(self) -> None:
        for bucket in self._buckets:
            if bucket.task:
                # A call that has failed may still be using the bucket.
                with contextlib.suppress(Error):
                    bucket.task.wait()
            bucket.missing, bucket.task = len(bucket.weights), None
        self._ready.clear()
        self._started, self._is_behind, self._is_in_pass = 0, False, False

    def begin(self) -> None:
        self._is_in_step = True
        self.plan()

    def exchange(self, group: Group) -> None:
        if self._is_behind:
            self._average()

    def end(self, is_committed: bool) -> None:
        self._is_in_step = False
        if not is_committed:
            # After an exception in the pass, the calls that it had started might wait for ever.
            if any(bucket.task for bucket in self._buckets):
                self._plan, self._buckets = [], []
            self._reset()
            for weight in self._weights:
                weight.grad = None


class DataParallel(nn.Module):
    """What `Elastic.ddp` returns. Like PyTorch's DDP, it has the model as its `module`."""

    def __init__(self, module: nn.Module, reducer: Reducer) -> None:
        super().__init__()
        self.module, self._reducer = module, reducer

    def forward(self, *arguments: Any, **named: Any) -> Any:
        self._reducer.plan()
        outputs = self.module(*arguments, **named)
        self._reducer.watch(outputs)
        return outputs

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in here only add to the gradients. The next one outside, or else the commit, averages them."""
        was_syncing, self._reducer.is_syncing = self._reducer.is_syncing, False
        try:
            yield
        finally:
            self._reducer.is_syncing = was_syncing
