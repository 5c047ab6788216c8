"""Names and background runs in a store: a folder, and a bucket on a real S3 server."""

import concurrent.futures
import contextlib
import json
import os
import random
import shutil
import socket
import threading
import time
import urllib.request
import uuid
from pathlib import Path

import crossrep
import numpy as np
import pytest
import safetensors.numpy
from harness import ROOT, Process, wait_for
from numpy.testing import assert_array_equal, assert_equal
from pool_harness import Pool

SGD_STEP = ROOT / "examples/sgd_step.txtpb"
KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "only-for-this-test"}
# A run that counts for as long as its argument says, and then doubles its array.
SLOW = """HloModule slow
is_below { s = (s64[], s64[]) parameter(0)
  i = s64[] get-tuple-element(s), index=0
  n = s64[] get-tuple-element(s), index=1
  ROOT below = pred[] compare(i, n), direction=LT }
count { s = (s64[], s64[]) parameter(0)
  i = s64[] get-tuple-element(s), index=0
  n = s64[] get-tuple-element(s), index=1
  one = s64[] constant(1)
  next = s64[] add(i, one)
  ROOT t = (s64[], s64[]) tuple(next, n) }
ENTRY main { n = s64[] parameter(0)
  x = f64[1000000] parameter(1)
  zero = s64[] constant(0)
  start = (s64[], s64[]) tuple(zero, n)
  end = (s64[], s64[]) while(start), condition=is_below, body=count
  i = s64[] get-tuple-element(end), index=0
  twice = f64[1000000] add(x, x)
  ROOT t = (s64[], f64[1000000]) tuple(i, twice) }"""


def pool_on(store, workers, *flags, **variables):
    return Pool(workers, flags=[f"--store={store}", *flags], **variables)


class Bucket(contextlib.ExitStack):
    """SeaweedFS on loopback. Its address and keys are always given, so that no cloud's metadata service is looked for."""

    def __init__(self, folder):
        super().__init__()
        identity = {"name": "tester", "actions": ["Admin", "Read", "Write", "List"]}
        identity["credentials"] = [dict(zip(["accessKey", "secretKey"], KEYS.values()))]
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        with contextlib.ExitStack() as sockets:
            names = [
                f"{part}.port{kind}" for part in ["master", "volume", "filer", "s3"] for kind in ["", ".grpc"]
            ]
            ports = {
                it: sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
                for it in names
            }
        command = ["weed", "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json", "-ip=127.0.0.1"]
        command += [
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            "-s3.port.iceberg=0",
            "-master.volumeSizeLimitMB=256",
        ]
        self.server = self.enter_context(
            Process([*command, *(f"-{it}={port}" for it, port in ports.items())])
        )
        self.callback(self.server.child.kill)
        self.filer = f"http://127.0.0.1:{ports['filer.port']}/buckets/weights"
        address = f"http://127.0.0.1:{ports['s3.port']}"
        self.variables = KEYS | {"AWS_ENDPOINT": address, "AWS_ALLOW_HTTP": "true", "AWS_REGION": "us-east-1"}
        wait_for(lambda: self._is_up(ports["s3.port"]))

    def _is_up(self, port):
        assert self.server.child.poll() is None, self.server.output
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", port)).close()
            request = urllib.request.Request(f"{self.filer}/ready", b"ready" * 1000, method="PUT")
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).status < 300


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    if not shutil.which("weed"):
        assert "TESTS_HAVE_ALL_PROGRAMS" not in os.environ, "weed is missing"
        pytest.skip("it needs SeaweedFS's weed")
    with Bucket(tmp_path_factory.mktemp("bucket")) as bucket:
        yield bucket


@pytest.fixture(params=["folder", "bucket"])
def store(request, tmp_path):
    """Its URL, and the variables that reach it."""
    if request.param == "folder":
        return tmp_path / "store", {}
    return f"s3://weights/{uuid.uuid4().hex}", request.getfixturevalue("bucket").variables


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.glob("*/**/*") if path.is_file())


def needed_files(folder):
    """The manifests, and the files that they list."""
    needed = set()
    for path in folder.glob("*/names/*/*.json"):
        with contextlib.suppress(FileNotFoundError):
            shards = [
                shard for tensor in json.loads(path.read_text())["tensors"] for shard in tensor["shards"]
            ]
            needed |= {path, *(path.with_name(shard["file"]) for shard in shards)}
    return sorted(str(path.relative_to(folder)) for path in needed)


