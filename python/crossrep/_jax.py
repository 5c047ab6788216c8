"""Exports a JAX function as a program on whole arrays."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from . import _native
from ._client import Buffer
from ._errors import InvalidArgumentError

# A mesh, and for each dimension the axes that cut it.
Cuts: TypeAlias = tuple[list[int], list[list[int]]]
UNCUT: Cuts = ([], [])


def _is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _cuts(sharding: jax.sharding.Sharding, shape: tuple[int, ...], devices: Sequence[Any]) -> Cuts:
    """Finds a mesh whose devices, in row-major order, hold the tiles that the sharding gives these."""
    places = sharding.devices_indices_map(shape)
    origins = np.array([[part.start or 0 for part in places[device]] for device in devices], dtype=np.int64)
    mesh: list[int] = []
    steps: list[Any] = []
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


class _Nested:
    """The function's own arguments and results."""

    def __init__(self, lowered: Any, kept: list[int]) -> None:
        self.argument_tree: Any
        self.arguments, self.argument_tree = jax.tree.flatten(lowered.args_info)
        self.results, self.result_tree = jax.tree.flatten(lowered.out_info)
        self.kept = kept

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        leaves, tree = jax.tree.flatten((args, kwargs))
        if self.argument_tree != tree:
            message = f"the program takes {self.argument_tree}, without static arguments, but got {tree}"
            raise InvalidArgumentError(message)
        return [self._physical(leaves[place], self.arguments[place].dtype) for place in self.kept]

    @staticmethod
    def _physical(leaf: Any, dtype: Any) -> Any:
        if isinstance(leaf, Buffer):
            return leaf
        array = np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        # Unless it is told otherwise, JAX narrows 64-bit types.
        is_narrowed = array.dtype != dtype and jax.dtypes.canonicalize_dtype(array.dtype) == dtype
        return np.asarray(leaf, dtype) if is_narrowed else array

    def nest_arguments(self, values: Sequence[Any]) -> Any:
        """What the program does not use needs no upload, so its description stands in."""
        leaves = dict(enumerate(self.arguments)) | dict(zip(self.kept, values))
        args, kwargs = jax.tree.unflatten(self.argument_tree, leaves.values())
        return (*args, *kwargs.values())

    def nest_results(self, values: Sequence[Any]) -> Any:
        leaves = [
            jax.random.wrap_key_data(value, dtype=result.dtype)
            if _is_key(result) and not isinstance(value, Buffer)
            else value
            for value, result in zip(values, self.results)
        ]
        return jax.tree.unflatten(self.result_tree, leaves)


def _example(leaf: Any) -> Any:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if isinstance(leaf, Buffer) else leaf


def export(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_native.Graph, _Nested]:
    jitted = function if hasattr(function, "trace") else jax.jit(function)
    args, kwargs = jax.tree.map(_example, (args, kwargs))
    lowered = jitted.trace(*args, **kwargs).lower(lowering_platforms=("cpu",))
    module = lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()
    # JAX has no public way to tell which arguments it has dropped, short of compiling.
    convention = _Nested(lowered, sorted(lowered._lowering.compile_args["kept_var_idx"]))
    has_regions = b"xla.sdy.GlobalToLocalShape" in module or b"xla.sdy.LocalToGlobalShape" in module
    if has_regions and b"unreduced=" not in module or b"xla.sdy.meshes" not in module:
        cuts = [UNCUT] * len(convention.kept), [UNCUT] * len(convention.results)
        return _native.Graph.from_hlo_proto(module).on_whole_arrays(*cuts), convention

    # Only XLA's partitioner can tell which collectives the shardings call for.
    compiled = lowered.compile()
    executable = compiled.runtime_executable()
    devices = executable.local_devices()
    shardings = convention.argument_tree.flatten_up_to(compiled.input_shardings)
    convention.kept = [place for place, sharding in enumerate(shardings) if sharding is not None]
    parameters = [
        _cuts(shardings[place], convention.arguments[place].shape, devices) for place in convention.kept
    ]
    outputs = zip(jax.tree.leaves(compiled.output_shardings), convention.results)
    results = [_cuts(sharding, result.shape, devices) for sharding, result in outputs]
    graph = _native.Graph.from_hlo_proto(executable.hlo_modules()[0].as_serialized_hlo_module_proto())
    return graph.with_counts(1, len(devices)).on_whole_arrays(parameters, results), convention
