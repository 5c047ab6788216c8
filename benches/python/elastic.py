"""Times elastic training: a step beside plain DDP, and the stall after a kill and a join beside torchrun and torchft.

It needs the Python package and PyTorch. torchft is measured if its `torchft_lighthouse` is on the PATH.
"""

import argparse
import contextlib
import importlib
import itertools
import os
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import crossrep.torch
import torch
import torch.distributed as dist
from torch import nn

# Each model's width and number of layers. The stalls are measured with the last.
MODELS = [(128, 4), (512, 8), (1024, 4)]
BATCH = 64
CHECKPOINT_EVERY = 20
PATIENCE = 120


def set_up(width: int, depth: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = nn.Sequential(*(it for _ in range(depth) for it in (nn.Linear(width, width), nn.ReLU())))
    return model, torch.optim.Adam(model.parameters(), 1e-4)


def backward(network: nn.Module, width: int) -> None:
    x = torch.randn(BATCH, width)
    nn.functional.mse_loss(network(x), x).backward()


def plain_steps(model: nn.Module, optimizer: torch.optim.Optimizer, width: int) -> Iterator[int]:
    network = nn.parallel.DistributedDataParallel(model)
    while True:
        optimizer.zero_grad()
        backward(network, width)
        optimizer.step()
        yield dist.get_world_size()


def elastic_steps(name: str, width: int, depth: int) -> Iterator[int]:
    """Takes a step for each item, which is the number of members that took part."""
    model, optimizer = set_up(width, depth)
    job = crossrep.torch.Elastic(name, {"model": model, "optimizer": optimizer}, min_size=2)
    network = job.ddp(model)
    for _ in job.steps():
        optimizer.zero_grad()
        backward(network, width)
        if job.commit():
            optimizer.step()
            yield job.world_size


def torchrun_steps(folder: Path, width: int, depth: int) -> Iterator[int]:
    """Plain DDP on Gloo, which starts again from a checkpoint."""
    # Each attempt needs keys of its own in torchrun's store.
    store = dist.FileStore(str(folder / f"store {os.environ['TORCHELASTIC_RESTART_COUNT']}"))
    dist.init_process_group(
        "gloo", store=store, rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"])
    )
    (model, optimizer), saved = set_up(width, depth), folder / "checkpoint"
    if saved.exists():
        weights, moments = torch.load(saved)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    for step, size in enumerate(plain_steps(model, optimizer, width)):
        if step % CHECKPOINT_EVERY == 0 and dist.get_rank() == 0:
            torch.save([model.state_dict(), optimizer.state_dict()], folder / "unfinished")
            (folder / "unfinished").replace(saved)
        yield size


def torchft_steps(width: int, depth: int) -> Iterator[int]:
    torchft = importlib.import_module("torchft")
    (model, inner), store = (
        set_up(width, depth),
        dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False),
    )

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        inner.load_state_dict(state["optimizer"])

    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=timedelta(seconds=5)),
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": inner.state_dict()},
        min_replica_size=2,
        timeout=timedelta(seconds=5),
        connect_timeout=timedelta(seconds=5),
        replica_id=str(os.getpid()),
        store_addr="127.0.0.1",
        store_port=store.port,
        hostname="127.0.0.1",
        rank=0,
        world_size=1,
    )
    optimizer = torchft.Optimizer(manager, inner)
    while True:
        optimizer.zero_grad()
        backward(model, width)
        # The DDP wrapper of torchft 0.2.0 fails an assertion once an all-reduce of the step has failed.
        for averaging in [manager.allreduce(weight.grad) for weight in model.parameters()]:
            averaging.wait()
        before = manager.current_step()
        optimizer.step()
        if manager.current_step() > before:
            yield manager.num_participants()


def compare_steps(name: str, rounds: int) -> None:
    """As one of two ranks, takes turns between the two kinds of step, so that noise falls on both alike."""
    dist.init_process_group("crossrep")
    for width, depth in MODELS:
        kinds = [plain_steps(*set_up(width, depth), width), elastic_steps(f"{name} {width}", width, depth)]
        times: list[list[float]] = [[], []]
        for _, (steps, own) in itertools.product(range(rounds + 1), list(zip(kinds, times))):
            dist.barrier()
            started = time.perf_counter()
            for _ in range(10):
                next(steps)
            own.append((time.perf_counter() - started) / 10)
        plain, elastic = (statistics.median(own[1:]) for own in times)
        if dist.get_rank() == 0:
            size = depth * (width + 1) * width * 4 / 1e6
            print(
                f"| {size:.1f} MB | {plain * 1e3:.2f} | {elastic * 1e3:.2f} | {elastic / plain:.2f} |",
                flush=True,
            )
    dist.barrier()
    dist.destroy_process_group()