def test_versions_and_runs_outlive_every_process(store):
    import jax

    url, variables = store
    rows = jax.NamedSharding(jax.sharding.AbstractMesh((3,), ("i",)), jax.P("i"))
    tiled, large = np.arange(3 << 21, dtype="f").reshape(6, -1), np.arange(1e6)
    with pool_on(url, 3, **variables) as pool:
        client = crossrep.Client(pool.url)
        (tiles,) = client.compile(jax.jit(lambda x: x, in_shardings=rows), tiled).upload(tiled)
        assert client.publish("tiles", {"x": tiles}, labels={"a": "b"}).is_durable
        client.publish("in", {"weights": np.ones(3, "f"), "gradient": np.full(3, 2, "f")})
        finished = pool.command("run", SGD_STEP, "--inputs=@in", "--output=@out", "--detach").strip()
        client.run(finished).wait()
        program = client.load(SLOW)
        endless = client.start(program, np.int64(1 << 62), large, output="never")
        waiting = crossrep.Client(pool.url, selector={"zone": "new"}, wait_for_pool=True)
        client.publish("large", large)
        queued = waiting.start(waiting.load(SLOW), np.int64(5), client.refer("large"), output="later")
        with pytest.raises(crossrep.Error, match=f"run {queued.id} takes version 1"):
            client.delete("large")
        pool.kill()

    with pool_on(url, 2, CROSSREP_LABELS="zone=new", **variables) as pool:
        client = crossrep.Client(pool.url, timeout=120)
        assert client.run(finished).wait() == client.run(queued.id).wait() == 1
        assert_array_equal(client.fetch("out")["out0"], np.zeros((2, 3)))
        assert_equal([it[0] for it in client.fetch("later")], [5, large * 2])
        assert_array_equal(client.fetch("tiles")["x"], tiled)
        assert client.compile(lambda x: x[5, -1], tiled)(client.refer("tiles")["x"]) == tiled[5, -1]
        assert list(client.names()) == ["in", "large", "later", "out", "tiles"]
        client.delete("large")
        client.publish("large", 0)
        assert client.names()["tiles"].labels == {"a": "b"}
        wait_for(
            lambda: any(endless.id[:8] in it and "running" in it for it in pool.command("runs").splitlines())
        )
        client.run(endless.id).cancel()
        with pytest.raises(crossrep.Error, match="cancelled"):
            client.run(endless.id).wait()
        if isinstance(url, Path):
            wait_for(lambda: len(os.listdir(url / "default/names")) == 5)


def tree_of(number):
    return {"number": number, "arrays": [np.full(size, number) for size in (1, 5_000, 40_000)]}


def test_every_acknowledged_version_is_whole_after_a_hundred_kills(tmp_path):
    chance, stop, acknowledged = random.Random(1), threading.Event(), []

    def publish():
        while not stop.is_set():
            number = len(acknowledged) + 1
            client.publish("few", tree_of(number), keep=2)
            acknowledged.append(client.publish("all", tree_of(number), keep=10_000))

    def await_publishing():
        count = len(acknowledged)
        wait_for(lambda: len(acknowledged) > count or publisher.done() and publisher.result())

    with pool_on(tmp_path, 2) as pool, concurrent.futures.ThreadPoolExecutor() as threads:
        client, living = crossrep.Client(pool.url, wait_for_pool=True), list(pool.workers)
        publisher = threads.submit(publish)
        try:
            for _ in range(100):
                await_publishing()
                time.sleep(chance.uniform(0, 0.03))
                victims = chance.choice([[pool.coordinator], living[:1], [pool.coordinator, *living]])
                pool.kill(*victims)
                seen = len(acknowledged)
                if pool.coordinator in victims:
                    pool.serve()
                pool.add_workers(sum(worker in victims for worker in living))
                living = [worker for worker in pool.workers if worker.child.poll() is None]
                latest = client.fetch("few")
                assert latest["number"] >= seen
                assert_equal(latest, tree_of(latest["number"]))
        finally:
            stop.set()
        publisher.result()
        pool.kill()

    with pool_on(tmp_path, 1) as pool:
        client = crossrep.Client(pool.url)
        assert client.versions("all") == acknowledged == list(range(1, len(acknowledged) + 1))
        for version in acknowledged:
            assert_equal(client.fetch("all", version), tree_of(int(version)))
        wait_for(lambda: files_in(tmp_path) == needed_files(tmp_path))


