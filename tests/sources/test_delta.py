"""A Delta table gives the rows that deltalake's own reader gives, or an error."""

import glob
import json
import struct
import sys
import zlib
from pathlib import Path

import fsspec
import pandas as pd
import pyarrow as pa
import pytest
from deltalake import DeltaTable, QueryBuilder, write_deltalake
from support import assert_exact, make_data

from streampca import InputError, StreamingPCA, open_source
from streampca.errors import MissingPackageError

COLUMNS = list("abcdef")
FRAME = pd.DataFrame(make_data(120), columns=COLUMNS).assign(
    id=range(120), day=[1, 2] * 60, site=["a b/%é", "north", None] * 40
)


def append(start, stop, mode="append", table="t"):
    rows = FRAME[start:stop].reset_index(drop=True)
    write_deltalake(table, rows, mode=mode, partition_by=["day", "site"])


def compact():
    DeltaTable("t").optimize.compact()


CHANGES = [compact, lambda: append(80, 120, "overwrite"), lambda: DeltaTable("t").delete("id < 9")]


@pytest.fixture(autouse=True)
def _table(_in_a_fresh_folder):
    append(0, 40)
    append(40, 80)


def oracle():
    rows = QueryBuilder().register("t", DeltaTable("t")).execute("select * from t")
    return pa.table(rows.read_all()).to_pandas().sort_values("id")


