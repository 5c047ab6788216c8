"""Makes the pool a platform of JAX's, named "crossrep". The plugin itself is in `python/src/pjrt`."""

import atexit
import functools
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any

from .. import _jax_hooks, _jax_lowering, _jax_partition, _native
from .._client import Client
from .._errors import InvalidArgumentError

NAME = "crossrep"
_HOOKS = (
    "jax._src.xla_bridge:register_plugin",
    "jax._src.xla_bridge:_nonexperimental_plugins",
    "jax._src.compiler:backend_compile_and_load",
    "jax._src.source_info_util:register_exclusion",
    "jax._src.traceback_util:register_exclusion",
    "jax._src.dispatch:runtime_tokens.clear",
    "jax._src.interpreters.mlir:lower_jaxpr_to_module",
    "jax._src.export._export:default_export_platform",
    "jax._src.lib.mlir.dialects:hlo.get_current_version",
    "jax._src.lib:_jax.mlir.mlir_module_to_xla_computation",
    *_jax_lowering.HOOKS,
    *_jax_partition.HOOKS,
)


class _Compiling:
    """The host callbacks of the module that is being compiled. PJRT has no way to pass them to a plugin."""

    lock = threading.RLock()
    callbacks: Sequence[Any] = ()


def _setting(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not (text.isascii() and text.isdigit() and len(text) < 10):
        raise InvalidArgumentError(f"{name} is {text!r}, but must be a whole number")
    return int(text) if text else None


def _selector() -> dict[str, str]:
    labels = [label.strip() for label in os.environ.get("CROSSREP_SELECTOR", "").split(",") if label.strip()]
    if wrong := [label for label in labels if "=" not in label]:
        raise InvalidArgumentError(f"CROSSREP_SELECTOR has {wrong[0]!r}, but takes labels such as zone=east")
    return {key.strip(): value.strip() for key, _, value in (label.partition("=") for label in labels)}


def _lease() -> _native.LeasedDevices:
    retries = _setting("CROSSREP_RETRIES")
    client = Client(
        os.environ.get("CROSSREP_SERVER", "").strip() or None,
        retries=3 if retries is None else retries,
        copies=_setting("CROSSREP_COPIES") or 1,
        selector=_selector(),
    )
    devices = _native.LeasedDevices(client._native, _setting("CROSSREP_JAX_DEVICES"))
    atexit.register(_release, devices, os.getpid())
    return devices


def _release(devices: _native.LeasedDevices, owner: int) -> None:
    """Frees the devices at exit. What they still have to print comes first, unless Ctrl-C has ended the script."""
    from jax._src import dispatch

    try:
        if os.getpid() == owner and not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            dispatch.runtime_tokens.block_until_ready()
    finally:
        dispatch.runtime_tokens.clear()
        devices.release()


def _convert(code: bytes, options: bytes) -> Any:
    from ._convert import convert

    return convert(code, options, _Compiling.callbacks)


def _lower_as_for_cpu() -> None:
    """For a platform that it does not know, JAX has no rules for callbacks, and slow ones for linear algebra."""
    from jax._src.interpreters import mlir

    lower = mlir.lower_jaxpr_to_module

    @functools.wraps(lower)
    def lower_for_any_platform(*arguments: Any, platforms: Sequence[str], **named: Any) -> Any:
        if list(platforms) != [NAME]:
            return lower(*arguments, platforms=platforms, **named)
        named["backend"] = None
        with _jax_lowering.for_crossrep():
            return lower(*arguments, platforms=("cpu",), **named)

    mlir.lower_jaxpr_to_module = lower_for_any_platform


def _export_as_for_cpu() -> None:
    """What is lowered for the CPU runs here, so a function that a script exports is one that it can call."""
    from jax._src.export import _export

    default = _export.default_export_platform
    _export.default_export_platform = lambda: "cpu" if default() == NAME else default()


def _take_host_callbacks() -> None:
    from jax._src import compiler

    compile_and_load = compiler.backend_compile_and_load

    @functools.wraps(compile_and_load)
    def compile_for_any_platform(backend: Any, module: Any, *others: Any) -> Any:
        *settings, callbacks = others
        if backend.platform != NAME or not callbacks:
            return compile_and_load(backend, module, *others)
        with _Compiling.lock:
            # A signal handler may compile in the midst of this.
            outer, _Compiling.callbacks = _Compiling.callbacks, callbacks
            try:
                return compile_and_load(backend, module, *settings, ())
            finally:
                _Compiling.callbacks = outer

    compiler.backend_compile_and_load = compile_for_any_platform


def register() -> None:
    """Must run before JAX makes its backends."""
    _jax_hooks.require("its platform", _HOOKS)
    import jax
    from jax._src import source_info_util, traceback_util, xla_bridge
    from jax._src.lib.mlir.dialects import hlo

    # Otherwise JAX would take this file's wrappers for the user's code, when it says where an op comes from.
    source_info_util.register_exclusion(__file__)
    traceback_util.register_exclusion(__file__)
    version = [int(number) for number in hlo.get_current_version().split(".")]
    xla_bridge._nonexperimental_plugins.add(NAME)
    xla_bridge.register_plugin(NAME, c_api=_native.pjrt_plugin(_lease, _convert, version))
    _lower_as_for_cpu()
    _export_as_for_cpu()
    _take_host_callbacks()
    # Callbacks run on the CPU, and so do many libraries' own steps. The first platform is the default.
    platforms = jax.config.values["jax_platforms"]
    if "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")
