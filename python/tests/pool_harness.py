"""A coordinator and its workers, each a process."""

import contextlib
import json
import sys

from harness import CROSSREP, Process, wait_for


class Pool(contextlib.ExitStack):
    """`flags` are for the coordinator, and `variables` for all processes."""

    def __init__(self, workers, slots=1, heartbeat_timeout="5m", *, memory="1GiB", flags=(), **variables):
        super().__init__()
        self._serve = [CROSSREP, "serve", "--workers=0", f"--heartbeat-timeout={heartbeat_timeout}", *flags]
        self._work = [CROSSREP, "worker", f"--slots={slots}", f"--memory={memory}"]
        self.variables, self.workers, self.url = variables, [], "http://127.0.0.1:0"
        try:
            self.serve()
            self.add_workers(workers)
            wait_for(lambda: len(self.status().get("workers", [])) == workers)
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise

    def __exit__(self, *outcome):
        # A worker that is asked to stop would wait for another to take its shards.
        for worker in self.workers:
            worker.child.kill()
        return super().__exit__(*outcome)

    def serve(self):
        command = [*self._serve, f"--listen={self.url.removeprefix('http://')}"]
        self.coordinator = self.enter_context(Process(command, **self.variables))
        self.url = self.coordinator.expect(r"listening on (\S+)\n")[1]

    def add_workers(self, count):
        for _ in range(count):
            command = [*self._work, f"--server={self.url}", f"--name=w{len(self.workers)}"]
            self.workers.append(self.enter_context(Process(command, **self.variables)))

    def kill(self, *processes):
        """Kills those, or else all."""
        processes = processes or [self.coordinator, *self.workers]
        for process in processes:
            process.child.kill()
        for process in processes:
            process.child.wait()

    def restart_coordinator(self):
        self.kill(self.coordinator)
        self.serve()

    def command(self, *arguments, status=0):
        with Process([CROSSREP, *map(str, arguments), f"--server={self.url}"], **self.variables) as process:
            return process.finish(status)

    def status(self):
        return json.loads(self.command("status", "--json"))

    def buffer_bytes(self):
        """What each worker holds, by its name."""
        workers = self.status()["workers"]
        return {worker["name"]: int(worker["memory_use"].get("buffer_bytes", 0)) for worker in workers}
