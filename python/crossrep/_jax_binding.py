"""Which value each parameter of a JAX function's module takes, and which result is which.

The module's parameters are the arrays that the function closes over, if JAX has hoisted them, and then the
leaves of its arguments, less those that it does not use, and then the Refs that it closes over. Its results end
with the new value of each Ref. JAX says so only through private attributes, so all
that they say is checked, against each other and against the module.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from . import _arrays
from ._arrays import Array
from ._buffer import Buffer
from ._convention import Call
from ._errors import InvalidArgumentError


class _ArrayType(NamedTuple):
    dtype: Any
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def mismatch(fact: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"crossrep cannot tell how JAX {jax.__version__} passes this function's arguments and results: {fact}"
    )


def _is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _type_of(value: Any) -> _ArrayType:
    if not hasattr(value, "shape"):
        raise InvalidArgumentError(f"a program takes and returns only arrays, not {value}")
    return _ArrayType(value.dtype, tuple(value.shape))


def _type_in_module(value: _ArrayType) -> _ArrayType:
    """A module holds a key as its integers, and the gradient of an integer as booleans."""
    if _is_key(value):
        return _type_of(jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(value.shape, value.dtype)))
    return _ArrayType(np.dtype(bool), value.shape) if value.dtype == jax.dtypes.float0 else value


def _check_same(what: str, found: Sequence[_ArrayType], expected: Sequence[_ArrayType]) -> None:
    if len(found) != len(expected):
        raise mismatch(f"the number of {what}s is {len(found)}, not {len(expected)}")
    for number, (one, other) in enumerate(zip(found, expected)):
        if one != other:
            raise mismatch(f"{what} {number} is {one}, not {other}")


def _check_key(given: Any, dtype: Any) -> None:
    """Two kinds of key may have the same integers, and give different random numbers."""
    if given is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) and given != dtype:
        raise InvalidArgumentError(f"the program takes a {dtype}, but got a {given}")


def _checked_buffer(buffer: Buffer, dtype: Any) -> Buffer:
    _check_key(buffer._key_type, dtype)
    return buffer


def _as_typed(value: Any, like: Any) -> Any:
    """Gives the integers of random keys their type back."""
    if not _is_key(like):
        return value
    if not isinstance(value, Buffer):
        return jax.random.wrap_key_data(value, dtype=like.dtype)
    value._key_type = like.dtype
    return value


def _as_module_takes(leaf: Any, dtype: Any) -> Array:
    """Converts an argument to the array that the module's parameter takes."""
    if isinstance(leaf, jax.Ref):
        leaf = leaf[...]
    if _is_key(leaf):
        _check_key(leaf.dtype, dtype)
        return np.asarray(jax.random.key_data(leaf))
    array = np.asarray(leaf)
    # Unless it is told otherwise, JAX narrows 64-bit types.
    is_narrowed = array.dtype != dtype and jax.dtypes.canonicalize_dtype(array.dtype) == dtype
    return np.asarray(leaf, dtype) if is_narrowed else array


