"""JAX runs `initialize` before it makes its backends. It imports nothing of crossrep, and changes nothing, unless asked."""

import os
from collections.abc import Callable
from typing import Any


def _replace_gloo() -> None:
    from crossrep.jax import use_collectives

    use_collectives()


def _add_platform() -> None:
    from crossrep.jax._platform import register

    register()


def _set_up(backend: str, step: Callable[[], None], is_needed: bool = True) -> None:
    """If a needed step fails, the backend raises its exception. JAX only logs one from `initialize`, and goes on."""
    try:
        step()
    except Exception as cause:
        if not is_needed:
            raise
        from jax.extend.backend import register_backend_factory

        def fail(kept: Exception = cause) -> Any:
            raise kept

        register_backend_factory(backend, fail, fail_quietly=False)


def initialize() -> None:
    import jax

    if "crossrep" in (jax.config.values["jax_platforms"] or "").split(","):
        _set_up("crossrep", _add_platform)
    if os.environ.get("CROSSREP_REPLACE_GLOO", "").strip().lower() in ("1", "true"):
        _set_up("cpu", _replace_gloo, is_needed=jax.distributed.is_initialized())