def be_member(system: str, folder: Path) -> None:
    """Notes the time of each step, with its process and the number of members."""
    makers: dict[str, Callable[[], Iterator[int]]] = {
        "crossrep": lambda: elastic_steps(folder.name, *MODELS[-1]),
        "torchrun": lambda: torchrun_steps(folder, *MODELS[-1]),
        "torchft": lambda: torchft_steps(*MODELS[-1]),
    }
    with open(folder / "steps", "a", buffering=1) as log:
        log.writelines(f"{time.monotonic()} {os.getpid()} {size}\n" for size in makers[system]())


@contextlib.contextmanager
def running(*command: Any, **settings: Any) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen(list(map(str, command)), text=True, start_new_session=True, **settings) as process:
        try:
            yield process
        finally:
            # torchrun ends its own children only if it is asked.
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()


def stalls(system: str) -> tuple[float, float | None]:
    """The longest time between two steps, after one of three members is killed, and after another joins."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        log, member = Path(folder, "steps"), [__file__, "--member", system, folder]
        log.touch()

        def start(*launcher: str) -> None:
            stack.enter_context(running(sys.executable, *launcher, *member, stderr=subprocess.DEVNULL))

        def steps_since(since: float, size: int) -> list[tuple[float, int, int]]:
            """Waits until so many members have taken ten steps together."""
            while time.monotonic() < since + PATIENCE:
                lines = (line.split() for line in log.read_text().split("\n")[:-1])
                steps = sorted((float(when), int(pid), int(members)) for when, pid, members in lines)
                recent = [step for step in steps if step[0] > since]
                if sum(members == size for *_, members in recent) >= 10 * size:
                    return steps[-len(recent) - 1 :]
                time.sleep(0.2)
            raise TimeoutError(f"{system} does not go on with {size} members")

        def longest_gap(steps: list[tuple[float, int, int]]) -> float:
            return max(later[0] - earlier[0] for earlier, later in itertools.pairwise(steps))

        if system == "torchrun":
            start("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3", "--max-restarts=3")
        else:
            for _ in range(3):
                start()
        os.kill(steps_since(time.monotonic(), 3)[-1][1], signal.SIGKILL)
        after_kill = longest_gap(steps_since(time.monotonic(), 3 if system == "torchrun" else 2))
        if system == "torchrun":
            return after_kill, None
        start()
        return after_kill, longest_gap(steps_since(time.monotonic(), 3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only show that it works")
    parser.add_argument("--member", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--compare", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.member:
        return be_member(options.member[0], Path(options.member[1]))
    if options.compare:
        return compare_steps("steps", options.compare)

    programs, systems = (
        Path(sys.executable).parent,
        ["crossrep"] if options.quick else ["crossrep", "torchrun"],
    )
    with contextlib.ExitStack() as stack:
        serve = programs / "crossrep", "serve", "--listen=127.0.0.1:0", "--workers=0"
        log = stack.enter_context(running(*serve, stderr=subprocess.PIPE)).stderr or ()
        server = next(line for line in log if "listening on " in line).partition("listening on ")[2].strip()
        os.environ.update(CROSSREP_SERVER=server, OMP_NUM_THREADS="1")
        print("| Weights | Plain DDP, ms | Elastic, ms | Ratio |\n| --- | --: | --: | --: |", flush=True)
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
        subprocess.run([*torchrun, __file__, f"--compare={1 if options.quick else 30}"], check=True)

        if (lighthouse := shutil.which("torchft_lighthouse")) and not options.quick:
            with socket.create_server(("127.0.0.1", 0)) as free:
                address = f"127.0.0.1:{free.getsockname()[1]}"
            # The settings of torchft's own quick start, but for a shorter wait for members that may join.
            flags = f"--bind={address}", "--min_replicas=2", "--quorum_tick_ms=100", "--join_timeout_ms=1000"
            stack.enter_context(running(lighthouse, *flags, stderr=subprocess.DEVNULL))
            os.environ["TORCHFT_LIGHTHOUSE"] = f"http://{address}"
            systems.append("torchft")
        print("\n| System | After a kill, s | After a join, s |\n| --- | --: | --: |")
        for system in systems:
            kills, joins = zip(*(stalls(system) for _ in range(1 if options.quick else 3)))
            cells = (f"{statistics.median(it):.2f} ({max(it):.2f})" if it[0] else "" for it in (kills, joins))
            print(f"| {system} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
