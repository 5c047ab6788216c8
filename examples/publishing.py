"""A trainer publishes its weights after every step, while servers come, freeze and go.

examples/python/build.sh    # once, for the server that is a stock gRPC client
crossrep launch -n 1 -- python examples/publishing.py
"""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import crossrep
import numpy as np

HERE = Path(__file__).parent
SERVER = os.environ.get("CROSSREP_SERVER", "http://127.0.0.1:7420")
NAME = "example policy"
STEPS_PER_PHASE = 30


def serve() -> None:
    for version, weights in crossrep.Client(SERVER).subscribe(NAME):
        print(int(version), float(weights["table"].sum()), flush=True)


class Trainer:
    """Each step changes a hundredth of a table's rows."""

    def __init__(self) -> None:
        self.client, self.chance = crossrep.Client(SERVER), np.random.default_rng(0)
        self.table = np.zeros((4096, 64), np.float32)
        self.version = 0

    def step(self) -> float:
        """Returns the seconds that it took."""
        start = time.monotonic()
        # It stands for the time on an accelerator.
        time.sleep(0.05)
        self.table[self.chance.choice(len(self.table), 41)] += 1
        self.version = self.client.publish(NAME, {"table": self.table})
        return time.monotonic() - start


class Server(contextlib.ExitStack):
    """A process that prints each version that it gets, with the sum of its weights."""

    def __init__(self, *command: str | Path) -> None:
        super().__init__()
        self.log = self.enter_context(tempfile.NamedTemporaryFile("r"))  # noqa: SIM115
        self.process = self.enter_context(subprocess.Popen(command, stdout=self.log))
        self.callback(self.process.kill)

    def await_weights_of(self, trainer: Trainer) -> None:
        wanted, deadline = f"{trainer.version} {float(trainer.table.sum())}\n", time.monotonic() + 60
        while wanted not in Path(self.log.name).read_text():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{self.process.args!r} did not get the latest weights")
            time.sleep(0.01)


def main() -> None:
    trainer = Trainer()

    def train(phase: str, *awake: Server) -> None:
        for server in awake:
            server.await_weights_of(trainer)
        times = [trainer.step() for _ in range(STEPS_PER_PHASE)]
        for server in awake:
            server.await_weights_of(trainer)
        print(
            f"{phase:28} a step takes {statistics.median(times) * 1e3:.1f} ms, and at most {max(times) * 1e3:.1f}"
        )

    train("with no server")
    with (
        Server(sys.executable, __file__, "serve") as own,
        Server(HERE / "python/.venv/bin/python", HERE / "python/subscriber.py", NAME) as stock,
    ):
        train("with two servers", own, stock)
        for server in own, stock:
            trainer.step()
            server.process.send_signal(signal.SIGSTOP)
        train("with both frozen")
        stock.process.send_signal(signal.SIGCONT)
        own.process.kill()
        train("with one woken, one killed", stock)
    trainer.client.delete(NAME)


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["serve"] else main()
