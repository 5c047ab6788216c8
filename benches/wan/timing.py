"""Times a call that several processes make together.

The benchmark directs them through pipes, and they all read one clock. So no barrier has to cross the slow links.
"""

import select
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

ANSWER_SECONDS_MAX = 180

# Prepares a case's inputs, and returns its call. The call returns a function that says whether its result was right.
Prepare = Callable[[str], Callable[[], Callable[[], bool]]]


@dataclass(frozen=True)
class Times:
    """Seconds from when the first process begins a call until the last has ended it."""

    first: float
    # Of the calls after the first.
    median: float


def obey(prepare: Prepare) -> None:
    """The side of a process that makes calls. It answers each line of its input, until that ends."""
    while case := sys.stdin.readline().strip():
        call = prepare(case)
        print("ready", flush=True)
        sys.stdin.readline()
        start = time.monotonic()
        is_right = call()
        print(start, time.monotonic(), flush=True)
        # The check waits until all have ended, so that it takes no core from them.
        sys.stdin.readline()
        print("right" if is_right() else "wrong", flush=True)


def _ask(processes: Sequence[subprocess.Popen[str]], line: str) -> list[str]:
    for process in processes:
        print(line, file=process.stdin, flush=True)
    answers = []
    for process in processes:
        assert process.stdout
        has_answered = select.select([process.stdout], [], [], ANSWER_SECONDS_MAX)[0]
        answers.append(process.stdout.readline().strip() if has_answered else "")
        if not answers[-1]:
            raise SystemExit(f"{process.args!r} did not answer {line!r}")
    return answers


def time_once(processes: Sequence[subprocess.Popen[str]], case: str) -> float:
    _ask(processes, case)
    moments = [float(moment) for answer in _ask(processes, "call") for moment in answer.split()]
    if set(_ask(processes, "check")) != {"right"}:
        raise SystemExit(f"the result of {case} is wrong")
    return max(moments) - min(moments)


def measure(processes: Sequence[subprocess.Popen[str]], case: str, calls: int) -> Times:
    """Times a first call, and then `calls` more."""
    first = time_once(processes, case)
    return Times(first, statistics.median(time_once(processes, case) for _ in range(calls)))
