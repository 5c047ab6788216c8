"""Programs on a pool of workers."""

import functools
import os
import pathlib
from collections.abc import Mapping
from multiprocessing import util
from typing import Any

import numpy as np

from . import _arrays, _names, _native, _stablehlo, _version_trees
from ._buffer import Buffer
from ._constants import Argument, Constants
from ._convention import Call, Convention, Flat
from ._credentials import Credentials
from ._errors import InvalidArgumentError

_MODULE_BYTES_MAX = 64 << 20


class _ComingResult:
    """Stands for a result in a `Buffer`, so that the results can be nested before they exist."""

    def __init__(self, number: int, description: tuple[str, list[int]]) -> None:
        self.number, self.describe = number, lambda: description


class Program:
    """A program that a cluster keeps, from `Client.compile`. Any argument may be a `Buffer`."""

    def __init__(self, native: _native.Program, convention: Convention, constants: Constants) -> None:
        self._native, self._convention, self._constants = native, convention, constants

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs it, and returns NumPy arrays."""
        results = self._constants.call(self._native.run, self._arguments(args, kwargs))
        return self._convention.nest_results(results, (args, kwargs))

    def resident(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs it, and leaves each result on the workers as a `Buffer`."""
        results = self._constants.call(self._native.run_resident, self._arguments(args, kwargs))
        return self._convention.nest_results([Buffer(result) for result in results], (args, kwargs))

    def upload(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Returns a call's arguments as `Buffer`s, in order. Each worker receives only its share."""
        buffers = [
            Buffer(self._native.upload(number, argument) if isinstance(argument, np.ndarray) else argument)
            for number, argument in enumerate(self._arguments(args, kwargs), start=len(self._constants))
        ]
        return tuple(self._convention.nest_arguments(buffers, (args, kwargs)))

    def _result_tree(self, call: Call) -> tuple[str, list[str]]:
        """The results' tree as a version has it, and each result's name there."""
        if self._convention.changes_arguments:
            raise InvalidArgumentError(
                "a background run cannot change the Refs or modules among its arguments; return their new state"
            )
        coming: list[Any] = [_ComingResult(*it) for it in enumerate(self._native.results())]
        text, tensors = _version_trees.encode(self._convention.nest_results(list(map(Buffer, coming)), call))
        return text, sorted(tensors, key=lambda name: tensors[name].number)

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Argument]:
        values = self._convention.flatten(args, kwargs)
        return [value._native if isinstance(value, Buffer) else _arrays.readable(value) for value in values]


def _contents(source: str | bytes | bytearray | os.PathLike[str]) -> bytes:
    """The bytes, or those of the file. Empty if that is no plain file, or is larger than any module."""
    if isinstance(source, (bytes, bytearray)):
        return bytes(source)
    path = pathlib.Path(source)
    return path.read_bytes() if path.is_file() and path.stat().st_size <= _MODULE_BYTES_MAX else b""


@functools.cache
def _export_spans() -> None:
    # Unlike `atexit`, this does not run in a forked child, which has none of the exporter's threads.
    util.Finalize(None, _native.SpanExporter().close, exitpriority=-1)


class Client(_names.Names):
    """Runs programs on the cluster at `server`, or else on one inside this process.

    `timeout` limits each call, in seconds. A run is placed again `retries` times after a worker's failure.
    Buffers are kept on `copies` workers. Only workers with the labels in `selector` are used, and with
    `wait_for_pool` a run waits until there are enough. Of one owner's runs, those with a higher
    `priority` start first. A run fails once nothing has computed or moved for `stall_timeout` seconds, by
    default 600. Any number of threads may share a client.
    """

    def __init__(
        self,
        server: str | None = None,
        *,
        timeout: float | None = None,
        retries: int = 3,
        copies: int = 1,
        selector: Mapping[str, str] | None = None,
        wait_for_pool: bool = False,
        priority: int = 0,
        stall_timeout: float | None = None,
        credentials: Credentials | None = None,
    ) -> None:
        _export_spans()
        self._may_retry = retries > 0
        labels = list((selector or {}).items())
        self._native = _native.Client(
            server, timeout, retries, copies, labels, wait_for_pool, priority, stall_timeout, credentials
        )
        self._names = _native.Names(self._native)

    def start(
        self,
        program: Program,
        /,
        *args: Any,
        output: str,
        kwargs: Mapping[str, Any] | None = None,
        labels: Mapping[str, object] | None = None,
        if_latest: int | None = None,
        keep: int | None = None,
        copies: int | None = None,
    ) -> _names.Run:
        """Starts `program(*args, **kwargs)` in the background. Its results become the next version of the name `output`.

        With a store, the run outlives the coordinator. The other options are those of `publish`.
        """
        call = args, dict(kwargs or {})
        arguments, (text, result_names) = program._arguments(*call), program._result_tree(call)
        chosen = _names.settings(output, text, labels, if_latest, keep, copies)

        def start(arguments: list[Argument]) -> str:
            return self._names.start(program._native, arguments, chosen, result_names)

        return self.run(program._constants.call(start, arguments))

    def compile(self, function: Any, /, *args: Any, **kwargs: Any) -> Program:
        """Takes a JAX function, jitted or not, and example arguments. Calls leave out the static ones."""
        if not callable(function):
            raise InvalidArgumentError("compile takes a JAX function; load takes a graph or an HLO module")
        from . import _jax

        stateful = None
        if type(function).__module__.startswith("flax.nnx"):
            from ._nnx import StatefulFunction

            stateful = StatefulFunction(function, args, kwargs)
            function, args, kwargs = stateful.pure, stateful.examples, {}
        graph, binding, callbacks = _jax.export(function, args, kwargs)
        program = self._native.compile(graph, callbacks)
        binding.check_parameters([description for _, description in program.parameters()])
        constants = Constants(program, binding.constants, self._may_retry)
        return Program(program, stateful.convention(binding) if stateful else binding, constants)

    def load(
        self,
        source: str | bytes | bytearray | os.PathLike[str],
        *,
        replicas: int | None = None,
        partitions: int | None = None,
    ) -> Program:
        """Takes a path, text or bytes: a graph's file, an HLO module, StableHLO, or a file of `jax.export`."""
        if isinstance(source, str) and "{" in source and not os.path.exists(source):
            text, source = source, source.encode(errors="replace")
            read = functools.partial(_native.Graph.from_hlo_text, text)
        elif isinstance(source, (bytes, bytearray)):
            read = functools.partial(_native.Graph.from_hlo_proto, bytes(source), {})
        else:
            read = functools.partial(_native.Graph.load, source)
        try:
            graph = read()
        except InvalidArgumentError:
            data = _stablehlo.as_utf8(_contents(source))
            if _stablehlo.is_stablehlo(data):
                graph = _native.Graph.from_hlo_proto(_stablehlo.to_hlo(data), {})
            elif not _stablehlo.is_exported(data):
                raise
            elif (replicas, partitions) != (None, None):
                raise InvalidArgumentError("a file of jax.export has its own number of devices") from None
            else:
                function, args, kwargs = _stablehlo.exported_call(data)
                return self.compile(function, *args, **kwargs)
        program = self._native.compile(graph.with_counts(replicas, partitions), [])
        convention = Flat([name for name, _ in program.parameters()])
        return Program(program, convention, Constants(program, [], self._may_retry))
