"""What is timed on a link, and where its processes run."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from network import Link, Network, address, emulate
from timing import Times, measure

HERE = Path(__file__).parent
SERVER = f"{address(0)}:7420"
START_SECONDS_MAX = 60

Processes = list[subprocess.Popen[str]]
# Starts the processes that make a case's calls. Its second argument is the `crossrep` command.
Start = Callable[[Network, Sequence[str]], Processes]


def torch_ranks(network: Network, _crossrep: Sequence[str]) -> Processes:
    """A rank on each host."""
    link = network.link
    command = [sys.executable, str(HERE / "torch_rank.py"), str(link.tensor_bytes)]
    variables = {
        "MASTER_ADDR": address(0),
        "MASTER_PORT": "29500",
        "WORLD_SIZE": str(link.hosts),
        # Gloo would take the address of the machine's name.
        "GLOO_SOCKET_IFNAME": "wan",
        # The store warns that the hosts have no names.
        "TORCH_CPP_LOG_LEVEL": "ERROR",
    }
    return [network.start(host, command, {**variables, "RANK": str(host)}) for host in range(link.hosts)]


def start_pool(network: Network, crossrep: Sequence[str], workers: Sequence[tuple[int, str, int]]) -> None:
    """Starts a coordinator on host 0, and waits for its workers. Each is given by its host, its server and its GiB."""
    flags = ["--insecure", "--log=error"]
    network.start(0, [*crossrep, "serve", "--workers=0", "--listen=0.0.0.0:7420", "--warm-up=0s", *flags])
    for host, server, memory in workers:
        network.start(host, [*crossrep, "worker", f"--server={server}", f"--memory={memory}GiB", *flags])
    deadline = time.monotonic() + START_SECONDS_MAX
    quiet_status = ["sh", "-c", '"$@" 2>/dev/null', "sh", *crossrep, "status", "--json", f"--server={SERVER}"]
    while time.monotonic() < deadline:
        status = network.start(0, quiet_status).communicate()[0]
        if status and len(json.loads(status)["workers"]) == len(workers):
            return
        time.sleep(0.2)
    raise SystemExit("the workers did not join")


def _client(network: Network, host: int, copies: int) -> Processes:
    arguments = [SERVER, str(network.link.tensor_bytes), str(copies)]
    return [network.start(host, [sys.executable, str(HERE / "pool_client.py"), *arguments])]


def direct_client(network: Network, crossrep: Sequence[str]) -> Processes:
    """A client on host 1, and the pool on host 0."""
    start_pool(network, crossrep, [(0, SERVER, 1)])
    return _client(network, host=1, copies=1)


def relayed_client(network: Network, crossrep: Sequence[str]) -> Processes:
    """The same, but the worker listens on loopback, so the client can reach only the coordinator."""
    start_pool(network, crossrep, [(0, "127.0.0.1:7420", 1)])
    return _client(network, host=1, copies=1)


def copying_client(network: Network, crossrep: Sequence[str]) -> Processes:
    """An upload within host 0, which ends when a worker on host 1 has a copy. Once both hold a buffer, the worker with more memory is filled first."""
    start_pool(network, crossrep, [(0, SERVER, 8), (1, SERVER, 1)])
    return _client(network, host=0, copies=2)


def hosted_ranks(network: Network, crossrep: Sequence[str]) -> Processes:
    """One client beside the pool on host 0, and one on host 1."""
    start_pool(network, crossrep, [(0, SERVER, 1)])
    command = [
        os.environ["GRPC_PYTHON"],
        str(HERE / "hosted_rank.py"),
        SERVER,
        str(network.link.tensor_bytes),
    ]
    variables = {"PYTHONPATH": f"{os.environ['WAN_BUILD']}/generated"}
    return [network.start(rank, [*command, str(rank)], variables) for rank in range(2)]


@dataclass(frozen=True)
class Case:
    start: Start
    # What its processes are told to do.
    call: str
    # How many times the tensor must cross the busiest link, one after another, given the number of hosts.
    tensors_sent: Callable[[int], float] = lambda _hosts: 1


def _all_reduce(call: str) -> Case:
    return Case(torch_ranks, call, lambda hosts: 2 * (hosts - 1) / hosts)


CASES = {
    "all-reduce": _all_reduce("all-reduce"),
    "gloo": _all_reduce("gloo"),
    "broadcast": Case(torch_ranks, "broadcast"),
    "all-to-all": Case(torch_ranks, "all-to-all", lambda hosts: (hosts - 1) / hosts),
    "bf16": _all_reduce("bf16"),
    "int8": _all_reduce("int8"),
    "upload": Case(direct_client, "upload"),
    "download": Case(direct_client, "download"),
    "relayed-upload": Case(relayed_client, "upload"),
    "relayed-download": Case(relayed_client, "download"),
    "copy": Case(copying_client, "upload"),
    # The result starts on its way back only when the whole tensor has come.
    "hosted": Case(hosted_ranks, "all-reduce", lambda _hosts: 2),
}


def run(link: Link, names: Sequence[str], calls: int, crossrep: Sequence[str]) -> Iterator[tuple[str, Times]]:
    """Times these cases on a link. Those that need the same processes share them, on a network of their own."""
    for start in dict.fromkeys(CASES[name].start for name in names):
        with emulate(link) as network:
            processes = start(network, crossrep)
            for name in names:
                if CASES[name].start is start:
                    yield name, measure(processes, CASES[name].call, calls)
