"""Times crossrep between emulated hosts, and prints tables in Markdown. Start it with benches/wan/run.

A cell has the median seconds of a call, the share of the link's rate that this makes, and the seconds of the first call.
"""

import argparse
import dataclasses
import sys
from collections.abc import Callable, Sequence

import cases
import joins
import subscribers
from network import Link
from timing import Times

LINKS = {
    "short": Link(mbit=200, round_trip_ms=2, hosts=2, tensor_mib=16),
    "lossy": Link(mbit=200, round_trip_ms=40, hosts=2, tensor_mib=16, loss_percent=0.1),
    "four": Link(mbit=100, round_trip_ms=40, hosts=4, tensor_mib=4, loss_percent=0.1),
    "long": Link(mbit=300, round_trip_ms=150, hosts=2, tensor_mib=48),
    "capped": Link(mbit=300, round_trip_ms=2, hosts=2, tensor_mib=16, connection_mbit=75),
}
# Each table's columns: their cases and their titles.
TABLES = [
    {"all-reduce": "All-reduce", "gloo": "Gloo's all-reduce"},
    {"broadcast": "Broadcast", "all-to-all": "All-to-all", "hosted": "A hosted rank's all-reduce"},
    {
        "upload": "Upload",
        "download": "Download",
        "relayed-upload": "Upload, relayed",
        "relayed-download": "Download, relayed",
        "copy": "Copy between workers",
    },
]
# These are timed on the first link only.
WIRE_FORMATS = ["bf16", "int8"]

Results = dict[Link, dict[str, Times]]


def cell(link: Link, name: str, times: Times) -> str:
    share = link.share(cases.CASES[name].tensors_sent(link.hosts), times.median)
    return f"{times.median:.2f} ({share:.0%}), first {times.first:.2f}"


def print_table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print()
    for row in [titles, ["---"] + ["--:"] * (len(titles) - 1), *rows]:
        print("|", " | ".join(row), "|")


def print_shares(results: Results, columns: dict[str, str]) -> None:
    names = [name for name in columns if all(name in times for times in results.values())]
    if names:
        rows = [
            [str(link), str(link.hosts), f"{link.tensor_mib} MiB"]
            + [cell(link, name, times[name]) for name in names]
            for link, times in results.items()
        ]
        print_table(["Link", "Hosts", "Tensor", *(columns[name] for name in names)], rows)


def print_wire_formats(link: Link, times: dict[str, Times]) -> None:
    titles = {"all-reduce": "f32"} | {name: f"`{name}`" for name in WIRE_FORMATS if name in times}
    if len(titles) > 1:
        plain = times["all-reduce"].median
        rows = [
            [
                title,
                f"{times[name].median:.3f}",
                f"{times[name].first:.3f}",
                f"{plain / times[name].median:.2f}",
            ]
            for name, title in titles.items()
        ]
        print_table(
            [f"An all-reduce of {link.tensor_mib} MiB on {link}", "Seconds", "First call", "Speed-up"], rows
        )


def some_of(choices: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if not set(text.split(",")) <= set(choices):
            raise argparse.ArgumentTypeError(f"choose among {','.join(choices)}")
        return [choice for choice in choices if choice in text.split(",")]

    return parse


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/wan/run", description=__doc__)
    for option, choices in [("--links", list(LINKS)), ("--cases", list(cases.CASES))]:
        parser.add_argument(
            option, type=some_of(choices), default=choices, help=f"some of {', '.join(choices)}"
        )
    parser.add_argument("--calls", type=int, default=3, help="how many calls follow the first (default: 3)")
    parser.add_argument(
        "--crossrep", help="the command for the coordinator and workers (default: the package's)"
    )
    parser.add_argument(
        "--quick", action="store_true", help="one link and a small tensor, only to see that it runs"
    )
    parser.add_argument(
        "--subscribers", action="store_true", help="time subscribers to a name, and nothing else"
    )
    parser.add_argument("--joins", action="store_true", help="time joins of an elastic job, and nothing else")
    options = parser.parse_args()
    if options.calls < 1:
        parser.error("--calls must be at least 1")
    crossrep = [options.crossrep] if options.crossrep else [sys.executable, "-m", "crossrep"]
    if options.subscribers:
        link = dataclasses.replace(subscribers.LINK, tensor_mib=1) if options.quick else subscribers.LINK
        return subscribers.run(link, 1 if options.quick else options.calls, crossrep)
    links = [LINKS[name] for name in options.links]
    if options.quick:
        links, options.calls = [dataclasses.replace(links[-1], tensor_mib=2)], 1
    if options.joins:
        return joins.run(links, options.calls, crossrep)

    results: Results = {}
    for link in links:
        names = [name for name in options.cases if link is links[0] or name not in WIRE_FORMATS]
        if set(names) & set(WIRE_FORMATS) and "all-reduce" not in names:
            names.insert(0, "all-reduce")
        results[link] = {}
        for name, times in cases.run(link, names, options.calls, crossrep):
            print(f"{link}: {name}: {cell(link, name, times)}", file=sys.stderr, flush=True)
            results[link][name] = times
    for columns in TABLES:
        print_shares(results, columns)
    print_wire_formats(links[0], results[links[0]])


if __name__ == "__main__":
    main()
