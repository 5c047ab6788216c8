"""Times how soon the survivors of a group hear of a lost rank, and work again. It needs the Python package."""

import argparse
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import time
from multiprocessing.queues import SimpleQueue
from pathlib import Path

import crossrep

RANKS = 8
FAULTS = {
    "A rank is killed": (signal.SIGKILL, 1),
    "A rank freezes": (signal.SIGSTOP, 1),
    "Three freeze at once": (signal.SIGSTOP, 3),
}


def as_rank(
    server: str, name: str, fault: signal.Signals, lost: int, times: "SimpleQueue[tuple[float, ...]]"
) -> None:
    group = crossrep.join(name, RANKS, server=server, timeout=60)
    try:
        for _ in range(100):
            group.all_reduce(1)
        if group.rank >= RANKS - lost:
            times.put((time.monotonic(),))
            os.kill(os.getpid(), fault)
        group.all_reduce(1)
    except crossrep.PeerLostError:
        heard = time.monotonic()
        with group.reform() as survivors:
            assert survivors.all_reduce(1) == RANKS - lost
            working = time.monotonic()
        times.put((heard, working))


def trial(server: str, name: str, fault: signal.Signals, lost: int) -> tuple[float, float]:
    """The seconds until the last survivor hears of it, and from then until the last has a result again."""
    forking = multiprocessing.get_context("fork")
    times: SimpleQueue[tuple[float, ...]] = forking.SimpleQueue()
    ranks = [forking.Process(target=as_rank, args=(server, name, fault, lost, times)) for _ in range(RANKS)]
    for rank in ranks:
        rank.start()
    reports = [times.get() for _ in ranks]
    struck, others = min(reports[:lost])[0], reports[lost:]
    for rank in ranks:
        rank.kill()
        rank.join()
    heard, working = (max(column) for column in zip(*others))
    return heard - struck, working - heard


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10)
    trials = parser.parse_args().trials
    serve = [str(Path(sys.executable).with_name("crossrep")), "serve", "--listen=127.0.0.1:0", "--workers=0"]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as coordinator:
        try:
            assert coordinator.stderr is not None
            server = coordinator.stderr.readline().split()[-1]
            print("| Fault | All survivors know after | They work again after another |\n| --- | --: | --: |")
            for word, (fault, lost) in FAULTS.items():
                columns = zip(*(trial(server, f"{word} {number}", fault, lost) for number in range(trials)))
                cells = [f"{statistics.median(it) * 1e3:,.0f} ms ({max(it) * 1e3:,.0f})" for it in columns]
                print(f"| {word} | {' | '.join(cells)} |")
        finally:
            coordinator.kill()


if __name__ == "__main__":
    main()
