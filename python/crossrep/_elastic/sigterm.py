"""Puts SIGTERM off until the member can leave at no cost to the others."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn


class Sigterm:
    def __init__(self, is_member: Callable[[], bool]) -> None:
        self.is_pending = False
        self._is_member, self._process = is_member, os.getpid()
        # The script's own handler, once a signal has been kept from it.
        self._owed: Any = None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Python lets only the main thread handle signals."""
        previous = signal.getsignal(signal.SIGTERM)
        if threading.current_thread() is not threading.main_thread() or previous in (signal.SIG_IGN, None):
            yield
            return

        def handle(number: int, frame: FrameType | None) -> None:
            if os.getpid() != self._process:
                signal.signal(number, previous)
                signal.raise_signal(number)
                return
            self.is_pending, self._owed = True, previous
            if not self._is_member():
                self.exit()

        signal.signal(signal.SIGTERM, handle)
        try:
            yield
        finally:
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and signal.getsignal(signal.SIGTERM) is handle:
                signal.signal(signal.SIGTERM, previous)

    def exit(self) -> NoReturn:
        """Ends the process, since the code after the loop would take the state for a finished one."""
        if callable(self._owed):
            self._owed(signal.SIGTERM, None)
        raise SystemExit(0)
