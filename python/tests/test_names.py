"""Names and their versions, on pools with no store."""

import collections
import concurrent.futures
import os
import pickle
import signal
import uuid

import crossrep
import ml_dtypes
import numpy as np
import pytest
from harness import ROOT, Process, calling, wait_for
from numpy.testing import assert_array_equal, assert_equal
from pool_harness import Pool

SGD_STEP = ROOT / "examples/sgd_step.txtpb"
Moments = collections.namedtuple("Moments", ["mean", "count"])


@pytest.fixture
def client(server):
    return crossrep.Client(server, timeout=120)


@pytest.fixture
def name():
    return uuid.uuid4().hex


def test_a_tree_comes_back_as_it_was(client, name):
    tree = {
        "layers": [{"w": np.arange(6.0).reshape(2, 3).T}, (np.zeros((0, 2), np.int8), None)],
        "large": np.arange(3 << 19, dtype=">f4"),
        "small floats": np.ones(3, ml_dtypes.bfloat16),
        1: np.float32(2),
        "1": np.array(True),
        ("a", 2): b"bytes",
        "__metadata__": np.ones(1, np.complex64),
        "plain": [1 << 70, "é", float("inf"), False],
    }
    version = client.publish(name, tree, labels={"step": 7})
    assert (version, version.name, version.labels, version.is_durable) == (1, name, {"step": "7"}, False)
    assert pickle.loads(pickle.dumps(version)).labels == version.labels
    fetched = client.fetch(name)
    assert_equal(fetched, tree)
    assert list(fetched) == list(tree) and fetched["small floats"].dtype == ml_dtypes.bfloat16
    assert type(fetched[1]) is np.float32 and type(fetched["layers"][1]) is tuple


@pytest.mark.parametrize(
    ("tree", "cause"),
    [
        ({"a": [object()]}, "a.0 is a object"),
        ({"a": np.array(["text"])}, "not supported"),
        ({"a\nb": np.ones(1)}, "no control character"),
        ({frozenset(): 1}, "a key is a frozenset"),
    ],
)
def test_what_no_version_can_hold_is_refused(client, name, tree, cause):
    with pytest.raises(crossrep.InvalidArgumentError, match=cause):
        client.publish(name, tree)
    assert name not in client.names()


