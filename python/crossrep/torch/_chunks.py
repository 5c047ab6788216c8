"""Cuts a large collective into several calls, so that the copies to and from a GPU overlap with them.

Each call carries one *chunk* of every block. All ranks must cut alike, whichever device their own tensors are on. So a
group cuts its calls if any of its ranks has a GPU.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._group import Action
from . import _gpu
from ._announcing import announce
from ._staging import Staging, copy, host_room, is_dense
from ._tensors import is_plain, span

CHUNK_BYTES_MIN = 2 << 20
# More would save little of the copies' time, and each call drains the links.
_CHUNKS_MAX = 8
# Chunks start at multiples of this many elements, so that they cut no block of a wire format.
_ALIGNMENT = 4096

_READS_ALL_BLOCKS = {"reduce_scatter", "scatter"}
_WRITES_ALL_BLOCKS = {"all_gather", "gather"}


def chunk_count(total_bytes: int) -> int:
    return max(1, min(_CHUNKS_MAX, total_bytes // CHUNK_BYTES_MIN))


def chunk_of(block: Tensor, index: int, count: int) -> Tensor:
    size = -(-block.numel() // (count * _ALIGNMENT)) * _ALIGNMENT
    return block[index * size : (index + 1) * size]


def is_worth_cutting(action: Action, inputs: Sequence[Tensor], outputs: Sequence[Tensor], ranks: int) -> bool:
    """All ranks of a correct call give the same answer. Those of a ragged one do not know each other's sizes yet."""
    return action[0] == "all_to_all_ragged" or chunk_count(_total_bytes(action, inputs, outputs, ranks)) > 1


def _total_bytes(action: Action, inputs: Sequence[Tensor], outputs: Sequence[Tensor], ranks: int) -> int:
    read, written = sum(it.nbytes for it in inputs), sum(it.nbytes for it in outputs)
    if action[0] in _READS_ALL_BLOCKS:
        return read or written * ranks
    return written or read * ranks if action[0] in _WRITES_ALL_BLOCKS else max(read, written)


def block_counts(
    action: Action, inputs: Sequence[Tensor], outputs: Sequence[Tensor], ranks: int
) -> tuple[list[int], list[int]]:
    """The elements in each block of the input and of the output. Raises unless the tensors have as many."""
    if action[0] == "all_to_all_ragged":
        counts = action[1], action[2]
    else:
        blocks = (
            ranks if action[0] in _READS_ALL_BLOCKS else 1,
            ranks if action[0] in _WRITES_ALL_BLOCKS else 1,
        )
        size = _total_bytes(action, inputs, outputs, ranks) // (
            max(blocks) * [*inputs, *outputs][0].element_size()
        )
        counts = [size] * blocks[0], [size] * blocks[1]
    for role, tensors, sizes in zip(("input", "output"), (inputs, outputs), counts):
        if tensors and (total := sum(tensor.numel() for tensor in tensors)) != sum(sizes):
            raise ValueError(f"the {role} must have {sum(sizes)} elements, but has {total}")
    if len({tensor.dtype for tensor in [*inputs, *outputs]}) > 1:
        raise ValueError("the input and the output must be of one type")
    return counts


def _twin(tensor: Tensor) -> Tensor:
    """Contiguous memory of the same shape, on the same device."""
    return _gpu.cuda.empty_like(tensor) if _gpu.cuda.holds(tensor) else host_room(tensor.shape, [tensor])


def apart_from(tensor: Tensor, outputs: Sequence[Tensor]) -> Tensor:
    """The tensor, or a copy if it shares its storage with outputs that are written before it is read."""
    if tensor.untyped_storage().data_ptr() not in {it.untyped_storage().data_ptr() for it in outputs}:
        return tensor
    copy(twin := _twin(tensor), tensor)
    return twin


def _blocks(flat: list[Tensor], counts: list[int]) -> list[Tensor]:
    return list(flat[0].split_with_sizes(counts)) if len(flat) == 1 else flat


def _is_direct(chunks: list[Tensor]) -> bool:
    return len(chunks) == 1 and is_dense(chunks[0])


def exchange(
    native: _native.Rank, staging: Staging, action: Action, inputs: list[Tensor], outputs: list[Tensor]
) -> None:
    """Makes the calls, and blocks. The tensors are the staging's. A call in place has the same one in both lists."""
    read_counts, written_counts = block_counts(action, inputs, outputs, native.size)
    total = torch.tensor([_total_bytes(action, inputs, outputs, native.size)], device="cpu")
    is_ragged = action[0] == "all_to_all_ragged"
    if is_ragged:
        native.exchange(("all_reduce", "max"), span(total), span(total))
    count = chunk_count(int(total))
    if count > 1 and not is_ragged:
        # Tensors of two sizes may have equal chunks.
        announce(native, action, f"chunks of {int(total)} bytes in all")

    is_in_place = bool(inputs and outputs) and inputs[0] is outputs[0]
    written_storages = (
        set() if is_in_place else {it.untyped_storage().data_ptr() for it in outputs if it.is_cpu}
    )

    def readable(tensor: Tensor) -> Tensor:
        # On the host, an early chunk's result could overwrite a later chunk's input. A GPU's are all read first.
        if is_plain(tensor) and not (
            is_dense(tensor) and tensor.untyped_storage().data_ptr() in written_storages
        ):
            return tensor.view(-1)
        copy(twin := _twin(tensor), tensor)
        return twin.view(-1)

    sources = _blocks([readable(it) for it in inputs], read_counts)
    writable = [it if is_plain(it) else staging.store_later(it, _twin(it)) for it in outputs]
    targets = _blocks([it.view(-1) for it in writable], written_counts)

    def fetch(index: int) -> tuple[Tensor | None, list[int], Any]:
        """Starts to bring a chunk of each input block to the host. Returns them end to end, their sizes, and an event."""
        chunks = [chunk_of(block, index, count) for block in sources]
        sizes = [len(chunk) for chunk in chunks]
        if not chunks or _is_direct(chunks):
            return next(iter(chunks), None), sizes, None
        room = host_room([sum(sizes)], chunks)
        for part, chunk in zip(room.split_with_sizes(sizes), chunks):
            copy(part, chunk)
        return room, sizes, staging.side and staging.side.stream.record_event()

    # A GPU's copies all go ahead. The host's would block, so each waits for its turn.
    fetched = map(fetch, range(count))
    for index, (read, sent, copied) in enumerate(list(fetched) if staging.side else fetched):
        chunks = [chunk_of(block, index, count) for block in targets]
        received = [len(chunk) for chunk in chunks]
        if not chunks or _is_direct(chunks):
            written = next(iter(chunks), None)
        else:
            written = read if is_in_place else host_room([sum(received)], chunks)
        if copied:
            copied.synchronize()
        source, target = (None if it is None else span(it) for it in (read, written))
        if action[0] == "broadcast":
            # The root needs an output too.
            target = target or source
        native.exchange((action[0], sent, received) if is_ragged else action, source, target)
        if written is not None and not _is_direct(chunks):
            for chunk, part in zip(chunks, written.split_with_sizes(received)):
                copy(chunk, part)
