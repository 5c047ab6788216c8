"""Tensors as the dense host memory that the native part takes."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

Span: TypeAlias = tuple[object, int, str, int]
# What is left to do once a call has finished.
Finish: TypeAlias = Callable[[], object] | None

_NAMES = {
    torch.bool: "pred",
    torch.bfloat16: "bf16",
    torch.float8_e5m2: "f8e5m2",
    torch.float8_e4m3fn: "f8e4m3fn",
    **{getattr(torch, f"int{bits}"): f"s{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"u{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"float{bits}"): f"f{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"complex{bits}"): f"c{bits}" for bits in (64, 128)},
}


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _host_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def span(dense: Tensor) -> Span:
    return dense, dense.data_ptr(), _NAMES.get(dense.dtype) or str(dense.dtype), dense.numel()


def _arrived(tensor: Tensor) -> Tensor:
    """A functional collective's result only wraps its tensor."""
    wrapped: Tensor = tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor
    return wrapped


def source(tensor: Tensor) -> Span:
    tensor = _arrived(tensor)
    return span(tensor if _is_dense(tensor) else _host_like(tensor).copy_(tensor.detach()))


def target(tensor: Tensor, is_read: bool = False) -> tuple[Span, Finish]:
    if _is_dense(tensor := _arrived(tensor)):
        return span(tensor), None
    staged = _host_like(tensor)
    return span(staged.copy_(tensor.detach()) if is_read else staged), lambda: copy([tensor], [staged])


def packed(tensors: Sequence[Tensor]) -> Span:
    """The tensors end to end."""
    return source(torch.cat([tensor.detach().reshape(-1) for tensor in tensors]))


def unpacked(tensors: Sequence[Tensor]) -> tuple[Span, Finish]:
    """Room for the tensors end to end."""
    counts = [tensor.numel() for tensor in tensors]
    staged = torch.empty(sum(counts), dtype=tensors[0].dtype, device="cpu")
    return span(staged), lambda: copy(tensors, staged.split(counts))


def copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for tensor, staged in zip(targets, sources):
        # Another thread may do this, which is not in its caller's mode.
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(staged.detach().reshape(tensor.shape))
