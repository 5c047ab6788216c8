"""NumPy collectives. Each function that is no test runs in every rank."""

import collections
import contextlib
import functools
import os
import pickle
import resource
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import crossrep
import ml_dtypes
import numpy as np
import pytest
from harness import all_succeed, ranks
from numpy.testing import assert_array_equal


def same(ours, expected):
    assert_array_equal(ours, expected, strict=True)


def of_rank(rank, dtype=np.float32, rows=6):
    """All values differ."""
    return (np.arange(rows * 4).reshape(rows, 4) + 30 * rank).astype(dtype)


def every_call():
    with crossrep.join() as group:
        rank, size = group.rank, group.world_size
        dtypes = [*"?bBhHiIlLqefdFD", ml_dtypes.bfloat16]
        for dtype, rows in [(dtype, 6) for dtype in dtypes] + [("f", 0), ("f", 60_000)]:
            values = [of_rank(other, dtype, rows) for other in range(size)]
            own, blocks = values[rank], [np.split(value, size)[rank] for value in values]
            wide = np.float32 if np.dtype(dtype).itemsize == 2 and dtype not in ("h", "H") else dtype
            total = functools.reduce(np.add, [value.astype(wide) for value in values]).astype(dtype)
            same(group.all_reduce(own), total)
            same(group.reduce_scatter(own), np.split(total, size)[rank])
            same(group.broadcast(own, size - 1), values[-1])
            same(group.all_gather(own), np.concatenate(values))
            same(group.scatter(own), blocks[0])
            same(group.all_to_all(own), np.concatenate(blocks))
            same(group.permute(own, [(size - 1, 0)]), np.zeros_like(own) if rank else values[-1])
            for result, expected in (group.reduce(own), total), (group.gather(own), np.concatenate(values)):
                same(result, None if rank else expected)
            same(own, of_rank(rank, dtype, rows))

        for op, expected in {"product": np.prod, "min": np.min, "max": np.max, "mean": np.mean}.items():
            assert group.all_reduce(rank + 2.0, op) == expected(np.arange(size) + 2.0)
        same(group.all_gather(np.int8(rank)), np.arange(size, dtype=np.int8))

        uneven = [of_rank(other, rows=other) for other in range(size)]
        joined, counts = group.all_gather_ragged(uneven[rank])
        same(joined, np.concatenate(uneven))
        assert counts == group.gather_ragged(uneven[rank])[1] == list(range(size))
        sent = np.concatenate([of_rank(rank, rows=target) for target in range(size)])
        received = group.all_to_all_ragged(sent, range(size), [rank] * size)
        same(received, np.concatenate([of_rank(source, rows=rank) for source in range(size)]))

        with group.split(rank % 2, -rank) as half, group.sub_group([list(range(size))[::-1]]) as backwards:
            assert half.all_gather(rank).tolist() == list(range(rank % 2, size, 2))[::-1]
            assert backwards.rank == size - 1 - rank
        pending = group.spawn(lambda group: group.all_reduce(1))
        group.barrier()
        assert pending.is_finished() and pending.wait() == size


@pytest.mark.parametrize(("count", "transport"), [(1, "auto"), (2, "tcp"), (3, "shm")])
def test_every_call_gives_numpys_answer(server, count, transport):
    all_succeed(ranks(server, every_call, count, CROSSREP_TRANSPORT=transport))


def odd_arrays():
    group = crossrep.join()
    unaligned = np.frombuffer(bytearray(97), np.float32, offset=1).reshape(6, 4)
    layouts = [
        lambda: np.empty((6, 4), np.float32, order="F"),
        lambda: np.empty((12, 8), np.float32)[::2, 1::2],
        lambda: np.empty((6, 4), np.float32)[::-1],
        lambda: np.empty((6, 4), ">f4"),
        lambda: unaligned,
        lambda: group.empty((6, 4), np.float32),
    ]
    total = of_rank(0) + of_rank(1)
    for make in layouts:
        value, out = make(), make()
        value[...] = of_rank(group.rank)
        same(group.all_reduce(value), total)
        same(group.all_reduce([value])[0], total)
        assert group.all_reduce(value, out=value) is value
        assert_array_equal(value, total)
        assert group.broadcast({"a": of_rank(group.rank)}, 1, out={"a": out})["a"] is out
        assert_array_equal(out, of_rank(1))

    same(group.all_reduce(np.broadcast_to(np.float32(1), (2, 3))), np.full((2, 3), 2, np.float32))
    shifted = np.arange(5.0)
    same(group.all_reduce(shifted[:4], out=shifted[1:]), np.arange(4.0) * 2)
    gathered = np.arange(4) * (group.rank + 1)
    same(group.all_gather(np.split(gathered, 2)[group.rank], out=gathered), np.array([0, 1, 4, 6]))

    large = group.empty(1 << 20)
    large[:] = np.arange(1 << 20)
    tracemalloc.start()
    group.all_reduce([large], out=[group.all_reduce(large, out=large)])
    assert tracemalloc.get_traced_memory()[1] < 100_000, "dense arrays are not copied"
    same(large, 4.0 * np.arange(1 << 20))


