"""What scripts that were written for Gloo count on."""

import contextlib
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import crossrep.torch
import pytest
import torch
import torch.distributed as dist
from crossrep.torch._dispatcher import backend_of
from harness import all_succeed, calling, hold, output_of, torch_ranks, wait_for
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch_harness import IS_ADAPTER, each_call, finish, on_two_ranks, operands

pytestmark = pytest.mark.oldest
needs_backend = pytest.mark.skipif(IS_ADAPTER, reason="it needs PyTorch's dispatcher")
REDUCING = ("all_reduce", "reduce", "coalesced reduce")


@on_two_ranks
def test_the_mean_of_integers_rounds_towards_zero():
    rank, average = dist.get_rank(), dist.ReduceOp.AVG
    for async_op in (False, True):
        values = [torch.tensor([[3, -3], [4, 8]][rank] * 2, dtype=torch.int32) for _ in range(3)]
        values[0][1] = values[1][1] = values[2][1] = [-3, 0][rank]
        half = torch.zeros(2, dtype=torch.int32)
        finish(dist.all_reduce(values[0], average, async_op=async_op))
        finish(dist.reduce(values[1], 1, average, async_op=async_op))
        finish(dist.reduce_scatter_tensor(half, values[2], average, async_op=async_op))
        assert values[0].tolist() == [3, -1, 3, 2]
        assert values[1].tolist() == [[3, -3, 3, -3], [3, -1, 3, 2]][rank]
        assert half.tolist() == [[3, -1], [3, 2]][rank]


@pytest.mark.parametrize("name", ["float8_e4m3fnuz", "float8_e8m0fnu", "bits16"])
@on_two_ranks
def test_a_type_with_no_arithmetic_can_be_moved(name):
    dtype = getattr(torch, name)
    bits = {1: torch.uint8, 2: torch.int16}[dtype.itemsize]
    for call_name, call in each_call([False]):
        a, b = (it.to(bits) for it in operands())
        if call_name.startswith(REDUCING):
            with pytest.raises(crossrep.InvalidArgumentError, match="moved, but not reduced"):
                call(a.view(dtype), b.view(dtype))
        else:
            call(a, expected := b.clone())
            call(a.view(dtype), b.view(dtype))
            assert_close(b, expected)


@on_two_ranks
def test_a_callback_runs_in_its_callers_modes():
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            own = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
            # Rank 0's callback is in place before its call can end.
            if dist.get_rank() == 1:
                dist.recv(torch.ones(1), 0)
            future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
            seen = future.then(lambda _: (torch.is_grad_enabled(), torch.is_inference_mode_enabled()))
            if dist.get_rank() == 0:
                dist.send(torch.ones(1), 1)
        assert seen.wait() == own


def trained(register, group=None, bucket_mib=0.02):
    torch.manual_seed(0)
    layers = nn.Sequential(*[nn.Linear(64 + it, 65 + it) for it in range(6)])
    model = DistributedDataParallel(layers, process_group=group, bucket_cap_mb=bucket_mib)
    register(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(dist.get_rank())
    for _ in range(8):
        optimizer.zero_grad()
        model(torch.randn(8, 64)).square().mean().backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


@on_two_ranks
def test_power_sgd_works_with_several_buckets():
    indices = set()

    def hook(state, bucket):
        indices.add(bucket.index())
        return powerSGD_hook.powerSGD_hook(state, bucket)

    state = powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=2)
    # Threads that change places often mix the callbacks' calls with those of the next bucket.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    weights = trained(lambda model: model.register_comm_hook(state, hook))
    sys.setswitchinterval(interval)
    dist.broadcast(of_rank_0 := weights.clone(), 0)
    assert len(indices) > 2 and torch.equal(weights, of_rank_0)
    assert_close(weights, trained(lambda model: None), atol=0.02, rtol=0)


