"""Nothing is replaced or deleted but the output that was named."""

import errno
import os
import stat
import threading
from pathlib import Path

import numpy as np
import pytest
import zarr
from support import assert_exact, make_data, write_h5

from streampca import ModelError, OutputError, StreamingPCA, load
from streampca.storage import publish
from streampca.storage.locations import Location

fcntl = pytest.importorskip("fcntl")
X = make_data(300)


def contents():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def plant(path, kind):
    if kind == "folder":
        os.mkdir(path)
        Path(path, "thesis.txt").write_text("the only copy")
    elif kind == "arrays":
        with open(path, "wb") as file:
            np.savez(file, index=np.arange(3))
    else:
        Path(path).write_text("the only copy" if kind == "file" else "")


@pytest.fixture
def pca():
    (pca := StreamingPCA(2).fit(write_h5("x.h5", X))).save("m.h5")
    return pca


@pytest.mark.parametrize("command", ["fit d/*.h5 -o d/a.h5", "merge d/*.h5 -o d/a.h5"])
def test_a_glob_does_not_pass_over_data_that_is_named_as_the_output(cli, command):
    os.mkdir("d")
    write_h5("d/a.h5", X)
    if "merge" in command:
        StreamingPCA().fit(X).save("d/b.h5")
    else:
        write_h5("d/b.h5", X + 1)
    before = contents()
    assert "which this job reads" in cli.error(*command.split(), "--overwrite")
    assert contents() == before


def test_a_glob_passes_over_the_model_and_any_other_file_may_be_named(cli, pca):
    assert cli.json("fit", "*.h5", "-o", "m.h5", "--overwrite")["n_samples"] == 300
    Path("m.h5").write_bytes(Path("m.h5").read_bytes()[:900])
    assert cli.json("fit", "x.h5", "-o", "m.h5", "--overwrite")["n_samples"] == 300


@pytest.mark.parametrize("kind", ["file", "empty", "arrays", "folder"])
def test_what_lies_at_a_name_of_ours_is_left_whole(cli, kind):
    write_h5("x.h5", X)
    plant("m.h5.checkpoint", kind)
    for output in ("m.h5", "s.zarr", "m.h5.checkpoint"):
        for ending in ("lock", "old", "draft-0123abcd", "draft-0123abcd0123abcd"):
            plant(f".{output}.{ending}", kind)
    before, names = contents(), os.listdir()
    for _ in range(2):
        options = "--scores s.zarr --overwrite --checkpoint-every 0"
        cli.json("fit", "x.h5", "-o", "m.h5", *options.split())
    cli.json("update", "m.h5", "x.h5")
    assert contents().items() >= before.items()
    assert set(os.listdir()) == {*names, "m.h5", "s.zarr"}


@pytest.mark.parametrize("kind", ["file", "folder"])
def test_what_lies_at_the_very_name_of_the_lock_is_left_whole(pca, kind):
    with publish.locked(Location.of("m.h5")):
        (lock,) = Path().glob(".*lock*")
    plant(lock, kind)
    before = contents()
    with pytest.raises(OutputError, match="Move it"):
        pca.save("m.h5", overwrite=True)
    assert contents() == before


@pytest.mark.parametrize("kind", ["file", "arrays", "folder", "input", "model"])
@pytest.mark.parametrize("method", ["fit", "update", "partial_fit"])
def test_an_explicit_checkpoint_replaces_nothing_else(pca, kind, method):
    if (path := {"input": "x.h5", "model": "m.h5"}.get(kind, "mine")) == "mine":
        plant(path, kind)
    before = contents()
    with pytest.raises(OutputError, match="not a checkpoint"):
        getattr(StreamingPCA(checkpoint=path), method)("x.h5")
    assert contents() == before


@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.parametrize("other", ["data", "group/raw", "notes.txt", "scores/notes.txt"])
def test_a_store_that_holds_other_things_is_not_replaced(cli, pca, ours, other):
    if ours:
        pca.transform_to(X, "p.zarr")
    group = zarr.open_group("p.zarr", use_consolidated=False)
    if other.endswith(".txt"):
        Path("p.zarr", other).parent.mkdir(exist_ok=True)
        plant(f"p.zarr/{other}", "file")
    else:
        group.create_array(other, data=X)
    before = contents()
    message = cli.error("transform", "m.h5", "x.h5", "-o", "p.zarr", "--overwrite")
    assert other.partition("/")[0] in message
    assert contents() == before


@pytest.mark.parametrize("version", [2, 3])
def test_a_store_of_one_array_is_replaced_like_a_file(pca, version):
    zarr.create_array("s.zarr", data=X, chunks=(100, 3), zarr_format=version)
    pca.transform_to(X, "s.zarr", overwrite=True)
    assert zarr.open("s.zarr")["scores"].shape == (300, 2)


def test_a_store_that_a_killed_run_had_moved_aside_comes_back(pca, monkeypatch):
    pca.transform_to(X, "s.zarr")
    before = contents()
    rename = Path.rename

    def rename_and_die(*paths):
        rename(*paths)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename_and_die)
        with pytest.raises(KeyboardInterrupt):
            pca.transform_to(X[:9], "s.zarr", overwrite=True)
    with pytest.raises(OutputError, match="exists"):
        pca.transform_to(X[:9], "s.zarr")
    assert contents() == before


@pytest.mark.parametrize("out", ["m.h5", "s.zarr"])
def test_a_replaced_output_keeps_its_mode_owner_and_group(cli, pca, out):
    pca.transform_to(X, "s.zarr")
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(out, *owner)
    os.chmod(out, 0o700)
    cli.json("fit", "x.h5", "-o", "m.h5", "--scores", "s.zarr", "--overwrite")
    assert stat.S_IMODE(os.stat(out).st_mode) == 0o700
    found = [path.stat() for path in (Path(out), *Path(out).rglob("*"))]
    assert {(one.st_uid, one.st_gid) for one in found} == {owner}


def backed_up(pca):
    pca.save("backup.h5")
    return pca


@pytest.mark.parametrize(
    "step",
    [
        lambda pca: pca,
        backed_up,
        lambda pca: pca.with_components(1),
        lambda pca: pca.merge(StreamingPCA(2).fit(X + 1)),
        lambda pca: StreamingPCA(2).fit(X + 1).merge(pca),
    ],
)
def test_another_runs_update_is_not_erased(cli, pca, step):
    mine = step(load("m.h5").update(X[:50]))
    cli.json("update", "m.h5", write_h5("y.h5", 2 * X))
    with pytest.raises(ModelError, match="another run"):
        mine.save("m.h5", overwrite=True)
    assert load("m.h5").n_samples_seen_ == 600


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.EOPNOTSUPP, 524, errno.ENOSYS])
@pytest.mark.filterwarnings("ignore:.*flock")
def test_writers_take_turns_where_there_is_no_flock(cli, monkeypatch, number):
    def flock(*_):
        raise OSError(number, "no locks here")

    monkeypatch.setattr(fcntl, "flock", flock)
    cli.json("update", "m.h5", write_h5("x.h5", X), "--checkpoint-every", 0)
    writer = threading.Thread(target=StreamingPCA().fit(X[:9]).save, args=("m.h5", True))
    with publish.locked(Location.of("m.h5")):
        writer.start()
        writer.join(0.2)
        assert_exact(load("m.h5"), X)
    writer.join()
    assert load("m.h5").n_samples_seen_ == 9
    assert sorted(os.listdir()) == ["m.h5", "x.h5"]
