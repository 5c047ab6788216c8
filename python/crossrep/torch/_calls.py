"""The collectives of a process group, under the names and with the arguments that PyTorch uses."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._group import Action, Wire
from .._torch_checks import unwrapped
from . import _chunks, _sparse
from ._announcing import announce
from ._messages import BLOCK_TAG, Messages
from ._staging import Staging
from ._tensors import Span, direct_span, has_arithmetic, span, without_modes
from ._work import Work
from ._wrappers import Method, collective

_OPS = {"SUM": "sum", "AVG": "mean", "PRODUCT": "product", "MIN": "min", "MAX": "max"}
_OPS |= {"BAND": "and", "BOR": "or", "BXOR": "xor"}
_OPS_BY_TYPE = {getattr(dist.ReduceOp, name): op for name, op in _OPS.items()}
_INTEGERS = {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
# What `_op` gives for the mean of integers, which is a sum and then a division.
_INTEGER_MEAN = "integer mean"

# From this size on, the tensors of a list are sent one at a time, which saves copying them into one buffer.
_UNPACKED_BYTES_MIN = 1 << 20


def _op(options: Any, tensor: Tensor) -> str:
    kind, dtype = options.reduceOp.op, tensor.dtype
    if not has_arithmetic(dtype):
        raise TypeError(f"tensors of {dtype} can be moved, but not reduced")
    op = _OPS_BY_TYPE.get(kind) or str(kind.name)
    return _INTEGER_MEAN if op == "mean" and dtype in _INTEGERS else op


def _op_of_all(options: Any, tensors: list[Tensor]) -> str:
    ops = {_op(options, tensor) for tensor in tensors}
    if len(ops) != 1:
        raise ValueError(
            "a coalesced call needs some tensors, and cannot average integers together with floats"
        )
    return ops.pop()


def _check_list(tensors: Sequence[Tensor], size: int, like: Tensor, is_even: bool) -> list[int]:
    """Checks a list with a tensor for each rank, and returns their element counts."""
    counts = [tensor.numel() for tensor in tensors]
    if len(tensors) != size or any(tensor.dtype != like.dtype for tensor in tensors):
        raise ValueError(f"the list must have a tensor of {like.dtype} for each of the {size} ranks")
    if is_even and set(counts) != {like.numel()}:
        raise ValueError(f"each tensor of the list must have {like.numel()} elements, but they have {counts}")
    return counts


def _are_small_and_even(counts: Sequence[int], like: Tensor) -> bool:
    return len(set(counts)) == 1 and counts[0] * like.element_size() < _UNPACKED_BYTES_MIN


def _described(tensors: Sequence[Tensor]) -> str:
    return ", ".join(f"{tensor.dtype}[{tensor.numel()}]" for tensor in tensors)


class Calls(Messages):
    """What the `Backend` and the adapter share. It is a base class of both, beside PyTorch's own."""

    def _is_packed(self, counts: Sequence[int], like: Tensor) -> bool:
        """Whether a list's blocks of these element counts go in one call, or in the chunks of one."""
        return _are_small_and_even(counts, like) or self.has_gpus and len(set(counts)) == 1

    def _chunked(
        self,
        options: Any,
        action: Action,
        inputs: list[Tensor],
        outputs: list[Tensor],
        results: list[Tensor] | None = None,
    ) -> Work | None:
        """Makes a call in chunks, if it is worth that. A call in place has the same list twice."""
        if not _chunks.is_worth_cutting(action, inputs, outputs, self.rank_count):
            return None
        _chunks.block_counts(action, inputs, outputs, self.rank_count)

        def make_calls(staging: Staging) -> None:
            _chunks.exchange(
                self.native,
                staging,
                action,
                staging.outputs if inputs is outputs else staging.inputs,
                staging.outputs,
            )

        return self._staged(options, inputs, outputs, make_calls, results)

    def _integer_mean(self, method: Method, options: Any, *arguments: Any, has_result: bool = True) -> Work:
        """Sums with `method`, and then divides, rounding towards zero."""
        announce(self.native, ("all_reduce", "sum"), "a mean of integers", options.asyncOp)
        summing = type(options)()
        summing.asyncOp = options.asyncOp
        if hasattr(options, "rootRank"):
            summing.rootRank = options.rootRank
        work: Work = method.__wrapped__(self, *arguments, summing)  # type: ignore[attr-defined]

        def divide(staging: Staging) -> None:
            work.wait()
            for tensor in staging.outputs:
                staging.update(tensor).div_(self.rank_count, rounding_mode="trunc")

        return self._staged(options, [], work.results, divide, is_single_call=True) if has_result else work

    def _in_place(self, options: Any, action: Action, tensors: list[Tensor], is_written: bool = True) -> Work:
        """One native call on one tensor, which on some ranks it only reads."""
        (tensor,) = tensors
        if self.has_gpus:
            inputs = [] if action[0] == "broadcast" and is_written else tensors
            if work := self._chunked(options, action, inputs, tensors if is_written else [], tensors):
                return work
        if memory := direct_span(tensor):
            return self._work(self.native.exchange(action, memory, memory, None, options.asyncOp), tensors)

        def make_calls(staging: Staging) -> None:
            stage = staging.update if is_written else staging.read
            memory = span(stage(staging.outputs[0]))
            self.native.exchange(action, memory, memory)

        return self._staged(options, [], tensors, make_calls, is_single_call=True)

    def _direct_spans(self, action: Action, input: Tensor, output: Tensor) -> tuple[Span, Span] | None:
        """Returns the memory of the input and of the output, or None if the call must be staged.

        An input that may overlap the output is staged, because the native module would copy it before earlier calls had
        finished. It copies nothing for an all-gather whose input is its own block of the output, as in FSDP.
        """
        read, written = direct_span(input), direct_span(output)
        if not read or not written:
            return None
        if read[0] is not written[0]:
            return read, written
        is_own_block = action[0] == "all_gather" and read[1] == written[1] + self.own_rank * input.nbytes
        return (read, written) if is_own_block else None

    def _single(self, options: Any, action: Action, input: Tensor, output: Tensor) -> Work:
        """One native call from one tensor into another."""
        if self.has_gpus and (work := self._chunked(options, action, [input], [output])):
            return work
        if spans := self._direct_spans(action, input, output):
            return self._work(self.native.exchange(action, *spans, None, options.asyncOp), [output])
        return self._whole(options, action, [input], [output])

    def _packed(self, options: Any, action: Action, inputs: list[Tensor], outputs: list[Tensor]) -> Work:
        """One native call, with the tensors of each list end to end. A list is empty on a rank that does not use it."""
        chunked = self._chunked(options, action, inputs, outputs) if self.has_gpus else None
        return chunked or self._whole(options, action, inputs, outputs)

    def _whole(self, options: Any, action: Action, inputs: list[Tensor], outputs: list[Tensor]) -> Work:
        """Like `_packed`, but never in chunks."""

        def make_calls(staging: Staging) -> None:
            read = span(staging.read_packed(staging.inputs)) if staging.inputs else None
            written = span(staging.write_packed(staging.outputs)) if staging.outputs else None
            self.native.exchange(action, read, written)

        return self._staged(options, inputs, outputs, make_calls, is_single_call=True)

    def _coalesced(self, options: Any, action: Action, inputs: list[Tensor], outputs: list[Tensor]) -> Work:
        """One native call for several pairs of an input and an output."""
        if self.has_gpus and any(
            _chunks.is_worth_cutting(action, [a], [b], self.rank_count)
            for a, b in zip(inputs, outputs, strict=True)
        ):

            def make_each(staging: Staging) -> None:
                announce(self.native, action, _described(staging.outputs))
                for source, target in zip(
                    staging.outputs if inputs is outputs else staging.inputs, staging.outputs
                ):
                    _chunks.exchange(self.native, staging, action, [source], [target])

            return self._staged(options, inputs, outputs, make_each)
        pairs = [self._direct_spans(action, *pair) for pair in zip(inputs, outputs, strict=True)]
        if all(pairs):
            read, written = [pair[0] for pair in pairs if pair], [pair[1] for pair in pairs if pair]
            return self._work(self.native.exchange(action, read, written, "", options.asyncOp), outputs)

        def make_calls(staging: Staging) -> None:
            read = [span(staging.read(tensor)) for tensor in staging.inputs]
            written = [span(staging.write(tensor)) for tensor in staging.outputs]
            self.native.exchange(action, read, written, "")

        return self._staged(options, inputs, outputs, make_calls, is_single_call=True)

    def _gather_as_messages(self, root: int, sent: Tensor, blocks: list[Tensor]) -> None:
        """A gather of dense tensors, straight into the root's `blocks`. It blocks."""
        # These come first, so that no message is sent unless all ranks make the same call.
        announce(self.native, ("gather", root), f"blocks of {_described([sent])}")
        self.native.barrier(False)
        if root != self.own_rank:
            self.native.start_send(span(sent), root, BLOCK_TAG).wait()
            return
        tasks = [
            self.native.start_receive(span(it), peer, BLOCK_TAG)
            for peer, it in enumerate(blocks)
            if peer != root
        ]
        # The messages move in the background while the root copies its own block.
        blocks[root].view(-1).copy_(sent.view(-1))
        for task in tasks:
            task.wait()

    @collective
    def allreduce(self, tensors: list[Tensor], options: Any) -> Work:
        (tensor,) = tensors
        op = _op(options, tensor)
        if tensor.is_sparse:
            if op != "sum":
                raise ValueError("sparse tensors can only be summed")
            sparse = unwrapped(tensor)
            with without_modes():
                parts = [sparse._indices(), sparse._values()]
            return self._staged(
                options, parts, [], lambda _: _sparse.all_reduce(self.native, sparse), tensors
            )
        if op == _INTEGER_MEAN:
            return self._integer_mean(Calls.allreduce, options, tensors)
        if op != "PREMUL_SUM":
            return self._in_place(options, ("all_reduce", op), tensors)
        factor = options.reduceOp.__getstate__()[1]

        def make_calls(staging: Staging) -> None:
            values = staging.update(staging.outputs[0])
            values.mul_(factor.cpu().view(()) if isinstance(factor, Tensor) else factor)
            self.native.exchange(("all_reduce", "sum"), span(values), span(values))

        return self._staged(options, [], tensors, make_calls)

    @functools.partial(collective, is_own=True)
    def allreduce_with_wire(self, tensor: Tensor, wire: Wire, options: Any) -> Work:
        return self._in_place(options, ("all_reduce", (_op(options, tensor), wire)), [tensor])

    @collective
    def allreduce_coalesced(self, tensors: list[Tensor], options: Any) -> Work:
        action = ("all_reduce", _op_of_all(options, tensors))
        if action[1] == _INTEGER_MEAN:
            return self._integer_mean(Calls.allreduce_coalesced, options, tensors)
        spans = [direct_span(tensor) for tensor in tensors]
        if all(spans) and not self.has_gpus:
            return self._work(self.native.exchange(action, spans, spans, "", options.asyncOp), tensors)
        return self._coalesced(options, action, tensors, tensors)

    @collective
    def reduce(self, tensors: list[Tensor], options: Any) -> Work:
        root, op = options.rootRank, _op(options, tensors[0])
        if op == _INTEGER_MEAN:
            return self._integer_mean(Calls.reduce, options, tensors, has_result=root == self.own_rank)
        return self._in_place(options, ("reduce", op, root), tensors, root == self.own_rank)

    @collective
    def broadcast(self, tensors: list[Tensor], options: Any) -> Work:
        root = options.rootRank
        return self._in_place(options, ("broadcast", root), tensors, root != self.own_rank)

    @collective
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any) -> Work:
        (blocks,), (tensor,), own = outputs, inputs, self.own_rank
        counts = _check_list(blocks, self.rank_count, tensor, is_even=False)
        _check_list([blocks[own]], 1, tensor, is_even=True)
        if self._is_packed(counts, tensor):
            return self._packed(options, ("all_gather",), inputs, blocks)

        def make_chunked_calls(staging: Staging) -> None:
            announce(self.native, ("all_gather",), _described(staging.outputs))
            source = _chunks.apart_from(staging.inputs[0], staging.outputs[:own])
            for root, block in enumerate(staging.outputs):
                _chunks.exchange(
                    self.native, staging, ("broadcast", root), [source] if root == own else [], [block]
                )

        def make_calls(staging: Staging) -> None:
            announce(self.native, ("all_gather",), _described(staging.outputs))
            read = span(staging.read_before(staging.inputs[0], staging.outputs[:own]))
            for root, block in enumerate(staging.outputs):
                self.native.exchange(
                    ("broadcast", root), read if root == own else None, span(staging.write(block))
                )

        return self._staged(options, inputs, blocks, make_chunked_calls if self.has_gpus else make_calls)

    @collective
    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any) -> Work:
        if any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise ValueError(f"each rank's list must have {len(inputs)} tensors, as the inputs do")
        if len({tensor.dtype for tensor in inputs}) > 1:
            raise ValueError("the inputs must all be of one type")
        for index, tensor in enumerate(inputs):
            _check_list([of_rank[index] for of_rank in outputs], self.rank_count, tensor, is_even=True)
        blocks = [tensor for of_rank in outputs for tensor in of_rank]
        action = ("all_gather",)
        if not (self.has_gpus and _chunks.is_worth_cutting(action, inputs, blocks, self.rank_count)):
            return self._whole(options, action, inputs, blocks)

        def make_calls(staging: Staging) -> None:
            announce(self.native, action, _described(staging.inputs))
            for index, source in enumerate(staging.inputs):
                targets = staging.outputs[index :: len(inputs)]
                _chunks.exchange(self.native, staging, action, [source], targets)

        return self._staged(options, inputs, blocks, make_calls)

    @collective
    def all_gather_single(self, output: Tensor, input: Tensor, options: Any) -> Work:
        return self._single(options, ("all_gather",), input, output)

    @collective
    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], options: Any) -> Work:
        return self._coalesced(options, ("all_gather",), inputs, outputs)

    @collective
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any) -> Work:
        (tensor,), root = inputs, options.rootRank
        blocks = outputs[0] if root == self.own_rank else []
        if root == self.own_rank:
            _check_list(blocks, self.rank_count, tensor, is_even=True)
        if self._is_packed([tensor.numel()], tensor):
            return self._packed(options, ("gather", root), inputs, blocks)

        def make_calls(staging: Staging) -> None:
            others = staging.outputs[:root] + staging.outputs[root + 1 :]
            sent = staging.read_before(staging.inputs[0], others)
            self._gather_as_messages(root, sent, [staging.write(it) for it in staging.outputs])

        return self._staged(options, inputs, blocks, make_calls)

    @collective
    def gather_single(self, output: Tensor, input: Tensor, options: Any) -> Work:
        if options.rootRank != self.own_rank:
            return self._packed(options, ("gather", options.rootRank), [input], [])
        return self._single(options, ("gather", options.rootRank), input, output)

    @collective
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], options: Any) -> Work:
        (tensor,), root = outputs, options.rootRank
        blocks = inputs[0] if root == self.own_rank else []
        if root == self.own_rank:
            _check_list(blocks, self.rank_count, tensor, is_even=True)
        if self.has_gpus or root != self.own_rank:
            return self._packed(options, ("scatter", root), blocks, outputs)

        def make_calls(staging: Staging) -> None:
            reads = [span(staging.read_before(block, staging.outputs)) for block in staging.inputs]
            self.native.scatter_blocks(reads, span(staging.write(staging.outputs[0])))

        return self._staged(options, blocks, outputs, make_calls, is_single_call=True)

    @collective
    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], options: Any) -> Work:
        (tensor,), (blocks,), op, own = outputs, inputs, _op(options, outputs[0]), self.own_rank
        if op == _INTEGER_MEAN:
            return self._integer_mean(Calls.reduce_scatter, options, outputs, inputs)
        counts = _check_list(blocks, self.rank_count, tensor, is_even=False)
        _check_list([blocks[own]], 1, tensor, is_even=True)
        if self._is_packed(counts, tensor):
            return self._packed(options, ("reduce_scatter", op), blocks, outputs)

        def make_chunked_calls(staging: Staging) -> None:
            announce(self.native, ("reduce_scatter", op), _described(staging.inputs))
            sources = [
                _chunks.apart_from(block, staging.outputs if root > own else [])
                for root, block in enumerate(staging.inputs)
            ]
            for root, source in enumerate(sources):
                _chunks.exchange(
                    self.native,
                    staging,
                    ("reduce", op, root),
                    [source],
                    staging.outputs if root == own else [],
                )

        def make_calls(staging: Staging) -> None:
            announce(self.native, ("reduce_scatter", op), _described(staging.inputs))
            written = span(staging.write(staging.outputs[0]))
            reads = [
                span(staging.read_before(block, staging.outputs if root > own else []))
                for root, block in enumerate(staging.inputs)
            ]
            for root, read in enumerate(reads):
                self.native.exchange(("reduce", op, root), read, written if root == own else None)

        return self._staged(options, blocks, outputs, make_chunked_calls if self.has_gpus else make_calls)

    @collective
    def reduce_scatter_single(self, output: Tensor, input: Tensor, options: Any) -> Work:
        if (op := _op(options, input)) == _INTEGER_MEAN:
            return self._integer_mean(Calls.reduce_scatter_single, options, output, input)
        return self._single(options, ("reduce_scatter", op), input, output)

    @collective
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], options: Any
    ) -> Work:
        if (op := _op_of_all(options, inputs)) == _INTEGER_MEAN:
            return self._integer_mean(Calls.reduce_scatter_single_coalesced, options, outputs, inputs)
        return self._coalesced(options, ("reduce_scatter", op), inputs, outputs)

    @collective
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], options: Any) -> Work:
        sent = _check_list(inputs, self.rank_count, inputs[0], is_even=False)
        received = _check_list(outputs, self.rank_count, inputs[0], is_even=False)
        return self._packed(options, ("all_to_all_ragged", sent, received), inputs, outputs)

    @collective
    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_splits: list[int], input_splits: list[int], options: Any
    ) -> Work:
        def counts(tensor: Tensor, splits: list[int]) -> list[int]:
            rows = splits or [tensor.shape[0] // self.rank_count] * self.rank_count
            row_size = math.prod(tensor.shape[1:])
            return [count * row_size for count in rows]

        # One rank's splits may be even, and so left out, while another's are not.
        action = ("all_to_all_ragged", counts(input, input_splits), counts(output, output_splits))
        return self._single(options, action, input, output)

    @collective
    def barrier(self, options: Any) -> Work:
        return self._work(self.native.barrier(options.asyncOp), [])
