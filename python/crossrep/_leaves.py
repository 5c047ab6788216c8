"""The arrays of any framework, each as a description and a block of bytes. It uses only the frameworks that are imported."""

import importlib
import sys
from typing import Any

import numpy as np

from . import _kinds
from ._arrays import Array

Description = dict[str, Any]


def _block(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _describe_numpy(kind: str, array: Array) -> tuple[Description, Array]:
    if array.dtype.hasobject or array.dtype.names or isinstance(array, np.ma.MaskedArray):
        raise TypeError("an array with objects, fields or a mask")
    # The types of `ml_dtypes` differ only by name.
    dtype = array.dtype.name if array.dtype.isbuiltin == 2 else array.dtype.str
    return {"kind": kind, "dtype": dtype, "shape": array.shape}, _block(array)


def _describe_tensor(tensor: Any) -> tuple[Description, Array]:
    torch = sys.modules["torch"]
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or tensor.is_meta or tensor.is_quantized:
        raise TypeError(f"a {type(tensor).__name__} that does not hold plain values")
    dense = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    block = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
    return {"kind": "torch", "dtype": str(tensor.dtype).removeprefix("torch."), "shape": tensor.shape}, block


def _describe_jax(array: Any) -> tuple[Description, Array]:
    jax = sys.modules["jax"]
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        description, block = _describe_numpy("key", np.asarray(jax.random.key_data(array)))
        return description | {"impl": str(jax.random.key_impl(array))}, block
    description, block = _describe_numpy("jax", np.asarray(array))
    return description | {"is_weak": bool(array.weak_type and not array.ndim)}, block


def describe(value: Any) -> tuple[Description, Array] | None:
    """`None` unless the value is an array. The block is the array's own memory if that is dense and on the host."""
    if isinstance(value, np.ndarray):
        return _describe_numpy("numpy", value)
    if isinstance(value, np.generic):
        return _describe_numpy("scalar", np.asarray(value))
    if isinstance(value, bytes):
        return _describe_numpy("bytes", np.frombuffer(value, np.uint8))
    if _kinds.is_tensor(value):
        return _describe_tensor(value)
    if "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array):
        return _describe_jax(value)
    return None


def _tensor(description: Description, block: Array, own: Any) -> Any:
    torch = importlib.import_module("torch")
    dtype = getattr(torch, description["dtype"])
    flat = torch.from_numpy(block).view(dtype) if block.size else torch.empty(0, dtype=dtype, device="cpu")
    tensor = flat.reshape(description["shape"])
    if not _kinds.is_tensor(own):
        return tensor
    if (own.shape, own.dtype) != (tensor.shape, tensor.dtype):
        return tensor.to(own.device)
    own.detach().copy_(tensor)
    return own


def _jax_array(description: Description, array: Array, own: Any) -> Any:
    jax = importlib.import_module("jax")
    if description["kind"] == "key":
        value = jax.random.wrap_key_data(array, impl=description["impl"])
    else:
        value = jax.numpy.asarray(array.item() if description["is_weak"] else array)
    is_placed = isinstance(own, jax.Array) and own.committed
    return jax.device_put(value, own.sharding) if is_placed else value


def rebuild(description: Description, block: Array, own: Any) -> Any:
    """The array that `describe` was given. If `own` can hold it, that is filled, since the script may still refer to it."""
    kind = description["kind"]
    if kind == "torch":
        return _tensor(description, block, own)
    if description["dtype"][0].isalpha():
        importlib.import_module("ml_dtypes")
    array = block.view(description["dtype"]).reshape(description["shape"])
    if kind in ("jax", "key"):
        return _jax_array(description, array, own)
    if kind != "numpy":
        return array.tobytes() if kind == "bytes" else array[()]
    if (
        isinstance(own, np.ndarray)
        and own.flags.writeable
        and (own.shape, own.dtype) == (array.shape, array.dtype)
    ):
        own[...] = array
        return own
    return array
