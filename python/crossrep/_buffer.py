"""Arrays that stay on the workers."""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from . import _arrays, _native
from ._arrays import Array


class Buffer:
    """A value that stays on the workers, and never changes. It is released when it is dropped.

    `bool`, `float`, `int`, `item`, `tolist`, formatting and comparisons download it, and then behave as they
    do on a JAX array. Like an array, it cannot be hashed.
    """

    __hash__ = None  # type: ignore[assignment]
    # Makes NumPy leave `array < buffer` to this class.
    __array_priority__ = 100

    def __init__(self, native: _native.Buffer | _native.NamedTensor) -> None:
        self._native = native
        # The JAX type of the random keys whose integers it holds, if it is known to hold such.
        self._key_type: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole array. For a program on each device's own arrays, it is the shape on one device."""
        return tuple(self._native.describe()[1])

    @property
    def dtype(self) -> np.dtype[Any]:
        return _arrays.dtype_of(self._native.describe()[0])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        """`np.asarray(buffer)` downloads it."""
        if copy is False:
            raise ValueError("a buffer is on the workers, so reading it makes a copy")
        return np.asarray(self._native.download(), dtype)

    def __repr__(self) -> str:
        return f"<crossrep.Buffer of {self.dtype}{list(self.shape)}>"

    def __str__(self) -> str:
        return str(np.asarray(self))

    def __format__(self, specification: str) -> str:
        array = np.asarray(self)
        is_scalar = self.shape == () and array.size == 1
        return format(array.reshape(())[()] if is_scalar else array, specification)

    def __len__(self) -> int:
        if self.shape == ():
            raise TypeError("len() of a buffer that is a scalar")
        return self.shape[0]

    def item(self, *index: int) -> Any:
        """The only element, or the one at `index`, as a Python number."""
        return np.asarray(self).item(*index)

    def tolist(self) -> Any:
        """The elements as nested lists of Python numbers."""
        return np.asarray(self).tolist()

    def __bool__(self) -> bool:
        count = math.prod(self.shape)
        if count == 1:
            # It may still have a value for each of several devices.
            array = np.asarray(self)
            if array.size == 1:
                return bool(array.item())
            count = array.size
        raise ValueError(
            f"the truth value of a buffer with {count} elements is ambiguous; "
            "use np.any(buffer) or np.all(buffer)"
        )

    def __float__(self) -> float:
        return float(self._scalar())

    def __int__(self) -> int:
        return int(self._scalar())

    def __complex__(self) -> complex:
        return complex(self._scalar())

    def __index__(self) -> int:
        if self.shape != () or self.dtype.kind not in "iu":
            raise TypeError(f"only an integer scalar can be an index, not {self!r}")
        return int(self._scalar())

    def __round__(self, digits: int | None = None) -> Any:
        """Rounds each element, to a NumPy array. Without `digits` that holds integers, as JAX's does."""
        array = np.asarray(self)
        # NumPy cannot round all of the types that ml_dtypes adds.
        rounded = np.asarray(
            np.round(array if array.dtype.isbuiltin == 1 else array.astype(np.float32), digits or 0)
        )
        if digits is not None:
            return rounded.astype(array.dtype)
        return rounded.astype(np.int64 if array.itemsize >= 8 else _integer_type())

    def _scalar(self) -> Any:
        if self.shape != ():
            raise TypeError(f"only a scalar can be converted to a Python number, not {self!r}")
        array = np.asarray(self)
        if array.size != 1:
            raise TypeError(f"{self!r} has a value for each of {array.size} devices; use np.asarray(buffer)")
        return array.item()

    def __eq__(self, other: object) -> Any:
        return self._compare(operator.eq, other)

    def __ne__(self, other: object) -> Any:
        return self._compare(operator.ne, other)

    def __lt__(self, other: object) -> Any:
        return self._compare(operator.lt, other)

    def __le__(self, other: object) -> Any:
        return self._compare(operator.le, other)

    def __gt__(self, other: object) -> Any:
        return self._compare(operator.gt, other)

    def __ge__(self, other: object) -> Any:
        return self._compare(operator.ge, other)

    def _compare(self, relation: Callable[[Any, Any], Any], other: Any) -> Any:
        """Compares element by element, and gives a NumPy array of booleans."""
        if type(other) in (list, tuple, set, dict):
            # Python would compare identities instead, and `==` would be false whatever the values.
            raise TypeError(f"a buffer cannot be compared with a {type(other).__name__}; make that an array")
        if not isinstance(other, (Buffer, int, float, complex)):
            if not hasattr(other, "__array__"):
                return NotImplemented
            other = np.asarray(other)
        dtype = _type_for_comparison(self, other)
        if type(other) is int and dtype is not None and dtype.itemsize < 8 and "int" in dtype.name:
            # As in JAX, it must fit the usual type of integers, and from there it wraps around.
            other = np.asarray(other, _integer_type())
        return np.asarray(relation(np.asarray(np.asarray(self), dtype), np.asarray(other, dtype)))


def _integer_type() -> np.dtype[Any]:
    """The type that JAX gives a Python integer. In a process without JAX, nothing is narrowed."""
    jax = sys.modules.get("jax")
    return np.dtype(np.int64 if jax is None else jax.dtypes.canonicalize_dtype(int))


def _type_for_comparison(buffer: Buffer, other: Any) -> np.dtype[Any] | None:
    """The type that both sides are converted to, or None to leave them as they are.

    JAX converts the 0.1 of `buffer == 0.1` to the buffer's type, and unless it is told otherwise, it narrows an
    array of 64 bits. A buffer is never narrowed.
    """
    jax = sys.modules.get("jax")
    buffers = [value for value in (buffer, other) if isinstance(value, Buffer)]
    if jax is not None and all(jax.dtypes.canonicalize_dtype(it.dtype) == it.dtype for it in buffers):
        operand = jax.dtypes.canonicalize_dtype(other.dtype) if hasattr(other, "dtype") else other
        dtype: np.dtype[Any] = jax.dtypes.result_type(buffer.dtype, operand)
        return dtype
    kinds_that_widen = {int: "b", float: "biu"}.get(type(other))
    return None if kinds_that_widen is None or buffer.dtype.kind in kinds_that_widen else buffer.dtype