def test_versions_leave_memory_and_come_back(tmp_path):
    with pool_on(tmp_path, 2, memory="64MiB") as pool:
        client = crossrep.Client(pool.url)
        for number in range(10):
            client.publish(f"name {number}", np.full(1 << 21, number))
        assert all((client.fetch(f"name {number}") == number).all() for number in range(10))
        ramp = client.load("HloModule m\nENTRY main { ROOT x = s32[10000000] iota(), iota_dimension=0 }")
        assert ramp.resident()[0].shape == (10_000_000,)


def ramp_of(mebibytes):
    return f"HloModule m\nENTRY main {{ ROOT x = s32[{mebibytes << 18}] iota(), iota_dimension=0 }}"


def test_an_idle_version_gives_way_to_a_run_that_waits_for_the_pool(tmp_path):
    with pool_on(tmp_path, 1, memory="64MiB") as pool:
        client = crossrep.Client(pool.url, wait_for_pool=True, timeout=120)
        client.publish("idle", np.ones(24 << 17))
        assert "Short of copies" not in pool.command("status")
        assert client.load(ramp_of(48)).resident()[0].shape == (48 << 18,)


def joining(*mebibytes):
    """A program that joins arrays of f64 of these sizes."""
    names = ", ".join(f"p{place}" for place in range(len(mebibytes)))
    lines = [f"p{place} = f64[{size << 17}] parameter({place})" for place, size in enumerate(mebibytes)]
    lines.append(f"ROOT all = f64[{sum(mebibytes) << 17}] concatenate({names}), dimensions={{0}}")
    return "HloModule m\nENTRY main {\n" + "\n".join(lines) + "}"


def negating(mebibytes):
    shape = f"f64[{mebibytes << 17}]"
    return f"HloModule m\nENTRY main {{ x = {shape} parameter(0)\n ROOT y = {shape} negate(x) }}"


def test_a_run_that_can_never_fit_beside_its_own_tensors_is_refused(tmp_path):
    with pool_on(tmp_path, 1, "--warm-up=1s", memory="64MiB") as pool:
        client, array = crossrep.Client(pool.url, timeout=120), np.ones(24 << 17)
        for name in "ab":
            client.publish(name, array)
        a, b, program = client.refer("a"), client.refer("b"), client.load(joining(24, 24))
        for attempt in [
            lambda: program(a, a),
            lambda: client.start(program, a, a, output="c").wait(),
            lambda: client.start(program, array, a, output="c").wait(),
            lambda: client.load(joining(24, 24, 24))(a, b, array),
        ]:
            with pytest.raises(crossrep.Error, match="MiB available") as refusal:
                attempt()
            assert not isinstance(refusal.value, crossrep.TimeoutError)


def test_what_fits_alone_takes_turns_and_needs_no_second_room_to_be_published(tmp_path):
    with pool_on(tmp_path, 1, "--warm-up=1s", memory="64MiB") as pool:
        client, program = crossrep.Client(pool.url, timeout=120), negating(24)
        large = {"small": np.arange(3), "large": np.arange(40 << 17)}
        client.publish("large", large)
        assert_equal(client.fetch("large"), large)
        for number in range(3):
            client.publish(f"in {number}", np.full(24 << 17, float(number)))
        arguments = [*(client.refer(f"in {number}") for number in range(3)), np.full(24 << 17, 3.0)]
        runs = [client.start(client.load(program), it, output=f"out {n}") for n, it in enumerate(arguments)]
        assert [run.wait() for run in runs] == [1] * 4
        with concurrent.futures.ThreadPoolExecutor(4) as threads:
            results = threads.map(client.fetch, [f"out {number}" for number in range(4)])
            assert all((result[0] == -number).all() for number, result in enumerate(results))


def test_queued_runs_whose_results_do_not_fit_together_all_publish(tmp_path):
    with pool_on(tmp_path, 0, "--warm-up=1s", memory="64MiB") as pool:
        client = crossrep.Client(pool.url, wait_for_pool=True, timeout=120)
        program = client.load(ramp_of(20))
        runs = [client.start(program, output=f"out {number}") for number in range(6)]
        pool.add_workers(1)
        assert [run.wait() for run in runs] == [1] * 6


