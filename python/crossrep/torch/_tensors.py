"""Which tensors have memory that the native module may use, and where that memory is."""

import functools
import operator
from typing import TypeAlias

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from .._torch_checks import detached

# Dense host memory, as the native module takes it: what keeps it alive, its address, its type and its element count.
Span: TypeAlias = tuple[object, int, str, int]

_TYPE_NAMES = {
    torch.bool: "pred",
    torch.bfloat16: "bf16",
    torch.float8_e5m2: "f8e5m2",
    torch.float8_e4m3fn: "f8e4m3fn",
    **{getattr(torch, f"int{bits}"): f"s{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"u{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"float{bits}"): f"f{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"complex{bits}"): f"c{bits}" for bits in (64, 128)},
}

# A type that is not listed there is moved as the integer of its size.
_STAND_INS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_INCLUDED_KEYS = DispatchKeySet(DispatchKey.BackendSelect)
_EXCLUDED_NAMES = ["Python", "PythonTLSSnapshot", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView"]
_EXCLUDED_NAMES += ["AutogradFunctionality", "AutogradOther", "AutogradNestedTensor"]
_EXCLUDED_KEYS = functools.reduce(
    operator.or_, (DispatchKeySet(getattr(DispatchKey, name)) for name in _EXCLUDED_NAMES)
)


def without_modes() -> torch._C._ForceDispatchKeyGuard:
    """A context that hides tensor operations from autograd, autocast, tracers and dispatch modes.

    The copies around a call are no part of the user's program. In here they can also write to any tensor, even one that
    requires grad or was made in inference mode.
    """
    return torch._C._ForceDispatchKeyGuard(_INCLUDED_KEYS, _EXCLUDED_KEYS)


def _keys_of_cpu_tensors(is_inference: bool) -> int:
    with torch.inference_mode(is_inference), without_modes():
        return torch._C._dispatch_keys(torch.empty(0, device="cpu")).raw_repr()


# Whatever makes a tensor unusual, such as a wrapper, a lazy negation or another device, changes its dispatch keys.
_ORDINARY_KEYS = {_keys_of_cpu_tensors(False), _keys_of_cpu_tensors(True)}


def direct_span(tensor: Tensor) -> Span | None:
    """The tensor's own memory, or None unless it is an ordinary, contiguous CPU tensor.

    The span holds the storage, since `tensor.data = ...` or `set_` takes that away from the tensor.
    """
    if (
        type(tensor) is not Tensor
        or torch._C._dispatch_keys(tensor).raw_repr() not in _ORDINARY_KEYS
        or not tensor.is_contiguous()
    ):
        return None
    storage, count, dtype = tensor.untyped_storage(), tensor.numel(), tensor.dtype
    name = _TYPE_NAMES.get(dtype)
    if not name or (tensor.storage_offset() + count) * dtype.itemsize > storage.nbytes():
        return None
    return storage, tensor.data_ptr(), name, count


def span(dense: Tensor) -> Span:
    """Like `direct_span`, without its checks, for a tensor that is known to pass them."""
    dtype = dense.dtype
    return dense.untyped_storage(), dense.data_ptr(), _TYPE_NAMES.get(dtype) or str(dtype), dense.numel()


def has_arithmetic(dtype: torch.dtype) -> bool:
    return dtype in _TYPE_NAMES


def is_plain(tensor: Tensor) -> bool:
    """Whether the memory of a tensor from `alias` holds its values, in order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def alias(tensor: Tensor) -> Tensor:
    """An ordinary tensor on the same memory, which keeps that memory whatever becomes of the user's tensor.

    Raises if there is no such memory. Call it inside `without_modes`.
    """
    tensor = detached(tensor)
    return tensor if tensor.dtype in _TYPE_NAMES else tensor.view(_STAND_INS[tensor.element_size()])
