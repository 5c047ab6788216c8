"""Exports a JAX function as a program on whole arrays."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax._src import config as jax_config
from jax.interpreters import mlir

from . import _native
from ._buffer import Buffer
from ._errors import InvalidArgumentError
from ._jax_binding import Binding, mismatch
from ._jax_callbacks import HostCallbacks

# A mesh, and for each dimension the axes that cut it.
Cuts: TypeAlias = tuple[list[int], list[list[int]]]
UNCUT: Cuts = ([], [])
# The largest module that may keep its constants inside it. That is half of the limit on a module's size.
_EMBEDDED_BYTES_MAX = 32 << 20


def _cuts(sharding: jax.sharding.Sharding, shape: tuple[int, ...], devices: Sequence[Any]) -> Cuts:
    """Describes a sharding as a mesh of `devices` in row-major order, and the mesh axes that cut each dimension."""
    places = sharding.devices_indices_map(shape)
    origins = np.array([[part.start or 0 for part in places[device]] for device in devices], dtype=np.int64)
    mesh: list[int] = []
    steps: list[Any] = []
    # Each turn finds the innermost axis that is left: the longest run of devices whose tiles are evenly spaced.
    while len(origins) > 1:
        step = origins[1] - origins[0]
        for size in (size for size in range(len(origins), 1, -1) if len(origins) % size == 0):
            rows = origins.reshape(len(origins) // size, size, len(shape))
            if (np.diff(rows, axis=1) == step).all() and np.count_nonzero(step) <= 1 and (step >= 0).all():
                break
        else:
            raise InvalidArgumentError(f"{sharding} does not cut its array along the axes of a mesh")
        origins, mesh, steps = rows[:, 0], [size, *mesh], [step, *steps]
    axes = sorted(range(len(mesh)), key=lambda axis: -steps[axis].sum())
    return mesh, [[axis for axis in axes if steps[axis][dimension]] for dimension in range(len(shape))]


def _example(leaf: Any) -> Any:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if isinstance(leaf, Buffer) else leaf


def _lower(jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, bytes]:
    """Gives the lowered function and its module."""

    def lower(**options: Any) -> tuple[Any, bytes]:
        lowered = jitted.trace(*args, **kwargs).lower(lowering_platforms=("cpu",), **options)
        return lowered, lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()

    lowered, module = lower()
    # JAX 0.10 puts closed-over arrays of any size into the module. A private setting makes them parameters, as
    # later versions do by default. It is experimental there, so it is used only where the module needs it.
    hoisting = getattr(jax_config, "use_simplified_jaxpr_constants", None)
    if len(module) <= _EMBEDDED_BYTES_MAX or hoisting is None:
        return lowered, module
    with hoisting(True):
        return lower(_private_parameters=mlir.LoweringParameters(hoist_constants_as_args=True))


def export(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[_native.Graph, Binding, list[Callable[..., object]]]:
    """Gives the program, how to pass its arguments, and the function for each of its callbacks."""
    jitted = function if hasattr(function, "trace") else jax.jit(function)
    args, kwargs = jax.tree.map(_example, (args, kwargs))
    lowered, module = _lower(jitted, args, kwargs)
    binding, callbacks = Binding(lowered), HostCallbacks(lowered._lowering.compile_args["host_callbacks"])
    has_regions = b"xla.sdy.GlobalToLocalShape" in module or b"xla.sdy.LocalToGlobalShape" in module
    is_for_one_device = b"xla.sdy.meshes" not in module or binding.device_count == 1
    if has_regions and b"unreduced=" not in module or is_for_one_device:
        cuts = [UNCUT] * len(binding.parameters), [UNCUT] * len(binding.results)
        graph = _native.Graph.from_hlo_proto(module, callbacks.failures).on_whole_arrays(*cuts)
    else:
        graph = _partitioned(lowered.compile(), binding, callbacks)
    return graph, binding, callbacks.functions


def _partitioned(compiled: Any, binding: Binding, callbacks: HostCallbacks) -> _native.Graph:
    """Takes the module after XLA has partitioned it, since only XLA can tell which collectives the shardings need."""
    executable = compiled.runtime_executable()
    devices = executable.local_devices()
    shardings = binding.argument_tree.flatten_up_to(compiled.input_shardings)
    kept = [place for place, sharding in enumerate(shardings) if sharding is not None]
    if kept != binding.kept:
        raise mismatch(f"it keeps the arguments {binding.kept} when it lowers, but {kept} when it compiles")
    # `input_shardings` leaves out the constants.
    of_constants = compiled._executable._in_shardings[: len(binding.constants)]
    inputs = zip([*of_constants, *(shardings[place] for place in kept)], binding.parameters, strict=True)
    outputs = zip(jax.tree.leaves(compiled.output_shardings), binding.results, strict=True)
    parameters = [_cuts(sharding, parameter.shape, devices) for sharding, parameter in inputs]
    results = [_cuts(sharding, result.shape, devices) for sharding, result in outputs]
    module = executable.hlo_modules()[0].as_serialized_hlo_module_proto()
    graph = _native.Graph.from_hlo_proto(module, callbacks.failures)
    return graph.with_counts(1, len(devices)).on_whole_arrays(parameters, results)
