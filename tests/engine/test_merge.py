"""Job arrays and parts."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import assert_exact, make_data, write_h5

from streampca import StreamingPCA, load

X = make_data(300)


@pytest.fixture
def files():
    return [
        write_h5(f"x{n}.h5", part, chunks=(25, 6)) for n, part in enumerate(np.split(X, [50, 200]))
    ]


def fit_shards(cli, count, *options):
    for number in range(count):
        cli.json("fit", "x*.h5", "-o", f"part{number}.h5", "--shard", f"{number}/{count}", *options)


@pytest.mark.parametrize("count", [1, 4, 15])
def test_shards_equal_one_fit(cli, files, count):
    fit_shards(cli, count, "-k", 3, "--scale")
    assert cli.json("merge", "part*.h5", "-o", "m.h5")["n_components"] == 3
    assert_exact(load("m.h5"), X, scale=True)
    summary = cli.json("update", "m.h5", "x*.h5")
    assert (summary["rows_read"], summary["rows_verified"]) == (0, 0)
    for number in range(count):
        cli.json(
            "transform", "m.h5", "x*.h5", "-o", f"s{number}.npy", "--shard", f"{number}/{count}"
        )
    scores = np.vstack([np.load(f"s{number}.npy") for number in range(count)])
    assert_allclose(scores, load("m.h5").transform(X))


def test_a_missing_shard(cli, files):
    fit_shards(cli, 3)
    assert "merge" in cli.error("transform", "part1.h5", "x0.h5", "-o", "s.h5")
    assert "shard 1/3" in cli.error("update", "part1.h5", "x0.h5")
    os.remove("part1.h5")
    assert "1/3" in cli.error("merge", "part*.h5", "-o", "m.h5")


def test_an_input_that_changed_between_shards(cli, files):
    cli.json("fit", "x*.h5", "-o", "part0.h5", "--shard", "0/2")
    write_h5("x1.h5", X[50:200] + 1, chunks=(25, 6))
    cli.json("fit", "x*.h5", "-o", "part1.h5", "--shard", "1/2")
    assert "x1.h5" in cli.error("merge", "part*.h5", "-o", "m.h5")


@pytest.mark.parametrize(
    "second", [["x1.h5"], ["copy.h5"], ["x1.h5", "--rows", "40:60"], ["x*.h5", "--shard", "0/1"]]
)
def test_overlapping_parts(cli, files, second):
    shutil.copy("x1.h5", "copy.h5")
    cli.json("fit", "x0.h5", "x1.h5", "-o", "a.h5", "--partial")
    cli.json("fit", *second, "-o", "b.h5", "--partial")
    assert "overlap" in cli.error("merge", "a.h5", "b.h5", "-o", "m.h5")


def test_a_part_given_twice(cli):
    StreamingPCA().fit(X).save("a.h5")
    assert "overlap" in cli.error("merge", "a.h5", "./a.h5", "-o", "m.h5")


def test_rolling_windows_and_corrections(cli, files):
    for day, file in enumerate(files):
        cli.json("fit", file, "-o", f"day{day}.h5", "--partial")
    cli.json("merge", "day1.h5", "day2.h5", "-o", "m.h5", "-k", 2)
    assert_exact(load("m.h5"), X[50:])
    cli.json("fit", write_h5("x1.h5", 2 * X[50:200]), "-o", "day1.h5", "--partial", "--overwrite")
    cli.json("merge", "day*.h5", "-o", "m.h5", "-k", 2, "--overwrite")
    assert_exact(load("m.h5"), np.vstack([X[:50], 2 * X[50:200], X[200:]]))


@pytest.mark.parametrize("missing", ["drop", "mean"])
def test_parts_of_one_row_with_gaps_and_other_column_orders(cli, missing):
    frame = pd.DataFrame(X.copy(), columns=list("abcdef"))
    frame.iloc[[1, 10, 250], 2] = np.nan
    for day, rows in enumerate([slice(1), slice(1, 100), slice(100, None)]):
        frame[rows][np.roll(frame.columns, day)].to_parquet("day.parquet")
        cli.json("fit", "day.parquet", "-o", f"day{day}.h5", "--partial", "--missing", missing)
    cli.json("merge", "day*.h5", "-o", "m.h5")
    assert_exact(load("m.h5"), frame if missing == "mean" else frame.dropna())


MERGE_INTO_GLOB = ("merge", "*.p", "-o", "total.p", "--partial", "--overwrite")


@pytest.mark.parametrize("from_files", [True, False])
def test_a_total_that_its_own_glob_matches_keeps_its_rows(cli, files, from_files):
    inputs = files if from_files else np.split(X, [50, 200])
    for day in range(2):
        StreamingPCA().fit(inputs[day]).save(f"day{day}.p")
    for _ in range(2):
        assert cli.json(*MERGE_INTO_GLOB)["n_samples"] == 200
    os.remove("day0.p")
    StreamingPCA().fit(inputs[2]).save("day2.p")
    assert "holds rows that the parts do not" in cli.error(*MERGE_INTO_GLOB)
    assert cli.json("info", "total.p")["n_samples"] == 200


def test_a_total_grows_with_its_parts_however_they_are_cut(cli, files):
    cli.json("fit", "x1.h5", "-o", "day1.p", "--partial")
    cli.json(*MERGE_INTO_GLOB)
    os.remove("day1.p")
    fit_shards(cli, 4)
    for number in range(4):
        os.rename(f"part{number}.h5", f"part{number}.p")
    assert cli.json(*MERGE_INTO_GLOB)["n_samples"] == 300
