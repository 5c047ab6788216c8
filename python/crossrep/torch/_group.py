"""The process group. Its methods have the names and arguments that `torch.distributed` calls."""

import contextlib
import functools
import math
import types
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, ParamSpec, cast

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _lifetime
from .._errors import Error, InvalidArgumentError, TimeoutError
from . import _meeting, _sparse
from ._tensors import Finish, Span, copy, packed, source, target, unpacked
from ._work import Finisher, OnThread, Task, Work, all_of

P = ParamSpec("P")

_OPS = {"SUM": "sum", "AVG": "mean", "PRODUCT": "product", "MIN": "min", "MAX": "max"}
_OPS |= {"BAND": "and", "BOR": "or", "BXOR": "xor"}
_OPS_BY_TYPE = {getattr(dist.ReduceOp, name): op for name, op in _OPS.items()}
# PyTorch turns their short forms, such as `group.allreduce(tensor)`, into calls with options.
_OVERLOADED = {"allreduce", "broadcast", "reduce", "allgather", "gather", "scatter", "reduce_scatter"}
# For callers that give no options.
_DEFAULTS = types.SimpleNamespace(
    asyncOp=True, reduceOp=dist.ReduceOp(dist.ReduceOp.SUM), timeout=timedelta(0)
)

# A list of tensors this large goes a tensor at a time, which spares packing it.
_UNPACKED_BYTES_MIN = 1 << 20
# PyTorch's own tags have 32 bits.
_BLOCK_TAG = 1 << 63
# What PyTorch asks of the backend that it expects behind a group.
_BACKEND = types.SimpleNamespace(supports_coalescing=False, supports_splitting=False)


def _op(options: Any) -> str:
    kind = options.reduceOp.op
    return _OPS_BY_TYPE.get(kind) or str(kind.name)


def _collective(method: Callable[P, Work]) -> Callable[P, Work]:
    """A call that fails before it is made still counts, or this rank's next one could pass for it."""

    short_forms = getattr(dist.ProcessGroup, method.__name__) if method.__name__ in _OVERLOADED else None

    @functools.wraps(method)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> Work:
        if short_forms and not type(args[-1]).__name__.endswith("Options"):
            return cast("Work", short_forms(*args, **kwargs))
        group = cast("ProcessGroup", args[0])
        try:
            try:
                return method(*args, **kwargs)
            except Error:
                raise
            except Exception as cause:
                group.native.refuse(str(cause))
        except Error as error:
            raise group.explain(error) from error.__context__

    return guarded


def _check(tensors: Sequence[Tensor], size: int, like: Tensor, is_even: bool) -> list[int]:
    """Returns the count of each rank's tensor."""
    counts = [tensor.numel() for tensor in tensors]
    if len(tensors) != size or any(tensor.dtype != like.dtype for tensor in tensors):
        raise ValueError(f"the list must have a tensor of {like.dtype} for each of the {size} ranks")
    if is_even and set(counts) != {like.numel()}:
        raise ValueError(f"each tensor of the list must have {like.numel()} elements, but they have {counts}")
    return counts


def _is_packed(tensors: Sequence[Tensor]) -> bool:
    return len({tensor.numel() for tensor in tensors}) == 1 and tensors[0].nbytes < _UNPACKED_BYTES_MIN