@on_two_ranks
def test_the_built_in_hooks_give_gloos_weights():
    gloo, kinds = dist.new_group(backend="gloo"), dist.BuiltinCommHookType

    def as_bf16(group, bucket):
        # Under its own name, PyTorch 2.10 allows that hook only with a GPU.
        return default_hooks.bf16_compress_hook(group, bucket)

    for register in (
        lambda model: model._register_builtin_comm_hook(kinds.ALLREDUCE),
        lambda model: model._register_builtin_comm_hook(kinds.FP16_COMPRESS),
        lambda model: model.register_comm_hook(model.process_group, as_bf16),
    ):
        assert_close(trained(register), trained(register, gloo))


def count(kind):
    return len(os.listdir(f"/proc/self/{kind}"))


@on_two_ranks
def test_thousands_of_messages_take_no_thread_or_descriptor_each():
    rank, tags = dist.get_rank(), range(3000)
    dist.barrier()
    threads, descriptors = count("task"), count("fd")
    leaves = [torch.full((4,), -1.0 if rank else float(tag)) for tag in tags]
    if rank == 0:
        works = [dist.isend(leaves[tag], 1, tag=tag) for tag in tags]
    else:
        works = [dist.irecv(leaves[tag], 0 if tag % 2 else None, tag=tag + 1) for tag in tags[-1:]]
        futures = [works[0].get_future()]
    dist.barrier()
    if rank == 1:
        works += [dist.irecv(leaves[tag], 0 if tag % 2 else None, tag=tag) for tag in reversed(tags)]
        futures += [work.get_future() for work in works[1:]]
    else:
        dist.send(leaves[-1], 1, tag=len(tags))
    assert count("task") <= threads + 8 and count("fd") <= descriptors + 6
    for work in futures if rank else works:
        work.wait()
    assert [leaf[0] for leaf in leaves] == list(tags)


@on_two_ranks
def test_a_message_times_out_only_once_it_is_waited_for():
    rank, group = dist.get_rank(), dist.new_group()
    group.set_timeout(short := timedelta(milliseconds=200))
    early, late = torch.full((1 << 18,), float(rank)), torch.full((1 << 18,), float(rank))
    work = dist.irecv(early, 0, group, 1) if rank else dist.isend(early, 1, group, 2)
    started = time.monotonic()
    wait_for(lambda: work.is_completed() or time.monotonic() - started > 3 * short.total_seconds())
    group.set_timeout(timedelta(minutes=1))
    dist.barrier()
    dist.recv(late, 0, group, 2) if rank else dist.send(late, 1, group, 1)
    work.wait()
    assert early.sum() == late.sum() == 0


@on_two_ranks
def test_a_new_timeout_holds_and_its_failure_spares_the_other_groups():
    group = dist.new_group()
    if dist.get_rank() == 0:
        group.set_timeout(timedelta(milliseconds=100))
        with pytest.raises(crossrep.TimeoutError, match="after 100ms"):
            dist.all_reduce(torch.ones(1), group=group)


@on_two_ranks
def test_an_error_from_a_staged_call_names_the_global_rank_once():
    group = dist.new_group([1, 0], **({} if IS_ADAPTER else {"sort_ranks": False}))
    if dist.get_rank() == 0:
        group.set_timeout(timedelta(milliseconds=100))
        large = torch.ones(1 << 18)
        with pytest.raises(crossrep.TimeoutError) as raised:
            dist.all_gather([large.clone(), large.clone()], large, group)
        assert raised.value.ranks == [1] and str(raised.value).count("the default timeout is 0.1 s") == 1


@on_two_ranks
def test_a_collective_does_not_pair_with_the_calls_that_it_is_made_of():
    blocks, integers = [torch.ones(3), torch.ones(4)], torch.ones(2, dtype=torch.int32)
    pairs = [
        (
            lambda group: dist.all_gather(blocks, torch.ones(3), group),
            lambda group: [dist.broadcast(it, root, group) for root, it in enumerate(blocks)],
        ),
        (
            lambda group: dist.reduce_scatter(torch.ones(3), blocks, group=group),
            lambda group: [dist.reduce(it, root, group=group) for root, it in enumerate(blocks)],
        ),
        (
            lambda group: dist.all_reduce(integers, dist.ReduceOp.AVG, group),
            lambda group: dist.all_reduce(integers, group=group),
        ),
    ]
    for pair in pairs:
        group = dist.new_group()
        with pytest.raises(crossrep.MismatchError):
            pair[dist.get_rank()](group)
            dist.barrier(group)


