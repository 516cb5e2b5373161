import json
import os
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import assert_exact, make_data, read_h5, write_h5

from streampca import StreamingPCA, load

X = make_data()
MODEL_KEYS = {
    *("n_samples", "n_features", "n_components", "explained_variance"),
    *("explained_variance_ratio", "retained", "solver"),
}
RUN_KEYS = {"passes", "rows_read", "rows_dropped", "absent_chunks", "seconds"}


@pytest.fixture
def model(cli):
    cli.json("fit", write_h5("x.h5", X), "-o", "m.h5", "-k", 3)
    return "m.h5"


def test_the_main_job(cli):
    summary = cli.json("fit", write_h5("x.h5", X), "-o", "m.h5", "-k", "all", "--scores", "s.zarr")
    assert summary.keys() >= MODEL_KEYS | RUN_KEYS
    assert (summary["passes"], summary["rows_read"], summary["n_components"]) == (1, 200, 6)
    assert cli.json("info", "m.h5").keys() >= MODEL_KEYS
    cli.json("inverse", "m.h5", "s.zarr", "-o", "back.h5")
    assert_allclose(read_h5("back.h5", "data"), X)
    assert sorted(os.listdir()) == ["back.h5", "m.h5", "s.zarr", "x.h5"]


def test_the_estimator_has_the_same_summary(cli, model):
    ours, theirs = StreamingPCA(3).fit("x.h5").summary_, cli.json("info", model)
    assert json.loads(json.dumps(ours)).keys() >= MODEL_KEYS | RUN_KEYS
    assert all(ours[key] == theirs[key] for key in (*MODEL_KEYS, "model_id"))


def test_each_setting_is_an_option(cli, tmp_path):
    frame = pd.DataFrame(np.abs(X), columns=list("abcdef")).assign(w=np.arange(200) % 3, id=7)
    frame.to_parquet("x.parquet")
    (tmp_path / "names.txt").write_bytes(b"\xef\xbb\xbfa\r\nc \r\n\r\nf")
    options = "--scale --whiten --preprocess sqrt --columns @names.txt --missing mean --rows -150:"
    options += " --sample-weight w --id-columns id --feature-weight 1,2,3,4,5,6 --workers 1"
    cli.json("fit", "x.parquet", "-o", "m.h5", *options.split(), "--memory", "1GB", "-k", 2)
    weights = {"sample_weight": frame.w.to_numpy()[50:], "feature_weight": [1, 0, 3, 0, 0, 6]}
    assert_exact(load("m.h5"), np.sqrt(np.abs(X[50:])), scale=True, **weights)
    assert cli.json("transform", "m.h5", "x.parquet", "-o", "s.npy")["shape"] == [200, 2]


def test_a_model_remembers_how_to_read(cli):
    cube = X.T.reshape(6, 20, 10)
    with h5py.File("x.h5", "w") as file:
        file["cube"], file["other"] = cube, X
    assert "--key" in cli.error("fit", "x.h5", "-o", "m.h5")
    outcome = cli("fit", "x.h5", "-o", "m.h5", "--key", "cube", "--sample-axes", "1,2", "-k", 6)
    assert "200 rows × 6 columns" in outcome.err
    cli.json("transform", "m.h5", "x.h5", "-o", "s.h5")
    cli.json("inverse", "m.h5", "s.h5", "-o", "back.npy")
    assert_allclose(np.load("back.npy"), cube)


@pytest.mark.parametrize("k", [2, 5])
def test_transform_with_another_k(cli, model, k):
    summary = cli.json("transform", model, "x.h5", "-o", "s.npy", "-k", k, "--dtype", "float16")
    assert summary["size_ratio"] == pytest.approx(k * 2 / 48)
    assert_allclose(np.load("s.npy"), StreamingPCA(k).fit_transform(X), 1e-3, 1e-3)


@pytest.mark.parametrize("k", [2, 6])
def test_inverse_of_scores_with_another_k(cli, model, k):
    cli.json("transform", model, "x.h5", "-o", "s.h5", "-k", k)
    cli.json("inverse", model, "s.h5", "-o", "back.npy")
    pca = StreamingPCA(k).fit(X)
    assert_allclose(np.load("back.npy"), pca.inverse_transform(pca.transform(X)))


def test_outliers_give_the_share_retained(cli, model):
    same = cli.json("outliers", model, "x.h5", "-o", "o.h5")
    assert same["retained"] == pytest.approx(cli.json("info", model)["retained"])
    assert_allclose(read_h5("o.h5", "outliers"), load(model).outlier_scores(X))
    other = write_h5("other.h5", X[:, ::-1])
    assert cli.json("outliers", model, other, "-o", "p.h5")["retained"] < same["retained"] - 0.1


