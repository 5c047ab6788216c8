"""Times programs on two worker processes beside XLA's CPU backend, and times the import of long modules."""

import argparse
import contextlib
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc
import jax
import numpy as np
from models import DEVICES, Model, linear_algebra, programs
from programs import Program


@contextlib.contextmanager
def started(command: list[str], ready: str) -> Iterator[str]:
    """Runs a process for the length of the block, and gives what follows `ready` in its log."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr is not None
            yield next(found[1] for line in process.stderr if (found := re.search(f"{ready} (.*)", line)))
        finally:
            process.kill()


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def compare(channel: grpc.Channel, model: Model, rounds: int, round_seconds: float) -> float:
    """Prints a row of the table, and returns its ratio."""
    lowered = jax.jit(model.function).lower(*model.arguments)
    compiled, program = lowered.compile(), Program(channel, lowered)
    on_xla = jax.device_put(tuple(model.arguments), compiled.input_shardings[0])
    resident = program.upload(jax.tree.leaves(model.arguments))
    found = model.invariant(*map(program.download, program.run(resident)))
    expected = model.invariant(*map(np.asarray, jax.tree.leaves(compiled(*on_xla))))
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-3, atol=1e-4, err_msg=model.name)

    def on_crossrep() -> float:
        start = time.perf_counter()
        results = program.run(resident)
        elapsed = time.perf_counter() - start
        # JAX frees its results after it has returned them, too.
        program.release(results)
        return elapsed

    def median_of_round(call: Callable[[], float]) -> float:
        times = [call()]
        while sum(times) < round_seconds:
            times.append(call())
        return statistics.median(times)

    calls = [on_crossrep, lambda: seconds(lambda: jax.block_until_ready(compiled(*on_xla)))]
    times = [[median_of_round(call) for call in calls] for _ in range(rounds)]
    ours, theirs = (statistics.median(column) for column in zip(*times))
    print(f"| {model.name} | {ours * 1e3:.1f} ms | {theirs * 1e3:.1f} ms | {ours / theirs:.2f} |", flush=True)
    return float(ours / theirs)


def time_imports(crossrep: str, lengths: list[int], rounds: int) -> None:
    def chain(x: jax.Array, length: int) -> jax.Array:
        for _ in range(length // 4):
            x = jax.lax.tanh(jax.lax.add(jax.lax.dot(x, x), jax.lax.transpose(x, (1, 0))))
        return x

    print("\n| Instructions | Text | Protobuf |\n| --: | --: | --: |")
    for length in lengths:
        module = (
            jax.jit(chain, static_argnums=1).lower(np.eye(8, dtype=np.float32), length).compiler_ir("hlo")
        )
        assert module is not None
        forms = {
            "chain.hlo": module.as_hlo_text().encode(),
            "chain.pb": module.as_serialized_hlo_module_proto(),
        }
        cells = []
        with tempfile.TemporaryDirectory() as folder:
            for name, content in forms.items():
                Path(folder, name).write_bytes(content)
                check = [crossrep, "check", f"{folder}/{name}"]
                times = [seconds(lambda: subprocess.check_output(check)) for _ in range(rounds)]  # noqa: B023
                cells.append(f"{statistics.median(times) * 1e3:.0f} ms")
        print(f"| {length:,} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crossrep", help="the binary [default: a release build]")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to see that it runs")
    parser.add_argument("--only", default="", help="a regular expression for the names of the programs")
    options = parser.parse_args()
    if not options.crossrep:
        subprocess.check_call(["cargo", "build", "--release", "--locked"])
    crossrep = options.crossrep or "target/release/crossrep"
    shrink, rounds, round_seconds = (16, 1, 0.0) if options.quick else (1, 7, 0.2)

    jax.config.update("jax_num_cpu_devices", DEVICES)
    with contextlib.ExitStack() as processes:
        serve = [crossrep, "serve", "--listen=127.0.0.1:0", "--workers=0"]
        url = processes.enter_context(started(serve, "listening on"))
        for _ in range(DEVICES):
            processes.enter_context(started([crossrep, "worker", f"--server={url}", "--slots=1"], "joined"))
        channel = processes.enter_context(grpc.insecure_channel(url.removeprefix("http://")))
        for models in programs(shrink), linear_algebra(shrink):
            print("\n| Program | crossrep | XLA | Ratio |\n| --- | --: | --: | --: |")
            chosen = [model for model in models if re.search(options.only, model.name)]
            if ratios := [compare(channel, model, rounds, round_seconds) for model in chosen]:
                print(f"| Geometric mean | | | {statistics.geometric_mean(ratios):.2f} |")
    if not options.only:
        time_imports(crossrep, [100] if options.quick else [10_000, 100_000], min(rounds, 5))


if __name__ == "__main__":
    main()