def _all(finishes: Sequence[Finish]) -> Finish:
    return (lambda: [finish() for finish in finishes if finish]) if any(finishes) else None


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, options: Any) -> None:
        super().__init__(options.group_rank, options.group_size)
        self.own_rank, self.count = options.group_rank, options.group_size
        self.global_ranks = list(options.global_ranks_in_group) or list(range(self.count))
        self.names = {"name": options.group_id, "description": ""}
        self.finisher, self.any_source, self.has_failed = Finisher(), dict[int, Finisher](), False
        try:
            self.native = _meeting.join(
                options.store, self.own_rank, self.count, options.timeout.total_seconds()
            )
        except Error as error:
            raise self.explain(error) from None
        self.close = _lifetime.end_with(self, self.native, self.finisher.drain)
        self.store = options.store

    def explain(self, error: Error) -> Error:
        """A sub-group's errors count its own ranks."""
        self.has_failed |= not isinstance(error, InvalidArgumentError)
        if not error.ranks or self.global_ranks == list(range(self.count)):
            return error
        blamed = [self.global_ranks[rank] for rank in error.ranks]
        notes = ", ".join(f"rank {own} is global rank {rank}" for own, rank in zip(error.ranks, blamed))
        return type(error)(f"{error} (in this process group, {notes})", blamed)

    def work(self, task: Task | None, results: list[Tensor], finish: Finish) -> Work:
        return Work(task, results, finish, self.explain, self.finisher)

    def pass_blocks(
        self, options: Any, name: str, sent: dict[int, Tensor], received: dict[int, Tensor]
    ) -> Work:
        """A gather or a scatter as messages, with tensors by peer. A barrier checks that all ranks mean the same."""
        own, like, is_async = self.own_rank, [*sent.values(), *received.values()][0], options.asyncOp
        if own in sent:
            copy([received[own]], [sent[own]])
        reads = {peer: source(tensor) for peer, tensor in sent.items() if peer != own}
        writes = {peer: target(tensor) for peer, tensor in received.items() if peer != own}
        layout = f"blocks of {like.dtype}[{like.numel()}]"
        tasks = [
            self.native.exchange((name, options.rootRank), [], [], layout, is_async),
            self.native.barrier(is_async),
        ]
        tasks += [self.native.send(read, peer, _BLOCK_TAG, is_async) for peer, read in reads.items()]
        tasks += [
            self.native.receive(dense, peer, _BLOCK_TAG, is_async) for peer, (dense, _) in writes.items()
        ]
        return self.work(
            all_of(tasks), list(received.values()), _all([finish for _, finish in writes.values()])
        )

    def exchange(
        self,
        options: Any,
        action: tuple[Any, ...],
        read: Span | None,
        written: tuple[Span | None, Finish],
        results: list[Tensor],
    ) -> Work:
        task = self.native.exchange(action, read, written[0], None, options.asyncOp)
        return self.work(task, results, written[1])

    def fused(
        self, options: Any, action: tuple[Any, ...], inputs: list[Tensor] | None, outputs: list[Tensor]
    ) -> Work:
        """Without inputs, it is in place."""
        written = [target(tensor, inputs is None) for tensor in outputs]
        spans = [span for span, _ in written]
        read = (
            spans if inputs is None else [source(tensor) for tensor, _ in zip(inputs, outputs, strict=True)]
        )
        task = self.native.exchange(action, read, spans, "", options.asyncOp)
        return self.work(task, outputs, _all([finish for _, finish in written]))

    @_collective
    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work:
        (tensor,), op = tensors, _op(opts)
        if tensor.is_sparse:
            task, finish = _sparse.all_reduce(self.native, tensor, op, opts.asyncOp)
            return self.work(task, tensors, finish)
        if op == "PREMUL_SUM":
            tensor.data.mul_(opts.reduceOp.__getstate__()[1])
            op = "sum"
        written = target(tensor, True)
        return self.exchange(opts, ("all_reduce", op), written[0], written, tensors)

    @_collective
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = _DEFAULTS) -> Work:
        return self.fused(opts, ("all_reduce", _op(opts)), None, tensors)

    @_collective
    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        (tensor,) = tensors
        written = target(tensor, True)
        return self.exchange(opts, ("reduce", _op(opts), opts.rootRank), written[0], written, tensors)

    @_collective
    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:
        (tensor,) = tensors
        is_root = opts.rootRank == self.own_rank
        dense, finish = target(tensor, is_root)
        return self.exchange(
            opts, ("broadcast", opts.rootRank), dense, (dense, None if is_root else finish), tensors
        )

    @_collective
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        (blocks,), (tensor,) = outputs, inputs
        _check(blocks, self.count, tensor, is_even=False)
        if _is_packed(blocks):
            return self.exchange(opts, ("all_gather",), source(tensor), unpacked(blocks), blocks)
        _check([blocks[self.own_rank]], 1, tensor, is_even=True)
        read, written = source(tensor), [target(block) for block in blocks]
        tasks = [
            self.native.exchange(
                ("broadcast", rank), read if rank == self.own_rank else None, dense, None, opts.asyncOp
            )
            for rank, (dense, _) in enumerate(written)
        ]
        return self.work(all_of(tasks), blocks, _all([finish for _, finish in written]))

    @_collective
    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = _DEFAULTS
    ) -> Work:
        for index, tensor in enumerate(inputs):
            _check(
                [of_rank[index] for of_rank in outputs],
                self.count,
                inputs[0].new_empty(tensor.shape),
                is_even=True,
            )
        blocks = [tensor for of_rank in outputs for tensor in of_rank]
        return self.exchange(opts, ("all_gather",), packed(inputs), unpacked(blocks), blocks)

    @_collective
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = _DEFAULTS) -> Work:
        return self.exchange(opts, ("all_gather",), source(input), target(output), [output])

    @_collective
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = _DEFAULTS
    ) -> Work:
        return self.fused(opts, ("all_gather",), inputs, outputs)

    @_collective
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        (tensor,), root = inputs, opts.rootRank
        blocks = outputs[0] if root == self.own_rank else []
        if root == self.own_rank:
            _check(blocks, self.count, tensor, is_even=True)
        if _is_packed(inputs):
            written = unpacked(blocks) if blocks else (None, None)
            return self.exchange(opts, ("gather", root), source(tensor), written, blocks)
        return self.pass_blocks(opts, "gather", {root: tensor}, dict(enumerate(blocks)))

    @_collective
    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self.exchange(opts, ("gather", opts.rootRank), source(input), target(output), [output])

    @_collective
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        (tensor,), root = outputs, opts.rootRank
        blocks = inputs[0] if root == self.own_rank else []
        if root == self.own_rank:
            _check(blocks, self.count, tensor, is_even=True)
        if _is_packed(outputs):
            read = packed(blocks) if blocks else None
            return self.exchange(opts, ("scatter", root), read, target(tensor), outputs)
        return self.pass_blocks(opts, "scatter", dict(enumerate(blocks)), {root: tensor})

    @_collective
    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        (tensor,), (blocks,), op = outputs, inputs, _op(opts)
        _check(blocks, self.count, tensor, is_even=False)
        if _is_packed(blocks):
            return self.exchange(opts, ("reduce_scatter", op), packed(blocks), target(tensor), outputs)
        _check([blocks[self.own_rank]], 1, tensor, is_even=True)
        (dense, finish), sources = target(tensor), [source(block) for block in blocks]
        tasks = [
            self.native.exchange(
                ("reduce", op, rank), read, dense if rank == self.own_rank else None, None, opts.asyncOp
            )
            for rank, read in enumerate(sources)
        ]
        return self.work(all_of(tasks), outputs, finish)

    @_collective
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = _DEFAULTS) -> Work:
        return self.exchange(opts, ("reduce_scatter", _op(opts)), source(input), target(output), [output])

    @_collective
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = _DEFAULTS
    ) -> Work:
        return self.fused(opts, ("reduce_scatter", _op(opts)), inputs, outputs)

    @_collective
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = _DEFAULTS) -> Work:
        sent, received = (
            _check(tensors, self.count, inputs[0], is_even=False) for tensors in (inputs, outputs)
        )
        return self.exchange(
            opts, ("all_to_all_ragged", sent, received), packed(inputs), unpacked(outputs), outputs
        )

    @_collective
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any = _DEFAULTS,
    ) -> Work:
        def counts(tensor: Tensor, splits: list[int]) -> list[int]:
            rows = splits or [len(tensor) // self.count] * self.count
            return [count * math.prod(tensor.shape[1:]) for count in rows]

        # One rank's splits may be even, and so left out, while another's are not.
        action = ("all_to_all_ragged", counts(input, input_splits), counts(output, output_splits))
        return self.exchange(opts, action, source(input), target(output), [output])

    @_collective
    def barrier(self, opts: Any = _DEFAULTS) -> Work:
        has_limit = opts.timeout > timedelta(0) and not opts.asyncOp
        work = self.work(self.native.barrier(opts.asyncOp or has_limit), [], None)
        if has_limit:
            work.settle(opts.timeout.total_seconds())
            if not work.is_completed():
                self.native.abort(f"its barrier timed out after {opts.timeout}")
                raise TimeoutError(f"the barrier has not finished after {opts.timeout}")
        if not opts.asyncOp:
            self.finisher.drain()
        return work

    def send(self, tensors: list[Tensor], destination: int, tag: int) -> Work:
        (tensor,) = tensors
        return Work(
            self.native.send(source(tensor), destination, tag, True), tensors, None, self.explain, None
        )

    def recv(self, tensors: list[Tensor], sender: int, tag: int) -> Work:
        dense, finish = target(tensors[0])
        work = Work(self.native.receive(dense, sender, tag, True), tensors, finish, self.explain, None)
        work.sender = sender
        return work

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        (dense, finish), senders = target(tensors[0]), list[int]()

        def receive() -> None:
            senders.append(self.native.probe(tag))
            self.native.receive(dense, senders[0], tag, False)

        def note_sender() -> None:
            work.sender = senders[0]

        # Those with one tag take turns, so that no two wait for the same message.
        task = OnThread(self.any_source.setdefault(tag, Finisher()), receive)
        work = Work(task, tensors, _all([finish, note_sender]), self.explain, None)
        return work

    # Their names before PyTorch 2.13.
    _allgather_base, _reduce_scatter_base, alltoall_base = (
        all_gather_single,
        reduce_scatter_single,
        all_to_all_single,
    )
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def shutdown(self) -> None:
        """A group that has failed already does not raise again, since this is called while cleaning up."""
        with contextlib.suppress(Error) if self.has_failed else contextlib.nullcontext():
            self.close()

    def abort(self) -> None:
        self.native.abort("its process group was aborted")
        with contextlib.suppress(Error):
            self.close()

    def set_timeout(self, timeout: timedelta) -> None:
        warnings.warn("a crossrep process group keeps the timeout that it was made with", stacklevel=2)

    def get_group_store(self) -> Any:
        return self.store

    def getBackendName(self) -> str:
        return "crossrep"

    def _get_backend_name(self) -> str:
        return "crossrep"

    def _get_backend(self, device: torch.device) -> Any:
        return _BACKEND

    def getGroupName(self) -> str:
        return str(self.names["name"])

    def _set_group_name(self, name: str) -> None:
        self.names["name"] = name

    def _set_group_desc(self, description: str) -> None:
        self.names["description"] = description

    group_name = property(getGroupName)
    group_desc = property(lambda self: self.names["description"])

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]