@on_two_ranks
def test_a_monitored_barrier_names_the_late_rank():
    group = dist.new_group()
    group.monitored_barrier(timedelta(minutes=1))
    if dist.get_rank() == 0:
        with pytest.raises(crossrep.TimeoutError, match="Rank 1 failed to pass monitoredBarrier in 50 ms"):
            group.monitored_barrier(timedelta(milliseconds=50))


@needs_backend
@on_two_ranks
def test_a_split_group_has_the_order_that_was_asked_for():
    backwards, alone = dist.split_group(split_ranks=[[1, 0]]), dist.split_group(split_ranks=[[1]])
    dist.all_gather_into_tensor(ranks := torch.zeros(2), torch.tensor([float(dist.get_rank())]), backwards)
    assert ranks.tolist() == dist.get_process_group_ranks(backwards)
    assert dist.get_world_size(alone) == [-1, 1][dist.get_rank()]


@needs_backend
@on_two_ranks
def test_the_profiler_and_the_debug_mode_see_a_call():
    from torch.distributed.tensor.debug import CommDebugMode

    with torch.profiler.profile(record_shapes=True) as profile, CommDebugMode() as mode:
        dist.all_reduce(torch.ones(3))
        dist.broadcast(torch.ones(5), 0, async_op=True).wait()
    events = {it.name: it.input_shapes for it in profile.events() if it.name.startswith("crossrep:")}
    assert events == {"crossrep:all_reduce": [[3]], "crossrep:broadcast": [[5]]}
    assert mode.get_total_counts() == 2


@needs_backend
@on_two_ranks
def test_the_flight_recorder_tells_a_call_that_hangs_from_those_that_ended():
    def states():
        entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())["entries"]
        return {it["input_sizes"][0][0]: it["state"] for it in entries if it["input_sizes"]}

    rank, side = dist.get_rank(), dist.new_group()
    dist.all_reduce(torch.ones(101))
    dist.recv(torch.ones(102), 0) if rank else dist.send(torch.ones(102), 1)
    if rank == 0:
        work = dist.all_reduce(torch.ones(103), async_op=True)
        assert [states()[size] for size in (101, 102, 103)] == ["completed", "completed", "scheduled"]
    dist.barrier(side)
    if rank == 1:
        work = dist.all_reduce(torch.ones(103), async_op=True)
    assert work.get_future_result().wait() == 0
    wait_for(lambda: states()[103] == "completed")


def make_many_groups():
    dist.init_process_group("crossrep")
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    threads, rank, size = count("task"), dist.get_rank(), dist.get_world_size()
    groups = [dist.new_group() for _ in range(200)]
    for group in groups:
        dist.all_reduce(total := torch.ones(3), group=group)
        assert total[0] == size
    assert count("task") < threads + 20
    if size == 2:
        for group in groups:
            sent = dist.isend(torch.tensor([rank]), 1 - rank, group)
            dist.recv(received := torch.tensor([-1]), 1 - rank, group)
            assert sent.wait() and received == 1 - rank
    dist.destroy_process_group()


@pytest.mark.parametrize("size", [2, 3])
def test_two_hundred_groups_fit_in_the_usual_limit_on_descriptors(size):
    all_succeed(torch_ranks(make_many_groups, size))


