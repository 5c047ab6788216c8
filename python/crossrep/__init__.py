"""Collectives between Python processes, and JAX programs on a pool of workers."""

import pkgutil

from ._buffer import Buffer
from ._client import Client, Program
from ._credentials import Credentials
from ._elastic.arrays import Elastic
from ._elastic.sampler import Sampler
from ._errors import (
    AccessError,
    Error,
    ExpelledError,
    InvalidArgumentError,
    MismatchError,
    PeerLostError,
    StateLostError,
    TimeoutError,
)
from ._group import Changes, Epoch, Group, Pending, join
from ._names import Run, Version

__all__ = [
    "AccessError",
    "Buffer",
    "Changes",
    "Client",
    "Credentials",
    "Elastic",
    "Epoch",
    "Error",
    "ExpelledError",
    "Group",
    "InvalidArgumentError",
    "MismatchError",
    "PeerLostError",
    "Pending",
    "Program",
    "Run",
    "Sampler",
    "StateLostError",
    "TimeoutError",
    "Version",
    "join",
]

# Code generated from the gRPC API is `crossrep.v1`, and lies elsewhere on the path.
__path__ = pkgutil.extend_path(__path__, __name__)
