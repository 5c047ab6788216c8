"""The host callbacks of a lowered JAX function. Its module knows each only by its index."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

# How far below JAX's wrappers a user's function may lie.
_DEPTH_MAX = 8


def _wrapped(function: Any, depth: int = _DEPTH_MAX) -> Iterator[Any]:
    """The function, and those that it passes calls on to, as far as JAX's wrappers go."""
    yield function
    if isinstance(function, functools.partial):
        inner: list[Any] = [function.func]
    elif inspect.isfunction(function):
        variables = _closure(function) if function.__module__.startswith("jax.") else {}
        inner = [value for name, value in variables.items() if name.startswith("callback")]
    else:
        inner = [getattr(function, "callback_func", None)]
    for each in inner:
        if callable(each) and depth > 0:
            yield from _wrapped(each, depth - 1)


def _closure(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    return {name: cell.cell_contents for name, cell in cells}


def _error_messages(callback: Any) -> list[str] | None:
    """If the callback is one with which Equinox's `error_if` raises, the messages that it picks from."""
    for function in filter(inspect.isfunction, _wrapped(callback)):
        if function.__module__ == "equinox._errors" and function.__name__ in ("raises", "tpu_msg"):
            return [str(message) for message in _closure(function)["msgs"]]
    return None


def _without_token(callback: Any) -> Callable[..., object]:
    """An ordered callback first takes a token, which a run does not pass on."""
    return _closure(callback).get("callback_without_token", callback)  # type: ignore[no-any-return]


class HostCallbacks:
    """`functions` has each callback, to be called with NumPy arrays. `failures` has those that only raise."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        self.functions = [_without_token(callback) for callback in callbacks]
        found = enumerate(map(_error_messages, callbacks))
        self.failures = {index: messages for index, messages in found if messages is not None}
