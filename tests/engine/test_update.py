"""Nightly updates: each row counts once, whatever is rerun, moved or grown."""

import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_allclose
from support import assert_exact, make_data, write_h5

from streampca import InputError, ModelError, StreamingPCA, load, open_source
from streampca.sources import opening

X = make_data(400)
DAYS = np.split(X, 4)


@pytest.fixture
def update(cli):
    os.mkdir("data")
    write_h5("data/0.h5", DAYS[0], maxshape=(None, 6), chunks=(16, 6))
    write_h5("data/1.h5", DAYS[1])
    assert cli.json("update", "m.h5", "data/*.h5", "-k", 3)["rows_added"] == 200
    return lambda *options: cli.json("update", "m.h5", "data/*.h5", *options)


def grow(path, rows):
    with h5py.File(path, "a") as file:
        file["X"].resize(len(file["X"]) + len(rows), 0)
        file["X"][-len(rows) :] = rows


def test_adds_only_new_files_and_old_ones_may_go(update):
    os.remove("data/0.h5")
    write_h5("data/2.h5", X[200:])
    summary = update()
    assert (summary["rows_read"], summary["rows_verified"], summary["n_samples"]) == (200, 0, 400)
    assert_exact(load("m.h5"), X)


def test_a_rerun_opens_and_changes_nothing(update, cli, monkeypatch):
    before = os.stat("m.h5").st_mtime_ns
    monkeypatch.setattr(opening, "open_file", None)
    assert (update("-k", 3)["passes"], update()["rows_read"]) == (0, 0)
    assert "Nothing new" in cli("update", "m.h5", "data/*.h5").out
    assert os.stat("m.h5").st_mtime_ns == before


@pytest.mark.parametrize(
    "disguise",
    [
        lambda: os.utime("data/1.h5", (1, 1)),
        lambda: os.rename("data/1.h5", "data/moved.h5"),
        lambda: shutil.copy("data/1.h5", "data/copy.h5"),
        lambda: write_h5("data/packed.h5", DAYS[1], chunks=(7, 2), compression="gzip"),
    ],
    ids=["touched", "moved", "copied", "repacked"],
)
def test_known_content_is_skipped_and_reported(update, disguise):
    disguise()
    summary = update()
    assert (summary["n_samples"], summary["rows_verified"]) == (200, 100)
    assert len(summary["inputs_skipped"]) == 1
    assert update()["rows_verified"] == 0


def test_other_spellings(update, cli):
    os.symlink("data", "link")
    names = ["link/0.h5", "./data/../data/1.h5", os.path.abspath("data/1.h5")]
    write_h5("data/2.h5", DAYS[2])
    assert cli.json("update", "m.h5", *names, "link/2.h5", "data/2.h5")["n_samples"] == 300


def test_equal_files_first_seen_together_all_count(update):
    write_h5("data/2.h5", DAYS[2])
    write_h5("data/3.h5", DAYS[2])
    assert update()["n_samples"] == 400


def test_a_file_that_differs_in_one_value_is_new(update):
    nearly = DAYS[1].copy()
    nearly[77, 3] += 1e-9
    write_h5("data/2.h5", nearly)
    assert update()["n_samples"] == 300


@pytest.mark.parametrize(("options", "verified"), [((), 100), (("--trust-appends",), 0)])
def test_a_grown_array_adds_its_new_rows(update, options, verified):
    grow("data/0.h5", DAYS[2])
    summary = update(*options)
    assert (summary["rows_read"], summary["rows_verified"]) == (100, verified)
    grow("data/0.h5", DAYS[3])
    os.rename("data/0.h5", "data/rotated.h5")
    assert update()["rows_added"] == 100
    assert_exact(load("m.h5"), X)


@pytest.mark.parametrize("change", ["value", "shrunk", "same times"])
def test_changed_rows_are_refused(update, cli, change):
    before, times = Path("m.h5").read_bytes(), os.stat("data/0.h5")
    with h5py.File("data/0.h5", "a") as file:
        if change == "shrunk":
            file["X"].resize(90, 0)
        else:
            file["X"][50, 2] += 1
    if change == "same times":
        os.utime("data/0.h5", ns=(times.st_atime_ns, times.st_mtime_ns))
    write_h5("data/2.h5", DAYS[2])
    message = cli.error("update", "m.h5", "data/*.h5")
    assert "data/0.h5" in message
    assert "--partial" in message
    assert Path("m.h5").read_bytes() == before


