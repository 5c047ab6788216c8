"""A file in the checkpoint folder that shows a job to be running, to members that the coordinator cannot tell.

A job trains on while it is cut off from the coordinator. Its rank 0 rewrites the file every second, so that nobody starts a
second side of the job meanwhile. Readers look for a change and not at the file's time, since the machines' clocks may differ.
"""

import contextlib
import json
import threading
import time
from collections.abc import Callable
from pathlib import Path

from .._errors import InvalidArgumentError

# The seconds between two writes, between two reads, and after which a file that has not changed is from a job that is lost.
_WRITE_INTERVAL, _READ_INTERVAL, _SILENCE_MAX = 1.0, 0.1, 3.0
_FILE_BYTES_MAX = 4096

# How many loops a job has ended, and how many steps it has taken.
Progress = tuple[int, int]


class Beacon:
    def __init__(self, folder: Path, name: str, progress: Callable[[], Progress]) -> None:
        self._path, self._name, self._progress = folder / ".running", name, progress
        # Setting it ends the thread that writes the file. It is None while there is no such thread.
        self._stop: threading.Event | None = None

    def start(self, is_broken: Callable[[], bool]) -> None:
        """It falls silent once the group `is_broken`, even if this member hangs and never finds that out."""
        if self._stop is None:
            self._stop = threading.Event()
            threading.Thread(
                target=self._write, args=[self._stop, is_broken], name="crossrep-beacon", daemon=True
            ).start()

    def stop(self, removes_file: bool) -> None:
        """A file that stays is silent, which readers take seconds to find."""
        if self._stop is None:
            return
        self._stop.set()
        self._stop = None
        if removes_file:
            with contextlib.suppress(OSError):
                self._path.unlink()

    def _write(self, stop: threading.Event, is_broken: Callable[[], bool]) -> None:
        while not (stop.is_set() or is_broken()):
            # A folder that cannot be written shows when a checkpoint is due.
            with contextlib.suppress(OSError):
                self._path.write_text(json.dumps([self._name, *self._progress(), time.time()]))
            stop.wait(_WRITE_INTERVAL)

    def running_side(self) -> Progress | None:
        """How far the side has come that is writing the file, if one is."""
        deadline, seen = time.monotonic() + _SILENCE_MAX, set[bytes]()
        while time.monotonic() < deadline:
            try:
                with self._path.open("rb") as file:
                    seen.add(contents := file.read(_FILE_BYTES_MAX))
            except OSError:
                return None
            # It may have been read in the middle of a write.
            with contextlib.suppress(json.JSONDecodeError):
                if len(seen) > 1:
                    return self._progress_in(contents)
            time.sleep(_READ_INTERVAL)
        return None

    def _progress_in(self, contents: bytes) -> Progress:
        name, loops, step, _ = json.loads(contents)
        if name != self._name:
            raise InvalidArgumentError(
                f"job {name!r} is using {self._path.parent}, so give job {self._name!r} a folder of its own"
            )
        return loops, step