def test_strided_swapped_overlapping_and_shared_arrays(server):
    all_succeed(ranks(server, odd_arrays, 2))


def nested_values():
    group, Pair = crossrep.join(), collections.namedtuple("Pair", "left right")
    entries = [
        ("w", of_rank(group.rank, rows=9000)),
        ("n", group.rank + 1),
        ("p", Pair(np.int8([1, 2]), [None, 0.5])),
    ]
    tree = dict(entries[:: 1 - 2 * group.rank])
    total = group.all_reduce(tree)
    assert list(total) == list(tree) and total["n"] == 3 and total["p"].right == [None, 1.0]
    same(total["w"], of_rank(0, rows=9000) + of_rank(1, rows=9000))
    same(total["p"].left, np.int8([2, 4]))
    same(group.all_gather(tree)["n"], np.array([1, 2]))
    many = group.all_reduce([np.full(1000, number, np.float32) for number in range(200)])
    same(np.stack(many)[:, -1], 2 * np.arange(200, dtype=np.float32))
    assert group.all_reduce({}) == {} and group.all_reduce(collections.Counter(a=5)) == {"a": 10}

    with pytest.raises(crossrep.MismatchError, match=r"'a': float64\[\].*'b': float64\[\]"):
        group.all_reduce({"ab"[group.rank]: 1.0})


def test_nested_values_are_one_call_whatever_the_order_of_keys(server):
    all_succeed(ranks(server, nested_values, 2))


def messages():
    with crossrep.join() as group:
        if group.rank:
            pending = group.start_send(of_rank(group.rank, rows=90_000), 0, tag=7)
            group.send(of_rank(group.rank).T, 0)
            return pending.wait()
        large = {source: group.start_receive(np.empty((90_000, 4), ">f4"), source, 7) for source in (1, 2)}
        small, senders = np.empty((4, 6), np.float32), set()
        for _ in large:
            senders.add(sender := group.receive(small))
            same(small, of_rank(sender).T)
            assert_array_equal(large[sender].wait(), of_rank(sender, rows=90_000))
        assert senders == {1, 2}


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_messages_come_from_one_rank_or_from_any(server, transport):
    all_succeed(ranks(server, messages, 3, CROSSREP_TRANSPORT=transport))


def test_bad_arguments_name_their_cause_and_break_nothing():
    x, fixed = np.ones((3, 2), np.float32), np.broadcast_to(np.float32(0), (3, 2))
    with crossrep.join() as group:
        for call, cause in [
            (lambda: group.all_reduce(x, "total"), "must be one of sum, mean"),
            (lambda: group.all_reduce(x, "xor"), "not defined for f32"),
            (lambda: group.all_reduce(x, out=fixed), "read-only"),
            (
                lambda: group.all_reduce(x, out=x.reshape(2, 3)),
                r"out is float32\[2, 3\], but must be float32\[3, 2\]",
            ),
            (lambda: group.all_reduce(x, out=np.ones((3, 2))), "out is float64"),
            (lambda: group.all_reduce([x, x], out=[x, x]), "shares its memory"),
            (lambda: group.all_reduce({"a": x}, out=[x]), "out is"),
            (lambda: group.all_reduce(np.array([{}])), "arrays of object are not supported"),
            (lambda: group.all_reduce(["text"]), "a str is no array"),
            (lambda: group.all_reduce(np.ma.masked_equal(x, 1)), "mask"),
            (lambda: group.broadcast(x, 1), "the root is rank 1"),
            (lambda: group.broadcast(x, -1), "not valid"),
            (lambda: group.all_to_all(1.0), "cannot be cut"),
            (lambda: group.send(x, 0), "itself"),
            (lambda: group.empty(2, object), "cannot be shared"),
        ]:
            with pytest.raises(crossrep.InvalidArgumentError, match=cause):
                call()
        same(group.all_reduce(x), x)
    with pytest.raises(crossrep.Error, match="closed"):
        group.barrier()


