"""Has PyTorch record crossrep's calls in its default flight recorder, which is the one that scripts and tools read.

PyTorch picks a recorder by the backend's name as a group is made, and the default one is Gloo's.
"""

import contextvars
import functools
from typing import Any

from torch.distributed import distributed_c10d as c10d

# The name that a backend gives PyTorch's C++.
backend_name = contextvars.ContextVar("backend_name", default="crossrep")


@functools.cache
def install() -> None:
    original = getattr(c10d, "_maybe_attach_flight_recorder", None)
    if original is None:
        return
    # Where Gloo feeds its recorder itself, PyTorch records nothing under that name.
    name = "crossrep" if "gloo" in getattr(c10d, "_FR_SELF_RECORDING_BACKENDS", {"gloo"}) else "gloo"

    @functools.wraps(original)
    def attach(group: Any, *arguments: Any, **named: Any) -> None:
        # The recorder needs a backend behind the group.
        if not getattr(group, "passes_dispatcher", True):
            return
        earlier = backend_name.set(name)
        try:
            original(group, *arguments, **named)
        finally:
            backend_name.reset(earlier)

    c10d._maybe_attach_flight_recorder = attach  # type: ignore[assignment]
