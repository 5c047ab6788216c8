"""PyTorch's tensors and `bytes` as values of a `Group`, whose results come back as the same kind."""

import sys
from typing import Any

from numpy.typing import NDArray

from ._errors import InvalidArgumentError

BYTES = (bytes, bytearray, memoryview)


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_on_device(value: Any) -> bool:
    """Whether it is a tensor whose memory is not the host's."""
    return is_tensor(value) and not value.is_cpu


def on_host(tensor: Any) -> Any:
    """A tensor with the same values, outside autograd. From a GPU it is copied behind the current stream's work."""
    from . import _torch_checks

    if _torch_checks.is_being_traced():
        raise InvalidArgumentError(
            "a tracer would leave this call out of its graph; use torch.distributed with the crossrep backend"
        )
    try:
        tensor = _torch_checks.detached(tensor)
    except (TypeError, ValueError) as cause:
        raise InvalidArgumentError(str(cause)) from None
    if tensor.is_cpu:
        return tensor
    return (
        sys.modules["torch"]
        .empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        .copy_(tensor)
    )


def _tensor_of(array: NDArray[Any], dtype: Any) -> Any:
    # PyTorch does not know the types of `ml_dtypes`.
    known = array if array.dtype.isbuiltin != 2 else array.view(f"i{array.itemsize}")
    return sys.modules["torch"].from_numpy(known).view(dtype)


def like(value: Any, result: NDArray[Any]) -> Any:
    """A new result, as the kind of thing that the value is. A tensor is on the value's device."""
    if isinstance(value, BYTES):
        return bytearray(result) if isinstance(value, bytearray) else result.tobytes()
    return _tensor_of(result, value.dtype).to(value.device) if is_tensor(value) else result


def deliver(out: Any, target: NDArray[Any], dense: NDArray[Any]) -> None:
    """Brings a result from the array that the call wrote to the output, for which `target` stands."""
    if is_on_device(out):
        out.detach().copy_(_tensor_of(dense, out.dtype))
    elif dense is not target:
        target[...] = dense