def test_a_state_dict_goes_in_and_comes_out_as_it_is(client, name):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)).bfloat16()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, 3).bfloat16()).sum().backward()
    optimizer.step()
    client.publish(name, {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    fetched = client.fetch(name)
    torch.testing.assert_close(fetched["model"], model.state_dict(), rtol=0, atol=0)
    assert fetched["model"]._metadata == model.state_dict()._metadata
    assert fetched["optimizer"]["param_groups"] == optimizer.state_dict()["param_groups"]
    torch.testing.assert_close(fetched["optimizer"]["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
    with pytest.raises(crossrep.InvalidArgumentError, match=r"publish its state_dict\(\)"):
        client.publish(name, model)


def test_like_gives_classes_and_kinds_of_array_back(client, name):
    import jax
    import optax

    weights = {"w": jax.numpy.ones(2)}
    tree = {
        "optimizer": optax.adam(1).init(weights),
        "key": jax.random.key(3),
        "more": Moments(np.ones(2), 4),
    }
    client.publish(name, tree)
    assert_equal(client.fetch(name)["more"], {"mean": np.ones(2), "count": 4})
    fetched = client.fetch(name, like=tree)
    assert jax.tree.structure(fetched) == jax.tree.structure(tree) and fetched["key"] == tree["key"]
    assert isinstance(fetched["optimizer"][0].mu["w"], jax.Array)


def test_a_name_keeps_its_last_versions_and_never_reuses_a_number(client, name):
    for number in range(5):
        assert client.publish(name, np.full(2, number + 1), if_latest=number) == number + 1
    assert client.versions(name) == [3, 4, 5] and client.names()[name] == 5
    assert client.fetch(name, 3)[0] == 3
    with pytest.raises(crossrep.Error, match="has no version 2"):
        client.fetch(name, 2)
    with pytest.raises(crossrep.Error, match="its latest version is 5, not 4"):
        client.publish(name, np.zeros(2), if_latest=4)
    client.delete(name, 5)
    assert (client.fetch(name)[0], client.publish(name, 0, keep=1), client.versions(name)) == (4, 6, [6])
    client.delete(name)
    with pytest.raises(crossrep.Error, match="nothing is published"):
        client.fetch(name)


def test_of_publishers_that_require_the_same_version_one_wins(client, name):
    def tries(number):
        try:
            return client.publish(name, np.full(1 << 20, number), if_latest=0)
        except crossrep.Error:
            return None

    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        outcomes = list(threads.map(tries, range(6)))
    assert outcomes.count(None) == 5 and (client.fetch(name) == outcomes.index(1)).all()


def test_a_subscriber_waits_for_the_first_and_then_gets_the_latest_without_loss(server, client, name):
    impatient = crossrep.Client(server, timeout=0.2).subscribe(name)
    with pytest.raises(crossrep.TimeoutError):
        next(impatient)
    chance, versions = np.random.default_rng(0), client.subscribe(name)
    tree = {"w": chance.normal(size=3 << 20).astype(ml_dtypes.bfloat16), "b": np.zeros(5), "same": np.ones(9)}
    for share, count in [(0, 1), (0.01, 1), (0.01, 5), (1, 1), (0, 1), (0.3, 2)]:
        for _ in range(count):
            tree["w"][chance.random(tree["w"].size) < share] += 1
            tree["b"] = np.resize(tree["b"] + 1, 5 + count)
            published = client.publish(name, tree)
        version, fetched = next(versions)
        assert version == published and all(fetched[key].tobytes() == tree[key].tobytes() for key in tree)
        # What the caller does to its arrays does not reach the next version.
        fetched["w"][:] = fetched["same"][:] = 0


def subscribes():
    for version, tree in crossrep.Client(os.environ["SERVER"]).subscribe("policy"):
        assert (tree == version).all()
        print("has", version)


def test_a_frozen_subscriber_holds_up_nobody_and_memory_stays_bounded():
    with Pool(2, memory="256MiB") as pool, Process(calling(subscribes), SERVER=pool.url) as subscriber:
        client = crossrep.Client(pool.url)
        client.publish("policy", np.full(1 << 20, 1.0))
        subscriber.expect("has 1")
        for number in range(2, 50):
            client.publish("policy", np.full(1 << 20, float(number)))
            subscriber.child.send_signal(signal.SIGSTOP)
        subscriber.child.send_signal(signal.SIGCONT)
        subscriber.expect("has 49")
        client.delete("policy")
        wait_for(lambda: not any(pool.buffer_bytes().values()))


def test_a_version_with_no_room_beside_its_own_upload_is_refused():
    with (
        Pool(1, memory="64MiB", flags=["--warm-up=1s"]) as pool,
        pytest.raises(crossrep.Error, match="^cannot publish.*a version needs room beside"),
    ):
        crossrep.Client(pool.url, timeout=120).publish("large", [np.ones(3), np.ones(40 << 17)])


def test_a_version_outlives_a_worker_and_the_coordinator():
    with Pool(3, heartbeat_timeout="2s") as pool:
        client, tree = crossrep.Client(pool.url), [np.arange(1 << 18) + number for number in range(6)]
        client.publish("policy", tree, labels={"a": "b"})
        assert "only in memory" in pool.command("status")
        pool.kill(pool.workers[0])
        assert_equal(client.fetch("policy"), tree)
        client.publish("gone", np.ones(1), keep=1)
        next(client.subscribe("gone"))
        client.delete("gone", client.publish("gone", np.zeros(1)))
        # The workers have heard of that once they have answered something later.
        client.publish("later", tree, copies=3)
        pool.restart_coordinator()
        assert "gone" not in client.names()
        assert_equal(client.fetch("policy"), tree)
        assert (client.names()["policy"].labels, client.publish("policy", 1)) == ({"a": "b"}, 2)


def test_runs_take_and_publish_names(client, name):
    import jax

    mesh = jax.sharding.AbstractMesh((2,), ("i",))
    rows = jax.NamedSharding(mesh, jax.P("i"))

    def step(state, rate):
        return {"w": state["w"] * rate, "steps": (state["steps"][0] + 1,)}

    state = {"w": np.arange(8, dtype="f"), "steps": (np.int32(0),)}
    program = client.compile(jax.jit(step, in_shardings=({"w": rows, "steps": None}, None)), state, 2.0)
    client.publish(name, program.resident(state, 2.0))
    run = client.start(program, client.refer(name), 3.0, output=name, labels={"by": "a run"})
    version = client.run(run.id).wait()
    assert (version, version.labels) == (2, {"by": "a run"})
    assert_equal(client.fetch(name), {"w": state["w"] * 6, "steps": (2,)})
    resident = client.fetch(name, resident=True)
    assert_array_equal(program(client.refer(name, 1), 1.0)["w"], state["w"] * 2)
    client.delete(name)
    assert_array_equal(program(resident, 1.0)["w"], state["w"] * 6)


def test_the_commands_put_run_get_list_and_remove(tmp_path):
    with Pool(2) as pool:
        np.savez(tmp_path / "in.npz", weights=np.ones(3, "f"), gradient=np.array([[2] * 3, [4] * 3], "f"))
        assert "version 1" in pool.command("put", "in", tmp_path / "in.npz", "--label=a=b")
        assert "version 1" in pool.command("run", SGD_STEP, "--inputs=@in", "--output=@out")
        run = pool.command("run", SGD_STEP, "--inputs=@in:1", "--output=@out", "--detach").strip()
        assert crossrep.Client(pool.url).run(run).wait() == 2
        pool.command("get", "out", tmp_path / "out.npz")
        assert_array_equal(np.load(tmp_path / "out.npz")["out0"], [[-0.5] * 3] * 2)
        assert "a=b" in pool.command("ls") and "gradient" in pool.command("ls", "in:1")
        assert "nothing is published" in pool.command("rm", "in", "missing", status=1)
        pool.command("rm", "in", "out:1")
        assert crossrep.Client(pool.url).names() == {"out": 2}
