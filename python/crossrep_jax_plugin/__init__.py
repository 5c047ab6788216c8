"""JAX runs `initialize` before it makes its backends. It imports nothing of crossrep, and changes nothing, unless asked."""

import os
from typing import Any


def _replace_gloo() -> None:
    """Puts the CPU's collectives on crossrep."""
    try:
        from crossrep.jax import use_collectives

        use_collectives()
    except Exception as cause:
        import jax

        # JAX only logs what `initialize` raises. That is enough for a script that has no use for Gloo.
        if not jax.distributed.is_initialized():
            raise
        _fail_cpu_backend(cause)


def _fail_cpu_backend(cause: Exception) -> None:
    """Makes the CPU backend raise an exception, so that the job does not go on with Gloo."""
    from jax.extend.backend import register_backend_factory

    def fail() -> Any:
        raise cause

    register_backend_factory("cpu", fail, fail_quietly=False)


def initialize() -> None:
    if os.environ.get("CROSSREP_REPLACE_GLOO", "").strip().lower() in ("1", "true"):
        _replace_gloo()
