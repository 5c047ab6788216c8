"""This process's part in a multi-process JAX job, from when it meets the others until it exits."""

import contextlib
import os
import warnings
from typing import Any

import jax

from ... import _native
from ..._errors import Error
from ..._lifetime import fatal_exceptions, reason_of
from . import _hooks, _meeting


class Job:
    """Has a rank for each of this process's CPU devices. Ranks are in the order of processes, and then of ids."""

    def __init__(self, backend: Any, state: Any, timeout: float | None) -> None:
        devices = sorted((device.process_index, device.id) for device in backend.devices())
        own = [rank for rank, (process, _) in enumerate(devices) if process == backend.process_index()]
        self._backend = backend
        self._process_id = os.getpid()
        self._older_exceptions = fatal_exceptions()
        self._ranks = _meeting.join(state, own, len(devices), timeout)
        self._native = _native.XlaJob([(device, process) for process, device in devices], self._ranks)

    def set_timeout(self, seconds: float) -> None:
        for rank in self._ranks:
            rank.set_timeout(seconds)

    def watch_for_ctrl_c(self) -> None:
        self._native.watch_for_ctrl_c()

    def end(self) -> None:
        """Leaves the job. If an exception is ending the process, that breaks the job, and the peers get its text."""
        if os.getpid() != self._process_id:
            return
        raised = fatal_exceptions(self._older_exceptions)
        is_explained = bool(raised) or self._native.has_failed()
        try:
            if raised:
                self._abort(reason_of(raised[0]))
            self._finish_programs()
        except BaseException as interruption:
            self._abort(reason_of(interruption))
            raise
        finally:
            failure = self._close()
        if failure is not None and not is_explained:
            warnings.warn(f"crossrep's collectives had failed: {failure}", RuntimeWarning, stacklevel=1)

    def _abort(self, reason: str) -> None:
        for rank in self._ranks:
            rank.abort(reason)

    def _finish_programs(self) -> None:
        """Other processes may need the results of programs that this one has dispatched and never waited for."""
        # A program's failure may be passed on to the next. Closing reports it.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            _hooks.wait_for_programs(self._backend)

    def _close(self) -> Error | None:
        """Returns the first failure."""
        failures = []
        for close in [self._native.close, *(rank.close for rank in self._ranks)]:
            try:
                close()
            except Error as failure:
                failures.append(failure)
        return failures[0] if failures else None
