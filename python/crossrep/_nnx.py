"""Compiles a function from Flax's `nnx.jit`, which changes the modules among its arguments."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx

from ._convention import Call, Convention
from ._errors import InvalidArgumentError


def _is_object(value: Any) -> bool:
    return isinstance(value, (nnx.Pytree, nnx.Variable))


class _Arguments:
    """The arguments of one call, taken apart into Flax's objects and the arrays beside them."""

    def __init__(self, call: Call) -> None:
        leaves, tree = jax.tree.flatten(call, is_leaf=_is_object)
        self.objects = [leaf for leaf in leaves if _is_object(leaf)]
        self.arrays = [leaf for leaf in leaves if not _is_object(leaf)]
        # The objects are split together, so that what they share stays shared.
        graph, self.state = nnx.split(self.objects)
        self.structure = (tree, [_is_object(leaf) for leaf in leaves], graph)

    def rebuilt(self, state: Any, arrays: Sequence[Any]) -> tuple[Any, Any]:
        """A call of the same structure with other values, and the objects in it."""
        tree, are_objects, graph = self.structure
        objects = nnx.merge(graph, state, copy=True)
        sources = {True: iter(objects), False: iter(arrays)}
        return jax.tree.unflatten(tree, [next(sources[is_object]) for is_object in are_objects]), objects


class StatefulFunction:
    """`pure` takes the objects' state and the other arrays. It returns the function's result and the new state."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        numbers = getattr(function, "static_argnums", None)
        numbers = [numbers] if isinstance(numbers, int) else numbers or []
        self._function = function
        self._static = {place: args[place] for place in sorted(number % len(args) for number in numbers)}
        dynamic = tuple(argument for place, argument in enumerate(args) if place not in self._static)
        self._example = _Arguments((dynamic, kwargs))
        self.examples = (self._example.state, self._example.arrays)

    def pure(self, state: Any, arrays: Sequence[Any]) -> tuple[Any, Any]:
        (dynamic, kwargs), objects = self._example.rebuilt(state, arrays)
        args = list(dynamic)
        for place, argument in self._static.items():
            args.insert(place, argument)
        return self._function(*args, **kwargs), nnx.state(objects)

    def convention(self, of_pure: Convention) -> Convention:
        return _StatefulConvention(self._example.structure, of_pure)


class _StatefulConvention:
    changes_arguments = True

    def __init__(self, structure: Any, of_pure: Convention) -> None:
        self._structure, self._of_pure = structure, of_pure

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        arguments = _Arguments((args, kwargs))
        if arguments.structure != self._structure:
            raise InvalidArgumentError(
                "the program was compiled for arguments with another structure or other settings, such as "
                "those that train() and eval() change; calls leave out static arguments"
            )
        return self._of_pure.flatten((arguments.state, arguments.arrays), {})

    def nest_arguments(self, values: Sequence[Any], call: Call) -> Any:
        arguments = _Arguments(call)
        uploaded = self._of_pure.nest_arguments(values, ((arguments.state, arguments.arrays), {}))
        (args, kwargs), _ = arguments.rebuilt(*uploaded)
        return (*args, *kwargs.values())

    def nest_results(self, values: Sequence[Any], call: Call) -> Any:
        arguments = _Arguments(call)
        result, state = self._of_pure.nest_results(values, ((arguments.state, arguments.arrays), {}))
        nnx.update(arguments.objects, state)
        return result
