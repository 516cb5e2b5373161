"""Zarr on a web server that lists no folders, ignores ranges, and may be busy."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import zarr
from format_kit import assert_reads, counts, read

from streampca import InputError, open_source
from streampca.errors import StorageError
from streampca.storage import locations

pytestmark = pytest.mark.filterwarnings("ignore")
X = counts() + 1


class Handler(SimpleHTTPRequestHandler):
    def send_head(self):
        if self.path.endswith(self.server.busy):
            return self.send_error(503)
        return super().send_head()

    def list_directory(self, path):
        return super().list_directory(path) if self.server.has_pages else self.send_error(404)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(locations, "RETRY_PAUSES", ())
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.busy, server.has_pages = (), False
        server.url = f"http://127.0.0.1:{server.server_port}/x.zarr"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("options", [{"zarr_format": 2}, {}, {"shards": (20, 12)}])
def test_a_half_written_array(server, options):
    zarr.create_array("x.zarr", shape=X.shape, dtype="f4", chunks=(10, 12), **options)[:30] = X[:30]
    with pytest.raises(InputError, match="rows 30 to 39"):
        open_source(server.url)
    expected = np.vstack([X[:30], np.full((10, 12), np.nan)])
    assert_reads(open_source(server.url, unwritten="skip"), expected)


@pytest.mark.parametrize("version", [2, 3])
def test_a_group(server, version):
    zarr.create_group("x.zarr", zarr_format=version).create_array("a/X", data=X)
    assert_reads(open_source(server.url, key="a/X"), X)
    with pytest.raises(InputError):
        open_source(server.url)
    server.has_pages = True
    assert_reads(server.url, X)
    server.has_pages = False
    zarr.consolidate_metadata("x.zarr")
    assert_reads(server.url, X)


@pytest.mark.parametrize("shards", [None, (20, 12)])
@pytest.mark.parametrize("busy", ["X/c/1/0", "X/zarr.json"])
def test_a_busy_server_is_not_an_absent_file(server, shards, busy):
    options = {"chunks": (10, 12), "shards": shards, "fill_value": np.nan}
    zarr.create_group("x.zarr").create_array("X", data=X, **options)
    source = open_source(server.url, key="X")
    server.busy = (busy,)
    with pytest.raises(StorageError, match="503"):
        open_source(server.url, key="X")
    if "/c/" in busy:
        with pytest.raises(Exception, match="503"):
            read(source, range(10, 30))