def recover_by_hand():
    dist.init_process_group("crossrep")
    rank, group = dist.get_rank(), dist.new_group()
    dist.barrier(group)
    if rank == 2:
        os._exit(0)
    with pytest.raises(ZeroDivisionError):
        try:
            with contextlib.suppress(crossrep.PeerLostError):
                dist.all_reduce(torch.ones(1), group=group)
            raise ZeroDivisionError
        finally:
            dist.destroy_process_group()
    dist.init_process_group("crossrep", f"file://{os.environ['FOLDER']}/store", world_size=2, rank=rank)
    # None of these messages is ever matched.
    with pytest.raises(ZeroDivisionError):
        try:
            dist.irecv(torch.ones(1), 1 - rank, tag=1)
            dist.isend(torch.ones(1 << 20), 1 - rank, tag=2)
            raise ZeroDivisionError
        finally:
            dist.destroy_process_group()
    dist.init_process_group("crossrep", f"file://{os.environ['FOLDER']}/last", world_size=2, rank=rank)
    dist.irecv(torch.ones(1))
    dist.isend(torch.ones(1 << 20), 1 - rank, tag=2)
    dist.destroy_process_group()
    assert not dist.is_initialized()


def test_destroying_always_cleans_up_and_hides_no_exception(tmp_path):
    all_succeed(torch_ranks(recover_by_hand, 3, FOLDER=tmp_path))


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
@on_two_ranks
def test_a_handler_runs_after_the_call_and_can_make_its_own(name):
    number, rank, totals = getattr(signal, name), dist.get_rank(), []
    side, backend = dist.new_group(), backend_of(dist.group.WORLD, torch.device("cpu"))

    def save(*_):
        dist.all_reduce(total := torch.ones(5))
        totals.append(total[0])

    def preempt():
        wait_for(backend.native.is_busy)
        os.kill(os.getpid(), number)
        # A blocked call looks at signals several times meanwhile.
        time.sleep(0.2)
        dist.barrier(side)

    earlier = signal.signal(number, save)
    large = torch.ones(1 << 18)
    calls = [lambda: dist.all_reduce(large), lambda: dist.all_gather([large.clone(), large.clone()], large)]
    for call in calls:
        if rank == 0:
            (thread := threading.Thread(target=preempt)).start()
            call()
            thread.join()
        else:
            dist.barrier(side)
            call()
            save()
    signal.signal(number, earlier)
    assert totals == [2, 2]


class Preempted(Exception):
    pass


@on_two_ranks
def test_a_handler_sees_the_calls_result_and_its_exception_breaks_nothing():
    side, backend = dist.new_group(), backend_of(dist.group.WORLD, torch.device("cpu"))
    strided, seen = torch.ones(4, 4)[:, :2], []

    def stop(*_):
        seen.append((strided[0, 0].item(), (torch.ones(1, requires_grad=True) * 2).requires_grad))
        raise Preempted

    def preempt():
        wait_for(backend.native.is_busy)
        os.kill(os.getpid(), signal.SIGTERM)
        dist.barrier(side)

    if dist.get_rank() == 1:
        dist.barrier(side)
        return dist.all_reduce(strided)
    earlier = signal.signal(signal.SIGTERM, stop)
    (thread := threading.Thread(target=preempt)).start()
    with pytest.raises(Preempted):
        dist.all_reduce(strided)
    thread.join()
    assert signal.signal(signal.SIGTERM, earlier) is stop and seen == [(2, True)]


@on_two_ranks
def test_a_handler_runs_after_the_backward_pass_in_which_its_signal_came():
    layers, seen = nn.Sequential(*[nn.Linear(64 + it, 65 + it) for it in range(6)]), []
    model = DistributedDataParallel(layers, bucket_cap_mb=0.02)

    def save(*_):
        dist.all_gather_into_tensor(both := torch.zeros(2), layers[0].bias.grad[:1])
        seen.append(both[0] == both[1])

    earlier = signal.signal(signal.SIGTERM, save)
    for step in range(3):
        if step == 2:
            # The ranks get it in different buckets.
            layers[5 - 3 * dist.get_rank()].weight.register_hook(
                lambda _: signal.raise_signal(signal.SIGTERM)
            )
        model(torch.randn(8, 64) + dist.get_rank()).square().sum().backward()
    signal.signal(signal.SIGTERM, earlier)
    assert seen == [True]


