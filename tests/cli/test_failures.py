"""What an orchestrator learns from a command that fails."""

import errno
import json
import os
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

from streampca.cli.failure import failure_of
from streampca.errors import StorageError
from streampca.storage.locations import read_errors

X = np.random.default_rng(0).standard_normal((200, 4))


def write_h5(path):
    with h5py.File(path, "w") as file:
        file["X"] = X


WRITERS = {
    "x.h5": write_h5,
    "x.npy": lambda path: np.save(path, X),
    "x.parquet": pd.DataFrame(X, columns=list("abcd")).to_parquet,
}


@pytest.fixture
def failure(cli):
    def run(*arguments):
        outcome = cli(*arguments, "--json")
        found = json.loads(outcome.out)
        assert found["message"] in outcome.err
        return outcome.status, found["error"], found.get("path"), found["retryable"]

    return run


def test_bad_usage_and_settings_are_final(failure):
    write_h5("x.h5")
    assert failure("fit", "x.h5", "--nonsense") == (2, "UsageError", None, False)
    assert failure("fit", "x.h5", "-o", "m.h5", "-k", "many") == (2, "SettingsError", None, False)


def test_bad_values_are_final_and_name_the_file_without_its_key(failure):
    with h5py.File("day 1.h5", "w") as file:
        file["X"] = np.where(X > 2, np.inf, X)
    assert failure("fit", "day*.h5", "-o", "m.h5") == (2, "InputError", "day 1.h5", False)


@pytest.mark.parametrize("path", ["late.h5", "late/*.parquet", "empty"])
def test_an_input_that_has_not_arrived(path, failure):
    os.mkdir("empty")
    assert failure("update", "m.h5", path) == (1, "MissingFileError", path, True)


@pytest.mark.parametrize("path", WRITERS)
def test_an_input_that_is_cut_short_succeeds_once_it_is_whole(path, failure, cli):
    WRITERS[path](path)
    whole = Path(path).read_bytes()
    for size in (0, 20, 100, len(whole) // 2, len(whole) - 1):
        Path(path).write_bytes(whole[:size])
        assert failure("update", "m.h5", path) == (1, "InputError", path, True), size
    Path(path).write_bytes(whole)
    assert cli.json("update", "m.h5", path)["n_samples"] == len(X)


def test_an_input_that_its_writer_has_locked(failure):
    fcntl = pytest.importorskip("fcntl")
    write_h5("x.h5")
    with open("x.h5") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert failure("update", "m.h5", "x.h5") == (1, "InputError", "x.h5", True)


@pytest.mark.parametrize(
    ("cause", "retryable"),
    [
        (ConnectionResetError(), True),
        (PermissionError("Access Denied"), False),
        (OSError(errno.ENOSPC, "No space left"), False),
    ],
)
def test_a_store_is_retryable_if_waiting_can_help(cause, retryable):
    with pytest.raises(StorageError) as raised, read_errors("s3://bucket/x.h5:X"):
        raise cause
    found = failure_of(raised.value, [])
    assert (found.status, found.path, found.retryable) == (1, "s3://bucket/x.h5", retryable)
