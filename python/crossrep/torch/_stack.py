"""Finds what PyTorch does not pass to a backend, in the frames of its own functions."""

import inspect
from types import FrameType


def caller_named(name: str) -> FrameType | None:
    """The innermost frame of this thread whose function has that name."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != name:
        frame = frame.f_back
    return frame
