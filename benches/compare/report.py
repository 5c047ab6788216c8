"""Turns times into a table and a plot."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path

from libraries import OURS, OURS_SHARED, PEERS, Case

LARGE_BYTES_MIN = 64 << 10


@dataclass(frozen=True)
class Result:
    case: Case
    sizes: list[int]
    # Microseconds per call, by library and size. Infinite where a peer ran out of time.
    times: dict[str, list[float]]

    def speed_ups(self, library: str) -> list[float]:
        """Over the fastest peer at each size."""
        peers = [times for name, times in self.times.items() if name in PEERS]
        return [min(theirs) / ours for ours, *theirs in zip(self.times[library], *peers, strict=True)]

    def ours(self) -> list[str]:
        has_peer = any(name in PEERS for name in self.times)
        return [name for name in (OURS, OURS_SHARED) if has_peer and name in self.times]


def size_name(size: int) -> str:
    unit, shift = next(
        (unit, shift) for unit, shift in (("MiB", 20), ("KiB", 10), ("B", 0)) if size % (1 << shift) == 0
    )
    return f"{size >> shift} {unit}"


def _time(microseconds: float) -> str:
    return "–" if math.isinf(microseconds) else f"{float(f'{microseconds:.3g}'):,.10g}"


def _mean(ratios: list[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f}" if ratios else ""


def _table(labels: list[str], figures: list[str], rows: list[list[str]]) -> str:
    lines = [labels + figures, ["---"] * len(labels) + ["--:"] * len(figures), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def tables(results: list[Result]) -> str:
    sizes = results[0].sizes
    ratio_rows, time_rows = [], []
    for result in results:
        for library in result.ours():
            ratios = result.speed_ups(library)
            large = [ratio for ratio, size in zip(ratios, sizes, strict=True) if size >= LARGE_BYTES_MIN]
            name = str(result.case) + library.removeprefix(OURS)
            ratio_rows.append([name, *(f"{ratio:.2f}" for ratio in ratios), _mean(large), _mean(ratios)])
        for row, (library, times) in enumerate(result.times.items()):
            time_rows.append(["" if row else str(result.case), library, *map(_time, times)])
    names = [size_name(size) for size in sizes]
    means = [f"Mean from {size_name(LARGE_BYTES_MIN)}", "Mean of all"]
    return "\n".join(
        [
            _table(["Speed-up over the fastest peer"], names + means, ratio_rows),
            _table(["Microseconds per call", "Library"], names, time_rows),
        ]
    )


def plot(results: list[Result], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    transports = list(dict.fromkeys(result.case.transport for result in results))
    figure = Figure(figsize=(5.5 * len(transports), 5.5), layout="constrained")
    sizes = results[0].sizes
    panels = figure.subplots(1, len(transports), sharey=True, squeeze=False)[0]
    for axes, transport in zip(panels, transports, strict=True):
        for color, result in enumerate(result for result in results if result.case.transport == transport):
            for library in result.ours():
                is_shared = library == OURS_SHARED
                label = None if is_shared else f"{result.case.op}, {result.case.ranks} ranks"
                axes.plot(
                    result.speed_ups(library), "o--" if is_shared else "o-", color=f"C{color}", label=label
                )
        axes.axhline(1, color="black", linewidth=1)
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter("{x:g}×")
        axes.set_xticks(range(len(sizes)), map(size_name, sizes))
        axes.set_title("TCP" if transport == "tcp" else "Shared memory (dashed: shared buffers)")
        axes.grid(alpha=0.3)
    is_fresh = results[0].case.inputs == "fresh"
    panels[0].set_ylabel("Speed-up over the fastest peer" + (", fresh inputs" if is_fresh else ""))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "crossrep"}):
        figure.savefig(path, metadata={"Date": None})
