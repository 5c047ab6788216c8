"""Subscribers to a name: the time for one and for eight, and the bytes of an update. As a script, it is one of them.

Usage: subscribers.py SERVER publish BYTES, or subscribers.py SERVER subscribe
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import cases
import crossrep
import ml_dtypes
import numpy as np
from network import Link, emulate
from timing import measure, obey, time_once

WORKERS, SUBSCRIBERS, TENSORS = 4, 8, 8
LINK = Link(mbit=50, round_trip_ms=2, hosts=1 + WORKERS + SUBSCRIBERS, tensor_mib=16)
CHANGED_SHARE = 0.01


def publish(server: str, size: int) -> None:
    """Each call publishes the weights with a share of them changed. They are on every worker."""
    client, chance = crossrep.Client(server), np.random.default_rng(0)
    weights = chance.normal(size=(TENSORS, size // 2 // TENSORS)).astype(ml_dtypes.bfloat16)

    def call() -> Callable[[], bool]:
        weights.view(np.uint16)[chance.random(weights.shape) < CHANGED_SHARE] += 1
        client.publish("weights", list(weights), copies=WORKERS)
        return lambda: True

    obey(lambda _: call)


def subscribe(server: str) -> None:
    """The case "first" subscribes anew, and any other takes the next version. The client checks each by its hashes."""
    client = crossrep.Client(server)
    subscriptions = [client.subscribe("weights")]

    def call() -> Callable[[], bool]:
        _, weights = next(subscriptions[0])
        return lambda: len(weights) == TENSORS

    def prepare(case: str) -> Callable[[], Callable[[], bool]]:
        if case == "first":
            subscriptions[0] = client.subscribe("weights")
        return call

    obey(prepare)


def received_bytes(process: int) -> int:
    """All that a process's host has received, with the packets' headers."""
    lines = Path(f"/proc/{process}/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[0]) for line in lines if line.strip().startswith("wan:"))


def run(link: Link, calls: int, command: Sequence[str]) -> None:
    with emulate(link) as network:
        cases.start_pool(network, command, [(host, cases.SERVER, 1) for host in range(1, WORKERS + 1)])
        script = [sys.executable, __file__, cases.SERVER]
        publisher = [network.start(0, [*script, "publish", str(link.tensor_bytes)])]
        readers = [network.start(host, [*script, "subscribe"]) for host in range(WORKERS + 1, link.hosts)]
        time_once(publisher, "publish")
        one, many = (measure(some, "first", calls).median for some in (readers[:1], readers))
        counts = [received_bytes(readers[0].pid)]
        for case in "first", "update":
            time_once(readers[:1], case)
            counts.append(received_bytes(readers[0].pid))
            if case == "first":
                time_once(publisher, "publish")
    whole, update = np.diff(counts)
    print(f"\n{link.tensor_mib} MiB of bf16 on {link}, with a copy on each of {WORKERS} workers:")
    print(f"one subscriber takes {one:.2f} s, and {len(readers)} take {many:.2f} s, ratio {many / one:.2f}")
    print(
        f"a version moves {whole} bytes, and an update of {CHANGED_SHARE:.0%} {update}, ratio {whole / update:.1f}"
    )


if __name__ == "__main__":
    publish(sys.argv[1], int(sys.argv[3])) if sys.argv[2] == "publish" else subscribe(sys.argv[1])
