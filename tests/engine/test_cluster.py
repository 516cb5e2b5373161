"""The same tasks on a real cluster of processes."""

import json
import os
import pickle
import threading
import time
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster, get_task_stream
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from support import B, assert_exact, make_data, model_bytes, write_h5

from streampca import ClusterError, InputError, StreamingPCA
from streampca.engine.execute import cluster as clusters
from streampca.engine.execute import cuts

pytestmark = pytest.mark.xdist_group("cluster")


@pytest.fixture(scope="module")
def client():
    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, worker_dashboard_address="127.0.0.1:0", **options
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


INPUTS = {
    "two-row chunks": lambda: write_h5("x.h5", B, chunks=(2, 3)),
    "float32 products": lambda: write_h5("x.h5", make_data(140_000, 64, dtype=np.float32)),
    "gram": lambda: write_h5("x.h5", make_data(30, 9000)),
    "gram by rows": lambda: write_h5("x.h5", make_data(30, 20_000), chunks=(1, 20_000)),
    "iterative": lambda: make_data(100, 60),
    "sparse": lambda: sparse.random_array((300, 40), density=0.1, rng=0),
    "dask": lambda: da.from_array(make_data(), (30, 4)) + 1,
}


@pytest.mark.parametrize("name", INPUTS)
def test_the_same_bytes_as_on_threads(client, name):
    X, solver = INPUTS[name](), "iterative" if name == "iterative" else "auto"
    on_threads = StreamingPCA(3, solver=solver).fit(X)
    on_cluster = StreamingPCA(3, solver=solver, scheduler=client).fit(X)
    assert_array_equal(on_cluster.components_, on_threads.components_)
    assert_array_equal(on_cluster.explained_variance_, on_threads.explained_variance_)
    assert_array_equal(on_cluster.transform(X), on_threads.transform(X))


def test_the_active_client_is_used_and_workers_write_zarr(client):
    X = make_data(400_000, 8)
    pca = StreamingPCA(4).fit(write_h5("x.h5", X))
    with Client(client.scheduler.address) as active, get_task_stream(active) as stream:
        pca.transform_to("x.h5", "s.zarr")
    assert len(stream.data) > 1
    assert max(task["nbytes"] for task in stream.data) < 1000
    assert_allclose(zarr.open("s.zarr")["scores"][...], pca.transform(X))


def test_the_command_line_by_address_and_by_file(client, cli):
    write_h5("x.h5", make_data())
    Path("scheduler.json").write_text(json.dumps({"address": client.scheduler.address}))
    cli.json("fit", "x.h5", "-o", "threads.h5")
    cli.json("fit", "x.h5", "-o", "a.h5", "--scheduler", client.scheduler.address)
    cli.json("update", "b.h5", "x.h5", "--scheduler", "scheduler.json")
    assert model_bytes("a.h5") == model_bytes("b.h5") == model_bytes("threads.h5")


def test_clone_and_pickle(client):
    pca = StreamingPCA(2, scheduler=client).fit(B)
    assert clone(pca).scheduler is pca.scheduler is client
    copy = pickle.loads(pickle.dumps(pca))
    assert copy.scheduler == client.scheduler.address
    assert_exact(copy.fit(B), B)


def test_errors_keep_their_place(client):
    with pytest.raises(InputError, match=r"x\.h5:X: row 0, column 0 holds infinity"):
        StreamingPCA(scheduler=client).fit(write_h5("x.h5", B * np.inf))


def test_a_worker_with_another_version(client):
    def pretend(version):
        import streampca

        streampca.__version__ = version

    client.run(pretend, "0.0.1")
    try:
        with pytest.raises(ClusterError, match=r"has streampca 0\.0\.1"):
            StreamingPCA(scheduler=client).fit(B)
    finally:
        client.run(pretend, clusters.__version__)


@pytest.mark.skipif(
    not os.path.exists("/proc/self/cwd"), reason="needs a path that differs by process"
)
@pytest.mark.parametrize("name", ["x.h5", "x.zarr"])
def test_a_worker_that_cannot_see_the_file(client, name):
    write_h5("x.h5", B)
    zarr.create_array("x.zarr", data=B)
    with pytest.raises(ClusterError, match="cannot see"):
        StreamingPCA(scheduler=client).fit(f"/proc/self/cwd/{name}")


@pytest.mark.parametrize("scheduler", ["tcp://127.0.0.1:1", "absent.json"])
def test_an_unreachable_scheduler(cli, monkeypatch, scheduler):
    monkeypatch.setattr(clusters, "_CONNECT_SECONDS", 0.5)
    command = ["fit", write_h5("x.h5", B), "-o", "m.h5", "--scheduler", scheduler]
    assert "cannot be reached" in cli.error(*command, status=1)


def test_a_worker_killed_in_mid_pass(client, monkeypatch):
    monkeypatch.setattr(cuts, "_MOST_TASK", 300_000)
    path = write_h5("x.h5", make_data(300_000, 16))
    address, victim = next(iter(client.run(os.getpid).items()))
    executed = lambda: client.run(lambda dask_worker: dask_worker.state.executed_count)[address]  # noqa: E731
    before = executed()

    def kill_once_it_works():
        while executed() < before + 3:
            time.sleep(0.005)
        os.kill(victim, 9)

    (killer := threading.Thread(target=kill_once_it_works, daemon=True)).start()
    pca = StreamingPCA(3, scheduler=client).fit(path)
    killer.join()
    assert_array_equal(pca.components_, StreamingPCA(3).fit(path).components_)
    client.wait_for_workers(2)


def test_the_plan_for_100_terabytes(cli):
    zarr.create_array("huge.zarr", shape=(25 * 10**9, 1000), chunks=(10_000, 1000), dtype="f4")
    plan = cli.json("fit", "huge.zarr", "-o", "m.h5", "--dry-run", "--unwritten", "fill")
    assert 100e12 / plan["tasks"] < 300e6
    assert plan["predicted_memory"] < 1e9


@pytest.mark.parametrize("scheduler", ["client", "threads"])
def test_a_persisted_collection(client, scheduler):
    X = make_data(2000, 6)
    persisted = client.persist(da.from_array(X, (100, 6)) + 1)
    pca = StreamingPCA(3, scheduler=client if scheduler == "client" else scheduler)
    assert_exact(pca.fit(persisted), X)
    if scheduler == "client":
        assert_exact(pca.fit(persisted - persisted.mean(0)), X)