@on_two_ranks
def test_a_callback_can_wait_for_later_futures():
    # Rank 0's callback is in place before its calls can end.
    if dist.get_rank() == 1:
        dist.recv(torch.ones(1), 0)
    first, *later = [dist.all_reduce(torch.ones(1), async_op=True).get_future() for _ in range(9)]
    total = first.then(lambda it: sum(future.wait()[0] for future in [it, *later]))
    if dist.get_rank() == 0:
        dist.send(torch.ones(1), 1)
    assert total.wait() == 18


@pytest.mark.parametrize("is_async", [False, True])
@on_two_ranks
def test_a_calls_own_timeout_takes_the_place_of_the_groups(is_async):
    rank, group, short = dist.get_rank(), dist.new_group(), timedelta(milliseconds=50)
    dist.barrier(group)
    options = dist.AllreduceOptions()
    options.asyncOp, options.timeout = is_async, timedelta(minutes=1)
    if rank == 0:
        group.set_timeout(short)
    for call in (
        lambda: finish(group.allreduce([torch.ones(1)], options)),
        lambda: (dist.isend if rank else dist.irecv)(torch.ones(1), 1 - rank, group).wait(options.timeout),
    ):
        time.sleep(rank * 4 * short.total_seconds())
        call()
    dist.barrier()
    if rank == 0:
        group.set_timeout(options.timeout)
        options.timeout = short
        with pytest.raises(crossrep.TimeoutError, match="after 50ms"):
            finish(group.allreduce([torch.ones(1)], options))


@on_two_ranks
def test_the_end_of_an_async_call_leaves_the_next_call_its_own_timeout():
    rank, group, short = dist.get_rank(), dist.new_group(), timedelta(milliseconds=50)
    dist.barrier(group)
    if rank == 0:
        group.set_timeout(short)
    options = dist.AllreduceOptions()
    options.timeout, values = timedelta(minutes=1), [torch.ones(1), torch.ones(1)]
    for options.asyncOp, tensor in zip([True, False], values):
        time.sleep(rank * 4 * short.total_seconds())
        group.allreduce([tensor], options)
    assert values == [2, 2]
    group.set_timeout(options.timeout)


@on_two_ranks
def test_a_calls_own_timeout_spares_earlier_calls_and_other_threads_messages():
    group, short = dist.new_group(), timedelta(milliseconds=50)
    first, second, message = torch.ones(1), torch.ones(1), torch.full((1,), float(dist.get_rank()))
    dist.barrier(group)
    if dist.get_rank() == 1:
        for call in (
            lambda: dist.all_reduce(first, group=group),
            lambda: (dist.send(message, 0, group), dist.recv(message, 0, group)),
            lambda: dist.all_reduce(second, group=group, async_op=True),
        ):
            time.sleep(4 * short.total_seconds())
            call()
        return

    def echo():
        time.sleep(short.total_seconds())
        dist.recv(message, 1, group)
        dist.send(message, 1, group)

    options = dist.AllreduceOptions()
    options.asyncOp, options.timeout = False, short
    works = [dist.all_reduce(tensor, group=group, async_op=True) for tensor in (first, second)]
    with ThreadPoolExecutor() as threads, pytest.raises(crossrep.TimeoutError, match="after 50ms"):
        threads.submit(echo)
        group.allreduce([torch.ones(1)], options)
    assert all(work.wait() for work in works) and [first, second, message] == [2, 2, 1]


@on_two_ranks
def test_the_end_of_one_wait_leaves_another_threads_wait_its_own_timeout():
    rank, group = dist.get_rank(), dist.new_group()
    short, long = timedelta(milliseconds=50), timedelta(minutes=1)
    messages = [torch.full((1,), float(rank)) for _ in range(3)]

    def pass_message(tag):
        time.sleep(rank * 4 * short.total_seconds())
        (dist.isend if rank else dist.irecv)(messages[tag], 1 - rank, group, tag).wait(long)

    dist.barrier(group)
    group.set_timeout(long if rank else short)
    with ThreadPoolExecutor(1 if rank else len(messages)) as threads:
        list(threads.map(pass_message, range(len(messages))))
    group.set_timeout(long)
    assert messages == [1, 1, 1]