def test_other_tools_read_a_version_and_write_a_checkpoint_for_one(tmp_path):
    tensors, checkpoint = (
        {"a.w": np.arange(6.0).reshape(2, 3), "b": np.ones(2, "f")},
        tmp_path / "default/model",
    )
    checkpoint.mkdir(parents=True)
    files = {name: f"model-{name}.safetensors" for name in tensors}
    for name, file in files.items():
        safetensors.numpy.save_file({name: tensors[name]}, checkpoint / file, {"format": "pt"})
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    with pool_on(tmp_path, 2) as pool:
        client = crossrep.Client(pool.url)
        client.publish_checkpoint("../model", "model")
        for path in ["../default/model", str(checkpoint), "model/../model"]:
            with pytest.raises(crossrep.InvalidArgumentError, match="a plain path within"):
                client.publish_checkpoint("model", path)
        index = {"weight_map": files | {"lost": files["b"]}}
        (checkpoint / "model.safetensors.index.json").write_text(json.dumps(index))
        with pytest.raises(crossrep.Error, match="which none of its files has"):
            client.publish_checkpoint("model", "model")
        shutil.rmtree(checkpoint)
        assert_equal(client.fetch("../model"), tensors)
    (manifest,) = tmp_path.glob("default/names/*/*.json")
    for tensor in json.loads(manifest.read_text())["tensors"]:
        (shard,) = tensor["shards"]
        stored = safetensors.numpy.load_file(manifest.with_name(shard["file"]))
        assert_array_equal(stored[shard["key"]], tensors[tensor["name"]])


def test_each_owner_has_names_of_its_own(tmp_path):
    tokens = {owner: f"token-of-{owner}-for-a-test" for owner in ["alice", "bob", "worker"]}
    (tmp_path / "clients").write_text(f"alice:{tokens['alice']}\nbob:{tokens['bob']}\n")
    (tmp_path / "workers").write_text(tokens["worker"])
    files = {
        "CROSSREP_CLIENT_TOKEN_FILE": tmp_path / "clients",
        "CROSSREP_WORKER_TOKEN_FILE": tmp_path / "workers",
    }
    with pool_on(tmp_path / "store", 1, CROSSREP_TOKEN=tokens["worker"], **files) as pool:
        alice, bob = (
            crossrep.Client(pool.url, credentials=crossrep.Credentials(token=tokens[it]))
            for it in ["alice", "bob"]
        )
        alice.publish("policy", np.ones(1))
        assert bob.names() == {}
        for attempt in [bob.fetch, bob.delete]:
            for name in ["policy", "../../alice/names/policy"]:
                with pytest.raises(crossrep.Error, match="nothing is published"):
                    attempt(name)
        assert (bob.publish("policy", np.zeros(1)), alice.fetch("policy"), bob.fetch("policy")) == (1, 1, 0)
        assert "alice: policy" in pool.command("ls", "policy", "--owner=alice")
        assert "No names" in pool.command("ls", "--owner=default")
        pool.command("rm", "policy", "--owner=alice")
        assert (alice.names(), bob.names()) == ({}, {"policy": 1})
    assert sorted(os.listdir(tmp_path / "store")) == [".lock", "alice", "bob"]


