"""Ends the ranks that their users did not close."""

import sys
import threading
import warnings
import weakref
from collections.abc import Callable

from . import _native
from ._errors import Error


def reason_of(exception: BaseException) -> str:
    return f"{type(exception).__name__}: {exception}".rstrip(": ")


def _end(rank: _native.Rank) -> None:
    # A shell or a test runner also sets this, but then goes on.
    fatal = None if threading.main_thread().is_alive() else getattr(sys, "last_value", None)
    if fatal is not None:
        rank.abort(reason_of(fatal))
    try:
        rank.close()
    except Error as error:
        if fatal is None:
            warnings.warn(f"a group that was not closed had failed: {error}", RuntimeWarning, stacklevel=1)


def end_with(owner: object, rank: _native.Rank) -> Callable[[], None]:
    """Closes the rank once its owner is gone, or at exit. Returns what closes it sooner, and raises its errors."""
    finalizer = weakref.finalize(owner, _end, rank)

    def close() -> None:
        finalizer.detach()
        rank.close()

    return close