def test_one_rewritten_zarr_chunk():
    array = zarr.create_array("x.zarr", data=X[:300], chunks=(7, 2))
    pca = StreamingPCA(3).fit("x.zarr")
    array.append(X[300:])
    assert_exact(pca.update("x.zarr"), X)
    array[211, 5] = 0
    with pytest.raises(InputError, match="have changed"):
        pca.update("x.zarr")
    assert_exact(pca, X)


def test_the_rest_of_a_sliced_file():
    pca = StreamingPCA(3).fit(open_source(write_h5("x.h5", X), rows=slice(100, 250)))
    assert pca.partial_fit("x.h5").partial_fit("x.h5").n_samples_seen_ == 400
    assert_exact(pca, X)


def test_columns_are_aligned_or_refused(cli):
    frame = pd.DataFrame(X, columns=list("abcdef"))
    frame[:200].to_parquet("0.parquet")
    frame[200:][list("fabcde")].to_parquet("1.parquet")
    frame.rename(columns={"a": "z"}).to_parquet("2.parquet")
    for day in (0, 1):
        cli.json("update", "m.h5", f"{day}.parquet", "--scale", "--columns", "a,b,f")
    assert_exact(load("m.h5"), X * [1, 1, 0, 0, 0, 1], scale=True)
    assert "'a'" in cli.error("update", "m.h5", "2.parquet")
    assert "has 5 features" in cli.error("update", "m.h5", write_h5("x.h5", X[:, :5]))


def test_weights_by_key_are_remembered(cli):
    weights = np.arange(400) % 3
    for day, rows in enumerate(np.split(np.arange(400), 2)):
        with h5py.File(f"{day}.h5", "w") as file:
            file["X"], file["w"] = X[rows], weights[rows]
    cli.json("update", "m.h5", "0.h5", "--sample-weight", "w")
    cli.json("update", "m.h5", "*.h5")
    assert_exact(load("m.h5"), X, sample_weight=weights)


def test_first_nights_with_too_few_rows(cli):
    for night in range(4):
        summary = cli.json("update", "m.h5", write_h5(f"{night}.h5", X[[night]]), "-k", 3)
        assert summary["n_components"] == (3 if night > 1 else 0)
    assert_exact(load("m.h5"), X[:4])


def test_scores_keep_their_meaning(cli):
    random = np.random.default_rng(0)
    first = np.outer(random.standard_normal(100), [1, -0.9, 0]) + 0.01 * random.random((100, 3))
    second = np.outer(random.standard_normal(300), [0.8, -1, 0]) + random.random((300, 3))
    assert cli.json("update", "m.h5", write_h5("0.h5", first))["n_components"] == 1
    earlier, plain = load("m.h5"), StreamingPCA().fit(np.vstack([first, second]))
    summary = cli.json("update", "m.h5", write_h5("1.h5", second))
    assert (plain.n_components_, summary["n_components"]) == (3, 1)
    assert_allclose(load("m.h5").components_[0], -plain.components_[0])
    cosine = -plain.components_[0] @ earlier.components_[0]
    assert summary["drift"]["cosines"] == pytest.approx([cosine])
    assert summary["drift"]["largest_angle_degrees"] == pytest.approx(np.degrees(np.arccos(cosine)))
    assert cli.json("update", "m.h5", "1.h5")["drift"] == summary["drift"]
    assert_allclose(earlier.update(second).components_, load("m.h5").components_)
    assert (
        cli.json("update", "m.h5", "1.h5", "-k", 2)["n_components"]
        == load("m.h5").n_components_
        == 2
    )


def test_a_share_that_is_given_again_chooses_k_again(cli):
    cli.json("update", "m.h5", write_h5("0.h5", X[:3]), "-k", 0.99)
    assert cli.json("update", "m.h5", write_h5("1.h5", X[3:]), "-k", 0.99)["n_components"] == 6


def test_saving_over_another_runs_update_is_refused(update):
    ours = load("m.h5").update(DAYS[2])
    write_h5("data/3.h5", DAYS[3])
    update()
    with pytest.raises(ModelError, match="another run"):
        ours.save("m.h5", overwrite=True)
    again = load("m.h5").update(DAYS[2])
    again.save("m.h5", overwrite=True)
    again.update(DAYS[2][:0]).save("m.h5", overwrite=True)
    assert_exact(load("m.h5"), X)
