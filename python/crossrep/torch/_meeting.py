"""How the ranks of a process group find each other through torch's store."""

import json
import os
import secrets
import socket
import time
import weakref
from collections.abc import Iterator
from typing import Any

from .. import _native
from .._errors import InvalidArgumentError, TimeoutError
from .._routes import reachable_address, route_towards

# This process's ranks, oldest first, each with the settings of its data port.
_joined: weakref.WeakKeyDictionary[_native.Rank, object] = weakref.WeakKeyDictionary()


def _address_of_interface() -> str | None:
    """The address of the first network interface in `GLOO_SOCKET_IFNAME`, unless crossrep's own variables name one."""
    name = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0].strip()
    if not name or os.environ.get("CROSSREP_BIND") or os.environ.get("CROSSREP_ADVERTISE"):
        return None
    addresses = _native.addresses_of_interface(name)
    if not addresses:
        raise InvalidArgumentError(f"GLOO_SOCKET_IFNAME names {name!r}, but no such interface has an address")
    return addresses[0]


def _own_address(store: Any) -> str:
    """This machine's address on the way to the store, which the other ranks can probably reach too."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if hasattr(store, "host"):
        return route_towards(store.host)
    # A store in a file has no host, so this machine's own name is the best guess.
    try:
        return route_towards(socket.gethostname())
    except OSError:
        return "127.0.0.1"


class _Meeting:
    """One rank's exchanges with the others through the store, under one timeout."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self.store, self.rank, self.size, self.timeout = store, rank, size, timeout
        self.started = time.monotonic()

    def read(self, key: str) -> Any:
        return json.loads(self.store.get(key)) if self.store.check([key]) else None

    def turns(self) -> Iterator[None]:
        """Yields once for each poll of the store, with back-off, until the timeout."""
        while (waited := time.monotonic() - self.started) < self.timeout:
            yield
            time.sleep(min(waited / 8, 0.1))

    def share(self, subject: str, value: Any) -> tuple[str, list[Any]]:
        """Returns a fresh token and every rank's value.

        The store may still hold the keys of an earlier attempt. So rank 0 takes only answers that repeat its new token,
        and a rank takes only a roster that repeats its own new nonce.
        """
        entry, token, entries = [secrets.token_hex(8), value], None, dict[int, Any]()
        if self.rank == 0:
            self.store.set(f"{subject}/token", json.dumps(secrets.token_hex(8)))
        for _ in self.turns():
            if (latest := self.read(f"{subject}/token")) != token:
                token = latest
                self.store.set(f"{subject}/{token}/{self.rank}", json.dumps(entry))
            if self.rank == 0:
                entries |= self.entries(f"{subject}/{token}", entries)
                if len(entries) == self.size:
                    self.store.set(f"{subject}/{token}", json.dumps([entries[it] for it in range(self.size)]))
            roster = self.read(f"{subject}/{token}")
            if roster and roster[self.rank : self.rank + 1] == [entry]:
                return str(token), [value for _, value in roster]
        came = self.entries(f"{subject}/{token}", {})
        # A roster without this rank is an earlier attempt's, so rank 0 has not come.
        is_stale = token is None or self.read(f"{subject}/{token}")
        missing = [0] if is_stale else [rank for rank in range(self.size) if rank not in came]
        names = ", ".join(f"rank {rank}" for rank in missing)
        raise TimeoutError(
            f"the process group did not form in {self.timeout:g} s: {names} did not come", missing
        )

    def entries(self, prefix: str, known: dict[int, Any]) -> dict[int, Any]:
        """Reads the entries of the ranks that have come and are not yet in `known`."""
        found = {rank: self.read(f"{prefix}/{rank}") for rank in range(self.size) if rank not in known}
        return {rank: entry for rank, entry in found.items() if entry}


def _builder(
    name: str, size: int, rank: int, timeout: float, bind: str | None, key: object
) -> _native.Builder:
    """A builder that shares the thread and the port of an earlier group with the same key, if one is open."""
    builder = _native.Builder((name, size), rank, timeout, bind=bind)
    sharing = (builder.beside(other) for other, other_key in list(_joined.items()) if other_key == key)
    return next(filter(None, sharing), builder)


def join(store: Any, rank: int, size: int, timeout: float, takes_gpus: bool) -> tuple[_native.Rank, bool]:
    """Returns the rank, and whether any rank takes tensors on a GPU."""
    meeting = _Meeting(store, rank, size, timeout)
    has_server, bind = bool(os.environ.get("CROSSREP_SERVER")), _address_of_interface()
    token, entries = meeting.share(
        "crossrep", ["" if has_server else bind or _own_address(store), takes_gpus]
    )
    addresses = [address for address, _ in entries]
    if len({bool(address) for address in addresses}) > 1:
        raise InvalidArgumentError("CROSSREP_SERVER is set on some ranks, but not on all")

    routed = addresses[rank] if bind else reachable_address(addresses[rank], addresses)
    key = routed, bind, {name: value for name, value in os.environ.items() if name.startswith("CROSSREP_")}
    builder = _builder(f"torch-{token}", size, rank, timeout, bind, key)

    def exchange(own: bytes) -> list[bytes]:
        # Each exchange gives a new token, which names the next.
        nonlocal token
        token, values = meeting.share(f"peer-infos/{token}", own.hex())
        return list(map(bytes.fromhex, values))

    native = builder.join(False) if has_server else builder.meet(routed, exchange)
    _joined[native] = key
    return native, any(has_gpus for _, has_gpus in entries)
