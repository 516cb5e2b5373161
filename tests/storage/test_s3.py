"""Inputs, outputs and models on a real S3 server on loopback, whose reads can fail."""

import io
import json
import threading
from collections import Counter
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
import s3fs
import zarr
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from numpy.testing import assert_allclose
from support import assert_exact, make_data, write_h5
from werkzeug.serving import make_server

from streampca import (
    InputError,
    ModelError,
    OutputError,
    StorageError,
    StreamingPCA,
    load,
    open_source,
)
from streampca.engine.execute import cuts
from streampca.engine.execute.checkpoint import Checkpoint
from streampca.storage import locations
from streampca.storage import s3 as uploads

pytestmark = pytest.mark.xdist_group("s3")
X = make_data(3000)
SECRET = "dummy-secret-key"


class Store:
    #: Requests for paths that hold this text are answered with 503.
    unavailable = None

    def __init__(self):
        self.app, self.failures, self.reads = (
            DomainDispatcherApplication(create_backend_app),
            0,
            Counter(),
        )

    def __call__(self, environ, start_response):
        if self.unavailable and self.unavailable in environ["PATH_INFO"]:
            start_response("503 Service Unavailable", [("Content-Length", "0")])
            return []
        if environ["REQUEST_METHOD"] == "GET" and environ["PATH_INFO"].count("/") > 1:
            self.reads[request := (environ["PATH_INFO"], environ.get("HTTP_RANGE"))] += 1
            if (
                self.reads[request] <= self.failures
                and sum(self.reads.values()) % 3 < self.failures
            ):
                start_response("500 Internal Server Error", [("Content-Length", "0")])
                return []
        return self.app(environ, start_response)