def test_dry_run_reads_and_writes_nothing(cli, model):
    bad = write_h5("bad.h5", np.full((50, 6), np.inf))
    for command in (
        ["fit", bad, "-o", "n.h5"],
        ["update", model, bad],
        ["transform", model, bad, "-o", "s.h5"],
    ):
        plan = cli.json(*command, "--dry-run")
        assert (plan["passes"], plan["tasks"]) == (1, 1)
        assert "Memory:" in cli(*command, "--dry-run").out
    assert sorted(os.listdir()) == ["bad.h5", "m.h5", "x.h5"]


def test_info_lists_arrays(cli):
    with h5py.File("x.h5", "w") as file:
        file["a/data"], file["ids"] = X, np.arange(200)
    found = cli.json("info", "x.h5")
    assert (found["key"], len(found["arrays"])) == ("a/data", 2)
    with h5py.File("x.h5", "a") as file:
        file["b"] = X
    outcome = cli("info", "x.h5")
    assert (outcome.status, "several arrays" in outcome.out) == (0, True)


def test_summary_in_words(cli):
    frame = pd.DataFrame({"\x1b[31m[bold]big": X[:, 0] * 1e4, "b": X[:, 1], "c": 1.0, "d": np.nan})
    frame.to_parquet("x.parquet")
    text = cli("fit", "x.parquet", "-o", "m.h5").out
    for expected in ("k = 1", "--scale", "[bold]big", "1 column", "'c'", "1 pass"):
        assert expected in text
    assert "\x1b" not in text
    assert "--scale" not in cli("fit", "x.parquet", "-o", "n.h5", "--scale").out


def test_progress_goes_to_standard_error(cli):
    outcome = cli("fit", write_h5("x.h5", X), "-o", "m.h5", "--progress", "--json")
    assert json.loads(outcome.out)["n_samples"] == 200
    assert "B/s" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit x.h5", "--output"),
        ("fit x.h5 -o n.h5 --wrong", "--wrong"),
        ("fitt x.h5", "fitt"),
        ("fit x.h5 -o n.h5 -k 0", "n_components"),
        ("fit x.h5 -o n.h5 -k 7", "at most 6"),
        ("fit x.h5 -o n.h5 -k many", "'many'"),
        ("fit x.h5 -o n.h5 --rows 5", "START:STOP"),
        ("fit x.h5 -o n.h5 --shard 2/2", "I/N"),
        ("fit x.h5 -o n.h5 --memory lots", "'lots'"),
        ("fit x.h5 -o n.h5 --memory 1MB", "budget is 1 MB"),
        ("fit x.h5 -o n.h5 --workers 0", "workers"),
        ("fit x.h5 -o n.h5 --missing skip", "error, drop, mean"),
        ("fit x.h5 -o n.h5 --preprocess log", "log1p"),
        ("fit x.h5 -o n.h5 --columns @none.txt", "none.txt"),
        ("fit x.h5 -o n.h5 --feature-weight coslat", "latitude"),
        ("fit x.h5 -o n.h5 --sample-weight w", "'w'"),
        ("fit x.h5 -o n.h5 --scores s.csv", "suffix"),
        ("fit x.h5 -o n.h5 --scores n.h5", "n.h5"),
        ("fit none.h5 -o n.h5", "none.h5: no such file"),
        ("fit none*.h5 -o n.h5", "no file matches"),
        ("fit m.h5 -o n.h5", "model, not data"),
        ("fit x.h5 -o m.h5", "--overwrite"),
        ("fit x.h5 -o none/n.h5", "folder does not exist"),
        ("transform x.h5 m.h5 -o s.h5", "not a streampca model"),
        ("transform none.h5 x.h5 -o s.h5", "none.h5: no such file"),
        ("transform m.h5 x.h5 -o s.h5 --dtype int8", "float16"),
        ("update x.h5 m.h5", "not a streampca model"),
        ("update m.h5 x.h5 --scale", "scale"),
        ("merge m.h5 x.h5 -o n.h5", "not a streampca model"),
    ],
)
def test_bad_usage_leaves_nothing_behind(cli, model, arguments, message):
    may_yet_arrive = "none." in arguments or "none*" in arguments
    assert message in cli.error(*arguments.split(), status=1 if may_yet_arrive else 2)
    assert sorted(os.listdir()) == ["m.h5", "x.h5"]


def test_tracebacks_come_with_debug(cli):
    for arguments in (["--debug", "info", "none.h5"], ["info", "none.h5", "--debug"]):
        assert "Traceback" in cli(*arguments).err


def test_a_plain_fit_loads_only_what_it_uses():
    write_h5("x.h5", X)
    script = """
import sys
from streampca.cli import run
assert run(["--help"]) == 0 and "numpy" not in sys.modules
assert run(["fit", "x.h5", "-o", "m.h5", "--scores", "s.h5"]) == 0
print(sorted({"sklearn", "zarr", "pandas", "numba", "distributed"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "[]", done.stderr


def test_a_missing_package_is_named(cli, model, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    message = cli.error("fit", "x.h5", "-o", "n.h5", "--scheduler", "tcp://127.0.0.1:1", status=1)
    assert "pip install distributed" in message
