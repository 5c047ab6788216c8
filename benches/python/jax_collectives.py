"""Times the collectives of two JAX processes on crossrep, beside Gloo. It needs the package and JAX.

python benches/python/jax_collectives.py [--quick] [--devices N]
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

PROCESSES = 2
SIZES = {
    "16 B": 16,
    "1 KiB": 1 << 10,
    "64 KiB": 64 << 10,
    "1 MiB": 1 << 20,
    "16 MiB": 16 << 20,
    "64 MiB": 64 << 20,
}
RIVALS = {
    "Gloo": {"CROSSREP_REPLACE_GLOO": "0"},
    "crossrep": {"CROSSREP_REPLACE_GLOO": "1"},
    "TCP": {"CROSSREP_REPLACE_GLOO": "1", "CROSSREP_TRANSPORT": "tcp"},
}
# The seconds that a call takes, by op and then by size.
Times = dict[str, dict[str, float]]


def as_process(process: int, coordinator: str, devices: int, is_quick: bool) -> Times:
    """Times jitted calls, each until its result is ready. A size is the larger of a device's operand and result."""
    import jax
    import numpy as np
    from jax import lax
    from jax.experimental import multihost_utils

    jax.config.update("jax_num_cpu_devices", devices)
    jax.distributed.initialize(coordinator, PROCESSES, process, coordinator_bind_address=coordinator)
    count = jax.device_count()
    mesh, spec = jax.sharding.Mesh(np.array(jax.devices()), ("x",)), jax.P("x")
    ops: dict[str, Callable[[Any], Any]] = {
        "psum": lambda x: lax.psum(x, "x"),
        "psum_scatter": lambda x: lax.psum_scatter(x, "x", tiled=True),
        "all_gather": lambda x: lax.all_gather(x, "x", tiled=True),
        "all_to_all": lambda x: lax.all_to_all(x, "x", 0, 0, tiled=True),
        "ppermute": lambda x: lax.ppermute(x, "x", [(i, (i + 1) % count) for i in range(count)]),
    }

    def seconds(op: str, size: int) -> float:
        block = np.ones(max(size // 4 // count, 1) * (1 if op == "all_gather" else count), np.float32)
        sharding = jax.NamedSharding(mesh, spec)
        x = jax.make_array_from_callback((count * len(block),), sharding, lambda _: block)
        jitted = jax.jit(jax.shard_map(ops[op], mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))
        compiled = jitted.lower(x).compile()
        is_on_crossrep = "crossrep_collective" in (compiled.as_text() or "")
        assert is_on_crossrep == (os.environ["CROSSREP_REPLACE_GLOO"] == "1"), "install the package"

        def batch(calls: int) -> float:
            """The slowest process's mean."""
            jitted(x).block_until_ready()
            start = time.perf_counter()
            for _ in range(calls):
                jitted(x).block_until_ready()
            return float(multihost_utils.process_allgather((time.perf_counter() - start) / calls).max())

        calls = int(0.03 / batch(2)) + 1
        return statistics.median(batch(calls) for _ in range(1 if is_quick else 3))

    sizes = {"16 B": 16} if is_quick else SIZES
    return {op: {name: seconds(op, size) for name, size in sizes.items()} for op in ops}


def run_job(settings: dict[str, str]) -> Times:
    """Starts this script again for each process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        command = [sys.executable, *sys.argv, f"--coordinator=127.0.0.1:{free.getsockname()[1]}"]
    children = [
        subprocess.Popen([*command, f"--process={it}"], env=os.environ | settings, stdout=subprocess.PIPE)
        for it in range(PROCESSES)
    ]
    try:
        outputs = [child.communicate(timeout=600)[0] for child in children]
    finally:
        for child in children:
            child.kill()
    if any(child.returncode for child in children):
        sys.exit("a process has failed")
    # Gloo prints its connections before this line.
    times: Times = json.loads(outputs[0].splitlines()[-1])
    return times


def compare(rounds: int) -> None:
    """The rivals take turns, each with a new job."""
    jobs = [{rival: run_job(settings) for rival, settings in RIVALS.items()} for _ in range(rounds)]
    ops = jobs[0]["Gloo"]

    def median(rival: str, op: str, size: str) -> float:
        return statistics.median(job[rival][op][size] for job in jobs)

    def speed_ups(op: str, size: str) -> str:
        gloo, ours, over_tcp = (median(rival, op, size) for rival in RIVALS)
        return f"{gloo / ours:.1f} ({gloo / over_tcp:.1f})"

    def row(*cells: str) -> None:
        print("|", " | ".join(cells), "|")

    sizes = list(ops["psum"])
    row("Speed-up over Gloo (and when held to TCP)", *sizes)
    row("---", *["--:"] * len(sizes))
    for op in ops:
        row(f"`{op}`", *(speed_ups(op, size) for size in sizes))
    for rival in "Gloo", "crossrep":
        row(f"`psum` on {rival}, in µs", *(f"{median(rival, 'psum', size) * 1e6:,.0f}" for size in sizes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to see that it runs")
    parser.add_argument("--devices", type=int, default=1, help="the number of devices in each process")
    parser.add_argument("--rounds", type=int, default=5, help="the number of jobs for each rival")
    parser.add_argument("--process", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--coordinator", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.process is None:
        compare(1 if options.quick else options.rounds)
    else:
        print(json.dumps(as_process(options.process, options.coordinator, options.devices, options.quick)))
