"""Makes users' arrays *dense* for the native module: contiguous, aligned and in native byte order."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _kinds, _native
from ._errors import InvalidArgumentError

Array: TypeAlias = NDArray[Any]

_NUMBERS = (np.generic, int, float, complex)


@functools.cache
def dtype_of(name: str) -> np.dtype[Any]:
    """The NumPy dtype for crossrep's name of a type, such as `f32`."""
    numpy_name = _native.numpy_name(name) or name
    if numpy_name == "bool" or hasattr(np, numpy_name):
        return np.dtype(numpy_name)
    try:
        import ml_dtypes
    except ImportError:
        raise InvalidArgumentError(f"NumPy needs the package ml_dtypes for {name}") from None
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, numpy_name))
    return dtype


def empty(name: str, dimensions: Sequence[int]) -> Array:
    return np.empty(dimensions, dtype_of(name))


class _Relabelled:
    """Wraps a DLPack producer, and relabels the floats that NumPy lacks as integers, so that it imports them."""

    def __init__(self, producer: Any) -> None:
        self.producer = producer
        self.true_type: str | None = None

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.producer.__dlpack__(**options)
        self.true_type = _native.relabel(capsule)
        return capsule

    def __dlpack_device__(self) -> Any:
        return self.producer.__dlpack_device__()


def view(value: Any) -> Array:
    """Returns a plain NumPy array on the value's own memory. A number or a tensor on a GPU becomes a new array."""
    if isinstance(value, np.ma.MaskedArray):
        raise InvalidArgumentError("a masked array would lose its mask; pass its filled() values")
    if isinstance(value, (np.ndarray, *_NUMBERS)):
        return np.asarray(value)
    if isinstance(value, _kinds.BYTES):
        return np.asarray(memoryview(value).cast("B"))
    if _kinds.is_tensor(value):
        value = _kinds.on_host(value)
    if not hasattr(value, "__dlpack__"):
        raise InvalidArgumentError(f"a {type(value).__name__} is no array or number, and has no DLPack")
    if getattr(value, "is_neg", bool)():
        raise InvalidArgumentError("DLPack would lose this tensor's sign; pass its resolve_neg()")
    producer = _Relabelled(value)
    try:
        array = np.from_dlpack(producer)
    except (BufferError, RuntimeError, TypeError) as cause:
        raise InvalidArgumentError(f"cannot read a {type(value).__name__} through DLPack: {cause}") from cause
    return array.view(dtype_of(producer.true_type)) if producer.true_type else array


def is_dense(array: Array) -> bool:
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype.isnative


def readable(value: Any) -> Array:
    """Returns the value as a dense array, which is a copy only if the value is not dense."""
    array = value if type(value) is np.ndarray else view(value)
    return array if is_dense(array) else array.astype(array.dtype.newbyteorder("="), order="C")


def writable(out: Any) -> Array:
    """Returns an output as a NumPy array on its own memory, which need not be dense."""
    if isinstance(out, _NUMBERS):
        raise InvalidArgumentError("a number cannot be an output; pass an array")
    array = out if type(out) is np.ndarray else view(out)
    if not array.flags.writeable:
        raise InvalidArgumentError("the output is read-only")
    return array


def staged(target: Array) -> Array:
    """Returns the target if it is dense, or else a dense array that the caller later copies to the target."""
    return target if is_dense(target) else np.empty(target.shape, target.dtype.newbyteorder("="))


class _Shared:
    """Shows NumPy a block of shared memory, and keeps that alive."""

    def __init__(self, size: int) -> None:
        self.memory = _native.SharedMemory(size)
        data = (self.memory.address, False)
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": data}


def shared(shape: int | Sequence[int], dtype: DTypeLike) -> Array:
    # Broadcasting makes NumPy check the shape and the type without allocating.
    like = np.broadcast_to(np.empty((), dtype), shape)
    if like.dtype.hasobject:
        raise InvalidArgumentError("Python objects cannot be shared")
    size = math.prod(like.shape) * like.itemsize
    return np.asarray(_Shared(max(size, 1)))[:size].view(like.dtype).reshape(like.shape)
