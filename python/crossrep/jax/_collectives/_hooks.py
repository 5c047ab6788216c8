"""All that the collectives use of JAX's private interfaces, and a check that those are there."""

import functools
import gc
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ... import _jax_hooks
from ..._errors import Error

_PURPOSE = "the collectives of several processes"
_NEEDED = [
    "jax._src.cache_key:get",
    "jax._src.distributed:global_state.client",
    "jax._src.distributed:global_state.coordinator_address",
    "jax._src.interpreters.mlir:register_lowering",
    "jax._src.lax.parallel:pbroadcast_p",
    "jax._src.lax.parallel:_pbroadcast_lowering",
    "jax._src.xla_bridge:_backend_factories",
    "jax._src.xla_bridge:_backends",
    "jax._src.xla_transform:PipelineStage.PRE_SCHEDULER",
    "jaxlib._jax:Client.compile_and_load",
    "jaxlib._jax:Client.live_executables",
    "jaxlib._jax:DistributedRuntimeClient.key_value_dir_get_bytes",
    "jaxlib._jax:DistributedRuntimeClient.key_value_set_bytes",
    "jaxlib._xla:register_xla_transform",
    "jaxlib.xla_client:CompileOptions",
    "jaxlib.xla_client:DeviceAssignment.serialize",
    "jaxlib.xla_client:DeviceList",
]


def _module(name: str) -> Any:
    return importlib.import_module(name)


def unsupported(fact: str) -> Error:
    """The error for a JAX that differs from those that are known."""
    return _jax_hooks.unknown_version(fact, _PURPOSE)


def check() -> None:
    """Fails if this JAX lacks a hook."""
    _jax_hooks.require(_PURPOSE, _NEEDED)
    if "compile_options" not in inspect.signature(_module("jax._src.cache_key").get).parameters:
        raise unsupported("has no compile_options in jax._src.cache_key.get")


def distributed_state() -> Any | None:
    """What `jax.distributed.initialize()` has set up, or None if that has not been called."""
    state = _module("jax._src.distributed").global_state
    return None if state.client is None else state


def cpu_backend() -> Any | None:
    """The CPU backend, if JAX has made it."""
    return _module("jax._src.xla_bridge")._backends.get("cpu")


def after_making_cpu_backend(function: Callable[[Any], None]) -> None:
    """Has JAX pass each new CPU backend to a function, whose exception then reaches the user.

    JAX holds its lock on backends meanwhile, so the function cannot call `jax.devices()`.
    """
    registration = _module("jax._src.xla_bridge")._backend_factories["cpu"]
    make = registration.factory

    def make_and_tell() -> Any:
        backend = make()
        function(backend)
        return backend

    registration.factory = make_and_tell


def programs_left_after_clearing_caches(backend: Any) -> list[tuple[str, bytes]]:
    """The name and the `HloModuleProto` of each program that something else than JAX's caches holds."""
    if backend.live_executables():
        jax.clear_caches()
        gc.collect()
    modules = [module for executable in backend.live_executables() for module in executable.hlo_modules()]
    return [(module.name, module.as_serialized_hlo_module_proto()) for module in modules]


_is_attached = False


def attach_to_compiler(
    target: str,
    handler: object,
    transform: Callable[[bytes], bytes | None],
    addition_to_cache_key: Callable[[Any], str],
) -> None:
    """Has XLA pass each module for the CPU through `transform`, which may add custom calls of `target`.

    `addition_to_cache_key` takes a program's device assignment. Only the first call of this function has an effect.
    """
    global _is_attached
    if _is_attached:
        return
    try:
        jax.ffi.register_ffi_target(target, handler, platform="cpu")
    except jax.errors.JaxRuntimeError as cause:
        raise unsupported(f"refuses the handler ({cause})") from None
    _extend_cache_key(addition_to_cache_key)
    # The public function for this would ask for the backends, which may be locked.
    stage = _module("jax._src.xla_transform").PipelineStage.PRE_SCHEDULER.value
    _module("jaxlib._xla").register_xla_transform("crossrep", stage, transform)
    _lower_broadcasts()
    _is_attached = True


def _extend_cache_key(addition: Callable[[Any], str]) -> None:
    cache_key = _module("jax._src.cache_key")
    get = cache_key.get
    signature = inspect.signature(get)

    @functools.wraps(get)
    def get_extended(*arguments: Any, **named: Any) -> str:
        options = signature.bind(*arguments, **named).arguments["compile_options"]
        return str(get(*arguments, **named)) + addition(options.device_assignment)

    cache_key.get = get_extended


def _lower_broadcasts() -> None:
    """Lets `jax.lax.pbroadcast` be compiled for the CPU, by the rules that JAX has for GPUs."""
    parallel = _module("jax._src.lax.parallel")
    # The form whose source is an array is newer than JAX 0.10.2.
    for name in "pbroadcast", "pbroadcast_dynamic":
        primitive, rule = getattr(parallel, f"{name}_p", None), getattr(parallel, f"_{name}_lowering", None)
        if primitive is not None and rule is not None:
            _module("jax._src.interpreters.mlir").register_lowering(primitive, rule, platform="cpu")


_EMPTY_PROGRAM = """
func.func @main() -> tensor<i32> {
  %0 = stablehlo.constant dense<0> : tensor<i32>
  return %0 : tensor<i32>
}
"""


def wait_for_programs(backend: Any) -> None:
    """Waits until the programs that this process has dispatched have ended, even if their results have been dropped.

    XLA runs in order the programs that use one local device, and also those that use several. So this runs an empty one of
    each kind. It avoids `jax.jit`, which the user's settings, such as a mesh, would affect.
    """
    xla_client = _module("jaxlib.xla_client")
    devices = backend.local_devices()
    for chosen in [[device] for device in devices] + ([devices] if len(devices) > 1 else []):
        options = xla_client.CompileOptions()
        options.num_replicas = len(chosen)
        options.device_assignment = xla_client.DeviceAssignment.create(np.array([[it.id] for it in chosen]))
        program = backend.compile_and_load(_EMPTY_PROGRAM, xla_client.DeviceList(tuple(chosen)), options)
        for shard in program.execute_sharded([]).disassemble_into_single_device_arrays()[0]:
            shard.block_until_ready()
