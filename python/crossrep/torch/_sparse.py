"""The all-reduce of sparse tensors, such as the gradients of an `Embedding(sparse=True)`."""

import torch
from torch import Tensor

from .. import _native
from ._announcing import announce
from ._tensors import span


def _gathered(native: _native.Rank, tensor: Tensor) -> Tensor:
    """All ranks' elements, end to end."""
    rooms: list[Tensor] = []

    def allocate(count: int) -> object:
        rooms.append(torch.empty(count, dtype=tensor.dtype, device="cpu"))
        return span(rooms[0])

    native.gather_ragged(span(tensor.cpu().resolve_conj().resolve_neg().contiguous()), None, allocate)
    return rooms[0]


def all_reduce(native: _native.Rank, tensor: Tensor) -> None:
    """Sums it in place, and blocks. Call it inside `without_modes`."""
    own = tensor.coalesce()
    layout = f"a sparse tensor of {list(own.shape)}, {own.sparse_dim()} sparse"
    announce(native, ("all_reduce", "sum"), layout)
    indices = _gathered(native, own.indices().T).view(-1, own.sparse_dim())
    values = _gathered(native, own.values()).view(len(indices), *own.values().shape[1:])
    places, rows = indices.unique(dim=0, return_inverse=True)
    # On a CPU this adds in the order of the rows, which is that of the ranks.
    sums = values.new_zeros(len(places), *values.shape[1:]).index_add_(0, rows, values)
    total = torch.sparse_coo_tensor(
        places.T, sums, own.shape, device="cpu", is_coalesced=True, check_invariants=True
    )
    tensor.copy_(total)
