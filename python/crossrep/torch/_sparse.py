"""The all-reduce of sparse tensors, such as the gradients of an `Embedding(sparse=True)`."""

import torch
from torch import Tensor

from .. import _background, _native
from ._tensors import Finish, source, span


def _gathered(native: _native.Rank, tensor: Tensor) -> Tensor:
    """All ranks' elements, end to end."""
    (joined, *_), _ = native.gather_ragged(
        source(tensor), None, lambda count: span(torch.empty(count, dtype=tensor.dtype, device="cpu"))
    )
    assert isinstance(joined, Tensor)
    return joined


def all_reduce(
    native: _native.Rank, tensor: Tensor, op: str, background: bool
) -> tuple[_native.Task | None, Finish]:
    if op != "sum":
        raise ValueError("sparse tensors can only be summed")
    own, layout = (
        tensor.detach().coalesce(),
        f"a sparse tensor of {list(tensor.shape)}, {tensor.sparse_dim()} sparse",
    )

    def run() -> None:
        native.exchange(("all_reduce", op), [], [], layout)
        indices = _gathered(native, own.indices().T).view(-1, own.sparse_dim())
        values = _gathered(native, own.values()).view(len(indices), *own.values().shape[1:])
        places, rows = indices.unique(dim=0, return_inverse=True)
        # On a CPU this adds in the order of the rows, which is that of the ranks.
        sums = values.new_zeros(len(places), *values.shape[1:]).index_add_(0, rows, values)
        total = torch.sparse_coo_tensor(places.T, sums, own.shape, is_coalesced=True, check_invariants=True)
        with torch.no_grad():
            tensor.copy_(total)

    if background:
        return _background.spawn(native, run)
    run()
    return None, None
