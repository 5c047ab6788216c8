"""Times the PyTorch backend beside Gloo, and a NumPy call beside the Rust call. It needs the package and PyTorch.

python benches/python/compare.py [--quick]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

RANKS = 2
SIZES = {
    "16 B": 16,
    "1 KiB": 1 << 10,
    "64 KiB": 64 << 10,
    "1 MiB": 1 << 20,
    "16 MiB": 16 << 20,
    "64 MiB": 64 << 20,
}
Call = Callable[[dist.ProcessGroup], object]


def calls(size: int) -> dict[str, Call]:
    """The size is the larger of a rank's input and output."""
    whole, other, block = torch.zeros(size // 4), torch.zeros(size // 4), torch.zeros(size // 4 // RANKS)
    blocks, rank = list(whole.chunk(RANKS)), dist.get_rank()

    def there_and_back(group: dist.ProcessGroup) -> None:
        for passing in (dist.recv, dist.send) if rank else (dist.send, dist.recv):
            passing(whole, 1 - rank, group)

    return {
        "all_reduce": lambda group: dist.all_reduce(whole, group=group),
        "all_reduce, async": lambda group: dist.all_reduce(whole, group=group, async_op=True).wait(),
        "broadcast": lambda group: dist.broadcast(whole, 0, group),
        "reduce": lambda group: dist.reduce(whole, 0, group=group),
        "all_gather": lambda group: dist.all_gather(blocks, block, group),
        "all_gather_into_tensor": lambda group: dist.all_gather_into_tensor(whole, block, group),
        "reduce_scatter": lambda group: dist.reduce_scatter(block, blocks, group=group),
        "reduce_scatter_tensor": lambda group: dist.reduce_scatter_tensor(block, whole, group=group),
        "all_to_all_single": lambda group: dist.all_to_all_single(other, whole, group=group),
        "gather": lambda group: dist.gather(block, None if rank else blocks, 0, group),
        "scatter": lambda group: dist.scatter(block, None if rank else blocks, 0, group),
        "send and recv": there_and_back,
    }


def batch_seconds(call: Callable[[], object], count: int) -> float:
    """The slowest rank's mean."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        call()
    dist.all_reduce(seconds := torch.tensor((time.perf_counter() - start) / count), dist.ReduceOp.MAX)
    return float(seconds)


def medians(rivals: list[Callable[[], object]], rounds: int) -> list[float]:
    """They take turns, in batches of about 30 ms."""
    counts = [int(0.03 / min(batch_seconds(call, 2) for _ in range(2))) + 1 for call in rivals]
    times = [[batch_seconds(call, count) for call, count in zip(rivals, counts)] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times)]


def ddp_step(group: dist.ProcessGroup, width: int) -> Callable[[], object]:
    layers = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(width, width), nn.ReLU())))
    model, x = nn.parallel.DistributedDataParallel(layers, process_group=group), torch.randn(32, width)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    return lambda: (optimizer.zero_grad(), model(x).square().mean().backward(), optimizer.step())


def row(*cells: str) -> None:
    if dist.get_rank() == 0:
        print("|", " | ".join(cells), "|", flush=True)


def as_torch_rank(rank: int, folder: str, is_quick: bool) -> None:
    dist.init_process_group("crossrep", f"file://{folder}/store", rank=rank, world_size=RANKS)
    groups: list[Any] = [dist.new_group(backend="gloo"), dist.new_group()]
    os.environ["CROSSREP_TRANSPORT"] = "tcp"
    groups.append(dist.new_group())
    sizes, rounds = ({"16 B": 16}, 1) if is_quick else (SIZES, 9)

    def speed_ups(call: Call) -> str:
        gloo, ours, over_tcp = medians([partial(call, group) for group in groups], rounds)
        return f"{gloo / ours:.1f} ({gloo / over_tcp:.1f})"

    row("Speed-up over Gloo (and when held to TCP)", *sizes)
    row("---", *["--:"] * len(sizes))
    for name in calls(16):
        row(f"`{name}`", *(speed_ups(calls(size)[name]) for size in sizes.values()))
    row("`barrier`", speed_ups(dist.barrier))
    steps = medians([ddp_step(group, 64 if is_quick else 2048) for group in groups], rounds)
    row("A DDP step on Gloo, on crossrep, and held to TCP", *(f"{seconds * 1e3:.0f} ms" for seconds in steps))
    dist.destroy_process_group()


NUMPY_RANK = """
import statistics, timeit, crossrep, numpy
with crossrep.join() as group:
    values = numpy.ones(4, "f")
    print(statistics.median(timeit.repeat(lambda: group.all_reduce(values), number=10_000, repeat=9)) * 100)
"""


def numpy_beside_rust(rounds: int) -> None:
    command = str(Path(sys.executable).with_name("crossrep"))
    rust = [command, "bench", "all-reduce", f"--ranks={RANKS}", "--transport=shm", "--bytes=16", "--json"]
    python = [command, "launch", f"-n{RANKS}", "--", sys.executable, "-c", NUMPY_RANK]
    times = [
        (
            max(map(float, subprocess.check_output(python).split()[1::2])),
            json.loads(subprocess.check_output(rust))["time_us"],
        )
        for _ in range(rounds)
    ]
    in_python, in_rust = np.median(times, axis=0)
    print(f"An all-reduce of 16 B takes {in_python:.2f} µs from NumPy, and {in_rust:.2f} µs from Rust.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to see that it runs")
    quick = parser.parse_args().quick
    os.environ |= {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore::FutureWarning"}
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(as_torch_rank, (scratch, quick), RANKS)
    numpy_beside_rust(1 if quick else 5)
