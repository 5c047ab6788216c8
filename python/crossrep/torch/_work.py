"""The handle of a call, which may still be going on."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from .._errors import Error, TimeoutError
from . import _holders, _signals
from ._dynamo import never_compiled
from ._gpu import SideStream
from ._stack import caller_named

if TYPE_CHECKING:
    from ._rank import Rank


# The values of PyTorch's `WorkResult`.
_SUCCESS, _TIMEOUT, _COMMUNICATION_ERROR = range(3)

_SUCCEEDED: torch.futures.Future[int] = torch.futures.Future()
_SUCCEEDED.set_result(_SUCCESS)


def _is_traced() -> bool:
    """Whether `make_fx` or `torch.export` is recording this thread's operations."""
    key = torch._C._TorchDispatchModeKey.PROXY
    return bool(torch._C._get_dispatch_mode(key) or torch._ops._get_dispatch_mode_pre_dispatch(key))


def _is_in_communication_hook() -> bool:
    """Whether DDP may be the caller: in a backward pass, or in `join`, where it imitates one."""
    return _signals.is_in_backward() or caller_named("_match_all_reduce_for_bwd_pass") is not None


class Work(dist.Work):
    """A call that has succeeded. It is what a blocking call returns, so it is cheap to make."""

    # For a receive, the rank that the message came from.
    sender: int | None = None
    # Set if the results are on a GPU.
    side: SideStream | None = None
    # Called whenever `wait` succeeds.
    after_wait: Callable[[], None] | None = None

    def __init__(self, results: list[Tensor]) -> None:
        dist.Work.__init__(self)
        self.results = results

    @never_compiled
    def wait(self, timeout: timedelta | None = None) -> bool:
        if self.side:
            self.side.hand_over()
        if self.after_wait:
            self.after_wait()
        return True

    @never_compiled
    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        _holders.answer_lookup(self)
        return self._future()

    @never_compiled
    def get_future_result(self) -> torch.futures.Future[int]:
        """How the call ends. The flight recorder asks this of every call, to tell one that hangs."""
        return _SUCCEEDED

    def _new_future(self) -> torch.futures.Future[Any]:
        """One that orders its callbacks' streams behind those on which it is completed."""
        devices = [self.side.device] if self.side and self.side.device.type != "cpu" else []
        return torch.futures.Future(devices=list(devices))

    def _future(self) -> torch.futures.Future[list[Tensor]]:
        future: torch.futures.Future[list[Tensor]] = self._new_future()
        future.set_result(self.result() if self.side else self.results)
        return future

    def is_completed(self) -> bool:
        return True

    def exception(self) -> BaseException | None:
        return None

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return self.results

    def synchronize(self) -> None:
        self.wait()

    def source_rank(self) -> int:
        self.wait()
        if self.sender is None:
            raise RuntimeError("only a receive has a source rank")
        return self.sender

    _source_rank = source_rank

    def boxed(self) -> Any:
        """Boxes a C++ work that calls this one's `wait`. A box of this one would not keep its Python half alive."""
        return torch._C._distributed_c10d.PythonCallbackWork(self.wait).boxed()


class PendingWork(Work):
    """A call in the background."""

    is_receive = False
    # Ends the profiler's event, if the call has one. A wait does that, since the profiler may stop next.
    end_event: Callable[[], None] | None = None

    def __init__(
        self,
        rank: "Rank",
        task: _native.Task,
        results: list[Tensor],
        finish: Callable[[], object] | None = None,
    ) -> None:
        """`finish` runs once the task has succeeded, and may still fail the call."""
        super().__init__(results)
        self.rank, self.finish = rank, finish
        self.task: _native.Task | None = task
        # Only a collective has one.
        self.mark: object = None
        # A signal handler may wait for the work while its own thread holds the lock.
        self.lock = threading.RLock()
        self.failure: BaseException | None = None
        self.future: torch.futures.Future[list[Tensor]] | None = None
        self.verdict: torch.futures.Future[int] | None = None

    def settle(self, timeout: float | None = None) -> bool:
        """Waits, and returns whether the call has ended. Its failure is kept. Any number of threads may do this."""
        task = self.task
        if task is None:
            return True
        failure: BaseException | None = None
        try:
            if not task.wait(timeout):
                return False
        except Error as error:
            failure = error
        verdict = None
        with self.lock:
            if self.task is not None:
                try:
                    if self.finish and not failure:
                        self.finish()
                except Exception as error:
                    failure = error
                self.failure = self.rank.explain(failure) if isinstance(failure, Error) else failure
                self.sender = task.peer() if self.is_receive else None
                self.task, self.finish, verdict = None, None, self.verdict
        if verdict:
            verdict.set_result(self._work_result())
        return True

    def _work_result(self) -> int:
        if self.failure is None:
            return _SUCCESS
        return _TIMEOUT if isinstance(self.failure, TimeoutError) else _COMMUNICATION_ERROR

    @never_compiled
    def get_future_result(self) -> torch.futures.Future[int]:
        """As on Gloo, a message's is completed only when the message is waited for."""
        with self.lock:
            if self.verdict is None:
                self.verdict = torch.futures.Future()
                if self.task is None:
                    self.verdict.set_result(self._work_result())
                elif self.mark:
                    self.task.on_finish(self.rank.chores, self.settle)
            return self.verdict

    @never_compiled
    def wait(self, timeout: timedelta | None = None) -> bool:
        _signals.hold()
        try:
            has_ended = self.settle(timeout.total_seconds() if timeout else None)
        finally:
            _signals.release()
        if not has_ended:
            raise TimeoutError(f"the call has not finished after {timeout}")
        if self.end_event:
            self.end_event()
        if self.failure:
            raise self.failure
        return super().wait()

    def _future(self) -> torch.futures.Future[list[Tensor]]:
        if self.future is None:
            # A tracer sees only its own thread, and the callbacks of a finished future run on the thread that adds them.
            self.settle(None if _is_traced() else 0)
            ended = self._new_future()
            # DDP crashes on a future that is given an exception, but not on one whose callback raises it.
            self.future = ended.then(lambda _: self.result())
            is_inference, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

            def complete() -> None:
                self.settle()
                with torch.inference_mode(is_inference), torch.set_grad_enabled(has_grad):
                    ended.set_result(None)

            task = self.task
            if task is None:
                ended.set_result(None)
            elif (
                self.mark
                and self.mark is getattr(self.rank.latest, "mark", None)
                and _is_in_communication_hook()
            ):
                # The callbacks' own calls then come right after this one on every rank, as PowerSGD needs.
                self.rank.native.spawn(complete)
            else:
                task.on_finish(self.rank.chores, lambda: self.rank.callbacks.push(complete))
        return self.future

    @never_compiled
    def is_completed(self) -> bool:
        return self.settle(0)

    def exception(self) -> BaseException | None:
        return self.failure if self.is_completed() else None
