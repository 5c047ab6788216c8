"""The exceptions."""

import builtins


class Error(RuntimeError):
    """Any failure of crossrep. `ranks` lists the ranks at fault, as ranks of the whole group."""

    __module__ = "crossrep"
    ranks: list[int]

    def __init__(self, message: str, ranks: list[int] | None = None) -> None:
        super().__init__(message)
        self.ranks = ranks or []


class InvalidArgumentError(Error, ValueError):
    """The arguments are wrong. It breaks no group, if all ranks were refused."""

    __module__ = "crossrep"


class MismatchError(Error):
    """Ranks made calls that do not match."""

    __module__ = "crossrep"


class PeerLostError(Error):
    """A rank died, left, gave up or cannot be reached."""

    __module__ = "crossrep"


class ExpelledError(Error):
    """The group has re-formed without this rank, which can join again as a newcomer."""

    __module__ = "crossrep"


class StateLostError(Error):
    """No member of an elastic job has its state any more, and there is no checkpoint."""

    __module__ = "crossrep"


class AccessError(Error):
    """A token or a certificate is missing, is not trusted, or does not allow the call."""

    __module__ = "crossrep"


class TimeoutError(Error, builtins.TimeoutError):
    """A deadline passed."""

    __module__ = "crossrep"


_CLASSES = {
    "Expelled": ExpelledError,
    "InvalidArgument": InvalidArgumentError,
    "Mismatch": MismatchError,
    "PeerLost": PeerLostError,
    "PermissionDenied": AccessError,
    "Timeout": TimeoutError,
    "Unauthenticated": AccessError,
}


def of_kind(kind: str, message: str, ranks: list[int]) -> Error:
    return _CLASSES.get(kind, Error)(message, ranks)
