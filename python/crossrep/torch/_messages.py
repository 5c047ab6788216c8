"""A process group's sends and receives, and the barrier that is made of them."""

import contextlib
import threading
import time
from datetime import timedelta

import torch
from torch import Tensor

from .. import _native
from .._errors import Error, TimeoutError
from . import _chunks
from ._gpu import SideStream
from ._rank import Rank
from ._staging import Staging, copy, host_room
from ._tensors import Span, direct_span, is_plain, span, without_modes
from ._work import PendingWork, Work
from ._wrappers import message

# PyTorch's own tags have 32 bits.
BLOCK_TAG, _BARRIER_TAG = 1 << 63, (1 << 63) + 1


def _native_tag(tag: int) -> int:
    return tag & 0xFFFFFFFF


class _Upload:
    """Copies a message to a GPU as it arrives."""

    def __init__(self, side: SideStream, target: Tensor) -> None:
        self.side, self.target = side, target.view(-1)
        self.room = host_room(self.target.shape, [target])
        self.copied = 0
        self.lock = threading.RLock()

    def copy_until(self, end_bytes: int) -> None:
        with self.lock, without_modes(), self.side.active():
            start, end = self.copied, end_bytes // self.room.element_size()
            if start < end:
                copy(self.target[start:end], self.room[start:end])
                self.copied = end


class Messages(Rank):
    def _send_from_gpu(self, side: SideStream, tensor: Tensor, destination: int, tag: int) -> _native.Task:
        """Sends each chunk once it has reached the host."""
        room = host_room(tensor.shape, [tensor])
        pairs = [(room, tensor)]
        if is_plain(tensor):
            count = _chunks.chunk_count(tensor.nbytes)
            pairs = [
                (_chunks.chunk_of(room.view(-1), it, count), _chunks.chunk_of(tensor.view(-1), it, count))
                for it in range(count)
            ]
        copies = []
        with side.active():
            for part, chunk in pairs:
                copy(part, chunk)
                copies.append((side.stream.record_event(), part.nbytes))
        readiness = _native.Readiness()
        task = self.native.start_send(span(room), destination, tag, readiness)

        def release() -> None:
            ready = 0
            for event, size in copies:
                event.synchronize()
                self.native.release(readiness, ready := ready + size)

        self.chores.push(release)
        return task

    @message
    def send(self, tensors: list[Tensor], destination: int, tag: int) -> Work:
        (tensor,), tag = tensors, _native_tag(tag)
        if memory := direct_span(tensor):
            return PendingWork(self, self.native.start_send(memory, destination, tag), tensors)
        staging = Staging(tensors, [])
        with without_modes():
            if staging.side:
                task = self._send_from_gpu(staging.side, staging.inputs[0], destination, tag)
            else:
                task = self.native.start_send(span(staging.read(staging.inputs[0])), destination, tag)
        return PendingWork(self, task, tensors)

    def _receive(self, tensors: list[Tensor], sender: int | None, tag: int) -> Work:
        (tensor,), tag = tensors, _native_tag(tag)
        if memory := direct_span(tensor):
            work = PendingWork(self, self.native.start_receive(memory, sender, tag), tensors)
        else:
            work = self._receive_staged(Staging([], tensors), tensors, sender, tag)
        work.is_receive = True
        return work

    def _receive_staged(
        self, staging: Staging, tensors: list[Tensor], sender: int | None, tag: int
    ) -> PendingWork:
        target, side = staging.outputs[0], staging.side

        def store() -> None:
            with without_modes(), side.active() if side else contextlib.nullcontext():
                staging.store_results()

        with without_modes():
            if side and is_plain(target):
                upload = _Upload(side, target)
                progress = self.chores, _chunks.CHUNK_BYTES_MIN, upload.copy_until
                task = self.native.start_receive(span(upload.room), sender, tag, progress)
                work = PendingWork(self, task, tensors, lambda: upload.copy_until(upload.room.nbytes))
            else:
                task = self.native.start_receive(span(staging.write(target)), sender, tag)
                work = PendingWork(self, task, tensors, store)
        work.side = side
        return work

    @message
    def recv(self, tensors: list[Tensor], sender: int, tag: int) -> Work:
        return self._receive(tensors, sender, tag)

    @message
    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self._receive(tensors, None, tag)

    def meet_at_rank_0(self, timeout: timedelta, names_all: bool) -> None:
        """`monitored_barrier`. Rank 0 names the first rank that is late, or all. Scripts look for Gloo's words in the errors."""
        with without_modes():
            nothing = span(torch.empty(0, device="cpu"))
        if self.own_rank == 0:
            return self._await_others(nothing, timeout, names_all)
        try:
            self.native.send(nothing, 0, _BARRIER_TAG)
            answer = self.native.start_receive(nothing, 0, _BARRIER_TAG)
            # Rank 0 may wait as long for the others. Only then does the group's timeout start.
            if not answer.wait(timeout.total_seconds()):
                answer.wait()
        except Error as error:
            reached = f"Rank {self.own_rank} successfully reached monitoredBarrier"
            text = f"{reached}, but received errors while waiting for send/recv from rank 0: {error}"
            raise self.explain(type(error)(text, error.ranks)) from None

    def _await_others(self, nothing: Span, timeout: timedelta, names_all: bool) -> None:
        others, limit = range(1, self.rank_count), f"{timeout // timedelta(milliseconds=1)} ms"
        deadline = time.monotonic() + timeout.total_seconds()
        tasks = [self.native.start_receive(nothing, rank, _BARRIER_TAG) for rank in others]
        late, cause = list[int](), ""
        for rank, task in zip(others, tasks):
            try:
                late += [] if task.wait(max(0, deadline - time.monotonic())) else [rank]
            except Error as error:
                late, cause = error.ranks or [rank], f": {error}"
                break
        if not late and (timeout or not others):
            for rank in others:
                self.native.send(nothing, rank, _BARRIER_TAG)
            return
        late = late if names_all else late[:1]
        text = f"{'Ranks' if names_all else 'Rank'} {', '.join(map(str, late))} failed to pass monitoredBarrier in {limit}{cause}"
        text = text if timeout else f"Rank 0 timed out in monitoredBarrier after {limit}"
        self.native.abort(text)
        raise self.explain(TimeoutError(text, late))
