"""Checks for the private parts of JAX that crossrep builds on."""

import importlib
from collections.abc import Iterable

from ._errors import InvalidArgumentError

KNOWN_VERSIONS = "0.10.2 and 0.12.2"


def unknown_version(fact: str, purpose: str) -> InvalidArgumentError:
    version = importlib.import_module("jax").__version__
    return InvalidArgumentError(
        f"JAX {version} {fact}, so crossrep cannot use it for {purpose}; it is known to work with JAX {KNOWN_VERSIONS}"
    )


def require(purpose: str, hooks: Iterable[str]) -> None:
    """Fails unless JAX has each hook, which is named as `module:attribute.attribute`."""
    for hook in hooks:
        module, _, path = hook.partition(":")
        try:
            found = importlib.import_module(module)
            for name in path.split("."):
                found = getattr(found, name)
        except (ImportError, AttributeError):
            raise unknown_version(f"has no {module}.{path}", purpose) from None
