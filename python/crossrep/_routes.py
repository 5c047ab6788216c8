"""Finds the address at which a job's other processes can reach this one."""

import ipaddress
import socket
from collections.abc import Iterable


def route_towards(host: str) -> str:
    """This machine's address on the way to a host. Connecting a datagram socket sends nothing."""
    failure = OSError(f"there is no route to {host}")
    for family, kind, _, _, address in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0]).partition("%")[0]
        except OSError as cause:
            failure = cause
    raise failure


def reachable_address(own: str, addresses: Iterable[str]) -> str:
    """This process's address, given its own route to the job's store and those of all processes.

    On the store's own machine the store's name may stand for loopback, which processes elsewhere cannot reach.
    """
    remote = [it for it in addresses if it and not ipaddress.ip_address(it).is_loopback]
    return own if own in remote or not remote else route_towards(remote[0])
