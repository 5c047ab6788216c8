"""What every collective and every message goes through, on its way from PyTorch to its method."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeAlias

from torch._C import _distributed_c10d as c10d

from .. import _native
from .._errors import Error, InvalidArgumentError
from . import _inflight, _profiling, _signals
from ._dynamo import never_compiled
from ._rank import Rank
from ._work import Work

Method: TypeAlias = Callable[..., Work]

_NO_TIME = timedelta(0)
_OPTION_TYPES = {getattr(c10d, name) for name in dir(c10d) if name.endswith("Options")}
# PyTorch turns the short forms of these, such as `group.allreduce(tensor)`, into calls with options.
_OVERLOADED = {"allreduce", "broadcast", "reduce", "allgather", "gather", "scatter", "reduce_scatter"}

_is_inflight_allowed = c10d._allow_inflight_collective_as_graph_input


@contextlib.contextmanager
def _own_timeout(timeout: timedelta) -> Iterator[None]:
    """Gives the calls that this thread makes or starts a timeout in place of their group's."""
    outer = _native.replace_own_timeout(timeout.total_seconds())
    try:
        yield
    finally:
        _native.replace_own_timeout(outer)


def _make(method: Method, rank: Rank, arguments: tuple[Any, ...]) -> Work:
    """Makes a call, and shows it to the profiler if that is on."""
    if not _profiling.is_on():
        return method(rank, *arguments)
    event, work = _profiling.Event(rank.label, method.__name__, arguments), None
    try:
        return (work := method(rank, *arguments))
    finally:
        event.end_with(work, rank.chores)


def collective(method: Method, is_own: bool = False) -> Method:
    """Wraps a call that all ranks make. Its last argument is its options.

    `is_own` marks a call that only crossrep has, and that PyTorch's C++ therefore never sees.
    """

    @functools.wraps(method)
    @never_compiled
    def call(self: Rank, *arguments: Any, **named: Any) -> Work:
        if named or not arguments or type(arguments[-1]) not in _OPTION_TYPES:
            return call_with_options(self, arguments, named)
        self.collective_count += 1
        options = arguments[-1]
        _signals.hold()
        try:
            try:
                self.admit_collective(arguments, sys._getframe().f_back)
                if options.timeout > _NO_TIME:
                    with _own_timeout(options.timeout):
                        work = _make(method, self, arguments)
                else:
                    work = _make(method, self, arguments)
            except Error:
                raise
            except Exception as cause:
                self.refuse(arguments, cause)
                raise
        except Error as error:
            raise self.explain(error) from error.__context__
        finally:
            _signals.release()
        if _is_inflight_allowed():
            _inflight.track(work, must_register=is_own or not self.passes_dispatcher)
        return work

    def call_with_options(self: Rank, arguments: tuple[Any, ...], named: dict[str, Any]) -> Work:
        if named.keys() == {"opts"}:
            return call(self, *arguments, named["opts"])
        lacks_only_options = not named and len(arguments) == method.__code__.co_argcount - 2
        if lacks_only_options and method.__name__ not in _OVERLOADED:
            return call(self, *arguments, c10d.AllreduceOptions())
        work: Work = getattr(super(Rank, self), method.__name__)(*arguments, **named)
        return work

    return call


def message(method: Method) -> Method:
    """Wraps a send or a receive."""

    @functools.wraps(method)
    @never_compiled
    def call(self: Rank, *arguments: Any) -> Work:
        _signals.hold()
        try:
            self.admit_message(arguments, sys._getframe().f_back)
            work = _make(method, self, arguments)
        except Error as error:
            raise self.explain(error) from None
        except (TypeError, ValueError) as cause:
            raise InvalidArgumentError(str(cause)) from cause
        finally:
            _signals.release()
        if _is_inflight_allowed():
            _inflight.track(work, must_register=not self.passes_dispatcher)
        return work

    return call
