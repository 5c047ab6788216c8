"""Python code on the thread that makes a group's background calls."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from . import _lifetime, _native
from ._errors import Error

T = TypeVar("T")


def spawn(native: _native.Rank, calls: Callable[[], T]) -> tuple[_native.Task | None, Callable[[], T]]:
    """Returns the task, and what gives its result or raises its exception once it has finished."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(calls())
        except BaseException as exception:
            # Its later calls are missing, so the next ones must not pass for them.
            if not isinstance(exception, Error):
                native.abort(_lifetime.reason_of(exception))
            outcome.set_exception(exception)

    return native.spawn(run), outcome.result
