"""Globs and folders give all of their files, or an error."""

import glob
import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from support import assert_exact, make_data, write_h5

from streampca import InputError, StreamingPCA
from streampca.sources.files import find_files
from streampca.sources.input import Reading

X = make_data(60)
WAYS = ["t", "t/*", "t/*/*", "t/**/*", "t/**"]


def part(path, rows=X):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows, columns=list("abcdef")).to_parquet(path)


def found(pattern):
    return [str(file) for file in find_files(pattern, Reading())]


@pytest.mark.parametrize("way", WAYS)
def test_every_part_is_read_once(cli, way):
    part("t/day=1/000000_0", X[:20])
    part("elsewhere/p.parquet", X[20:40])
    part("t/day=3/p.parquet.gzip", X[40:])
    os.symlink("../elsewhere", "t/day=2")
    os.symlink("day=3", "t/current")
    os.symlink("..", "t/day=1/up")
    os.mkdir("t/day=4")
    for junk in ("_temporary/0/p.parquet", "day=1/.p.parquet", "_delta_log/0.parquet", "_metadata"):
        part(f"t/{junk}")
    for marker in ("_SUCCESS", "day=1_$folder$", "day=3/done"):
        Path("t", marker).touch()
    assert found(way) == ["t/day=1/000000_0", "t/day=2/p.parquet", "t/day=3/p.parquet.gzip"]
    assert_exact(StreamingPCA(3).fit(way), X)
    assert cli.json("info", way)["n_samples"] == 60
    assert cli.json("fit", way, "-o", "m.h5", "--dry-run")["n_samples"] == 60


@pytest.mark.parametrize("way", [*WAYS, "t/**/*.parquet", "t/*/p.parquet"])
@pytest.mark.parametrize("trouble", ["dangling", "circular", "forbidden"])
def test_a_partition_that_cannot_be_seen(monkeypatch, way, trouble):
    part("t/day=1/p.parquet")
    if trouble == "forbidden":
        part("t/day=2/p.parquet")
        scandir = os.scandir

        def refusing(path):  # Root may list anything, so the system's answer is stood in for.
            if str(path).endswith("day=2"):
                raise PermissionError(13, "Permission denied")
            return scandir(path)

        monkeypatch.setattr(os, "scandir", refusing)
    else:
        os.symlink("gone" if trouble == "dangling" else "day=2", "t/day=2")
    with pytest.raises(InputError, match="t/day=2"):
        found(way)


@pytest.mark.parametrize("other", ["x.h5", "x.csv", "000001_0", "x.zarr"])
def test_a_folder_of_mixed_formats(other):
    part("t/a/p.parquet")
    Path("t/README").write_text("Notes")
    assert found("t") == ["t/a/p.parquet"]
    if other == "x.zarr":
        zarr.create_array("t/x.zarr", data=X)
    else:
        Path("t", other).write_text("1,2\n")
    with pytest.raises(InputError, match=other) as refusal:
        found("t")
    assert found(re.findall("'(.*)'", str(refusal.value))[0]) == ["t/a/p.parquet"]


def test_an_empty_part_is_not_a_marker():
    part("t/p.parquet")
    Path("t/q.parquet").touch()
    with pytest.raises(InputError, match=r"q\.parquet: the file is empty"):
        StreamingPCA().fit("t")


@pytest.mark.parametrize(
    "pattern",
    ["*.npy", "**/*.npy", "d/**/?.npy", "*/*/[ab].npy", "d/.*.npy", "./d/*/../*.npy", "d/_*/*.npy"],
)
def test_globs_agree_with_the_standard_library(pattern):
    for name in ("a", "_b", "d/a", "d/.c", "d/e/b", "d/_2020/a", "d/e/f/10", "d/e/f/2"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        np.save(name, X)
    expected = {}
    for name in sorted(glob.glob(pattern, recursive=True)):
        expected.setdefault(os.path.realpath(name), name)
    assert found(pattern) == list(expected.values())


def test_a_store_under_a_glob_is_one_input():
    zarr.create_array("d/e/x.zarr", data=X)
    write_h5("d/y.h5", X)
    assert found("d/**") == ["d/e/x.zarr", "d/y.h5"]
