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
from models import DEVICES, Model, attention_block, mlp_step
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


def seconds(call: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def compare(channel: grpc.Channel, model: Model, rounds: int, calls: int) -> None:
    lowered = jax.jit(model.function).lower(*model.arguments)
    compiled, program = lowered.compile(), Program(channel, lowered)
    on_xla = jax.device_put(tuple(model.arguments), compiled.input_shardings[0])
    resident = program.upload(jax.tree.leaves(model.arguments))
    for handle, expected in zip(program.run(resident), jax.tree.leaves(compiled(*on_xla)), strict=True):
        np.testing.assert_allclose(program.download(handle), expected, rtol=1e-3, atol=1e-4)

    steps = [lambda: program.release(program.run(resident)), lambda: jax.block_until_ready(compiled(*on_xla))]
    times = [[seconds(step, calls) for step in steps] for _ in range(rounds)]
    ours, theirs = (statistics.median(column) for column in zip(*times))
    print(f"| {model.name} | {ours * 1e3:.1f} ms | {theirs * 1e3:.1f} ms | {ours / theirs:.2f} |", flush=True)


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
                times = [seconds(lambda: subprocess.check_output(check), 1) for _ in range(rounds)]  # noqa: B023
                cells.append(f"{statistics.median(times) * 1e3:.0f} ms")
        print(f"| {length:,} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crossrep", help="the binary [default: a release build]")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to see that it runs")
    options = parser.parse_args()
    if not options.crossrep:
        subprocess.check_call(["cargo", "build", "--release", "--locked"])
    crossrep = options.crossrep or "target/release/crossrep"
    shrink, rounds, calls = (16, 1, 1) if options.quick else (1, 15, 10)

    jax.config.update("jax_num_cpu_devices", DEVICES)
    with contextlib.ExitStack() as processes:
        serve = [crossrep, "serve", "--listen=127.0.0.1:0", "--workers=0"]
        url = processes.enter_context(started(serve, "listening on"))
        for _ in range(DEVICES):
            processes.enter_context(started([crossrep, "worker", f"--server={url}", "--slots=1"], "joined"))
        channel = processes.enter_context(grpc.insecure_channel(url.removeprefix("http://")))
        print("| Program | crossrep | XLA | Ratio |\n| --- | --: | --: | --: |")
        for model in mlp_step(shrink), attention_block(shrink):
            compare(channel, model, rounds, calls)
    time_imports(crossrep, [100] if options.quick else [10_000, 100_000], min(rounds, 5))


if __name__ == "__main__":
    main()
