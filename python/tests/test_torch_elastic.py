"""`crossrep.torch.Elastic`, and PyTorch's own `reconfigure`."""

import copy
import functools
import os
import random
import runpy
import signal
import sys
import time
import uuid
from datetime import timedelta

import crossrep.torch
import pytest
import torch
import torch.distributed as dist
from crossrep._elastic import snapshot
from elastic_harness import FORKING, Members, address_of, coordinator, in_own_process
from harness import ROOT, wait_for
from torch import nn
from torch.utils.checkpoint import checkpoint

EXAMPLE = ROOT / "examples/torch/train_elastic.py"


def mean_in_rank_order(tensors):
    return functools.reduce(torch.add, tensors) / len(tensors)


def runs_example(tell, server, example, stop):
    """The example itself, with a job that also records who took part in each step, and ends when it is told."""

    class Recorded(crossrep.torch.Elastic):
        def __init__(self, name, state, **options):
            super().__init__(name, state | {"history": [], "is_over": False}, server=server, **options)
            self.batches = []

        def sampler(self, size, batch_size):
            return (self.batches.append(it.tolist()) or it for it in super().sampler(size, batch_size))

        def steps(self, count):
            yield from super().steps(until=lambda: self.state["is_over"])
            tell("done", self.state["history"], example["fingerprint"](self.state["model"]))

        def commit(self):
            attempt = self.step, self.group.epoch.number, self.world_size
            tell("batch", attempt, self.rank, self.batches.pop())
            is_over = self.average(float(stop.value)) > 0
            if is_committed := super().commit():
                self.state["history"].append(attempt)
                self.state["is_over"] = bool(is_over)
                tell("step", attempt)
            time.sleep(0.02)
            return is_committed

    crossrep.torch.Elastic, sys.argv = Recorded, [str(EXAMPLE)]
    example["main"]()


def replay(example, history, batches):
    """Takes the recorded steps in this process, and returns the model."""
    (images, labels), (model, optimizer) = example["digits"](4096), example["set_up"]()
    for attempt in history:
        copies = [copy.deepcopy(model) for _ in range(attempt[2])]
        for rank, own in enumerate(copies):
            batch = batches[attempt, rank]
            nn.functional.cross_entropy(own(images[batch]), labels[batch]).backward()
        for weight, *owns in zip(model.parameters(), *(own.parameters() for own in copies)):
            weight.grad = mean_in_rank_order([own.grad for own in owns])
        for buffer, first in zip(model.buffers(), copies[0].buffers()):
            buffer.copy_(first)
        optimizer.step()
        optimizer.zero_grad()
    return model


@in_own_process
def test_the_example_ends_with_the_bits_of_a_replay_after_thirty_faults():
    example, stop, chance = runpy.run_path(str(EXAMPLE)), FORKING.RawValue("b"), random.Random(1)
    # What PyTorch imports on first use is then there for every member.
    example["set_up"]()
    with Members() as members, coordinator() as first_server:
        address, living = address_of(first_server), []

        def join():
            living.append(members.start(runs_example, address, example, stop))

        def await_step_of_all():
            seen = len(members.told)
            members.until(lambda: {it[0] for it in members.told[seen:] if it[1] == "step"} >= set(living))

        def strike(fault):
            if fault == "join":
                return join()
            # The oldest goes first, so that soon no founder is left.
            victim = living[0] if set(living) & founders else chance.choice(living)
            time.sleep(chance.uniform(0, 0.05))
            if fault == "freeze":
                os.kill(victim.pid, signal.SIGSTOP)
                time.sleep(chance.choice([0.3, 2.5]))
                return os.kill(victim.pid, signal.SIGCONT)
            living.remove(victim)
            os.kill(victim.pid, signal.SIGKILL if fault == "kill" else signal.SIGTERM)

        def strike_many(count):
            for _ in range(count):
                await_step_of_all()
                faults = ["freeze"] + ["join"] * 2 * (len(living) < 4) + ["kill", "term"] * (len(living) > 2)
                strike(chance.choice(faults))

        for _ in range(3):
            join()
        founders = set(living)
        strike_many(15)
        first_server.child.kill()
        first_server.child.wait()
        with coordinator(address.rpartition(":")[2]):
            strike_many(15)
            await_step_of_all()
            stop.value = 1
            members.finish()

    assert not members.news("raised") and not founders & set(living)
    (history, fingerprint), *others = members.news("done")
    assert others == [(history, fingerprint)] * (len(living) - 1)
    assert [step for step, *_ in history] == list(range(len(history)))
    assert {attempt for (attempt,) in members.news("step")} == set(history)
    batches = {(attempt, rank): batch for attempt, rank, batch in members.news("batch")}
    assert example["fingerprint"](replay(example, history, batches)) == fingerprint
    used = [index for attempt in history for rank in range(attempt[2]) for index in batches[attempt, rank]]
    assert len(used) > 4096
    for start in range(0, len(used), 4096):
        assert len(set(used[start : start + 4096])) == len(used[start : start + 4096])