@on_two_ranks
def test_a_send_that_nobody_takes_does_not_hold_up_destroying():
    group = dist.new_group(timeout=timedelta(hours=1))
    if dist.get_rank() == 0:
        dist.isend(torch.ones(1 << 18), 1, group)
        dist.destroy_process_group(group)


def press_ctrl_c_in_backward():
    dist.init_process_group("crossrep")
    model = DistributedDataParallel(nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    if dist.get_rank() == 0:
        return hold()

    def press():
        # Rank 0 never makes its pass, so only the signal can end this one.
        wait_for(backend_of(dist.group.WORLD, torch.device("cpu")).native.is_busy)
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        try:
            threading.Thread(target=press).start()
            loss.backward()
        finally:
            time.sleep(0)


def test_ctrl_c_ends_a_backward_pass():
    with torch_ranks(press_ctrl_c_in_backward, 2) as processes:
        processes[1].finish()


def train_in_a_fork(rank, folder):
    dist.init_process_group("crossrep", f"file://{folder}/store", rank=rank, world_size=2)
    dist.barrier()
    if rank == 0:
        # The other rank has exited by the time that this fails.
        with pytest.raises(crossrep.PeerLostError, match="closed the group|has left"):
            dist.recv(torch.ones(1), 1)


def launch_after_a_typo():
    sys.last_value = ZeroDivisionError("a typo in an earlier cell")
    try:
        raise KeyError("one that is being handled")
    except KeyError:
        torch.multiprocessing.start_processes(
            train_in_a_fork, (os.environ["FOLDER"],), 2, start_method="fork"
        )


def test_an_exception_from_before_the_job_does_not_abort_it(tmp_path):
    output_of(calling(launch_after_a_typo), FOLDER=tmp_path)


def listen_on_another_interface():
    for command in (
        "link set lo up",
        "link add fast0 type veth peer fast1",
        "address add 192.0.2.7/24 dev fast0",
        "link set fast0 up",
        "link set fast1 up",
    ):
        subprocess.run(["ip", *command.split()], check=True)
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    with pytest.raises(crossrep.InvalidArgumentError, match="GLOO_SOCKET_IFNAME names 'absent0'"):
        dist.init_process_group("crossrep", store=dist.HashStore(), rank=0, world_size=1)
    os.environ["GLOO_SOCKET_IFNAME"] = "fast0,lo"
    dist.init_process_group("crossrep", "tcp://127.0.0.1:5000", rank=0, world_size=1)
    assert "192.0.2.7:" in subprocess.check_output(["ss", "--listening", "--tcp", "--numeric"], text=True)


def test_gloos_variable_picks_the_interface():
    output_of(["unshare", "--user", "--map-root-user", "--net", *calling(listen_on_another_interface)])


def ask_for_gloo():
    dist.init_process_group("gloo")
    for group in (None, dist.new_group(), dist.new_group(backend="gloo")):
        assert dist.get_backend(group) == "gloo"
        dist.monitored_barrier(group)
        # Only crossrep has wire formats.
        crossrep.torch.all_reduce(total := torch.ones(2), group=group, wire="bf16")
        assert total[0] == 2
    assert trained(lambda model: None).isfinite().all()
    dist.destroy_process_group()


@pytest.mark.parametrize("debug", ["OFF", "DETAIL"])
def test_on_request_gloo_means_crossrep(debug):
    settings = {"CROSSREP_REPLACE_GLOO": 1, "TORCH_DISTRIBUTED_DEBUG": debug}
    for output in all_succeed(torch_ranks(ask_for_gloo, 2, **settings)):
        assert output.count("CROSSREP_REPLACE_GLOO") == 1