def test_a_store_that_takes_no_more_gives_an_error_and_keeps_nothing_of_the_attempt(tmp_path):
    import resource

    with pool_on(tmp_path, 2) as pool:
        client = crossrep.Client(pool.url)
        client.publish("policy", tree_of(1))
        before = files_in(tmp_path)
        resource.prlimit(pool.coordinator.child.pid, resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        for size in [1 << 18, 1 << 22]:
            with pytest.raises(crossrep.Error, match="cannot publish.*the store"):
                client.publish("policy", [np.ones(size), np.ones(3)])
            wait_for(lambda: files_in(tmp_path) == before)
        assert_equal(client.fetch("policy"), tree_of(1))
        assert client.publish("policy", tree_of(2)) == 2


def test_a_bucket_that_is_down_or_refuses_gives_an_error(bucket):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = {"AWS_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        for wrong in [down, {"AWS_SECRET_ACCESS_KEY": "wrong"}]:
            with pool_on("s3://weights/none", 1, **bucket.variables | wrong) as pool:
                with pytest.raises(crossrep.Error, match="the store"):
                    crossrep.Client(pool.url).publish("policy", np.ones(1))
                assert pool.status()["store_problem"]


def test_a_second_coordinator_waits_for_the_folder(tmp_path):
    with pool_on(tmp_path, 1) as first:
        crossrep.Client(first.url).publish("policy", np.ones(1))
        with pool_on(tmp_path, 1) as second:
            with pytest.raises(crossrep.Error, match="another coordinator is using the store"):
                crossrep.Client(second.url).publish("policy", np.zeros(1))
            first.kill()
            wait_for(lambda: not second.status().get("store_problem"))
            assert crossrep.Client(second.url).publish("policy", np.zeros(1)) == 2


def test_a_second_coordinator_takes_the_bucket_and_the_first_changes_nothing_more(bucket):
    url = f"s3://weights/{uuid.uuid4().hex}"
    with pool_on(url, 1, **bucket.variables) as first:
        stale = crossrep.Client(first.url, timeout=120)
        stale.publish("policy", np.ones(1))
        versions = stale.subscribe("policy")
        next(versions)
        endless = stale.start(stale.load(SLOW), np.int64(1 << 62), np.arange(1e6), output="never")
        with pool_on(url, 1, **bucket.variables) as second:
            assert crossrep.Client(second.url).publish("policy", np.zeros(1)) == 2
            endless.cancel()
            attempts = [
                endless.wait,
                lambda: stale.publish("policy", np.full(1, 5.0)),
                lambda: stale.delete("policy"),
                lambda: next(versions),
                lambda: stale.fetch("policy"),
            ]
            for attempt in attempts:
                with pytest.raises(crossrep.Error, match="another coordinator has taken the store"):
                    attempt()
            assert first.status()["store_problem"]
        first.restart_coordinator()
        assert (stale.versions("policy"), stale.fetch("policy", 1), stale.fetch("policy")) == ([1, 2], 1, 0)


def test_a_damaged_file_is_named_and_harms_no_other_version(tmp_path):
    with pool_on(tmp_path, 1) as pool:
        crossrep.Client(pool.url).publish("policy", np.full(9, 1.0))
        (file,) = tmp_path.rglob("*.safetensors")
        crossrep.Client(pool.url).publish("policy", np.full(9, 2.0))
    file.write_bytes(file.read_bytes()[:-1] + b"\0")
    with pool_on(tmp_path, 1) as pool:
        with pytest.raises(crossrep.Error, match=f"damaged in the file {file.name}"):
            crossrep.Client(pool.url).fetch("policy", 1)
        assert crossrep.Client(pool.url).fetch("policy")[0] == 2


def test_a_manifest_whose_files_are_gone_is_no_version_and_displaces_none(tmp_path):
    with pool_on(tmp_path, 1) as pool:
        crossrep.Client(pool.url).publish("policy", np.full(9, 1.0))
        kept = set(tmp_path.rglob("*.safetensors"))
        crossrep.Client(pool.url).publish("policy", np.full(9, 2.0))
    (late,) = tmp_path.rglob("00000002-*.json")
    late.write_text(json.dumps(json.loads(late.read_text()) | {"keep": 1}))
    for file in set(tmp_path.rglob("*.safetensors")) - kept:
        file.unlink()
    with pool_on(tmp_path, 1) as pool:
        client = crossrep.Client(pool.url)
        assert (client.versions("policy"), client.fetch("policy")[0]) == ([1], 1)
        assert client.publish("policy", 0) == 3


def test_the_store_of_format_1_opens(tmp_path):
    shutil.copytree(ROOT / "tests/released/store-1", tmp_path / "store")
    with pool_on(tmp_path / "store", 2, CROSSREP_LABELS="zone=new") as pool:
        client = crossrep.Client(pool.url, timeout=120)
        tree = client.fetch("policy/é")
        assert client.names()["policy/é"].labels == {"step": "100"} and tree["steps"] == (100, "text", None)
        assert_array_equal(tree["tiles"], np.arange(12).reshape(4, 3))
        assert_array_equal(tree["whole"], [0.5, 1.5])
        # One run had finished, and one was queued.
        runs = [path.stem for path in (tmp_path / "store/default/runs").iterdir()]
        assert sorted(client.run(run).wait().name for run in runs) == ["finished", "queued"]
        assert_array_equal(client.fetch("queued")[0], client.fetch("finished")[0])
