"""Inputs, outputs and models on a real S3 server on loopback, whose reads can fail."""

import io
import json
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import s3fs
import zarr
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from numpy.testing import assert_allclose
from support import assert_exact, make_data, write_h5
from werkzeug.serving import make_server

from streampca import StorageError, StreamingPCA, load, locations, open_source

pytestmark = pytest.mark.xdist_group("s3")
X = make_data(3000)
SECRET = "dummy-secret-key"


class Store:
    def __init__(self):
        self.app, self.failures, self.reads = (
            DomainDispatcherApplication(create_backend_app),
            0,
            Counter(),
        )

    def __call__(self, environ, start_response):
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
    assert [outcome.status for outcome in outcomes] == [0, 0, 2]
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
