"""The model file, and the promise that nothing is lost."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import B, assert_exact, make_data, read_h5, write_h5

from streampca import InputError, ModelError, OutputError, StreamingPCA, load
from streampca.engine.execute.passes import Pass
from streampca.model import archive

X = make_data()
FROZEN = Path(__file__).parents[1] / "frozen"


@pytest.fixture
def model():
    StreamingPCA(3).fit(write_h5("x.h5", X)).save("m.h5")
    return "m.h5"


def test_the_documented_layout(model):
    with h5py.File(model) as file:
        assert (file.attrs["format"], file.attrs["format_version"]) == ("streampca", 2)
        assert file.attrs["model_id"] == load(model).summary_["model_id"]
        shapes = [file[name].shape for name in ("mean", "scale", "used", "components")]
        assert shapes == [(6,), (6,), (6,), (3, 6)]


def test_all_survives_a_round_trip():
    frame = pd.DataFrame(np.abs(X), columns=["é", "a/b", "", "d", "e", "f"])
    frame.iloc[::7, 1] = np.nan
    options = {"scale": True, "whiten": True, "missing": "mean", "preprocess": ("log1p",)}
    pca = StreamingPCA(2, columns=["é", "a/b", "f"], feature_weight=[1, 2, 3, 4, 5, 6], **options)
    pca.fit(frame[:100]).save("m.h5")
    loaded = load("m.h5")
    assert loaded.get_params() == pca.get_params()
    assert_array_equal(
        loaded.update(frame[100:]).transform(frame), pca.update(frame[100:]).transform(frame)
    )


def test_format_version_1_opens():
    """The file holds B + 5 as columns a, b and c, with missing="mean", k = 2, and one gap."""
    rows = pd.DataFrame(B + 5, columns=list("abc"))
    rows.iloc[0, 2] = np.nan
    pca = load(FROZEN / "model-v1.h5")
    assert_exact(pca, rows)
    assert_allclose(
        pca.transform(rows[1:]), (rows[1:] - rows.mean()) @ pca.components_.T, atol=1e-12
    )
    rows.to_parquet("same.parquet")
    assert pca.update("same.parquet").n_samples_seen_ == 8
    assert_exact(pca.update(2 * rows).with_components(3), np.vstack([rows, 2 * rows]))


def test_transform_does_not_load_the_sums(cli, model, monkeypatch):
    monkeypatch.setattr(archive, "_read_sums", None)
    assert cli.json("transform", model, "x.h5", "-o", "s.h5", "-k", 2)["shape"] == [200, 2]


def test_a_newer_format(cli, model):
    with h5py.File(model, "a") as file:
        file.attrs["format_version"] = archive.FORMAT_VERSION + 1
    assert "Upgrade streampca" in cli.error("info", model)


@given(place=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 8))
def test_a_damaged_model_is_refused_or_unharmed(place, bit):
    data = bytearray((FROZEN / "model-v1.h5").read_bytes())
    at = int(place * len(data))
    data[at] ^= 1 << bit & 255
    Path("m.h5").write_bytes(data if bit < 8 else data[:at])
    try:
        found = load("m.h5").with_components(3)
    except ModelError as error:
        assert "m.h5" in str(error)  # noqa: PT017
    else:
        assert_array_equal(
            found.components_, load(FROZEN / "model-v1.h5").with_components(3).components_
        )


def test_outputs_are_replaced_only_when_asked(model):
    pca = load(model)
    for out in ("s.h5", "s.zarr"):
        pca.transform_to(X[:10], out)
        with pytest.raises(OutputError, match="overwrite"):
            pca.transform_to(X, out)
        assert pca.transform_to(X, out, overwrite=True)["shape"] == [200, 3]
    assert zarr.open("s.zarr")["scores"].shape == read_h5("s.h5", "scores").shape == (200, 3)


@pytest.mark.parametrize(
    "out", ["x.h5", "m.h5", "soft.h5", "hard.h5", "in.zarr", "in.zarr/a/s.zarr", "folder.zarr"]
)
def test_inputs_models_and_folders_are_never_replaced(cli, model, out):
    zarr.open_group("in.zarr").create_array("a/X", data=X)
    os.symlink("x.h5", "soft.h5")
    os.link("x.h5", "hard.h5")
    os.mkdir("folder.zarr")
    Path("folder.zarr/thesis.txt").write_text("the only copy")
    before = {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}
    assert out in cli.error("transform", model, "x.h5", "in.zarr/a", "-o", out, "--overwrite")
    assert before == {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def test_a_model_is_never_saved_over_its_input(model):
    for pca in (StreamingPCA().fit("x.h5"), StreamingPCA().partial_fit("x.h5"), load(model)):
        with pytest.raises(OutputError, match=r"x\.h5"):
            pca.save("x.h5", overwrite=True)
    with pytest.raises(OutputError, match=r"m\.h5"):
        load(model).transform_to(X, model, overwrite=True)
    (pca := StreamingPCA().fit(X)).save("n.h5")
    with pytest.raises(OutputError, match=r"n\.h5"):
        pca.transform_to(X, "n.h5", overwrite=True)


@pytest.mark.parametrize("out", ["s.h5", "s.zarr"])
def test_a_failed_run_keeps_the_old_output(cli, model, out):
    cli.json("transform", model, "x.h5", "-o", out)
    bad = write_h5("bad.h5", np.vstack([X, [np.inf] * 6]))
    assert "row 200" in cli.error("transform", model, bad, "-o", out, "--overwrite")
    assert cli.json("info", out)["n_samples"] == 200
    assert sorted(os.listdir()) == ["bad.h5", "m.h5", out, "x.h5"]


def test_an_input_that_changes_in_mid_pass(model, monkeypatch):
    each = Pass._results

    def meddling(*arguments, **options):
        yield from each(*arguments, **options)
        write_h5("x.h5", X + np.random.default_rng().random())

    monkeypatch.setattr(Pass, "_results", meddling)
    for action in (StreamingPCA().fit, load(model).transform):
        with pytest.raises(InputError, match=r"x\.h5: it changed"):
            action("x.h5")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.parametrize(
    "command",
    [
        "update m.h5 y.h5",
        *(f"transform m.h5 y.h5 -o s.{kind}" for kind in ("h5", "zarr", "npy", "nc", "parquet")),
    ],
)
def test_a_full_disk(model, command):
    write_h5("y.h5", make_data(5000))
    before = Path(model).read_bytes()
    limit = (
        "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (4000, 4000)); import streampca.__main__"
    )
    done = subprocess.run(
        [sys.executable, "-B", "-c", limit, *command.split()], capture_output=True, text=True
    )
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    assert "cannot be written" in done.stderr
    assert Path(model).read_bytes() == before
    assert set(os.listdir()) - {"m.h5.checkpoint"} == {"m.h5", "x.h5", "y.h5"}


def test_an_unwritable_folder(cli, model, monkeypatch):
    # Root may write anywhere, so the system's answer is stood in for.
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    assert "not writable" in cli.error("fit", "x.h5", "-o", "n.h5", status=1)


def test_ordinary_paths(cli, model, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    os.mkdir(folder := "mes données [2024]")
    shutil.copy("x.h5", f"{folder}/X [1].H5")
    cli.json(
        "fit", f"~/{folder}/*.H5", "-o", f"~/{folder}/m [1].H5", "--scores", f"{folder}/S.ZARR"
    )
    assert cli.json("update", f"{folder}/m [1].H5", f"{folder}/X [1].H5")["n_samples"] == 200
