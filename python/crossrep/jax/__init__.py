"""crossrep under unchanged JAX programs."""

__all__ = ["use_collectives"]


def use_collectives(timeout: float | None = None) -> None:
    """Puts all collectives of a multi-process JAX job on CPUs on crossrep, in place of Gloo.

    Every process calls it, before or after `jax.distributed.initialize()`. Without that, it changes nothing.
    `timeout` is how many seconds a collective may wait with nothing moving. It defaults to `CROSSREP_TIMEOUT`.
    """
    from ._collectives import install

    install(timeout)
