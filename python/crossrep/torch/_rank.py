"""One rank of a process group: how it begins and ends, and how a job takes its turn among the rank's calls."""

import contextlib
import dataclasses
import logging
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import FrameType
from typing import Any

from torch import Tensor

from .. import _background, _lifetime, _native
from .._errors import Error, InvalidArgumentError, TimeoutError
from . import _flight_recorder, _gpu, _meeting
from ._callbacks import Callbacks
from ._staging import Staging
from ._tensors import without_modes
from ._work import PendingWork, Work

# How long a group waits for its peers as it is destroyed, if only sends are left or an exception is being handled.
HASTY_CLOSE = timedelta(seconds=5)

# An error may pass `Rank.explain` several times on its way out.
_explained: weakref.WeakSet[Error] = weakref.WeakSet()


@dataclasses.dataclass
class Settings:
    store: Any
    rank: int
    timeout: timedelta
    global_ranks: list[int]
    name: str
    # The backend's name in the user's script: "crossrep" or "gloo".
    label: str
    takes_gpus: bool


class Rank:
    """A call whose tensors have direct spans goes straight to the native module. Any other is *staged*: its copies and its
    native calls run together as one job, in the call's turn, so that it reads what earlier calls wrote.
    """

    # Whether PyTorch's C++ sees each call on its way here.
    passes_dispatcher: bool

    def __init__(self, settings: Settings) -> None:
        self.own_rank, self.global_ranks = settings.rank, settings.global_ranks
        self.rank_count = len(self.global_ranks)
        self.label, self.timeout = settings.label, settings.timeout
        self.collective_count = 0
        # Each thread's `mark` is that of its latest collective in the background.
        self.latest = threading.local()
        self.has_failed = False
        # For the backend's own small jobs, which never wait for a call.
        self.chores = chores = _native.Queue()
        self.callbacks = callbacks = Callbacks()
        self.copy_order = _gpu.CopyOrder()
        try:
            self.native, self.has_gpus = _meeting.join(
                settings.store,
                self.own_rank,
                self.rank_count,
                self.timeout.total_seconds(),
                settings.takes_gpus,
            )
        except Error as error:
            raise self.explain(error) from None
        self.native.defer_signal_handlers()

        def drain() -> None:
            chores.drain()
            callbacks.drain()

        self.close = _lifetime.end_with(self, self.native, drain)

    def admit_collective(self, arguments: tuple[Any, ...], caller: FrameType | None) -> None:
        """Runs before each collective, and raises if it could not be right. `caller` is the nearest Python frame."""
        raise NotImplementedError

    def admit_message(self, arguments: tuple[Any, ...], caller: FrameType | None) -> None:
        """Like `admit_collective`, for each send and receive."""
        raise NotImplementedError

    def refuse(self, arguments: tuple[Any, ...], cause: Exception) -> None:
        """Raises for a collective with bad arguments. It still counts, so that peers do not take the next for it."""
        self.native.refuse(str(cause))

    def explain(self, error: Error) -> Error:
        """Adds what only the process group knows: its timeout, and the global ranks of those that the error names."""
        if error in _explained:
            return error
        self.has_failed |= not isinstance(error, InvalidArgumentError)
        blamed, notes = error.ranks, []
        if isinstance(error, TimeoutError):
            notes.append(f"the default timeout is {self.timeout.total_seconds():g} s")
        if self.global_ranks != list(range(self.rank_count)):
            blamed = [self.global_ranks[rank] for rank in error.ranks]
            notes += [f"rank {own} is global rank {rank}" for own, rank in zip(error.ranks, blamed)]
        if notes:
            error = type(error)(f"{error} (in this process group, {', '.join(notes)})", blamed)
        _explained.add(error)
        return error

    def _work(
        self, task: _native.Task | None, results: list[Tensor], finish: Callable[[], object] | None = None
    ) -> Work:
        """The work of the latest collective."""
        if task is None:
            return Work(results)
        work = PendingWork(self, task, results, finish)
        work.mark = self.latest.mark = object()
        return work

    def _staged(
        self,
        options: Any,
        inputs: Sequence[Tensor],
        outputs: list[Tensor],
        make_calls: Callable[[Staging], object],
        results: list[Tensor] | None = None,
        is_single_call: bool = False,
    ) -> Work:
        """Runs `make_calls`, which blocks, after all earlier calls. The results are the outputs, unless given.

        Several calls always run in the background. On this thread, the calls of a signal handler that is not held, such as
        SIGALRM's, could come between them.
        """
        staging = Staging(inputs, outputs)
        results = outputs if results is None else results

        def job() -> None:
            with without_modes(), self.copy_order.turn(staging.side):
                make_calls(staging)
                staging.store_results()

        if is_single_call and not options.asyncOp and not self.native.is_busy():
            job()
            work = Work(results)
        else:
            task, outcome = _background.spawn(self.native, job)
            work = self._work(task, results, outcome)
        work.side = staging.side
        if options.asyncOp:
            return work
        work.wait()
        return work

    def shutdown(self) -> None:
        """Never raises: PyTorch could not clean up after that, and the user's own exception may be on its way."""
        with contextlib.suppress(Error):
            self.native.withdraw_receives()
            if exception := sys.exc_info()[1]:
                self.native.set_timeout(min(self.timeout, HASTY_CLOSE).total_seconds())
                if self.native.is_busy():
                    self.native.abort(_lifetime.reason_of(exception))
            elif self.native.is_busy():
                if after_collectives := self.native.spawn(lambda: None):
                    after_collectives.wait()
                self.native.set_timeout(min(self.timeout, HASTY_CLOSE).total_seconds())
        try:
            self.close()
        except Error as error:
            if not self.has_failed and not error.__context__:
                logging.getLogger("crossrep").warning("a process group had failed: %s", self.explain(error))

    def abort(self) -> None:
        self.native.abort("its process group was aborted")
        with contextlib.suppress(Error):
            self.close()

    def set_timeout(self, timeout: timedelta) -> None:
        self.native.set_timeout(timeout.total_seconds())
        self.timeout = timeout

    def getBackendName(self) -> str:
        return _flight_recorder.backend_name.get()