def test_errors_survive_pickling():
    for kind in crossrep.PeerLostError, crossrep.TimeoutError:
        copy = pickle.loads(pickle.dumps(kind("late", [2])))
        assert (type(copy), str(copy), copy.ranks) == (kind, "late", [2])


def test_other_libraries_arrays_come_through_dlpack():
    import jax.numpy as jnp
    import torch

    with crossrep.join() as group:
        value = jnp.arange(6, dtype="bfloat16").reshape(2, 3).T
        same(group.all_reduce(value), np.arange(6).astype(ml_dtypes.bfloat16).reshape(2, 3).T)
        out = torch.zeros(3)
        assert group.all_reduce(jnp.ones(3), out=out) is out and out.tolist() == [1, 1, 1]
        with pytest.raises(crossrep.InvalidArgumentError, match="sign"):
            group.all_reduce(torch.tensor([1j]).conj().imag)
        with pytest.raises(crossrep.InvalidArgumentError, match="read-only"):
            group.all_reduce(np.ones(3, np.float32), out=jnp.ones(3))


def tensors_and_bytes():
    import torch

    with crossrep.join() as group:
        half = torch.arange(6).reshape(2, 3).bfloat16().T
        weight = torch.nn.Parameter(torch.full((2,), 1.0 + group.rank))
        sums = group.all_reduce({"half": half, "weight": weight})
        torch.testing.assert_close(sums, {"half": 2 * half, "weight": torch.full((2,), 3.0)})
        assert group.broadcast(weight, 1, out=weight) is weight and weight.tolist() == [2, 2]
        own = b"ab"[group.rank :]
        assert group.all_gather_ragged(own) == (b"abb", [2, 1]) and group.all_gather(own[:1]) == b"ab"
        assert group.broadcast(bytearray(own[:1])) == bytearray(b"a")
        if group.rank == 0:
            group.send(b"text", 1)
        else:
            assert group.receive(room := bytearray(4)) == 0 and room == b"text"


def test_tensors_parameters_and_bytes_come_back_as_they_went(server):
    all_succeed(ranks(server, tensors_and_bytes, 2))


def test_tensors_without_their_values_and_calls_under_a_tracer_are_refused():
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.testing._internal.two_tensor import TwoTensor

    wrapper, freed = TwoTensor(torch.ones(4), torch.ones(4)), torch.ones(4)
    tail = freed[1:]
    freed.untyped_storage().resize_(0)
    with crossrep.join() as group:
        for tensor, cause in [
            (wrapper, "subclass"),
            (wrapper[1:], "subclass"),
            (freed, "freed"),
            (tail, "freed"),
        ]:
            with pytest.raises(crossrep.InvalidArgumentError, match=cause):
                group.all_reduce(tensor)
            with pytest.raises(crossrep.InvalidArgumentError, match=cause):
                group.all_reduce(torch.ones(len(tensor)), out=tensor)
        for trace in (make_fx, functools.partial(make_fx, pre_dispatch=True)):
            with pytest.raises(crossrep.InvalidArgumentError, match="tracer"):
                trace(lambda x: group.all_reduce(x, out=x))(torch.ones(2))


def calls_without_a_free_descriptor():
    with crossrep.join() as group, ThreadPoolExecutor() as threads, contextlib.ExitStack() as files:
        group.barrier()
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with contextlib.suppress(OSError):
            while True:
                files.callback(os.close, os.dup(0))
        # Each rank in turn is late, so that the other's new thread sleeps.
        for late in range(2):
            time.sleep(0.1 * (group.rank == late))
            assert threads.submit(group.all_reduce, np.ones(1)).result() == 2


def test_a_new_thread_needs_no_descriptor_for_its_calls(server):
    all_succeed(ranks(server, calls_without_a_free_descriptor, 2))
