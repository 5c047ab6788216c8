"""Exports a JAX function as a program on whole arrays."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
from jax._src import config as jax_config
from jax._src.lib import xla_client
from jax.interpreters import mlir

from . import _jax_lowering, _jax_partition, _native, _stablehlo
from ._buffer import Buffer
from ._jax_binding import Binding
from ._jax_callbacks import HostCallbacks
from ._jax_shardings import UNCUT, Cuts, cuts_of, shardings_of

# The largest module that may keep its constants inside it. That is half of the limit on a module's size.
_EMBEDDED_BYTES_MAX = 32 << 20


def _jitted(function: Any) -> Any:
    if hasattr(function, "trace"):
        return function
    # A function from `pmap` keeps the numbers of its static arguments to itself.
    found = getattr(function, "lower", None)
    for name in ("infer_params", "static_broadcasted_tuple"):
        found = inspect.getclosurevars(found).nonlocals.get(name) if inspect.isfunction(found) else None
    return jax.jit(function, static_argnums=found)


def _lower(jitted: Any, arguments: Any, shardings: dict[int, Any]) -> tuple[Any, bytes]:
    """Gives the lowered function and its StableHLO. `shardings` has those of buffers, by their ids."""

    def example(leaf: Any) -> Any:
        if not isinstance(leaf, Buffer):
            return leaf
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=shardings.get(id(leaf)))

    def lower(**options: Any) -> tuple[Any, bytes]:
        args, kwargs = jax.tree.map(example, arguments)
        with _jax_lowering.for_crossrep():
            lowered = jitted.trace(*args, **kwargs).lower(lowering_platforms=("cpu",), **options)
        return lowered, mlir.module_to_bytecode(lowered.compiler_ir())

    lowered, code = lower()
    # JAX 0.10 puts closed-over arrays of any size into the module. A private setting makes them parameters, as
    # later versions do by default. It is experimental there, so it is used only where the module needs it.
    hoisting = getattr(jax_config, "use_simplified_jaxpr_constants", None)
    if len(code) <= _EMBEDDED_BYTES_MAX or hoisting is None:
        return lowered, code
    with hoisting(True):
        return lower(_private_parameters=mlir.LoweringParameters(hoist_constants_as_args=True))


def export(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[_native.Graph, Binding, list[Callable[..., object]]]:
    """Gives the program, how to pass its arguments, and the function for each of its callbacks."""
    jitted = _jitted(function)
    lowered, code = _lower(jitted, (args, kwargs), {})
    binding = Binding(lowered)
    buffers = [leaf for leaf in jax.tree.leaves((args, kwargs)) if isinstance(leaf, Buffer)]
    # As in JAX, a function with no shardings of its own runs where its arguments are.
    if binding.device_count == 1 and (shardings := shardings_of(buffers)):
        lowered, code = _lower(jitted, (args, kwargs), shardings)
        binding = Binding(lowered)
    if binding.device_count == 1:
        module = _stablehlo.to_hlo(code)
        parameters, results = [UNCUT] * len(binding.parameters), [UNCUT] * len(binding.results)
    else:
        module, parameters, results = _partitioned(code, binding)
    callbacks = HostCallbacks(binding.host_callbacks)
    graph = _native.Graph.from_hlo_proto(module, callbacks.failures).with_counts(1, binding.device_count)
    return graph.on_whole_arrays(parameters, results), binding, callbacks.functions


def _partitioned(code: bytes, binding: Binding) -> tuple[bytes, list[Cuts], list[Cuts]]:
    """Gives each device's module, and how XLA has cut its parameters and its results."""
    options = xla_client.CompileOptions()
    options.num_partitions = binding.device_count
    building = options.executable_build_options
    building.use_spmd_partitioning = True
    building.use_shardy_partitioner = jax.config.values.get("jax_use_shardy_partitioner", True)
    building.allow_spmd_sharding_propagation_to_parameters = [True]
    building.allow_spmd_sharding_propagation_to_output = [True]
    module = _jax_partition.partition(code, options)

    computation = xla_client.XlaComputation(module)
    parsed, shape = computation.get_hlo_module(), computation.program_shape()
    outputs, result = parsed.spmd_output_sharding, shape.result_shape()
    devices = _jax_partition.compiler_for(binding.device_count).devices()

    def cuts(shardings: Any, shapes: Any, arrays: Any) -> list[Cuts]:
        # The token of an ordered effect has a sharding too.
        of_arrays = [sharding for sharding, shape in zip(shardings, shapes) if not shape.is_token()]
        return [
            cuts_of(jax._src.sharding_impls.GSPMDSharding(devices, sharding), array.shape, devices)
            for sharding, array in zip(of_arrays, arrays, strict=True)
        ]

    inputs = parsed.spmd_parameters_shardings or []
    parameters = cuts(inputs, shape.parameter_shapes(), binding.parameters_in_module)
    if not result.is_tuple():
        return module, parameters, cuts([outputs], [result], binding.results_in_module)
    of_each = outputs.tuple_shardings if outputs else []
    return module, parameters, cuts(of_each, result.tuple_shapes(), binding.results_in_module)
