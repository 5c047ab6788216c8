"""Times JAX on a pool of two worker processes, beside JAX's own CPU backend and an empty gRPC call.

It needs the Python package, Flax and Optax, and runs the benchmark `service` with cargo.
"""

import argparse
import contextlib
import json
import os
import runpy
import socket
import statistics
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
CROSSREP = Path(sys.executable).with_name("crossrep")
# Where Linux's `tcp_info` has the bytes that a connection has received.
RECEIVED_OFFSET = 128


def received_bytes() -> int:
    """What all of this process's open TCP connections have received."""
    total = 0
    for path in list(Path("/proc/self/fd").iterdir()):
        if not path.is_socket():
            continue
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(int(path.name))) as copy:
            info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, RECEIVED_OFFSET + 8)
            total += struct.unpack_from("Q", info, RECEIVED_OFFSET)[0]
    return total


def per_step(step: Callable[[Any], Any], state: Any, count: int) -> tuple[float, float]:
    """The seconds and the received bytes of a step, after a fifth as many to warm up."""
    import jax

    for steps in (count // 5 + 1, count):
        started, before = time.perf_counter(), received_bytes()
        for _ in range(steps):
            state = step(state)
        jax.block_until_ready(state)
    return (time.perf_counter() - started) / count, (received_bytes() - before) / count


def measure(is_quick: bool) -> dict[str, tuple[float, float]]:
    import jax
    import numpy as np

    figures = {}
    for width in [32] if is_quick else [512, 1024]:
        train, state, batches = runpy.run_path(str(ROOT / "examples/jax/fsdp.py"))["set_up"](width)
        sharding, batch = (first := next(batches))[0].sharding, jax.device_get(first)

        def step(state: Any, train: Any = train, batch: Any = batch, sharding: Any = sharding) -> Any:
            state, loss = train(state, jax.device_put(batch, sharding))
            float(loss)
            return state

        size = sum(array.nbytes for array in jax.tree.leaves(state[0])) / 1e6
        figures[f"A Flax step with {size:.1f} MB of weights"] = per_step(step, state, 2 if is_quick else 30)
    count = 10 if is_quick else 1000
    tiny, rows = jax.jit(lambda x: x * 0.5 + 1), np.zeros(32, np.float32)
    figures["A tiny step in a chain"] = per_step(tiny, jax.device_put(rows), count)
    summed = jax.jit(lambda x: x * 0.5 + x.mean(), out_shardings=sharding)
    figures["The same on both devices, with an all-reduce"] = per_step(
        summed, jax.device_put(rows, sharding), count
    )
    figures["A tiny step that is waited for"] = per_step(lambda x: tiny(x).block_until_ready(), rows, count)
    return figures


@contextlib.contextmanager
def started(*arguments: str, until: str) -> Iterator[str]:
    """Runs `crossrep`, and gives what follows `until` in its log."""
    with subprocess.Popen([CROSSREP, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(line for line in process.stderr or () if until in line).partition(until)[2].strip()
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only show that it works")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.quick)))
        return
    quick = ["--quick"] if options.quick else []
    cargo = ["cargo", "test" if options.quick else "bench", "--quiet", "--locked", "--bench", "service"]

    def run(**settings: str) -> Any:
        command = [sys.executable, __file__, "--measure", *quick]
        return json.loads(subprocess.check_output(command, env=os.environ | settings))

    with (
        started("serve", "--listen=127.0.0.1:0", "--workers=0", until="listening on ") as server,
        started("worker", f"--server={server}", until="joined"),
        started("worker", f"--server={server}", until="joined"),
    ):
        rounds = [
            (
                float(subprocess.check_output([*cargo, "--", "round-trip", *quick], cwd=ROOT)),
                run(JAX_PLATFORMS="crossrep", CROSSREP_SERVER=server),
                run(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2"),
            )
            for _ in range(1 if options.quick else 5)
        ]
    round_trip = statistics.median(each[0] for each in rounds)
    print(f"An empty gRPC call takes {round_trip * 1e6:.0f} µs.\n")
    print("| Case | crossrep, ms | JAX's CPU, ms | Ratio | In empty calls | Bytes to the client |")
    print("| --- | --: | --: | --: | --: | --: |")
    for case, (_, received) in rounds[0][1].items():
        ours = statistics.median(each[1][case][0] for each in rounds)
        theirs = statistics.median(each[2][case][0] for each in rounds)
        times = f"{ours * 1e3:.3f} | {theirs * 1e3:.3f} | {ours / theirs:.2f} | {ours / round_trip:.1f}"
        print(f"| {case} | {times} | {received:.0f} |")


if __name__ == "__main__":
    main()
