"""The process group of `init_process_group(enable_reconfigure=True)`, whose members can change.

A `Backend` that is written in Python cannot change its rank or its size. So this is a `ProcessGroup`, like the adapter.
"""

import contextlib
import dataclasses
import secrets
from datetime import timedelta
from types import FrameType
from typing import Any

import torch.distributed as dist

from .._errors import Error, InvalidArgumentError
from ._adapter import ProcessGroup
from ._calls import Calls
from ._rank import HASTY_CLOSE, Settings
from ._work import Work


class Reconfigurable(ProcessGroup):
    supports_reconfigure = True

    def __init__(self, settings: Settings) -> None:
        # It waits for no other rank until `reconfigure`.
        super().__init__(dataclasses.replace(settings, store=dist.HashStore(), rank=0, global_ranks=[0]))
        self._settings, self._store = settings, settings.store
        self._place = settings.rank, len(settings.global_ranks)
        self._handle = f"crossrep-{secrets.token_hex(16)}"
        self._used: set[int] = set()
        self._has_members = False

    def getRank(self) -> int:
        return self._place[0]

    def getSize(self) -> int:
        return self._place[1]

    def get_reconfigure_handle(self) -> str:
        return self._handle

    def reconfigure(self, options: Any) -> Work:
        """Ends the present membership, broken or not, and meets the holders of the handles in the store."""
        handles = sorted(options.handles) if isinstance(options.handles, set) else list(options.handles)
        if self._handle not in handles or len(set(handles)) < len(handles):
            raise InvalidArgumentError("the handles must include this rank's own, and none twice")
        if options.uuid in self._used:
            raise InvalidArgumentError(f"the uuid {options.uuid} has been used already")
        self._used.add(options.uuid)
        timeout = self._end_membership()
        settings = dataclasses.replace(
            self._settings,
            store=dist.PrefixStore(f"reconfigure/{options.uuid}", self._store),
            rank=handles.index(self._handle),
            global_ranks=list(range(len(handles))),
            timeout=options.timeout or timeout,
        )
        try:
            Calls.__init__(self, settings)
        finally:
            self.timeout = timeout
        self.set_timeout(timeout)
        self._place, self._has_members = (settings.rank, len(handles)), True
        return Work([])

    def _end_membership(self) -> timedelta:
        """Returns the group's timeout."""
        timeout, self._has_members = self.timeout, False
        with contextlib.suppress(Error):
            self.set_timeout(min(timeout, HASTY_CLOSE))
        # A failure is the usual reason to reconfigure, and needs no warning.
        self.has_failed = True
        self.shutdown()
        return timeout

    def admit_collective(self, arguments: tuple[Any, ...], caller: FrameType | None) -> None:
        if not self._has_members:
            raise InvalidArgumentError(
                "this process group has no members until its reconfigure has succeeded"
            )
        super().admit_collective(arguments, caller)

    admit_message = admit_collective