@pytest.fixture(scope="module")
def server():
    server = make_server("127.0.0.1", 0, Store(), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()


@pytest.fixture
def s3(server, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(locations, "RETRY_PAUSES", (0, 0, 0))
    options = {"key": "dummy", "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{server.port}"}
    # With the client's own retries off, only streampca's are left.
    options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    files = s3fs.S3FileSystem(**options, use_listings_cache=False)
    files.mkdir("bucket")
    files.options, server.app.failures = options, 0
    server.app.reads.clear()
    yield files
    server.app.unavailable = None
    files.rm("bucket", recursive=True)


def upload(s3, name):
    if name.endswith(".zarr"):
        zarr.create_array(name, data=X, chunks=(500, 6))
    elif name.endswith(".parquet"):
        pd.DataFrame(X, columns=list("abcdef")).to_parquet(name, row_group_size=1000)
    elif name.endswith(".npy"):
        np.save(name, X)
    else:
        write_h5(name, X, compression="gzip" if "gzip" in name else None)
    s3.put(name, f"bucket/{name}", recursive=True)
    return f"s3://bucket/{name}"


@pytest.mark.parametrize("name", ["x.h5", "gzip.h5", "x.zarr", "x.npy", "x.parquet"])
@pytest.mark.parametrize("failures", [0, 1])
def test_inputs(s3, server, name, failures):
    url = upload(s3, name)
    server.app.failures = failures
    pca = StreamingPCA(3).fit(open_source(url, storage_options=s3.options))
    assert_exact(pca, X)
    assert (pca.summary_["passes"], pca.summary_["absent_chunks"]) == (1, 0)


def test_each_chunk_is_fetched_once(s3, server):
    StreamingPCA(3).fit(open_source(upload(s3, "x.zarr"), storage_options=s3.options))
    assert [count for (path, _), count in server.app.reads.items() if "/c/" in path] == [1] * 6


def test_a_store_that_stays_down(s3, server):
    source = open_source(upload(s3, "x.zarr"), storage_options=s3.options)
    server.app.failures = 99
    with pytest.raises(StorageError, match=r"s3://bucket/x\.zarr"):
        StreamingPCA().fit(source)


def test_the_whole_job_by_url(s3, cli):
    options, url = ("--storage-options", json.dumps(s3.options)), upload(s3, "x.zarr")
    cli.json("fit", url, "-o", "s3://bucket/m.h5", "-k", 3, "--checkpoint-every", 0, *options)
    cli.json("transform", "s3://bucket/m.h5", url, "-o", "s3://bucket/s.zarr", *options)
    cli.json(
        "inverse", "s3://bucket/m.h5", "s3://bucket/s.zarr", "-o", "s3://bucket/back.npy", *options
    )
    assert s3.ls("bucket") == [
        f"bucket/{name}" for name in ("back.npy", "m.h5", "s.zarr", "x.zarr")
    ]
    pca = load("s3://bucket/m.h5", s3.options)
    assert_allclose(
        zarr.open("s3://bucket/s.zarr", storage_options=s3.options)["scores"], pca.transform(X)
    )
    assert_allclose(
        np.load(io.BytesIO(s3.cat("bucket/back.npy"))), pca.inverse_transform(pca.transform(X))
    )
    assert SECRET.encode() not in s3.cat("bucket/m.h5")
    assert "local" in cli.error("update", "s3://bucket/m.h5", url, *options)
    assert "never replaced" in cli.error(
        "transform", "s3://bucket/m.h5", url, "-o", "s3://bucket/s.zarr", "--overwrite", *options
    )


def test_updates_go_by_etag(s3, server, cli):
    command = ("update", "m.h5", "s3://bucket/*.h5", "--storage-options", json.dumps(s3.options))
    upload(s3, "x.h5")
    cli.json(*command)
    server.app.reads.clear()
    assert (cli.json(*command)["rows_read"], server.app.reads) == (0, {})
    s3.put(write_h5("x.h5", X + 1), "bucket/x.h5")
    assert "have changed" in cli.error(*command)


def test_a_signed_url_leaks_nothing(s3, cli):
    upload(s3, "x.h5")
    signed = s3.url("bucket/x.h5")
    outcomes = [
        cli("fit", signed, "-o", "m.h5", "--scores", "s.h5"),
        cli("info", "m.h5", "--json"),
        cli("fit", signed.replace("x.h5", "none.h5"), "-o", "n.h5", "--debug"),
    ]
    assert [outcome.status for outcome in outcomes] == [0, 0, 1]
    assert "Signature" in signed
    assert "Signature" not in repr(outcomes)
    assert b"Signature" not in Path("m.h5").read_bytes() + Path("s.h5").read_bytes()


@pytest.mark.parametrize("way", ["t", "t/*", "t/*/*", "t/**/*"])
def test_a_folder_is_listed_whole(s3, cli, way):
    parts = {"day=1/000000_0": X[:1000], "day=2/p.parquet": X[1000:], "_temporary/p.parquet": X}
    for name, rows in parts.items():
        s3.pipe(f"bucket/t/{name}", pd.DataFrame(rows, columns=list("abcdef")).to_parquet())
    for marker in ("", "_SUCCESS", "day=1_$folder$", "day=2/"):
        s3.call_s3("put_object", Bucket="bucket", Key=f"t/{marker}")
    url = f"s3://bucket/{way}"
    assert_exact(StreamingPCA(3).fit(open_source(url, storage_options=s3.options)), X)
    assert cli.json("info", url, "--storage-options", json.dumps(s3.options))["files"] == 2
    for marker in ("", "day=2/"):
        s3.call_s3("delete_object", Bucket="bucket", Key=f"t/{marker}")


@pytest.fixture
def keys_in_the_environment(s3, monkeypatch):
    """For calls that take no storage options."""
    monkeypatch.setitem(fsspec.config.conf, "s3", s3.options)


@pytest.mark.usefixtures("keys_in_the_environment")
@pytest.mark.parametrize("moment", ["before", "during", "after"])
@pytest.mark.parametrize("is_new", [False, True])
def test_another_runs_model_is_not_erased(s3, monkeypatch, moment, is_new):
    """The other run writes before our checks, between them and the upload, or just after it."""
    url, upload_file = "s3://bucket/m.h5", uploads.upload
    StreamingPCA(2).fit(X[:7]).save("theirs.h5")
    mine = StreamingPCA(2).fit(X[:100])
    if not is_new:
        mine.save(url)
        mine = load(url).update(X[100:])

    def race(now):
        if now == moment:
            s3.put_file("theirs.h5", url)

    def racing_upload(*arguments):
        race("during")
        stamp = upload_file(*arguments)
        race("after")
        return stamp

    race("before")
    monkeypatch.setattr(uploads, "upload", racing_upload)
    if moment == "after":
        mine.save(url, overwrite=not is_new)
    with pytest.raises((ModelError, OutputError), match=r"another run|it exists"):
        mine.save(url, overwrite=moment == "after" or not is_new)
    assert load(url).n_samples_seen_ == 7


@pytest.mark.usefixtures("keys_in_the_environment")
def test_a_model_in_several_parts_is_saved_again_and_again(monkeypatch):
    monkeypatch.setattr(uploads, "_PART_BYTES", 5000)
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 5000)
    pca = StreamingPCA(2)
    for batch in np.split(X, 3):
        pca.update(batch).save("s3://bucket/m.h5", overwrite=True)
    assert_exact(load("s3://bucket/m.h5"), X)


@pytest.mark.usefixtures("keys_in_the_environment")
def test_a_failed_write_clears_only_its_own_store(s3):
    pca, url = StreamingPCA(2).fit(X), "s3://bucket/scores[1].zarr"
    pca.transform_to(X, "s3://bucket/scores1.zarr")
    before = s3.find("bucket")
    with pytest.raises(InputError):
        pca.transform_to(np.vstack([X, [np.inf] * 6]), url)
    assert s3.find("bucket") == before
    for key in (".streampca-unfinished", "scores/c/9/0", "notes.txt"):
        s3.pipe_file(f"{url}/{key}", b"")
    with pytest.raises(OutputError, match=r"notes\.txt"):
        pca.transform_to(X, url)
    s3.rm_file(f"{url}/notes.txt")
    pca.transform_to(X, url)
    assert s3.find("bucket") == before + [key.replace("scores1", "scores[1]") for key in before]


@pytest.mark.parametrize("model", ["m.h5", "s3://bucket/m.h5"])
def test_a_checkpoint_survives_a_503(s3, server, cli, monkeypatch, model):
    monkeypatch.setattr(cuts, "_LEAST_TASK", 2000)
    options = ("--storage-options", json.dumps(s3.options), "--checkpoint-every", 0)
    zarr.create_array("x.zarr", data=(rows := make_data(20_000)), chunks=(1000, 6))
    s3.put("x.zarr", "bucket/x.zarr", recursive=True)
    command, put = ("fit", "s3://bucket/x.zarr", "-o", model, *options), Checkpoint.put

    def put_and_fail(*arguments, **options):
        put(*arguments, **options)
        server.app.unavailable = "x.zarr"

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "put", put_and_fail)
        assert "x.zarr" in cli.error(*command, status=1)
    if model.startswith("s3"):
        server.app.unavailable = "checkpoint"
        assert "checkpoint" in cli.error(*command, status=1)
    server.app.unavailable = None
    outcome = cli(*command)
    assert (outcome.status, "Resuming" in outcome.err) == (0, True)
    assert_exact(load(model, s3.options), rows)
