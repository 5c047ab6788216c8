"""Closes the ranks that their users did not, when they are garbage-collected or the process exits."""

import sys
import warnings
from collections.abc import Callable, Sequence
from multiprocessing import util

from . import _native
from ._errors import Error


def reason_of(exception: BaseException) -> str:
    return f"{type(exception).__name__}: {exception}".rstrip(": ")


def fatal_exceptions(older: Sequence[BaseException] = ()) -> list[BaseException]:
    """The exceptions that may be ending this process, except the `older` ones."""
    # A child of `multiprocessing` is still handling its fatal exception. Any other process has already printed it, but a
    # notebook or a prompt goes on after that.
    printed = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    raised = [it for it in (sys.exc_info()[1], printed) if it is not None and not isinstance(it, SystemExit)]
    return [it for it in raised if not any(it is old for old in older)]


def _reason_to_abort(rank: _native.Rank, older: list[BaseException]) -> str | None:
    """At exit, returns why the rank must break its group, or None if it can close normally."""
    if raised := fatal_exceptions(older):
        return reason_of(raised[0])
    return "it exited with a call unfinished" if rank.is_busy() else None


def _end(rank: _native.Rank, older: list[BaseException], afterwards: Callable[[], None]) -> None:
    """`older` has the exceptions that were there before the rank joined."""
    reason = _reason_to_abort(rank, older) if util.is_exiting() else None
    if reason:
        rank.abort(reason)
    elif util.is_exiting():
        rank.withdraw_receives()
    try:
        rank.close()
    except Error as error:
        if not reason:
            warnings.warn(f"a group that was not closed had failed: {error}", RuntimeWarning, stacklevel=1)
    afterwards()


def end_with(
    owner: object, rank: _native.Rank, afterwards: Callable[[], None] = lambda: None
) -> Callable[[], None]:
    """Closes the rank once its owner is gone, or at exit. Returns a function that closes it now and raises any error."""
    # Unlike `atexit`, this also runs in the forked children of `multiprocessing`.
    finalizer = util.Finalize(owner, _end, (rank, fatal_exceptions(), afterwards), exitpriority=0)

    def close() -> None:
        finalizer.cancel()
        try:
            rank.close()
        finally:
            afterwards()

    return close