def _paths(args_and_kwargs: Any) -> list[str]:
    paths = [path for path, _ in jax.tree.flatten_with_path(args_and_kwargs)[0]]
    return [("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(path[1:]) for path in paths]


class Binding:
    """Takes arguments and gives results in the function's own nesting."""

    def __init__(self, lowered: Any) -> None:
        try:
            facts, constants = lowered._lowering.compile_args, lowered._lowering.const_args
            # These three count the constants first, and the first two also count the unused arguments.
            all_inputs, kept_inputs = facts["all_args_info"].in_avals, sorted(facts["kept_var_idx"])
            parameters, results = facts["global_in_avals"], facts["global_out_avals"]
            mutation = facts["mut"]
            self._closed_refs = list(mutation.in_mut) if mutation else []
            # For each result, the number of the parameter whose Ref it is the new value of.
            self._updates = list(mutation.out_mut) if mutation else [None] * len(results)
            self.host_callbacks = facts["host_callbacks"]
            self.device_count: int = facts["num_devices"]
            names = facts["all_args_info"].debug_info.arg_names or ()
        except (AttributeError, KeyError) as cause:
            raise mismatch(f"its private interface has changed ({cause!r})") from cause
        self.changes_arguments = any(it is not None for it in self._updates)
        # An effect's token takes no place among a program's parameters and results, nor among these.
        self.parameters = [_type_of(parameter) for parameter in parameters]
        self.results = [_type_of(result) for result in results]
        self.argument_tree: Any
        self._arguments, self.argument_tree = jax.tree.flatten(lowered.args_info)
        # Such as `params['w']`. Where JAX does not know the arguments' names, `args[0]['w']`.
        self._names = list(names[len(names) - len(self._arguments) :])
        if len(names) < len(self._arguments) or not all(self._names):
            self._names = _paths(lowered.args_info)
        self._result_tree = lowered.out_tree
        self.results_in_module = [_type_in_module(result) for result in self.results]

        count = len(constants)
        inputs = [_type_of(value) for value in all_inputs]
        _check_same("argument", inputs[count:], [_type_of(argument) for argument in self._arguments])
        if kept_inputs[:count] != list(range(count)) or any(place >= len(inputs) for place in kept_inputs):
            raise mismatch(f"it keeps {kept_inputs} of {len(inputs)} inputs, of which {count} are constants")
        refs = [_type_of(ref) for ref in self._closed_refs]
        _check_same("input", self.parameters, [*(inputs[place] for place in kept_inputs), *refs])
        # The places of the leaves that the module takes, among all leaves of the arguments.
        self.kept = [place - count for place in kept_inputs[count:]]

        self.parameters_in_module = [_type_in_module(parameter) for parameter in self.parameters]

        self.constants = []
        for constant, parameter in zip(constants, self.parameters):
            array = _as_module_takes(constant, parameter.dtype)
            # Later changes to a NumPy array must not reach the program. A JAX array cannot change.
            self.constants.append(
                _arrays.readable(array if isinstance(constant, jax.Array) else array.copy())
            )
        expected = self.parameters_in_module[:count]
        _check_same("constant", [_type_of(constant) for constant in self.constants], expected)

    def check_parameters(self, descriptions: Sequence[tuple[str, Sequence[int]]]) -> None:
        """Takes the element type and the dimensions of each of the program's parameters."""
        found = [_ArrayType(_arrays.dtype_of(name), tuple(shape)) for name, shape in descriptions]
        _check_same("parameter", found, self.parameters_in_module)

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        leaves, tree = jax.tree.flatten((args, kwargs))
        if self.argument_tree != tree:
            raise InvalidArgumentError(self._other_nesting(tree, _paths((args, kwargs))))
        values = []
        for place, expected in zip(self.kept, self.parameters_in_module[len(self.constants) :]):
            leaf, dtype = leaves[place], self._arguments[place].dtype
            try:
                value = (
                    _checked_buffer(leaf, dtype)
                    if isinstance(leaf, Buffer)
                    else _as_module_takes(leaf, dtype)
                )
                # Either byte order will do.
                if (
                    value.shape != expected.shape
                    or value.dtype.type != expected.dtype.type
                    and value.dtype != expected.dtype
                ):
                    raise InvalidArgumentError(f"the program takes {expected}, but got {_type_of(value)}")
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"argument {self._names[place]}: {error}") from None
            values.append(value)
        return [*values, *(_as_module_takes(ref, ref.dtype) for ref in self._closed_refs)]

    def _other_nesting(self, tree: Any, paths: list[str]) -> str:
        """Says how a call's arguments differ from the function's, starting with the first leaf that does."""
        expected = _paths(jax.tree.unflatten(self.argument_tree, self._arguments))
        given, known = set(paths), set(expected)
        faults = [f"{name} is missing: " for name, path in zip(self._names, expected) if path not in given]
        faults += [f"{path} is unexpected: " for path in paths if path not in known]
        return f"{''.join(faults[:1])}the program takes {self.argument_tree}, without static arguments, but got {tree}"

    def nest_arguments(self, values: Sequence[Any], call: Call) -> Any:
        """Nests uploaded arguments. For one that the program does not use, its type stands in. A Ref stays as it is."""
        leaves, given = dict(enumerate(self._arguments)), jax.tree.leaves(call)
        for place, value in zip(self.kept, values):
            leaves[place] = (
                given[place] if isinstance(given[place], jax.Ref) else _as_typed(value, leaves[place])
            )
        args, kwargs = jax.tree.unflatten(self.argument_tree, leaves.values())
        return (*args, *kwargs.values())

    def nest_results(self, values: Sequence[Any], call: Call) -> Any:
        """Also gives each Ref its new value."""
        _check_same("result", [_type_of(value) for value in values], self.results_in_module)
        returned = []
        for value, result, parameter in zip(values, self.results, self._updates):
            if parameter is None:
                returned.append(_as_typed(value, result))
            else:
                given = jax.tree.leaves(call)
                inputs = [*self.constants, *(given[place] for place in self.kept), *self._closed_refs]
                inputs[parameter][...] = _as_typed(np.asarray(value), result)
        return jax.tree.unflatten(self._result_tree, returned)
