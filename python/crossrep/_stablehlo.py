"""Reads the forms of a program that only JAX can convert: StableHLO, and the files of `jax.export`."""

import codecs
import re
from typing import Any

import numpy as np

from ._errors import InvalidArgumentError

_BYTECODE_MAGIC = b"ML\xefR"
_TEXT_START = re.compile(rb'(\s|//[^\n]*\n)*(module\b|func\.func\b|#loc|"builtin\.module")')


def as_utf8(data: bytes) -> bytes:
    """Undoes what an editor or a shell on Windows may have done to text."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace").encode()
    return data.removeprefix(codecs.BOM_UTF8)


def is_stablehlo(data: bytes) -> bool:
    return data.startswith(_BYTECODE_MAGIC) or _TEXT_START.match(data) is not None


def is_exported(data: bytes) -> bool:
    """A file of `jax.export` has no mark of its own, but holds StableHLO's bytecode."""
    return _BYTECODE_MAGIC in data


def _jax() -> Any:
    try:
        import jax
    except ImportError:
        raise InvalidArgumentError("this is StableHLO, and converting it needs the package jax") from None
    return jax


def to_hlo(data: bytes) -> bytes:
    """Converts StableHLO's text or bytecode to an `HloModuleProto`."""
    convert = _jax()._src.lib._jax.mlir.mlir_module_to_xla_computation
    try:
        module: bytes = convert(
            data, use_tuple_args=False, return_tuple=False
        ).as_serialized_hlo_module_proto()
    except RuntimeError as cause:
        raise InvalidArgumentError(f"jaxlib cannot convert this StableHLO: {cause}") from None
    return module


def _mesh_for(exported: Any) -> Any:
    """A mesh of this process's devices like the one that the function was exported for."""
    jax, count = _jax(), exported.nr_devices
    if len(devices := jax.devices("cpu")[:count]) < count:
        raise InvalidArgumentError(
            f'the export is for {count} devices; call jax.config.update("jax_num_cpu_devices", {count}) first'
        )
    shardings = (*exported._in_named_shardings, *exported._out_named_shardings)
    like = next((it.mesh for it in shardings if it is not None and it.mesh.size == count), None)
    if like is None:
        return jax.sharding.Mesh(np.array(devices), ("devices",))
    return jax.sharding.Mesh(np.reshape(devices, like.axis_sizes), like.axis_names, like.axis_types)


def exported_call(data: bytes) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The function in a file of `jax.export`, and examples of its arguments."""
    jax = _jax()
    try:
        exported = jax.export.deserialize(bytearray(data))
    except Exception as cause:
        raise InvalidArgumentError(f"JAX cannot read this as a file of jax.export: {cause}") from None
    if not all(isinstance(size, int) for array in exported.in_avals for size in array.shape):
        raise InvalidArgumentError(
            "the export has symbolic dimensions; pass jax.export.deserialize(data).call to compile, with examples"
        )
    shardings = [None] * len(exported.in_avals)
    if exported.nr_devices > 1:
        mesh = _mesh_for(exported)
        shardings = [it or jax.NamedSharding(mesh, jax.P()) for it in exported.in_shardings_jax(mesh)]
    pairs = zip(exported.in_avals, shardings)
    examples = [
        jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding) for array, sharding in pairs
    ]
    args, kwargs = jax.tree.unflatten(exported.in_tree, examples)
    return exported.call, args, kwargs
