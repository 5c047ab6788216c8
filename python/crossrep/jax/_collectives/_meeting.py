"""How the ranks of a JAX job find each other, through the key-value store of `jax.distributed`."""

import contextlib
import itertools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from ... import _native
from ..._errors import TimeoutError
from ..._routes import reachable_address, route_towards

# The seconds for which a process waits for the others, unless the user gives a timeout. It is JAX's own for starting up.
_DEFAULT_TIMEOUT = 300.0


class _Withdrawn(Exception):
    """Ends the wait of a rank whose process has left the meeting."""


class _Meeting:
    """One process's exchanges with the others through the store, under one timeout."""

    def __init__(self, state: Any, timeout: float | None) -> None:
        self.store = state.client
        self.process: int = state.process_id
        self.process_count: int = state.num_processes
        self.timeout = _DEFAULT_TIMEOUT if timeout is None else timeout
        self.started = time.monotonic()

    def share(self, subject: str, value: str) -> list[str]:
        """Returns every process's value."""
        folder = f"crossrep/{subject}/"
        self.store.key_value_set_bytes(f"{folder}{self.process}", value.encode())
        while True:
            entries = self.store.key_value_dir_get_bytes(folder)
            values = {key.rpartition("/")[2]: value.decode() for key, value in entries}
            missing = [process for process in range(self.process_count) if str(process) not in values]
            if not missing:
                return [values[str(process)] for process in range(self.process_count)]
            waited = time.monotonic() - self.started
            if waited >= self.timeout:
                names = ", ".join(f"JAX process {process}" for process in missing)
                raise TimeoutError(
                    f"{names} did not start crossrep's collectives within {self.timeout:g} s. Every process must "
                    "call use_collectives(), or have CROSSREP_REPLACE_GLOO=1"
                )
            time.sleep(min(waited / 8, 0.25))


def _address(meeting: _Meeting, coordinator: str) -> str:
    """The address at which the other processes can reach this one. `coordinator` is a host and a port."""
    own = route_towards(coordinator.rpartition(":")[0].strip("[]"))
    return reachable_address(own, meeting.share("addresses", own))


def join(state: Any, ranks: Sequence[int], size: int, timeout: float | None) -> list[_native.Rank]:
    """Joins a group of `size` ranks as each of `ranks`. Each process's ranks follow those of the process before it."""
    meeting = _Meeting(state, timeout)
    address = _address(meeting, state.coordinator_address)
    builders = [_native.Builder(("jax", size), rank, timeout) for rank in ranks]

    # A rank blocks while it joins, so each has a thread. This thread makes all their exchanges with the other processes.
    asked = [SimpleQueue[bytes | None]() for _ in ranks]
    answers = [SimpleQueue[list[bytes] | None]() for _ in ranks]

    def meet(index: int) -> _native.Rank:
        def exchange(own: bytes) -> list[bytes]:
            asked[index].put(own)
            if (values := answers[index].get()) is None:
                raise _Withdrawn
            return values

        try:
            return builders[index].meet(address, exchange)
        finally:
            asked[index].put(None)

    with ThreadPoolExecutor(len(ranks)) as threads:
        joins = [threads.submit(meet, index) for index in range(len(ranks))]
        try:
            for number in itertools.count():
                own = [value.hex() for queue in asked if (value := queue.get()) is not None]
                if len(own) < len(ranks):
                    break
                shared = meeting.share(f"peer-infos/{number}", " ".join(own))
                values = [bytes.fromhex(value) for of_process in shared for value in of_process.split(" ")]
                for answer in answers:
                    answer.put(values)
        finally:
            for answer in answers:
                answer.put(None)
        # A rank that has failed is the reason why the others have withdrawn.
        for joining in joins:
            with contextlib.suppress(_Withdrawn):
                joining.result()
        return [joining.result() for joining in joins]
