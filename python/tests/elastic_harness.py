"""Runs the members of an elastic job as forks of a small process, which start in no time."""

import asyncio
import contextlib
import functools
import multiprocessing
import multiprocessing.connection
import os
import sys
import time
import traceback
import uuid

from harness import CROSSREP, PATIENCE, Process, output_of

FORKING = multiprocessing.get_context("fork")


def fresh_name():
    return uuid.uuid4().hex


def is_waiting(server, name, count=1):
    lines = output_of([CROSSREP, "status", "--server", server]).splitlines()
    return any(name in line and f"{count} newcomer" in line for line in lines)


def coordinator(port=0, heartbeat_timeout="1s"):
    command = [CROSSREP, "serve", f"--listen=127.0.0.1:{port}", "--workers=0"]
    return Process([*command, f"--heartbeat-timeout={heartbeat_timeout}"])


def address_of(server):
    return server.expect(r"listening on (\S+)\n")[1]


def port_of(address):
    return int(address.rsplit(":", 1)[1])


def relay(tell, port, server):
    """As a member, it passes connections on to a server. Killing it cuts off those who use it."""

    async def pour(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def connect(near_reader, near_writer):
        with contextlib.suppress(OSError), contextlib.closing(near_writer):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port_of(server))
            await asyncio.gather(pour(near_reader, far_writer), pour(far_reader, near_writer))

    async def serve():
        listener = await asyncio.start_server(connect, "127.0.0.1", port)
        tell("port", listener.sockets[0].getsockname()[1])
        await listener.serve_forever()

    asyncio.run(serve())


class Members(contextlib.AbstractContextManager):
    """Each member runs `function(tell, *arguments)`. What it tells comes to `told`, with its process."""

    def __init__(self):
        self.processes, self.told, self._pipes = [], [], {}

    def start(self, function, *arguments):
        # A pipe of its own, since a member that is killed could leave a shared queue locked.
        reader, writer = FORKING.Pipe(False)

        def run():
            try:
                function(lambda *news: writer.send(news), *arguments)
            except Exception as cause:
                writer.send(("raised", type(cause).__name__, str(cause), traceback.format_exc()))
                raise

        process = FORKING.Process(target=run)
        process.start()
        writer.close()
        self.processes.append(process)
        self._pipes[reader] = process
        return process

    def start_several(self, count, function, *arguments):
        return [self.start(function, *arguments) for _ in range(count)]

    def listen(self, timeout=0.01):
        for reader in multiprocessing.connection.wait(list(self._pipes), timeout):
            try:
                self.told.append((self._pipes[reader], *reader.recv()))
            except EOFError:
                del self._pipes[reader]

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE / 3
        while not (value := condition()):
            assert time.monotonic() < deadline, f"gave up waiting, after {self.told[-10:]}"
            self.listen()
        return value

    def news(self, kind, process=None):
        return [it[2:] for it in self.told if it[1] == kind and process in (None, it[0])]

    def expect(self, kind, process=None):
        return self.until(lambda: self.news(kind, process))[-1]

    def finish(self):
        self.until(lambda: not self._pipes)
        for process in self.processes:
            process.join()

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()


def in_own_process(test):
    """Runs a test's body in a new interpreter, whose forks inherit no threads of earlier tests."""

    @functools.wraps(test)
    def run(**arguments):
        given = {name: str(it) if isinstance(it, os.PathLike) else it for name, it in arguments.items()}
        code = f"import {test.__module__} as m; m.{test.__name__}.__wrapped__(**{given!r})"
        with Process([sys.executable, "-c", code], OPENBLAS_NUM_THREADS=1) as process:
            assert process.child.wait(3 * PATIENCE) == 0

    return run
