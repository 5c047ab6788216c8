"""Snapshots in a folder. Each is an `.npz` file with its `layout`, and its blocks under their numbers."""

import contextlib
import logging
import os
import re
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from .._errors import StateLostError
from .snapshot import Snapshot, read_layout

_log = logging.getLogger("crossrep")
_KEPT = 2
# An unfinished file that is this many seconds old is from a writer that died.
_STALE_AGE = 3600


class Checkpoints:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).absolute()

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:09}.npz"

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, the latest first."""
        names = os.listdir(self.folder) if self.folder.exists() else []
        found = (re.fullmatch(r"step-([0-9]{9,18})\.npz", name) for name in names)
        return sorted((int(match[1]) for match in found if match), reverse=True)

    def write(self, step: int, snapshot: Snapshot) -> None:
        """The file appears whole or not at all."""
        self.folder.mkdir(parents=True, exist_ok=True)
        arrays: dict[str, Any] = {str(number): block for number, block in enumerate(snapshot.blocks)}
        with tempfile.TemporaryDirectory(dir=self.folder, prefix=".unfinished-") as scratch:
            with open(unfinished := Path(scratch, "file"), "wb") as file:
                np.savez(file, layout=np.frombuffer(snapshot.layout, np.uint8), **arrays)
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(self.path(step))
        folder = os.open(self.folder, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
        self._remove_before(step)

    def _remove_before(self, step: int) -> None:
        for old in [it for it in self.steps() if it <= step][_KEPT:]:
            self.path(old).unlink(missing_ok=True)
        for unfinished in self.folder.glob(".unfinished-*/file"):
            with contextlib.suppress(OSError):
                if time.time() - unfinished.stat().st_mtime > _STALE_AGE:
                    unfinished.unlink()
                    unfinished.parent.rmdir()

    def read_latest(self) -> Snapshot:
        """Passes over files that are damaged."""
        problems = []
        for step in self.steps():
            try:
                with np.load(self.path(step), allow_pickle=False) as file:
                    layout = file["layout"].tobytes()
                    return Snapshot(
                        layout, [file[str(it)] for it in range(len(read_layout(layout)["blocks"]))]
                    )
            except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as cause:
                problems.append(f"{self.path(step)} cannot be read: {cause}")
                _log.warning("%s", problems[-1])
        raise StateLostError("; ".join(problems) or f"{self.folder} has no checkpoint")
