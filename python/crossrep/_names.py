"""Names, their versions, and the background runs that publish to them."""

import datetime
import operator
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from . import _native, _version_trees
from ._buffer import Buffer
from ._errors import InvalidArgumentError

if TYPE_CHECKING:
    from ._native import _Blocks, _Facts, _Settings


class Version(int):
    """A version's number, with the facts about it. Unless it `is_durable`, it is only in the workers' memory."""

    name: str
    labels: dict[str, str]
    created: datetime.datetime
    is_durable: bool
    nbytes: int


def _version(facts: "_Facts") -> Version:
    version = Version(facts[0])
    _, version.name, version.labels, created, version.is_durable, version.nbytes, _ = facts
    version.created = datetime.datetime.fromtimestamp(created, datetime.timezone.utc)
    return version


def _number(what: str, value: int | None, least: int, bits: int = 64) -> int | None:
    if value is not None and not least <= operator.index(value) < 1 << bits:
        raise InvalidArgumentError(f"{what} is {value}, but must be at least {least} and fit in {bits} bits")
    return value


def settings(
    name: str,
    tree: str,
    labels: Mapping[str, object] | None,
    if_latest: int | None,
    keep: int | None,
    copies: int | None,
) -> "_Settings":
    texts = [(str(key), str(value)) for key, value in (labels or {}).items()]
    counts = _number("keep", keep, 1, 32) or 0, _number("copies", copies, 1, 32) or 0
    return name, texts, tree, _number("if_latest", if_latest, 0), *counts


def _fetched(facts: "_Facts", blocks: "_Blocks", like: Any) -> tuple[Version, Any]:
    tensors = {name: (dtype, shape, data) for name, dtype, shape, data in blocks}
    return _version(facts), _version_trees.decode(facts[-1], tensors, like)


class Run:
    """A run that outlives its client. `Client.run(id)` finds it again, in any process of the same owner."""

    def __init__(self, names: _native.Names, id: str) -> None:
        self._names, self.id = names, id

    def wait(self, timeout: float | None = None) -> Version:
        """Returns the version that it has published, or raises its failure. After a timeout the run goes on."""
        return _version(self._names.wait(self.id, timeout))

    def cancel(self) -> None:
        self._names.cancel(self.id)

    def __repr__(self) -> str:
        return f"<crossrep.Run {self.id}>"


class _Subscription(Iterator[tuple[Version, Any]]):
    """Unlike a generator, it can be asked again after a timeout or another error."""

    def __init__(self, native: _native.Subscription, like: Any) -> None:
        self._native, self._like = native, like

    def __next__(self) -> tuple[Version, Any]:
        return _fetched(*self._native.next(), self._like)


class Names:
    """The methods of `Client` that are about names. Where a version is asked for, `None` is the latest."""

    _names: _native.Names

    def publish(
        self,
        name: str,
        tree: Any,
        *,
        labels: Mapping[str, object] | None = None,
        if_latest: int | None = None,
        keep: int | None = None,
        copies: int | None = None,
    ) -> Version:
        """Makes the name's next version from nested arrays or `Buffer`s. With a store, it returns once that is durable.

        It fails unless `if_latest` is the latest version, or is 0 and there is none. The name keeps its last `keep`
        versions, each on `copies` workers. Those two stay as they were, and are 3 and 2 at first.
        """
        text, tensors = _version_trees.encode(tree)
        chosen = settings(name, text, labels, if_latest, keep, copies)
        return _version(self._names.publish(chosen, list(tensors.items())))

    def publish_checkpoint(
        self,
        name: str,
        path: str,
        *,
        labels: Mapping[str, object] | None = None,
        if_latest: int | None = None,
        keep: int | None = None,
        copies: int | None = None,
    ) -> Version:
        """Like `publish`, from a safetensors file, an index of several, or their folder, in the owner's part of the store."""
        chosen = settings(name, "", labels, if_latest, keep, copies)
        return _version(self._names.publish_checkpoint(chosen, str(path)))

    def fetch(
        self, name: str, version: int | None = None, *, resident: bool = False, like: Any = None
    ) -> Any:
        """Returns a version's tree. If it is `resident`, the tree has `Buffer`s, and no array comes to this process.

        `like` is a tree of the same form, whose classes and kinds of array the result then has.
        """
        version = _number("version", version, 1)
        if not resident:
            return _fetched(*self._names.fetch(name, version), like)[1]
        facts, buffers = self._names.fetch_resident(name, version)
        return _version_trees.decode(facts[-1], {key: Buffer(it) for key, it in buffers}, like)

    def refer(self, name: str, version: int | None = None, *, like: Any = None) -> Any:
        """Returns a version's tree for runs to take as arguments. It loads nothing, and its leaves cannot be read."""
        facts, tensors = self._names.refer(name, _number("version", version, 1))
        return _version_trees.decode(facts[-1], {key: Buffer(it) for key, it in tensors}, like)

    def subscribe(self, name: str, *, like: Any = None) -> Iterator[tuple[Version, Any]]:
        """Gives the latest version and its tree, as soon as there is one, and then each newer one that it keeps up with."""
        return _Subscription(self._names.subscribe(name), like)

    def names(self) -> dict[str, Version]:
        """Each name with its latest version."""
        return {version.name: version for version in map(_version, self._names.list(None))}

    def versions(self, name: str) -> list[Version]:
        """The versions that a name keeps, oldest first."""
        return list(map(_version, self._names.list(name)))

    def delete(self, name: str, version: int | None = None) -> None:
        """Deletes one version, or else the name with all its versions."""
        self._names.delete(name, _number("version", version, 1))

    def run(self, id: str) -> Run:
        """The background run with this `id`."""
        return Run(self._names, id)
