"""A process as one rank of a group."""

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, Generic, Literal, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from . import _arrays, _background, _kinds, _lifetime, _native, _trees
from ._arrays import Array
from ._credentials import Credentials
from ._errors import Error, InvalidArgumentError, TimeoutError

T = TypeVar("T")
Op: TypeAlias = Literal[
    "sum", "mean", "product", "min", "max", "and", "or", "xor", "sum_any_order", "mean_any_order", "product_any_order"
]  # fmt: skip
Wire: TypeAlias = Literal["bf16", "int8"]
# A collective's name and its arguments, such as `("reduce", "sum", 0)`. An op with a wire format is the pair of them.
Action: TypeAlias = tuple[Any, ...]


def join(
    name: str | None = None,
    world_size: int | None = None,
    rank: int | None = None,
    *,
    server: str | None = None,
    timeout: float | None = None,
    transport: Literal["auto", "shm", "tcp"] | None = None,
    bind: str | None = None,
    advertise: str | None = None,
    data_ports: tuple[int, int] | None = None,
    credentials: Credentials | None = None,
    newcomer: bool = False,
    min_size: int | None = None,
    max_size: int | None = None,
) -> "Group":
    """Blocks until every rank of the group has joined.

    Without a name, the group is the one that the environment describes: the job of `crossrep launch`, torchrun, mpirun
    or srun. A process that is started alone is a world of one.
    `timeout` is in seconds, for the group to form and for each call to wait with nothing moving.
    The rank listens on one of the `data_ports`, given as the first and the last.
    A `newcomer` waits for the next `reform` of a group that is running, and needs no `world_size` or `rank`.

    With `min_size` the group is elastic, and every member joins in the same way. It enters the group at its next `reform`
    if that runs, and otherwise founds it once so many wait. Past `max_size`, members wait as spares.
    """
    if min_size is not None:
        if name is None or (world_size, rank, newcomer) != (None, None, False):
            raise InvalidArgumentError("min_size needs the group's name, and no world_size, rank or newcomer")
        if not all(0 <= size < 1 << 32 for size in (min_size, max_size or 0)):
            raise InvalidArgumentError(
                f"min_size is {min_size} and max_size is {max_size}, which no group can have"
            )
    elif max_size is not None:
        raise InvalidArgumentError("max_size needs min_size")
    sizes = None if min_size is None else (min_size, max_size)
    if (newcomer or sizes) and name is not None:
        world_size, rank = 1, None
    group = None if name is None or world_size is None else (name, world_size)
    if group is None and (name, world_size) != (None, None):
        raise InvalidArgumentError("give both the group's name and its world_size, or neither")
    if min(rank or 0, world_size or 0) < 0:
        raise InvalidArgumentError("neither the rank nor the world_size may be negative")
    if data_ports is not None and not all(0 < port < 1 << 16 for port in data_ports):
        raise InvalidArgumentError(f"data_ports is {data_ports}, but ports go from 1 to 65535")
    builder = _native.Builder(
        group, rank, timeout, server, transport, bind, advertise, data_ports, credentials, sizes
    )
    return Group(builder.join(newcomer))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Epoch:
    """One membership of a group. `Group.reform` starts the next."""

    number: int
    stayed: list[int]
    """The survivors' ranks in the last epoch. They are now the first ranks, and all after them are newcomers."""
    left: list[int]
    since: list[int]
    """For each rank, the number of the first epoch that it was in. That is 0 for the founders of the group."""
    vote: bool | None
    """If this rank's last `agree` failed, the outcome of that vote."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Changes:
    """Who wants to enter a group or to leave it. It is true if anyone does, and then all that stay should `reform`."""

    newcomers: int
    leaving: list[int]

    def __bool__(self) -> bool:
        return bool(self.newcomers or self.leaving)


class Pending(Generic[T]):
    """Work in the background. Dropping it does not stop the work."""

    def __init__(self, task: _native.Task | None, result: Callable[[], T]) -> None:
        assert task is not None
        self._task, self._result = task, result

    def is_finished(self) -> bool:
        return self._task.is_finished()

    def wait(self, timeout: float | None = None) -> T:
        """Returns the result, or raises the work's exception. After a timeout the work goes on."""
        if not self._task.wait(timeout):
            raise TimeoutError(f"the work has not finished after {timeout} s")
        return self._result()


def _describe(array: Array) -> str:
    return f"{array.dtype.type.__name__}{list(array.shape)}"


