"""How the ranks of a JAX job find each other, through the key-value store of `jax.distributed`."""

import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

from ... import _native
from ..._errors import Error, TimeoutError
from ..._routes import reachable_address, route_towards

# The seconds for which a process waits for the others, unless the user gives a timeout. It is JAX's own for starting up.
_DEFAULT_TIMEOUT = 300.0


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

    # A rank blocks while it joins, so each has a thread. This thread swaps all their peer infos with the other processes.
    own_infos = [Future[bytes]() for _ in ranks]
    all_infos = Future[list[bytes]]()

    def exchange(own_info: Future[bytes], info: bytes) -> list[bytes]:
        own_info.set_result(info)
        return all_infos.result()

    with ThreadPoolExecutor(len(ranks)) as threads:
        joins = [
            threads.submit(it.meet, address, partial(exchange, own)) for it, own in zip(builders, own_infos)
        ]
        try:
            for joining, own_info in zip(joins, own_infos):
                steps: list[Future[Any]] = [joining, own_info]
                wait(steps, return_when=FIRST_COMPLETED)
                if joining.done():
                    # It has failed before the exchange, so this raises.
                    joining.result()
            shared = meeting.share("peer-infos", " ".join(it.result().hex() for it in own_infos))
            all_infos.set_result([bytes.fromhex(info) for infos in shared for info in infos.split()])
        finally:
            if not all_infos.done():
                all_infos.set_exception(Error("the process withdrew from the meeting"))
        return [joining.result() for joining in joins]
