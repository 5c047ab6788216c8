"""Makes what `init_process_group` and `new_group` ask for: a `Backend` if possible, and otherwise the adapter."""

from typing import Any

import torch
import torch.distributed as dist

from .._errors import InvalidArgumentError
from . import _backend, _ddp, _flight_recorder, _holders, _replacing, _signals
from ._calls import Calls
from ._rank import Settings
from ._stack import caller_named


def _backends_by_device() -> dict[str, str]:
    """Those of the group that is being made, such as `{"cpu": "crossrep", "cuda": "nccl"}`.

    PyTorch does not pass them to a backend, so they are read from the function that is making the group.
    """
    frame = caller_named("_new_process_group_helper")
    config = frame and frame.f_locals.get("backend_config")
    return dict(config.get_device_backend_map()) if config else {}


def _refuse_to_drop(backends: set[str], reason: str) -> None:
    if backends:
        raise InvalidArgumentError(
            f"crossrep cannot share a process group with {' or '.join(sorted(backends))}, because {reason}; "
            "make a group for each backend with new_group(backend=...)"
        )


def create(options: Any) -> Calls:
    by_device = _backends_by_device()
    others = set(by_device.values()) - {"crossrep"}
    settings = Settings(
        store=options.store,
        rank=options.group_rank,
        timeout=options.timeout,
        global_ranks=list(options.global_ranks_in_group) or list(range(options.group_size)),
        name=options.group_id,
        label=_replacing.label.get(),
        takes_gpus=by_device.get("cuda") == "crossrep" and torch.cuda.device_count() > 0,
    )
    _holders.install()
    _ddp.install()
    _signals.install()
    _flight_recorder.install()
    if getattr(options, "enable_reconfigure", False):
        from ._reconfigurable import Reconfigurable

        _refuse_to_drop(others, "PyTorch can reconfigure only a group with one backend")
        return Reconfigurable(settings)
    if _backend.is_supported():
        custom = dist.ProcessGroup.BackendType.CUSTOM
        of_same_type = {name for name in others if dist.Backend.backend_type_map.get(name, custom) == custom}
        _refuse_to_drop(of_same_type, "PyTorch keeps only one custom backend in a group")
        return _backend.Backend(settings)

    from ._adapter import ProcessGroup

    _refuse_to_drop(others, f"PyTorch {torch.__version__} would drop that backend (2.14 and later keep both)")
    return ProcessGroup(settings)
