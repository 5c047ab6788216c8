"""Times crossrep beside Open MPI, MPICH and Gloo in alternating rounds, and writes tables and a plot."""

import argparse
import math
import re
import statistics
import subprocess
import sys
from pathlib import Path

import report
from libraries import OURS, PEERS, Case, Installation

ROOT = Path(__file__).resolve().parents[2]
OPS = ("all-reduce", "reduce-scatter", "all-gather", "all-to-all", "broadcast")
SIZES = [16, 1 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20]


def all_cases(inputs: str) -> list[Case]:
    return [
        Case(op, transport, ranks, inputs)
        for transport in ("shm", "tcp")
        for op, ranks in [*((op, 2) for op in OPS), ("all-reduce", 4)]
    ]


def size_list(text: str) -> list[int]:
    parts = [re.fullmatch(r"([1-9][0-9]*) ?(B?|KiB|MiB)", part.strip()) for part in text.split(",")]
    counts = [int(part[1]) << {"KiB": 10, "MiB": 20}.get(part[2], 0) for part in parts if part]
    if len(counts) < len(parts) or any(count % 16 for count in counts):
        raise argparse.ArgumentTypeError("write multiples of 16 bytes, such as 16,64KiB,1MiB")
    return counts


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benches/compare/run", description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--crossrep", type=Path, help="the binary to time (default: build one)")
    parser.add_argument("--cases", type=pattern, default="", help="a regex, such as 'all-reduce, shm, 2'")
    parser.add_argument("--libraries", type=pattern, default="", help="a regex, such as 'crossrep|MPI'")
    parser.add_argument("--bytes", type=size_list, default=SIZES, help="sizes, such as 16,64KiB,1MiB")
    parser.add_argument(
        "--inputs", choices=["same", "fresh"], default="same", help="fresh: written again before each call"
    )
    parser.add_argument("--rounds", type=int, default=5, help="the median is reported (default 5)")
    parser.add_argument(
        "--output", type=Path, default=ROOT / "target/compare", help="a folder for the results"
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.crossrep is not None and not options.crossrep.is_file():
        parser.error(f"{options.crossrep} is not a file")
    return options


def compare(
    installation: Installation, case: Case, libraries: list[str], sizes: list[int], rounds: int
) -> report.Result:
    samples: dict[str, list[list[float]]] = {library: [] for library in libraries}
    for number in range(rounds):
        for library in libraries[:: -1 if number % 2 else 1]:
            # What a peer could not finish once is not waited for again.
            reached = sizes[: len(samples[library][-1])] if number else sizes
            samples[library].append(installation.measure(library, case, reached) if reached else [])
            print(
                f"{case}, round {number + 1}, {library}:",
                *(f"{time:.4g}" for time in samples[library][-1]),
                file=sys.stderr,
            )
    # A virtual machine moves its cores about, which makes a round far slower or faster for any library.
    times = {
        library: [
            statistics.median([row[index] for row in rows if index < len(row)] or [math.inf])
            for index in range(len(sizes))
        ]
        for library, rows in samples.items()
    }
    return report.Result(case, sizes, times)


def main() -> None:
    options = arguments()
    if options.crossrep is None:
        subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT, check=True)
    installation = Installation(options.crossrep or ROOT / "target/release/crossrep", options.peers)
    options.output.mkdir(parents=True, exist_ok=True)
    cases, results = all_cases(options.inputs), []
    for case in cases:
        libraries = [library for library in case.libraries() if options.libraries.search(library)]
        if libraries and options.cases.search(str(case)):
            results.append(compare(installation, case, libraries, options.bytes, options.rounds))
            (options.output / "tables.md").write_text(report.tables(results), encoding="utf-8")
    if not results:
        sys.exit(
            f"nothing matches. Libraries: {', '.join((OURS, *PEERS))}. Cases: {'; '.join(map(str, cases))}"
        )
    report.plot(results, options.output / "speed-up.svg")
    print(report.tables(results))


if __name__ == "__main__":
    main()
