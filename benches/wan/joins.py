"""How long an elastic job stands still when a member joins from another host. As a script, it is one member.

Usage: joins.py SERVER BYTES LOG
"""

import dataclasses
import itertools
import logging
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import cases
import crossrep
import numpy as np
from network import Link, emulate

MEMBERS = 3
STATE_MIB = 4
# How many steps are timed before the join, and awaited after it.
STEPS = 5


def train(server: str, state_bytes: int, log_path: str) -> None:
    """Each step averages one number. Rank 0 notes when it ends, and how many members took part."""
    # The members are killed one by one at the end, which the last would warn of.
    logging.getLogger("crossrep").setLevel(logging.ERROR)
    job = crossrep.Elastic("job", {"weights": np.ones(state_bytes, np.uint8)}, min_size=2, server=server)
    with open(log_path, "a", buffering=1) as log:
        for _ in job.steps():
            job.average(1.0)
            if job.commit() and job.rank == 0:
                print(time.monotonic(), job.world_size, file=log)


def await_steps(log: Path, size: int) -> list[float]:
    """Waits until so many members have taken some steps together. Returns when each step so far has ended."""
    deadline = time.monotonic() + cases.START_SECONDS_MAX
    while time.monotonic() < deadline:
        steps = [line.split() for line in log.read_text().split("\n")[:-1]]
        if sum(int(members) == size for _, members in steps) >= STEPS:
            return [float(end) for end, _ in steps]
        time.sleep(0.1)
    raise SystemExit(f"the job does not go on with {size} members")


def time_join(link: Link, command: Sequence[str]) -> float:
    """By how many seconds the longest step after the last member's start exceeds a usual one."""
    with tempfile.NamedTemporaryFile() as file, emulate(link) as network:
        log, member = (
            Path(file.name),
            [sys.executable, __file__, cases.SERVER, str(link.tensor_bytes), file.name],
        )
        cases.start_pool(network, command, [])
        for host in range(MEMBERS - 1):
            network.start(host, member)
        before = len(await_steps(log, MEMBERS - 1))
        network.start(MEMBERS - 1, member)
        steps = [end - start for start, end in itertools.pairwise(await_steps(log, MEMBERS))]
    return max(steps[before - 1 :]) - statistics.median(steps[: before - 1])


def run(links: Sequence[Link], trials: int, command: Sequence[str]) -> None:
    print(f"\n| Link | Stall, s | {STATE_MIB} MiB of state at the link's rate, s | The rest, s |")
    print("| --- | --: | --: | --: |")
    for link in (dataclasses.replace(link, hosts=MEMBERS, tensor_mib=STATE_MIB) for link in links):
        stall = statistics.median(time_join(link, command) for _ in range(trials))
        transfer = link.share(1, seconds=1)
        print(f"| {link} | {stall:.2f} | {transfer:.2f} | {stall - transfer:.2f} |", flush=True)


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]), sys.argv[3])
