"""The order of the copies for tensors on a GPU, against a simulated one."""

import contextlib
from unittest import mock

import crossrep
import pytest
import torch
import torch.distributed as dist
from crossrep.torch import _chunks, _dispatcher, _gpu
from fake_gpu import FakeGpu
from torch.testing import assert_close
from torch_harness import each_call, finish, on_two_ranks, operands, result_of

# With this many columns, `operands` are cut into several chunks, of which the last is short.
CHUNKED = 3 * 4096 + 5


@contextlib.contextmanager
def simulated(group=None):
    backend = _dispatcher.backend_of(group or dist.group.WORLD, torch.device("cpu"))
    with (
        mock.patch.object(_gpu, "cuda", FakeGpu()) as gpu,
        mock.patch.object(_chunks, "CHUNK_BYTES_MIN", 16 << 10),
        mock.patch.object(backend, "has_gpus", True),
    ):
        yield gpu


def produced_late(gpu, values):
    """A tensor that has these values once the current stream has done its work."""
    tensor = gpu.tensor(torch.zeros_like(values))
    gpu.launch(lambda: tensor.copy_(values))
    return tensor


@pytest.mark.parametrize("columns", [4, CHUNKED])
@pytest.mark.parametrize("layout", ["plain", "transposed", "only on rank 0"])
@on_two_ranks
def test_every_call_follows_its_callers_stream_and_that_follows_the_call(columns, layout):
    for _, call in each_call():
        a, b = (it.T.contiguous().T if layout == "transposed" else it for it in operands(columns))
        expected = result_of(call, a, b)
        with simulated() as gpu, gpu.using(gpu.side_stream()):
            if layout != "only on rank 0" or dist.get_rank() == 0:
                a, b = produced_late(gpu, a), produced_late(gpu, b)
            finish(work := call(a, b))
            if isinstance(work, torch.Future):
                # On a real GPU, PyTorch has the waiting stream follow the one on which the future was completed.
                gpu.current_stream().wait_event(gpu.default_stream.record_event())
            assert_close(gpu.read(b), expected, check_stride=False)


@pytest.mark.parametrize("columns", [4, CHUNKED])
@on_two_ranks
def test_a_call_reads_what_an_earlier_one_wrote_and_another_stream_may_wait_for_it(columns):
    with simulated() as gpu:
        tensor = produced_late(gpu, torch.full((columns,), 1.0 + dist.get_rank()))
        works = [dist.all_reduce(tensor, async_op=True) for _ in range(3)]
        with gpu.using(gpu.side_stream()):
            works[-1].wait()
            assert (gpu.read(tensor) == 12).all()


@on_two_ranks
def test_a_futures_callback_sees_the_result_on_its_own_stream():
    with simulated() as gpu:
        tensor = produced_late(gpu, torch.ones(CHUNKED))
        future = dist.all_reduce(tensor, async_op=True).get_future()
        assert (future.then(lambda it: gpu.read(it.value()[0])).wait() == 2).all()


@on_two_ranks
def test_copies_overlap_with_a_large_call():
    for name, call in each_call([False]):
        with simulated() as gpu:
            call(*(gpu.tensor(it) for it in operands(20 * CHUNKED)))
            log = list(gpu.log)
        fetches = [place for place, entry in enumerate(log) if entry == ("run", "to the host")]
        stores = [place for place, entry in enumerate(log) if entry == ("queued", "to the GPU")]
        assert len(fetches) > 1 or len(stores) > 1, name
        if fetches and stores:
            assert stores[0] < fetches[-1], name


@on_two_ranks
def test_uneven_splits_and_integer_means_go_in_chunks():
    rank = dist.get_rank()
    sent, received = [[5, 4 * CHUNKED], [3, 7]][rank], [[5, 3], [4 * CHUNKED, 7]][rank]
    source, expected = torch.arange(sum(sent)) + 1000 * rank, torch.zeros(sum(received), dtype=torch.int64)
    dist.all_to_all_single(expected, source, received, sent)
    with simulated() as gpu:
        target = gpu.tensor(torch.zeros_like(expected))
        dist.all_to_all_single(target, produced_late(gpu, source), received, sent)
        assert_close(gpu.read(target), expected)
        counts = produced_late(gpu, torch.full((CHUNKED,), -3 - rank))
        dist.all_reduce(counts, dist.ReduceOp.AVG)
        assert (gpu.read(counts) == -3).all()


@pytest.mark.parametrize("is_on_gpu", [(True, True), (True, False)])
@on_two_ranks
def test_uneven_lists_go_in_chunks_though_the_own_block_lies_in_an_earlier_one(is_on_gpu):
    rank, counts = dist.get_rank(), [4 * CHUNKED, 2 * CHUNKED]
    values = torch.arange(sum(counts)) * (rank + 1)
    calls = {
        "all_gather": lambda whole: dist.all_gather(list(whole.split(counts)), whole[: counts[rank]]),
        "reduce_scatter": lambda whole: dist.reduce_scatter(
            whole[-counts[rank] :], list(whole.split(counts))
        ),
    }
    for name, call in calls.items():
        call(expected := values.clone())
        with simulated() as gpu:
            call(whole := produced_late(gpu, values) if is_on_gpu[rank] else values.clone())
            assert_close(gpu.read(whole), expected)
            assert not is_on_gpu[rank] or gpu.log.count(("queued", "to the GPU")) > len(counts), name


@on_two_ranks
def test_tensors_of_two_sizes_are_refused_though_their_chunks_are_equal():
    group = dist.new_group()
    with simulated(group) as gpu, pytest.raises(crossrep.MismatchError, match="32768 bytes.*65536 bytes"):
        dist.all_reduce(gpu.tensor(torch.ones(8192 << dist.get_rank())), group=group)


@on_two_ranks
def test_a_chunked_coalesced_call_does_not_pair_with_separate_calls():
    group = dist.new_group()
    with simulated(group) as gpu, pytest.raises(crossrep.MismatchError):
        tensors = [gpu.tensor(torch.ones(CHUNKED)) for _ in range(2)]
        for part in [tensors] if dist.get_rank() else [tensors[:1], tensors[1:]]:
            dist.all_reduce_coalesced(part, group=group)


@on_two_ranks
def test_a_call_cannot_be_captured_in_a_graph():
    with simulated() as gpu, pytest.raises(crossrep.InvalidArgumentError, match="cannot capture"):
        gpu.captures = True
        dist.all_reduce(gpu.tensor(torch.ones(1)))
