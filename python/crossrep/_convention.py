"""How a program is called."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from ._errors import InvalidArgumentError

# The arguments of one call, by position and by name.
Call: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]


class Convention(Protocol):
    """How the arguments and results that a user writes map to a program's flat lists of parameters and results."""

    # Whether `nest_results` gives some results to the arguments, as their new values.
    changes_arguments: bool

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        """A value for each parameter that is not a constant."""

    def nest_arguments(self, values: Sequence[Any], call: Call) -> Any: ...

    def nest_results(self, values: Sequence[Any], call: Call) -> Any: ...


class Flat:
    """Arguments by position or by their parameters' names, and a list of results."""

    changes_arguments = False

    def __init__(self, names: list[str]) -> None:
        self.names = names

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        named = self.names[len(args) :]
        if len(args) > len(self.names) or kwargs.keys() != set(named):
            given = f"{len(args)} by position and {list(kwargs)} by name"
            raise InvalidArgumentError(f"the program takes {self.names}, but got {given}")
        return [*args, *(kwargs[name] for name in named)]

    def nest_arguments(self, values: Sequence[Any], call: Call) -> Any:
        return tuple(values)

    def nest_results(self, values: Sequence[Any], call: Call) -> Any:
        return list(values)
