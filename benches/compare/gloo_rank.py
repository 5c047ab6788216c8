"""One Gloo rank, timed by the method of `crossrep bench`.

Usage: gloo_rank.py STORE RANK SIZE OP same|fresh BYTES...
"""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

BATCHES = 9
BATCH_SECONDS_MIN = 0.02


def values(rank: int, count: int) -> torch.Tensor:
    return (torch.arange(count) % 8191).float() * 0.37 + rank * 1.1


def case(op: str, size_bytes: int) -> tuple[Callable[[], object], torch.Tensor, torch.Tensor, torch.Tensor]:
    """A call, its input, its output, and what that must hold after the first call."""
    rank, size = dist.get_rank(), dist.get_world_size()
    blocks = 1 if op in ("all-reduce", "broadcast") else size
    block = -(-size_bytes // 4 // blocks)
    inputs = [values(source, block if op == "all-gather" else block * blocks) for source in range(size)]
    mine, own = inputs[rank], slice(rank * block, (rank + 1) * block)
    # Gloo has all-reduce only in place, which spares it a second buffer.
    if op == "all-reduce":
        return lambda: dist.all_reduce(mine), mine, mine, torch.stack(inputs).sum(0)
    if op == "broadcast":
        return lambda: dist.broadcast(mine, 0), mine, mine, inputs[0].clone()
    if op == "reduce-scatter":
        output = torch.zeros(block)
        return lambda: dist.reduce_scatter_tensor(output, mine), mine, output, torch.stack(inputs).sum(0)[own]
    output = torch.zeros(block * size)
    if op == "all-gather":
        return lambda: dist.all_gather_into_tensor(output, mine), mine, output, torch.cat(inputs)
    return (
        lambda: dist.all_to_all_single(output, mine),
        mine,
        output,
        torch.cat([each[own] for each in inputs]),
    )


def batch(call: Callable[[], object], calls: int, rewritten: torch.Tensor | None) -> tuple[float, float]:
    """The slowest rank's seconds, for the calls alone and for the whole batch."""
    dist.barrier()
    start, untimed = time.perf_counter(), 0.0
    for _ in range(calls):
        if rewritten is not None:
            pause = time.perf_counter()
            rewritten.mul_(1)
            dist.barrier()
            untimed += time.perf_counter() - pause
        call()
    whole = time.perf_counter() - start
    seconds = torch.tensor([whole - untimed, whole], dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds[0]), float(seconds[1])


def measure(op: str, inputs: str, size_bytes: int) -> float:
    call, mine, output, expected = case(op, size_bytes)
    rewritten = mine if inputs == "fresh" else None
    batch(call, 1, rewritten)
    torch.testing.assert_close(output, expected)
    calls = 1
    while batch(call, calls, rewritten)[1] < BATCH_SECONDS_MIN:
        calls *= 2
    return statistics.median(batch(call, calls, rewritten)[0] for _ in range(BATCHES)) / calls


def main() -> None:
    store, rank, size, op, inputs, *sizes = sys.argv[1:]
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=int(rank), world_size=int(size))
    for size_bytes in map(int, sizes):
        seconds = measure(op, inputs, size_bytes)
        if dist.get_rank() == 0:
            print(json.dumps({"bytes": size_bytes, "time_us": seconds * 1e6}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
