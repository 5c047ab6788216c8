"""Lets JAX lower the collectives that crossrep runs, and that the CPU, whose rules it borrows, lacks."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from . import _jax_hooks

HOOKS = (
    "jax._src.interpreters.mlir:_platform_specific_lowerings",
    "jax._src.lax.parallel:pbroadcast_p",
)
_thread = threading.local()


def _only_for_crossrep(name: str, rule: Any) -> Any:
    def lower(*arguments: Any, **named: Any) -> Any:
        if not getattr(_thread, "is_for_crossrep", False):
            raise NotImplementedError(
                f"MLIR translation rule for primitive '{name}' not found for platform cpu"
            )
        return rule(*arguments, **named)

    return lower


@functools.cache
def _borrow_gpu_rules() -> None:
    _jax_hooks.require("pbroadcast", HOOKS)
    from jax._src.interpreters import mlir

    rules = mlir._platform_specific_lowerings
    for primitive, entry in list(rules["cuda"].items()):
        if primitive.name.startswith("pbroadcast") and primitive not in {*rules["cpu"], *mlir._lowerings}:
            mlir.register_lowering(primitive, _only_for_crossrep(primitive.name, entry.rule), platform="cpu")


@contextlib.contextmanager
def for_crossrep() -> Iterator[None]:
    """Within it, what this thread lowers for the CPU is for crossrep."""
    _borrow_gpu_rules()
    outer, _thread.is_for_crossrep = getattr(_thread, "is_for_crossrep", False), True
    try:
        yield
    finally:
        _thread.is_for_crossrep = outer
