"""How each library's ranks are started. All traffic stays on loopback."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

PEERS = ("Open MPI", "MPICH", "Gloo")
OURS = "crossrep"
OURS_SHARED = "crossrep, shared buffers"
RUN_SECONDS_MAX = 60


@dataclass(frozen=True)
class Case:
    op: str
    transport: str
    ranks: int
    # As for `crossrep bench --inputs`.
    inputs: str

    def __str__(self) -> str:
        return f"{self.op}, {self.transport}, {self.ranks} ranks" + (
            ", fresh" if self.inputs == "fresh" else ""
        )

    def libraries(self) -> list[str]:
        if self.transport == "tcp":
            return [OURS, *PEERS]
        return [OURS, OURS_SHARED, "Open MPI", "MPICH"]

    def is_crowded(self) -> bool:
        return self.ranks > len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Installation:
    crossrep: Path
    peers: Path

    def measure(self, library: str, case: Case, sizes: list[int]) -> list[float]:
        """Microseconds per call at each size. A peer that runs out of time leaves out the last sizes."""
        with tempfile.TemporaryDirectory() as scratch:
            commands, variables = self._commands(library, case, list(map(str, sizes)), Path(scratch))
            output = Path(scratch, "output")
            timed_out = False
            try:
                _run_together(commands, variables, output)
            except subprocess.TimeoutExpired:
                if library not in PEERS:
                    raise
                timed_out = True
            lines = output.read_text(encoding="utf-8").splitlines()
        times = [float(json.loads(line)["time_us"]) for line in lines if line.startswith("{")]
        if len(times) != len(sizes) and not timed_out:
            raise RuntimeError(f"{library} gave {len(times)} of {len(sizes)} times for {case}")
        return times

    def _commands(
        self, library: str, case: Case, sizes: list[str], scratch: Path
    ) -> tuple[list[list[str]], dict[str, str]]:
        ranks, is_tcp = str(case.ranks), case.transport == "tcp"
        if library == "Open MPI":
            programs = self.peers / "openmpi/bin"
            options = f"--mca pml ob1 --mca btl self,{'tcp' if is_tcp else 'sm'} --mca btl_tcp_if_include lo"
            options += " --allow-run-as-root --map-by :OVERSUBSCRIBE"
            options += " --mca mpi_yield_when_idle 1" if case.is_crowded() else ""
            launcher = [f"{programs}/mpirun", *options.split(), "-n", ranks]
            return [[*launcher, f"{programs}/rank", case.op, case.inputs, *sizes]], {}
        if library == "MPICH":
            programs = self.peers / "mpich/bin"
            variables = {"UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo"}
            if is_tcp:
                variables |= {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "tcp,self", "FI_PROVIDER": "tcp"}
            launcher = [
                f"{programs}/mpiexec",
                "-hosts",
                "127.0.0.1",
                "-iface",
                "lo",
                "-bind-to",
                "core",
                "-n",
                ranks,
            ]
            return [[*launcher, f"{programs}/rank", case.op, case.inputs, *sizes]], variables
        if library == "Gloo":
            rank = [
                sys.executable,
                "-W",
                "ignore",
                str(Path(__file__).with_name("gloo_rank.py")),
                f"{scratch}/store",
            ]
            commands = [
                [*rank, str(number), ranks, case.op, case.inputs, *sizes] for number in range(case.ranks)
            ]
            return commands, {"GLOO_SOCKET_IFNAME": "lo"}
        buffers = "shared" if library == OURS_SHARED else "private"
        options = (
            f"--ranks {ranks} --transport {case.transport} --bytes {','.join(sizes)} --buffers {buffers}"
        )
        options += f" --inputs {case.inputs} --json"
        return [[str(self.crossrep), "bench", case.op, *options.split()]], {}


def _run_together(commands: list[list[str]], variables: dict[str, str], output: Path) -> None:
    with output.open("wb") as file:
        processes = [
            subprocess.Popen(command, env=os.environ | variables, stdin=subprocess.DEVNULL, stdout=file)
            for command in commands
        ]
    try:
        for command, process in zip(commands, processes, strict=True):
            if process.wait(RUN_SECONDS_MAX) != 0:
                raise subprocess.CalledProcessError(process.returncode, command)
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait(RUN_SECONDS_MAX)