class Group:
    """One rank of a group, from `join`. All ranks make the same collective calls in the same order.

    A value is a NumPy array, a PyTorch tensor, bytes, a number, anything with DLPack, or lists, tuples and dicts of
    those, which travel as one call. The result has the same nesting, with tensors for tensors, bytes for bytes, and
    otherwise NumPy arrays. Or else it is written to `out`, which may be the value.
    Calls cut and join arrays along their first axis. A block is one of `world_size` equal parts.
    """

    def __init__(self, native: _native.Rank) -> None:
        self._native, self._close = native, _lifetime.end_with(self, native)
        self._rank, self._size = native.rank, native.size
        # The groups of all epochs share this list. Its one item is the latest group, which `__exit__` closes.
        self._latest = [weakref.ref(self)]
        # The sub-groups at any depth, and then the same set of each group that this one is a sub-group of.
        self._families: list[weakref.WeakSet[Group]] = [weakref.WeakSet()]

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def world_size(self) -> int:
        return self._size

    def all_reduce(self, value: Any, op: Op = "sum", *, out: Any = None, wire: Wire | None = None) -> Any:
        """The left fold of all ranks' values, in rank order.

        With a `wire` format, the floats of a sum or a mean travel in fewer bytes. That rounds each rank's values, and
        then the result.
        """
        action = ("all_reduce", op if wire is None else (op, wire))
        result = self._native.exchange_plain(action, value, out)
        return self._exchange(action, value, out) if result is None else result

    def reduce(
        self, value: Any, op: Op = "sum", root: int = 0, *, out: Any = None, wire: Wire | None = None
    ) -> Any:
        """What `all_reduce` gives, but only on the root. Other ranks get `None`."""
        action = ("reduce", op if wire is None else (op, wire), root)
        return self._exchange(action, value, out, writes=root == self._rank)

    def reduce_scatter(self, value: Any, op: Op = "sum", *, out: Any = None, wire: Wire | None = None) -> Any:
        """This rank's block of what `all_reduce` gives."""
        return self._exchange(("reduce_scatter", op if wire is None else (op, wire)), value, out)

    def broadcast(self, value: Any, root: int = 0, *, out: Any = None) -> Any:
        """The root's value. On other ranks, `value` only gives the shapes and types."""
        return self._exchange(("broadcast", root), value, out, reads=root == self._rank)

    def all_gather(self, value: Any, *, out: Any = None) -> Any:
        """All ranks' values, joined. Scalars make a vector."""
        return self._exchange(("all_gather",), value, out)

    def gather(self, value: Any, root: int = 0, *, out: Any = None) -> Any:
        """What `all_gather` gives, but only on the root. Other ranks get `None`."""
        return self._exchange(("gather", root), value, out, writes=root == self._rank)

    def scatter(self, value: Any, root: int = 0, *, out: Any = None) -> Any:
        """This rank's block of the root's value. On other ranks, `value` only gives the shapes and types."""
        return self._exchange(("scatter", root), value, out, reads=root == self._rank)

    def all_to_all(self, value: Any, *, out: Any = None) -> Any:
        """This rank's block of each rank's value, joined."""
        return self._exchange(("all_to_all",), value, out)

    def permute(self, value: Any, pairs: Sequence[tuple[int, int]], *, out: Any = None) -> Any:
        """The value of this rank's source among the `(source, target)` pairs, or else zeros."""
        return self._exchange(("permute", [tuple(pair) for pair in pairs]), value, out)

    def all_gather_ragged(self, array: Any) -> tuple[Any, list[int]]:
        """All ranks' arrays, whose first axes may differ, joined; and the rows of each."""
        return self._gather_ragged(array, None)

    def gather_ragged(self, array: Any, root: int = 0) -> tuple[Any, list[int]]:
        """What `all_gather_ragged` gives, on the root. Other ranks get only the counts."""
        joined, counts = self._gather_ragged(array, root)
        return joined if root == self._rank else None, counts

    def all_to_all_ragged(
        self, array: Any, send_counts: Sequence[int], receive_counts: Sequence[int], *, out: Any = None
    ) -> Any:
        """Sends the next `send_counts[j]` rows to each rank `j`, and joins `receive_counts[j]` rows from each."""
        rows = self._rows(array)
        row = rows.shape[1:]
        sent, received = ([count * math.prod(row) for count in it] for it in (send_counts, receive_counts))
        result = self._exchange(("all_to_all_ragged", sent, received), rows, out)
        return _kinds.like(array, result) if out is None else out

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self._native.barrier(False)

    def send(self, array: Any, to: int, tag: int = 0) -> None:
        """Messages with one tag arrive in order. One of over 16 KiB may wait for its receiver."""
        self._native.send(_arrays.readable(array), *self._route(to, tag))

    def receive(self, out: Any, source: int | None = None, tag: int = 0) -> int:
        """Fills `out` with the next message that has this tag, from one rank or from any. Returns its sender."""
        target, (_, tag) = _arrays.writable(out), self._route(source or 0, tag)
        dense = _arrays.staged(target)
        sender = self._native.receive(dense, source, tag)
        _kinds.deliver(out, target, dense)
        return sender

    def start_send(self, array: Any, to: int, tag: int = 0) -> Pending[None]:
        """A `send` in the background. Leave the array as it is until that has finished."""
        return Pending(self._native.start_send(_arrays.readable(array), *self._route(to, tag)), lambda: None)

    def start_receive(self, out: T, source: int, tag: int = 0) -> Pending[T]:
        """A `receive` in the background. `out` is filled once `wait` has returned it."""
        target = _arrays.writable(out)
        dense = _arrays.staged(target)

        def result() -> T:
            _kinds.deliver(out, target, dense)
            return out

        return Pending(self._native.start_receive(dense, *self._route(source, tag)), result)

    def spawn(self, calls: Callable[["Group"], T]) -> Pending[T]:
        """Runs `calls(group)` on another thread, after what was spawned before it and before any later collective."""
        return Pending(*_background.spawn(self._native, lambda: calls(self)))

    def split(self, color: int, key: int = 0) -> "Group":
        """The sub-group of the ranks that give this color, ordered by key and then by rank."""
        if not (0 <= color < 1 << 64 and abs(key) < 1 << 63):
            self._native.refuse(
                "the color and the key must fit in 64 bits, and the color may not be negative"
            )
        return self._adopt(self._native.split(color, key))

    def sub_group(self, groups: Sequence[Sequence[int]]) -> "Group":
        """The one of these sub-groups that lists this rank. All ranks give the same list, with each rank once."""
        if not all(0 <= rank < self._size for ranks in groups for rank in ranks):
            self._native.refuse(f"a sub-group lists a rank that is not one of the {self._size}")
        return self._adopt(self._native.sub_group(groups))

    def _adopt(self, native: _native.Rank) -> "Group":
        sub_group = Group(native)
        sub_group._families += self._families
        for family in self._families:
            family.add(sub_group)
        return sub_group

    def _end_epoch(self) -> None:
        try:
            self._close()
        finally:
            self._close_sub_groups()

    def _close_sub_groups(self) -> None:
        """For an epoch that is over. One that the script still holds would keep the rank in it."""
        for sub_group in list(self._families[0]):
            sub_group._native.withdraw_receives()
            if sub_group._native.is_busy():
                sub_group._native.end_calls()
            with contextlib.suppress(Error):
                sub_group._close()

    @property
    def epoch(self) -> Epoch:
        number, stayed, left, since, vote = self._native.epoch()
        return Epoch(number=number, stayed=stayed, left=left, since=since, vote=vote)

    def reform(self, min_size: int | None = None, *, accept_minority: bool = False) -> "Group":
        """Closes this group, broken or not, and returns one of its survivors and any newcomers.

        It waits until they are `min_size`, which by default is that of `join`.
        It needs a majority of the members that have not exited, unless all who are there `accept_minority`.
        """
        try:
            successor = Group(self._native.reform(min_size and max(min_size, 0), accept_minority))
            self._latest[:], successor._latest = successor._latest, self._latest
            return successor
        finally:
            with contextlib.suppress(Error):
                self._end_epoch()

    def agree(self, vote: bool = True) -> bool:
        """Whether all ranks vote yes. If it raises, `reform`: the new group's `epoch.vote` has the outcome."""
        return self._native.agree(bool(vote))

    def newcomers(self) -> int:
        """How many wait for a `reform`. All ranks call it, and get the same number."""
        return self._native.newcomers()

    def changes(self) -> Changes:
        """Who waits to join, and who leaves. All ranks call it, except those that call `leave` in its place."""
        newcomers, leaving = self._native.changes(False)
        return Changes(newcomers=newcomers, leaving=leaving)

    def leave(self) -> None:
        """Leaves without failing any call of the others. Call it where they call `changes`."""
        try:
            self._native.changes(True)
        finally:
            self._end_epoch()

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = np.float64) -> Array:
        """An array in shared memory. Peers on this host read it directly, which saves a copy in each large call."""
        return _arrays.shared(shape, dtype)

    def abort(self, reason: str = "no reason was given") -> None:
        """Breaks the whole group, from any thread. Blocked calls fail, and the peers learn the reason."""
        self._native.abort(reason)

    def close(self) -> None:
        """Waits until the peers have finished this rank's calls, and leaves. Raises if the group is broken."""
        try:
            self._close()
        except Error:
            self._close_sub_groups()
            raise

    def __enter__(self) -> "Group":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Closes the group's latest epoch. If an exception leaves the block, the peers are told of it."""
        group = self._latest[0]() or self
        if exception is None or isinstance(exception, SystemExit) and not exception.code:
            return group.close()
        group.abort(_lifetime.reason_of(exception))
        with contextlib.suppress(Error):
            group.close()

    def __repr__(self) -> str:
        return f"<crossrep.Group: rank {self._rank} of {self._size}>"

    def _route(self, peer: int, tag: int) -> tuple[int, int]:
        if not (0 <= peer < self._size and 0 <= tag < 1 << 64):
            raise InvalidArgumentError(f"there is no rank {peer} with tag {tag} in a group of {self._size}")
        return peer, tag

    def _rows(self, value: Any) -> Array:
        """The input of a ragged call, as an array of rows that are not empty."""
        try:
            array = np.atleast_1d(_arrays.readable(value))
        except Exception as cause:
            self._native.refuse(str(cause))
        if 0 in array.shape[1:]:
            self._native.refuse(f"the rows of {array.shape} are empty")
        return array

    def _gather_ragged(self, value: Any, root: int | None) -> tuple[Any, list[int]]:
        array = self._rows(value)
        if root is not None and not 0 <= root < self._size:
            self._native.refuse(f"the root is rank {root}, but the group has {self._size}")
        joined, counts = self._native.gather_ragged(array, root, lambda count: np.empty(count, array.dtype))
        return _kinds.like(value, joined.reshape(-1, *array.shape[1:])), [
            count // math.prod(array.shape[1:]) for count in counts
        ]

    def _exchange(self, action: Action, value: Any, out: Any, reads: bool = True, writes: bool = True) -> Any:
        """Makes a collective call. `reads` and `writes` say whether this rank gives values and gets a result."""
        if isinstance(value, _trees.CONTAINERS):
            return self._exchange_fused(action, value, out if writes else None, reads, writes)
        try:
            array = _arrays.readable(value) if reads else _arrays.view(value)
            target, dense = self._output(action, array, out) if writes else (None, None)
        except Exception as cause:
            # A refused call still counts. Otherwise the peers would take this rank's next call for it.
            self._native.refuse(str(cause))
        self._native.exchange(action, array if reads else None, dense)
        if target is None or dense is None:
            return None
        if out is None:
            return _kinds.like(value, target)
        _kinds.deliver(out, target, dense)
        return out

    def _exchange_fused(self, action: Action, tree: Any, out: Any, reads: bool, writes: bool) -> Any:
        """Makes one call on all the arrays in nested lists, tuples and dicts."""
        try:
            arrays = list(map(_arrays.readable if reads else _arrays.view, _trees.leaves(tree)))
            layout = _trees.describe(tree, map(_describe, arrays).__next__)
            unused = [None] * len(arrays)
            if out is not None:
                _trees.check_alike(tree, out)
            outs = unused if out is None else list(_trees.leaves(out))
            pairs = [self._output(action, array, one) for array, one in zip(arrays, outs) if writes]
        except Exception as cause:
            self._native.refuse(str(cause))
        self._native.exchange(
            action, arrays if reads else unused, [dense for _, dense in pairs] or unused, layout
        )
        if writes and out is None:
            return _trees.rebuild(
                tree, map(_kinds.like, _trees.leaves(tree), (target for target, _ in pairs))
            )
        for one, pair in zip(outs, pairs):
            _kinds.deliver(one, *pair)
        return out

    def _output(self, action: Action, array: Array, out: Any) -> tuple[Array, Array]:
        """Returns the array that is to get the result, and the dense array that the call writes. They may be one."""
        shape = tuple(self._native.result_shape(action, array.shape))
        dtype = array.dtype
        if out is None:
            result = np.empty(shape, dtype if dtype.isnative else dtype.newbyteorder("="))
            return result, result
        target = _arrays.writable(out)
        dense = _arrays.staged(target)
        if dense.shape != shape or dense.dtype != dtype and dense.dtype != dtype.newbyteorder("="):
            raise InvalidArgumentError(
                f"out is {_describe(target)}, but must be {dtype.type.__name__}{list(shape)}"
            )
        return target, dense