class Awkward(nn.Module):
    """It has weights of two types, a sparse gradient, a tied and a frozen weight, and branches that some ranks skip."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(10, 4, sparse=True), nn.BatchNorm1d(4)
        self.large, self.tied, self.odd, self.never = (nn.Linear(4, size) for size in (100_000, 4, 4, 4))
        self.wide, self.frozen = nn.Linear(4, 1, dtype=torch.float64), nn.Linear(4, 4).requires_grad_(False)

    def forward(self, indices, is_odd):
        x = checkpoint(self.norm, self.tied(self.table(indices)), use_reentrant=True)
        x = self.frozen(self.tied(self.odd(x) if is_odd else x))
        return {"loss": self.large(x).mean() + self.wide(x.double()).sum()}


def averages_awkward_gradients(tell, server, name):
    def backward(network, rank, part):
        network(torch.tensor([rank, 2 + part, 7]), rank == 1)["loss"].backward()

    torch.manual_seed(os.getpid())
    model = Awkward()
    job = crossrep.torch.Elastic(name, {"model": model}, server=server, min_size=2)
    network = job.ddp(model)
    for step in job.steps(3):
        model.zero_grad()
        model.frozen.requires_grad_(step == 2)
        copies = [Awkward() for _ in range(2)]
        for rank, own in enumerate(copies):
            own.load_state_dict(model.state_dict())
            own.frozen.requires_grad_(step == 2)
            for part in range(2):
                backward(own, rank, part)
        with network.no_sync():
            backward(network, job.rank, 0)
        backward(network, job.rank, 1)
        for (key, weight), *owns in zip(model.named_parameters(), *(own.parameters() for own in copies)):
            if all(own.grad is None for own in owns):
                assert weight.grad is None, key
                continue
            gradients = [torch.zeros_like(own) if own.grad is None else own.grad.to_dense() for own in owns]
            assert torch.equal(weight.grad.to_dense(), mean_in_rank_order(gradients)), key
        assert model.table.weight.grad.is_sparse and job.commit()
        assert torch.equal(model.norm.running_mean, copies[0].norm.running_mean)
    tell("done")


@pytest.mark.oldest
@in_own_process
def test_gradients_are_the_mean_whatever_the_model_does(server):
    with Members() as members:
        name = uuid.uuid4().hex
        for _ in range(2):
            members.start(averages_awkward_gradients, server, name)
        members.finish()
        assert len(members.news("done")) == 2


def overlaps(tell, server, name):
    model = nn.Sequential(nn.Linear(1, 600), nn.Linear(600, 600))
    job = crossrep.torch.Elastic(name, {"model": model}, server=server)
    network, tasks = job.ddp(model), []
    model[0].weight.register_hook(lambda _: tasks.append(network._reducer._buckets[0].task))
    for _ in job.steps(1):
        network(torch.ones(1)).sum().backward()
        job.commit()
    tell("done", tasks[0] is not None)


@in_own_process
def test_the_last_layers_gradients_are_on_their_way_before_the_first_s_are_computed(server):
    with Members() as members:
        assert members.expect("done", members.start(overlaps, server, uuid.uuid4().hex)) == (True,)


OPTIMIZERS = "Adadelta Adafactor Adagrad Adam AdamW Adamax ASGD LBFGS NAdam RAdam RMSprop Rprop SGD"


@pytest.mark.oldest
@pytest.mark.parametrize("kind", OPTIMIZERS.split())
def test_an_empty_optimizer_takes_the_state_of_a_used_one_and_goes_on_alike(kind):
    def make():
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        optimizer = getattr(torch.optim, kind)(
            model.parameters(), 0.01, **{"momentum": 0.9} if kind == "SGD" else {}
        )
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
        return {"model": model, "rest": [optimizer, schedule, torch.Generator().manual_seed(id(model))]}

    def train(state):
        optimizer, schedule, numbers = state["rest"]
        for _ in range(2):
            x = torch.randn(4, 3, generator=numbers)
            optimizer.step(
                lambda x=x: (optimizer.zero_grad(), loss := state["model"](x).exp().sum(), loss.backward())[1]
            )
            schedule.step()
        return snapshot.take(0, {"state": state})

    used, empty = make(), make()
    sent = train(used).copy()
    snapshot.restore(sent.copy(), {"state": empty})
    assert snapshot.take(0, {"state": empty}).digest() == sent.digest()
    assert train(empty).digest() == train(used).digest()


def test_an_optimizer_s_state_keeps_a_wider_type_than_its_weights_and_may_be_sparse():
    def make():
        return torch.optim.SGD([nn.Parameter(torch.ones(2, dtype=torch.bfloat16))], 1)

    used, empty = make(), make()
    used.state[used.param_groups[0]["params"][0]] = {
        "master": torch.rand(2),
        "sparse": torch.eye(2).to_sparse(),
    }
    sent = snapshot.take(0, {"state": {"optimizer": used}})
    snapshot.restore(sent.copy(), {"state": {"optimizer": empty}})
    assert snapshot.take(0, {"state": {"optimizer": empty}}).digest() == sent.digest()


def test_a_newcomer_s_weights_are_frozen_as_the_job_s_are():
    used, empty = nn.Linear(1, 1), nn.Linear(1, 1).requires_grad_(False)
    used.weight.requires_grad_(False)
    snapshot.restore(snapshot.take(0, {"state": {"model": used}}).copy(), {"state": {"model": empty}})
    assert (empty.weight.requires_grad, empty.bias.requires_grad) == (False, True)


def scales_and_caches(tell, server, name, is_doomed):
    model, scaler = nn.Linear(1, 1), torch.amp.GradScaler("cpu")
    model.register_buffer("cache", torch.zeros(1 + is_doomed), persistent=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    job = crossrep.torch.Elastic(name, {"all": [model, optimizer, scaler]}, server=server, min_size=2)
    network = job.ddp(model)
    for step in job.steps(3):
        optimizer.zero_grad()
        scaler.scale(network(torch.ones(1)).sum()).backward()
        scaler.unscale_(optimizer)
        if is_doomed and step == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if job.commit():
            scaler.step(optimizer)
            scaler.update()
    tell("done", model.weight.item())


@in_own_process
def test_a_scaler_repeats_a_failed_step_and_a_cache_is_each_member_s_own(server):
    with Members() as members:
        name = uuid.uuid4().hex
        for is_doomed in False, True:
            members.start(scales_and_caches, server, name, is_doomed)
        members.until(lambda: members.processes[1].exitcode)
        members.start(scales_and_caches, server, name, False)
        members.finish()
    one, other = members.news("done")
    assert one == other


def test_a_model_that_is_not_in_the_state_is_refused():
    with pytest.raises(crossrep.InvalidArgumentError, match="no module with the model's weight"):
        crossrep.torch.Elastic("job", {}).ddp(nn.Linear(1, 1))


def takes_local_steps(tell, server, name, wire, is_doomed):
    torch.manual_seed(0)
    model, numbers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)), torch.randn(256, 4)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    job = crossrep.torch.Elastic(name, {"model": model, "optimizer": optimizer}, server=server, min_size=2)
    job.diloco(model, wire=wire)
    sampler = job.sampler(256, 16)
    for step in job.steps(20):
        for _ in range(10):
            x = numbers[next(sampler)]
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), x.sum(1, True)).backward()
            optimizer.step()
        if is_doomed and step == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        job.commit()
    assert optimizer.state[model[0].weight]["step"] == 200 and sampler.position == 200 * 32
    loss = nn.functional.mse_loss(model.eval()(numbers), numbers.sum(1, True)).item()
    tell("done", snapshot.take(0, {"state": {"model": model}}).digest(), loss)


@in_own_process
def test_rounds_of_local_steps_learn_in_a_wire_format_through_a_loss(server):
    with Members() as members:
        name = uuid.uuid4().hex
        for is_doomed in False, True:
            members.start(takes_local_steps, server, name, "int8", is_doomed)
        members.until(lambda: members.processes[1].exitcode)
        members.start(takes_local_steps, server, name, "int8", False)
        members.finish()
    one, other = members.news("done")
    assert one == other and one[1] < 0.8


def is_reconfigured(tell, path, rank):
    store = dist.FileStore(path)
    timeout = timedelta(seconds=60)
    dist.init_process_group(
        "crossrep", store=store, rank=rank, world_size=3, timeout=timeout, enable_reconfigure=True
    )
    assert dist._supports_reconfigure() and (dist.get_rank(), dist.get_world_size()) == (rank, 3)
    with pytest.raises(crossrep.InvalidArgumentError, match="no members until"):
        dist.barrier()
    store.set(f"handle {rank}", dist._get_reconfigure_handle())
    handles = [store.get(f"handle {it}").decode() for it in range(3)]
    dist._reconfigure(1, set(handles)).wait()
    dist.all_reduce(total := torch.tensor([dist.get_rank()]))
    assert total == 3
    store.add("summed", 1)
    if rank == 1:
        wait_for(lambda: store.add("summed", 0) == 3)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(crossrep.PeerLostError):
        dist.barrier()
    dist._reconfigure(2, [handles[2], handles[0]]).wait()
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False))
    model(torch.tensor([float(rank)])).backward()
    tell("done", rank, dist.get_rank(), dist.get_world_size(), model.module.weight.grad.item())
    dist.destroy_process_group()


@in_own_process
def test_reconfigure_gives_a_process_group_new_members_and_ranks(tmp_path):
    with Members() as members:
        for rank in range(3):
            members.start(is_reconfigured, f"{tmp_path}/store", rank)
        members.finish()
        assert sorted(members.news("done")) == [(0, 1, 2, 1.0), (2, 0, 2, 1.0)]
