"""Has XLA partition a module, since only it can tell which collectives the shardings need.

XLA has no call for that alone. So the module is compiled for the CPU with every other pass turned off, and a
hook takes it and ends the compilation. No machine code is made, and ops that the CPU lacks come through.
"""

import functools
import secrets
import threading
from typing import Any

import numpy as np

from . import _jax_hooks

HOOKS = (
    "jax.extend.xla:register_hlo_module_transformation",
    "jax.extend.xla:clear_hlo_module_transformation",
    "jax._src.lib:xla_client.make_cpu_client",
    "jax._src.lib:xla_client.CompileOptions.ParseFromString",
    "jax._src.lib:xla_client.XlaComputation.get_hlo_module",
    "jax._src.sharding_impls:GSPMDSharding",
    "jax._src.interpreters.mlir:make_ir_context",
)
# XLA's names for the passes that partition, and for those among which the hook runs.
_PASSES = "spmd-partitioner,HLO passes after scheduling"
_lock = threading.Lock()


class _Taken(Exception):
    """Ends a compilation whose module the hook has taken."""


@functools.lru_cache(maxsize=4)
def compiler_for(device_count: int) -> Any:
    """A client of XLA's with so many devices, on which nothing ever runs."""
    from jax._src.lib import xla_client

    return xla_client.make_cpu_client(num_devices=device_count)


def partition(code: bytes, options: Any) -> bytes:
    """Takes StableHLO's bytecode, and XLA's options, which it changes. Gives each device's `HloModuleProto`."""
    _jax_hooks.require("partitioning", HOOKS)
    from jax._src.interpreters import mlir
    from jax._src.lib import xla_client
    from jax.extend import xla

    shape = (options.num_replicas, options.num_partitions)
    compiler = compiler_for(shape[0] * shape[1])
    options.device_assignment = xla_client.DeviceAssignment.create(
        np.arange(shape[0] * shape[1]).reshape(shape)
    )
    options.env_option_overrides = [("xla_enable_hlo_passes_only", _PASSES)]
    # The hook sees what other threads compile too, and knows this module by a mark in its name.
    mark = secrets.token_hex(6)
    taken: list[bytes] = []

    def take(module: bytes) -> None:
        if mark.encode() in module:
            taken.append(module)
            raise _Taken

    stage: dict[str, Any] = {"stage": xla.PipelineStage.POST_SCHEDULER, "platforms": "cpu"}
    with mlir.make_ir_context(), _lock:
        module = mlir.ir.Module.parse(code)
        attributes = module.operation.attributes
        name = mlir.ir.StringAttr(attributes["sym_name"]).value if "sym_name" in attributes else "main"
        attributes["sym_name"] = mlir.ir.StringAttr.get(f"{name}.{mark}")
        xla.register_hlo_module_transformation(take, name=mark, **stage)
        try:
            compiler.compile_and_load(mlir.module_to_bytecode(module), compiler.devices(), options)
        except RuntimeError:
            if not taken:
                raise
        finally:
            xla.clear_hlo_module_transformation(mark, **stage)
    if not taken:
        raise _jax_hooks.unknown_version("compiles a module without calling its hook", "partitioning")
    return taken[0]
