"""Inputs on a real web server on loopback, which has no folder pages and can fail."""

import os
import threading
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from support import assert_exact, make_data, write_h5
from werkzeug.serving import make_server
from werkzeug.utils import send_file
from werkzeug.wrappers import Request, Response

from streampca import StreamingPCA
from streampca.errors import redact
from streampca.storage import locations
from streampca.storage.locations import Location

X = make_data(300)


class Site:
    failures, drops = 0, False

    def __call__(self, environ, start_response):
        request = Request(environ)
        path = Path(request.args.get("file", request.path[1:])).absolute()
        if self.failures:
            self.failures -= 1
            if self.drops:
                environ["werkzeug.socket"].shutdown(2)
            response = Response(status=503)
        elif path.is_file():
            response = send_file(path, environ, etag=False)
        elif path.name.startswith("paged") and path.is_dir():
            names = [one.name + "/" * one.is_dir() for one in path.iterdir()]
            links = [f'<a href="{name}">' for name in ("../", "?C=N", *names)]
            response = Response("".join(links), mimetype="text/html")
        else:
            response = Response(status=404)
        return response(environ, start_response)


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(locations, "RETRY_PAUSES", (0, 0, 0))
    server = make_server("127.0.0.1", 0, site := Site(), threaded=True)
    server.log = lambda *arguments: None
    monkeypatch.setattr(server.RequestHandlerClass, "log", server.log)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    site.url = f"http://127.0.0.1:{server.port}"
    yield site
    server.shutdown()


@pytest.mark.parametrize("name", ["x.zarr", "store"])
def test_a_store_with_no_folder_pages_that_grows(site, cli, name):
    array = zarr.create_array(name, data=X[:100], chunks=(100, 6))
    url = f"{site.url}/{name}"
    assert cli.json("info", url)["n_samples"] == 100
    cli.json("update", "m.h5", url)
    array.append(X[100:])
    assert cli.json("update", "m.h5", url)["n_samples"] == 300


@pytest.mark.parametrize("drops", [False, True])
def test_a_failing_server_is_not_a_missing_file(site, cli, drops):
    url = f"{site.url}/{write_h5('x.h5', X)}"
    site.failures, site.drops = 4, drops
    assert_exact(StreamingPCA(3).fit(url), X)
    assert "no such file" in cli.error("info", f"{site.url}/none.h5", status=1)
    site.failures = 10**6
    for given in (url, f"{site.url}/x.zarr", f"{site.url}/paged/*.h5"):
        assert "run it again" in cli.error("fit", given, "-o", "m.h5", status=1)


@pytest.mark.parametrize("name", ["x.h5", "x.npy", "x.parquet"])
def test_a_chained_url(site, cli, name):
    write_h5("x.h5", X)
    np.save("x.npy", X)
    pd.DataFrame(X, columns=list("abcdef")).to_parquet("x.parquet")
    assert_exact(StreamingPCA(3).fit(url := f"simplecache::{site.url}/{name}"), X)
    assert cli.json("fit", url, "-o", "m.h5", "--dry-run")["n_samples"] == 300


def test_files_in_a_zip(site):
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.write(write_h5("a.h5", X[:100]))
        archive.write(write_h5("b.h5", X[100:]))
    assert_exact(StreamingPCA(3).fit(f"zip://*.h5::{site.url}/all.zip"), X)


def test_a_glob_over_folder_pages(site):
    os.makedirs("paged/paged2")
    np.save("paged/a.npy", X[:100])
    np.save("paged/paged2/b.npy", X[100:])
    assert_exact(StreamingPCA(3).fit(f"{site.url}/paged/**/*.npy"), X)


@pytest.mark.parametrize("query", ["hush", "a=b hush", "a='hush", 'a="b"&c=hush', "a=b@hush/"])
def test_secrets_stay_out_of_sight(site, cli, query):
    write_h5("x.h5", X)
    url = site.url.replace("://", "://me:hush@") + f"/x.h5?{query}"
    outcomes = [cli("fit", url, "-o", "m.h5", "--scores", "s.h5"), cli("info", "m.h5", "--json")]
    site.failures = 10**6
    outcomes.append(cli("fit", url, "-o", "n.h5", "--debug"))
    assert [outcome.status for outcome in outcomes] == [0, 0, 1]
    assert "hush" not in repr(outcomes)
    assert b"hush" not in Path("m.h5").read_bytes() + Path("s.h5").read_bytes()


@pytest.mark.parametrize("password", ["a b", "a/b", "a?b", "a@b", "a'b", "1a#b"])
def test_any_password_is_removed(password):
    assert redact(f"ftp://me:{password}@host:21/x@2.h5") == "ftp://host:21/x@2.h5"


def _unranged(environ):
    return {name: value for name, value in environ.items() if name != "HTTP_RANGE"}


def test_a_server_without_range_requests(site, cli, monkeypatch):
    answer = Site.__call__
    monkeypatch.setattr(
        Site, "__call__", lambda own, asked, start: answer(own, _unranged(asked), start)
    )
    np.save("x.npy", X)
    assert "simplecache::" in cli.error("fit", f"{site.url}/x.npy", "-o", "m.h5")
    assert_exact(StreamingPCA(3).fit(f"simplecache::{site.url}/x.npy"), X)


def test_what_tells_urls_apart(site, cli):
    def name(url):
        return Location.of(url).identity

    assert name("abfs://a@account/x.h5") != name("abfs://b@account/x.h5")
    assert name("https://host/x.h5?X-Amz-Date=1&X-Amz-Signature=2") == "https://host/x.h5"
    assert name("s3://bucket/x?.h5") == "s3://bucket/x?.h5"
    urls = [f"{site.url}/get?file={write_h5(f'{n}.h5', X + n)}" for n in range(2)]
    assert cli.json("update", "m.h5", *urls)["n_samples"] == 600
    stamp = Location.of(urls[0]).stamp()
    os.utime(write_h5("0.h5", X + 2), (1e9, 1e9))
    assert Location.of(urls[0]).stamp() != stamp
