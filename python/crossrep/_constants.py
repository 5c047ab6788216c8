"""The arrays that a JAX function closes over. Its program takes them as its first arguments."""

import threading
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from . import _native
from ._arrays import Array
from ._errors import Error, PeerLostError

Argument: TypeAlias = Array | _native.Buffer | _native.NamedTensor
T = TypeVar("T")

# Up to this size in all, sending constants with each run is quicker than reading them from a buffer.
_INLINE_BYTES_MAX = 16 << 10


class Constants:
    """A program's constants. The large ones are uploaded at the first run, and again if their worker is lost."""

    def __init__(self, program: _native.Program, arrays: Sequence[Array], may_retry: bool) -> None:
        self._program, self._arrays, self._may_retry = program, list(arrays), may_retry
        self._large: set[int] = set()
        inline_bytes = 0
        for number in sorted(range(len(arrays)), key=lambda number: arrays[number].nbytes):
            inline_bytes += arrays[number].nbytes
            if inline_bytes > _INLINE_BYTES_MAX:
                self._large.add(number)
        self._lock = threading.Lock()
        self._uploaded: list[Argument] | None = None

    def __len__(self) -> int:
        return len(self._arrays)

    def call(self, run: Callable[[list[Argument]], T], arguments: list[Argument]) -> T:
        """Calls `run` with the constants and then the arguments."""
        if not self._large:
            return run([*self._arrays, *arguments])
        try:
            return run([*self._upload(), *arguments])
        except Error as error:
            # A buffer that is gone raises one of these two, and any other error would only come again.
            if type(error) not in (Error, PeerLostError):
                raise
            self._uploaded = None
            if not self._may_retry:
                raise
        return run([*self._upload(), *arguments])

    def _upload(self) -> list[Argument]:
        with self._lock:
            uploaded = self._uploaded
            if uploaded is None:
                uploaded = self._uploaded = [
                    self._program.upload(number, array) if number in self._large else array
                    for number, array in enumerate(self._arrays)
                ]
            return uploaded
