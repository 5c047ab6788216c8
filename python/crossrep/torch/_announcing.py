"""The empty call that begins a collective which is made of other calls."""

from .. import _native
from .._group import Action


def announce(native: _native.Rank, action: Action, text: str, is_async: bool = False) -> None:
    """It moves nothing, but ranks whose texts differ refuse each other's later calls."""
    native.exchange(action, [], [], text, is_async)
