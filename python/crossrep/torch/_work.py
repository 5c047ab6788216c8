"""Calls that may still be going on."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import Error, TimeoutError
from ._tensors import Finish


class Task(Protocol):
    def wait(self, timeout: float | None) -> bool:
        """Returns whether it has finished, or raises its failure."""


class OnThread:
    def __init__(self, finisher: "Finisher", job: Callable[[], None]) -> None:
        self.future: Future[None] = Future()

        def run() -> None:
            try:
                job()
                self.future.set_result(None)
            except Exception as error:
                self.future.set_exception(error)

        finisher.submit(run)

    def wait(self, timeout: float | None) -> bool:
        return bool(wait([self.future], timeout).done) and self.future.result() is None


class _Several:
    def __init__(self, tasks: list[Task]) -> None:
        self.tasks = tasks

    def wait(self, timeout: float | None) -> bool:
        return all(task.wait(timeout) for task in reversed(self.tasks))


def all_of(tasks: Sequence[Task | None]) -> Task | None:
    started = [task for task in tasks if task]
    return _Several(started) if started else None


class Finisher:
    """Runs jobs in order, on a thread that exists while there are some.

    It is a daemon, since Python would wait for any other before the exit can end the call that it waits for.
    """

    def __init__(self) -> None:
        self.jobs: deque[Callable[[], None]] = deque()
        self.lock = threading.Lock()
        self.thread: threading.Thread | None = None

    def submit(self, job: Callable[[], None]) -> None:
        # A future's callback may start a call and wait for that.
        if self.thread is threading.current_thread():
            return job()
        with self.lock:
            self.jobs.append(job)
            if self.thread is None:
                self.thread = threading.Thread(target=self._work, name="crossrep-futures", daemon=True)
                self.thread.start()

    def _work(self) -> None:
        while True:
            with self.lock:
                if not self.jobs:
                    self.thread = None
                    return
                job = self.jobs.popleft()
            job()

    def drain(self) -> None:
        with self.lock:
            thread = self.thread
        if thread and thread is not threading.current_thread():
            thread.join()


class Work(dist.Work):
    def __init__(
        self,
        task: Task | None,
        results: list[Tensor],
        finish: Finish,
        explain: Callable[[Error], Error],
        finisher: Finisher | None,
    ) -> None:
        """Without a task the call has ended. Without a finisher, which is for messages, a future gets a thread."""
        super().__init__()
        self.task, self.results, self.finish, self.explain = task, results, finish, explain
        self.finisher, self.lock = finisher, threading.Lock()
        self.failure: BaseException | None = None
        self.future: torch.futures.Future[list[Tensor]] | None = None
        self.sender: int | None = None
        if finish and task and finisher:
            finisher.submit(self.settle)
        elif finish and not task:
            self.wait()

    def settle(self, timeout: float | None = None) -> None:
        """Ends the call once, whichever thread comes first. Its failure is kept."""
        try:
            if self.task and not self.task.wait(timeout):
                return
        except Error as error:
            self.failure = self.explain(error)
        with self.lock:
            try:
                if self.finish and not self.failure:
                    self.finish()
            except Exception as error:
                self.failure = self.explain(error) if isinstance(error, Error) else error
            self.task, self.finish = None, None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self.task or self.finish:
            self.settle(timeout.total_seconds() if timeout else None)
        if self.task:
            raise TimeoutError(f"the call has not finished after {timeout}")
        if self.failure:
            raise self.failure
        return True

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        if self.future is None:
            ended: torch.futures.Future[None] = torch.futures.Future()
            # DDP crashes on a future that is given an exception, but not on one whose callback raises it.
            self.future = ended.then(lambda _: self.result())

            def complete() -> None:
                self.settle()
                ended.set_result(None)

            if self.task is None:
                complete()
            else:
                (self.finisher or Finisher()).submit(complete)
        return self.future

    def is_completed(self) -> bool:
        self.settle(0)
        return self.task is None

    def is_success(self) -> bool:
        return self.is_completed() and self.failure is None

    def exception(self) -> BaseException | None:
        return self.failure if self.is_completed() else None

    def result(self) -> list[Tensor]:
        self.wait()
        return self.results

    def synchronize(self) -> None:
        self.wait()

    def _source_rank(self) -> int:
        self.wait()
        if self.sender is None:
            raise RuntimeError("only a receive has a source rank")
        return self.sender

    source_rank = _source_rank
