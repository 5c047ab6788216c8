"""Puts the collectives of JAX's CPU backend on crossrep, while XLA goes on doing the compute.

XLA hands each module that it compiles to `_rewrite`, which turns its collectives into custom calls. The native part makes
those calls, on the ranks of this process's `Job`. `_hooks` has all that is used of JAX's private interfaces.
"""

import atexit
import hashlib
import threading
from typing import Any

from ... import _native
from ..._errors import Error, InvalidArgumentError
from . import _hooks, _rewrite
from ._job import Job

_lock = threading.RLock()
_is_installed = False
_timeout: float | None = None
# The job of the latest CPU backend, if that was made after `jax.distributed.initialize()`.
_job: Job | None = None


def install(timeout: float | None) -> None:
    """Starts a job for the present CPU backend, if there is one, and for each later one."""
    global _is_installed, _timeout
    if timeout is not None and not timeout >= 0:
        raise InvalidArgumentError(f"the timeout is {timeout}, but must be a number of seconds")
    _hooks.check()
    with _lock:
        if timeout is not None:
            _timeout = timeout
            if _job is not None:
                _job.set_timeout(timeout)
        if _is_installed:
            return
        backend = _hooks.cpu_backend()
        if backend is not None and _hooks.distributed_state() is not None:
            _forget_programs(backend)
            _start_job(backend)
        _hooks.after_making_cpu_backend(_start_job)
        _is_installed = True


def _forget_programs(backend: Any) -> None:
    """Makes JAX compile everything again. Fails if the user still holds a program that has collectives on Gloo."""
    held = [
        name
        for name, module in _hooks.programs_left_after_clearing_caches(backend)
        if _rewrite.has_collectives(module)
    ]
    if held:
        raise Error(
            f"{', '.join(sorted(set(held)))} was compiled before use_collectives(), and would stay on Gloo: "
            "make the call earlier"
        )


def _start_job(backend: Any) -> None:
    """Meets the other processes. It does nothing unless `jax.distributed.initialize()` has been called."""
    global _job
    _end_job()
    state = _hooks.distributed_state()
    if state is None:
        return
    _job = Job(backend, state, _timeout)
    _hooks.attach_to_compiler(_rewrite.TARGET, _native.xla_handler(), _transform, _addition_to_cache_key)
    # Exit handlers run last to first. This must run before JAX's own, which waits until all processes exit.
    atexit.unregister(_end_job)
    atexit.register(_end_job)


def _end_job() -> None:
    global _job
    if _job is not None:
        try:
            _job.end()
        finally:
            _job = None


def _transform(module: bytes) -> bytes | None:
    job = _job
    if job is None:
        return None
    job.watch_for_ctrl_c()
    return _rewrite.rewrite(module)


def _addition_to_cache_key(device_assignment: Any) -> str:
    """What sets a rewritten program apart in the persistent cache, from one on Gloo and from one of another release.

    JAX leaves the devices out of its key, but a rewritten program on several devices has their ids in it.
    """
    if _job is None:
        return ""
    facts = f"{_native.VERSION} {_rewrite.TARGET} ".encode()
    if device_assignment and device_assignment.replica_count() * device_assignment.computation_count() > 1:
        facts += device_assignment.serialize()
    return hashlib.sha256(facts).hexdigest()
