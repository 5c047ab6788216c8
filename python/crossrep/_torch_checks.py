"""Refuses the PyTorch tensors whose memory does not hold their values. It needs PyTorch."""

import sys

import torch
from torch import Tensor
from torch._C import DispatchKey


def unwrapped(tensor: Tensor) -> Tensor:
    """Returns the tensor that holds the values. Raises if it only stands for others, as a DTensor does."""
    # The result of a functional collective wraps an ordinary tensor.
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        tensor = tensor.trigger_wait()  # type: ignore[attr-defined]
    if torch._C._dispatch_keys(tensor).has(DispatchKey.Python):
        raise TypeError(
            f"a {type(tensor).__name__} is a tensor subclass with no memory of its own to communicate; "
            "pass the ordinary tensor inside it, such as a DTensor's to_local()"
        )
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor):
        raise TypeError("a tensor inside a torch.func transform has no memory of its own to communicate")
    return tensor


def detached(tensor: Tensor) -> Tensor:
    """An ordinary tensor on the same memory, outside autograd. Raises if there is no such memory."""
    tensor = unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"this call takes no {'nested' if tensor.is_nested else tensor.layout} tensors")
        if tensor.is_meta or tensor._is_zerotensor():
            raise TypeError("a meta tensor or a lazy zero tensor has no memory to communicate")
        tensor = tensor.detach()
    last = tensor.storage_offset() + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride())
    )
    if tensor.numel() and (last + 1) * tensor.element_size() > tensor.untyped_storage().nbytes():
        raise ValueError("the tensor's storage has been freed, or is too small for it")
    if tensor.is_quantized:
        raise TypeError("a quantized tensor would lose its scale; pass its int_repr()")
    return tensor


def is_being_traced() -> bool:
    """Whether a tracer records this thread's tensor operations, as `make_fx`, `torch.export` and `torch.jit.trace` do."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return bool(torch._C._is_tracing() or proxies and proxies.get_proxy_mode())
