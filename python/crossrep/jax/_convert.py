"""Turns a module that JAX compiles for crossrep's devices into a graph."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax._src.lib import xla_client

from .. import _jax_partition, _native, _stablehlo
from .._jax_callbacks import HostCallbacks


class Converted(NamedTuple):
    name: str
    graph: _native.Graph
    # The `HloModuleProto` that each device runs.
    module: bytes
    # The function for each of its callbacks.
    callbacks: list[Callable[..., object]]
    # A `DeviceAssignmentProto`.
    assignment: bytes
    fingerprint: str


def convert(code: bytes, encoded_options: bytes, host_callbacks: Sequence[Any]) -> Converted:
    """Takes StableHLO's bytecode and a `CompileOptionsProto`."""
    options = xla_client.CompileOptions.ParseFromString(encoded_options)
    replicas, partitions = options.num_replicas, options.num_partitions
    assignment = options.device_assignment.serialize()
    module = _jax_partition.partition(code, options) if partitions > 1 else _stablehlo.to_hlo(code)
    callbacks = HostCallbacks(host_callbacks)
    graph = _native.Graph.from_hlo_proto(module, callbacks.failures, can_answer=True).with_counts(
        replicas, partitions
    )
    fingerprint = hashlib.sha256(code + encoded_options).hexdigest()
    name = xla_client.XlaComputation(module).name()
    return Converted(name, graph, module, callbacks.functions, assignment, fingerprint)