def commit(*actions):
    version = len(glob.glob("t/_delta_log/*.json"))
    Path(f"t/_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def logged(kind):
    lines = Path(f"t/_delta_log/{0:020}.json").read_text().splitlines()
    return next(action[kind] for action in map(json.loads, lines) if kind in action)


def protocol(*features):
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    return {"protocol": versions | {"readerFeatures": features, "writerFeatures": features}}


@pytest.mark.parametrize("change", CHANGES)
def test_only_live_files_are_read(change):
    change()
    rows = oracle()
    assert_exact(StreamingPCA(3).fit("t"), rows[COLUMNS].to_numpy())
    for way in (".", "t*", "t/*", "t/**", "t/*/*/*.parquet", "**/*.parquet"):
        assert open_source(way).shape == (len(rows), 6), way
    for way in ("t/day=1", "t/day=1/*/*.parquet"):
        assert open_source(way).shape == (sum(rows.day == 1), 6), way


@pytest.mark.parametrize("named_folders", [True, False])
def test_partitions_are_labels(named_folders):
    if not named_folders:
        add = logged("add")
        removal = {"path": add["path"], "dataChange": False}
        old = next(Path("t").rglob(add["path"].rpartition("/")[2]))
        old.rename("t/moved.parquet")
        commit({"remove": removal}, {"add": add | {"path": "moved.parquet"}})
    StreamingPCA(2).fit("t").transform_to("t", "scores.parquet")
    scores, rows = pd.read_parquet("scores.parquet").sort_values("id"), oracle()
    assert scores.day.tolist() == rows.day.tolist()
    assert scores.site.tolist() == rows.site.fillna("").tolist()


def test_a_url_whose_early_log_is_gone(tmp_path):
    compact()
    DeltaTable("t").create_checkpoint()
    append(80, 120)
    Path(f"t/_delta_log/{0:020}.json").unlink()
    url = f"memory://{tmp_path.name}/t"
    fsspec.filesystem("memory").put("t", url, recursive=True)
    assert_exact(StreamingPCA(3).fit(url), oracle()[COLUMNS].to_numpy())
    assert open_source(f"{url}/day=1/**/*.parquet").shape == (60, 6)
    fsspec.filesystem("memory").rm(url, recursive=True)


def test_a_glob_that_a_shell_expanded():
    assert open_source(glob.glob("t/*/*/*.parquet")).shape == (80, 6)
    compact()
    with pytest.raises(InputError, match="not one of its live files"):
        open_source(glob.glob("t/*/*/*.parquet"))


def test_a_lost_file_and_an_empty_table_are_errors():
    next(Path("t/day=1").rglob("*.parquet")).unlink()
    with pytest.raises(InputError, match="no such file"):
        open_source("t")
    DeltaTable("t").delete()
    with pytest.raises(InputError, match="no live files"):
        open_source("t")


@pytest.mark.parametrize("change", [*CHANGES, lambda: DeltaTable("t").delete("day = 1")])
def test_update_adds_appends_and_refuses_rewrites(cli, change):
    cli.json("fit", "t", "-o", "m.h5")
    append(80, 120)
    assert cli.json("update", "m.h5", "t")["rows_added"] == 40
    change()
    before = Path("m.h5").read_bytes()
    assert "Fit the model again" in cli.error("update", "m.h5", "t")
    assert Path("m.h5").read_bytes() == before


@pytest.mark.parametrize("inline", [True, False])
def test_deletion_vectors_are_refused_once_used(inline):
    commit(protocol("deletionVectors"))
    assert open_source("t").shape == (80, 6)
    # A bitmap of row 0, and the same in Z85.
    bitmap = struct.pack("<IQIIIHHIH", 1681511377, 1, 0, 12346, 1, 0, 0, 16, 0)
    vector = {"storageType": "i", "pathOrInlineDv": z85(bitmap + b"\0\0")}
    if not inline:
        vector = {"storageType": "u", "pathOrInlineDv": z85(bytes(16)), "offset": 1}
        Path("t/deletion_vector_00000000-0000-0000-0000-000000000000.bin").write_bytes(
            struct.pack(">BI34sI", 1, 34, bitmap, zlib.crc32(bitmap))
        )
    add = logged("add")
    commit(
        {"remove": {"path": add["path"], "dataChange": True}},
        {"add": add | {"deletionVector": vector | {"sizeInBytes": 34, "cardinality": 1}}},
    )
    assert DeltaTable("t").deletion_vectors().read_all().num_rows == 1
    with pytest.raises(InputError, match="uses deletion vectors"):
        open_source("t")


def z85(data):
    digits = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
    words = struct.unpack(f">{len(data) // 4}I", data)
    return "".join(digits[word // 85**power % 85] for word in words for power in range(4, -1, -1))


def test_column_mapping_is_refused():
    write_deltalake("mapped", FRAME, configuration={"delta.columnMapping.mode": "name"})
    with pytest.raises(InputError, match="uses column mapping"):
        open_source("mapped")


def test_a_shallow_clone_and_an_unknown_feature_are_refused(tmp_path):
    commit({"add": logged("add") | {"path": (tmp_path / "other.parquet").as_uri()}})
    with pytest.raises(InputError, match="outside its folder"):
        open_source("t")
    commit(protocol("futureFeature"))
    with pytest.raises(InputError, match=r"reader feature.*futureFeature"):
        open_source("t")


def test_the_library_is_asked_for(monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(MissingPackageError, match="pip install deltalake"):
        open_source("t")


@pytest.mark.parametrize(
    ("name", "record", "inner"),
    [
        ("Iceberg", "metadata/v1.metadata.json", "data"),
        ("Hudi", ".hoodie/hoodie.properties", "2024"),
        ("Paimon", "snapshot/snapshot-1", "bucket-0"),
    ],
)
def test_other_table_formats_are_refused(name, record, inner):
    Path("u", inner).mkdir(parents=True)
    Path("u", record).parent.mkdir()
    FRAME.to_parquet(f"u/{inner}/p.parquet")
    assert open_source("u").shape[0] == 120
    Path("u", record).write_text("{}")
    for way in ("u", "u/**/*.parquet", f"u/{inner}", f"u/{inner}/*.parquet"):
        with pytest.raises(InputError, match=f"{name} table"):
            open_source(way)
    assert open_source(f"u/{inner}/p.parquet").shape[0] == 120
