"""Interrupts, real kills and races."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from kills import TRACES, Trial
from support import assert_exact, make_data, model_bytes, write_h5

from streampca import StreamingPCA, load
from streampca.engine.execute import cuts
from streampca.engine.execute.checkpoint import Checkpoint
from streampca.writers.tree import TreeWriter

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


@pytest.fixture
def interrupt(cli, monkeypatch):
    """Runs a command or a call for so many steps. Says whether that cut it short."""
    # Inputs of a megabyte or so then make some 24 tasks.
    monkeypatch.setattr(cuts, "_LEAST_TASK", 2000)
    put = Checkpoint.put

    def run(command, steps):
        left = iter(range(steps - 1, -1, -1))

        def put_and_stop(*arguments, **options):
            put(*arguments, **options)
            if not next(left):
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(Checkpoint, "put", put_and_stop)
            try:
                command() if callable(command) else cli.json(*command)
            except KeyboardInterrupt:
                return True
        return False

    return run


def with_gaps(X):
    X[np.random.default_rng(0).random(X.shape) < 0.01] = np.nan
    return X


JOBS = {
    "float64": (lambda: make_data(20_000, 6), ""),
    "float32": (lambda: make_data(140_000, 64, dtype=np.float32), ""),
    "gaps": (lambda: with_gaps(make_data(20_000, 6)), "--missing mean --scale"),
    "one accumulator": (lambda: make_data(35_000, 700, dtype=np.float32), "--memory 135MB"),
    "gram": (lambda: with_gaps(make_data(40, 9000)), "--missing mean"),
    "iterative": (lambda: make_data(300, 200, decay=0.95), "--solver iterative"),
}


@pytest.mark.parametrize("job", JOBS)
def test_resuming_after_any_step_gives_the_same_bytes(cli, interrupt, job):
    make, options = JOBS[job]
    command = ["fit", write_h5("x.h5", make()), "-k", 3, *options.split(), "-o"]
    with mock.patch.object(Checkpoint, "put", autospec=True, side_effect=Checkpoint.put) as put:
        unbroken = cli.json(*command, "unbroken.h5")
    last = put.call_count
    assert last >= 2
    for steps in sorted({1, 2, (last + 1) // 2, last - 1, last}):
        assert interrupt([*command, "m.h5"], steps)
        assert sorted(os.listdir()) == ["m.h5.checkpoint", "unbroken.h5", "x.h5"]
        outcome = cli(*command, "m.h5", "--json")
        assert "Resuming" in outcome.err
        assert json.loads(outcome.out)["n_samples"] == unbroken["n_samples"]
        assert model_bytes("m.h5") == model_bytes("unbroken.h5")
        assert sorted(os.listdir()) == ["m.h5", "unbroken.h5", "x.h5"]
        os.remove("m.h5")


@pytest.mark.parametrize("method", ["fit", "update"])
def test_a_python_call_resumes(interrupt, method):
    X = make_data(20_100)
    StreamingPCA(3).fit(X[:100]).save("first.h5")
    write_h5("x.h5", X[100:])

    def call():
        return getattr(load("first.h5").set_params(checkpoint="progress"), method)("x.h5")

    unbroken = call()
    assert_exact(unbroken, X if method == "update" else X[100:])
    for steps in (2, 3, 4):
        assert interrupt(call, steps)
        assert os.path.exists("progress")
        resumed = call()
        assert 0 < resumed.summary_["rows_read"] < 20_000
        assert resumed.components_.tobytes() == unbroken.components_.tobytes()
        assert sorted(os.listdir()) == ["first.h5", "x.h5"]


def test_a_job_resumes_beside_a_users_own_checkpoint(cli, interrupt):
    Path("m.h5.checkpoint").write_text("mine")
    command = ["fit", write_h5("x.h5", make_data(20_000)), "-o", "m.h5"]
    assert interrupt(command, 3)
    assert cli.json(*command)["rows_read"] < 20_000
    assert Path("m.h5.checkpoint").read_text() == "mine"
    assert sorted(os.listdir()) == ["m.h5", "m.h5.checkpoint", "x.h5"]


@pytest.mark.parametrize("scores", ["s.h5", "s.zarr"])
def test_a_fit_that_was_stopped_in_its_scores_goes_on(cli, scores):
    write_h5("x.h5", X := make_data())
    command = ["fit", "*.h5", "-o", "m.h5", "-k", 2, "--scores", scores]
    stop = mock.patch.object(TreeWriter, "write_labels", side_effect=KeyboardInterrupt)
    with stop, pytest.raises(KeyboardInterrupt):
        cli(*command)
    assert sorted(os.listdir()) == ["m.h5", "x.h5"]
    assert "exists" in cli.error(*command, "--scale")
    assert cli.json(*command)["rows_read"] == 0
    pca = load("m.h5")
    np.testing.assert_allclose(
        pca.inverse_transform(scores), pca.inverse_transform(pca.transform(X))
    )


def test_a_resumed_run_reads_only_the_rest(cli, interrupt):
    command = ["fit", write_h5("x.h5", make_data(20_000)), "-o", "m.h5"]
    assert interrupt(command, 3)
    assert cli.json(*command)["rows_read"] == pytest.approx(10_000, abs=10)
    assert cli.json("update", "m.h5", write_h5("copy.h5", make_data(20_000)))["rows_added"] == 0


@pytest.mark.parametrize("change", ["data", "settings", "damage"])
def test_a_checkpoint_of_another_job_is_not_used(cli, interrupt, change):
    X, command = make_data(20_000), ["fit", "x.h5", "-o", "m.h5"]
    write_h5("x.h5", X)
    assert interrupt(command, 2)
    if change == "data":
        write_h5("x.h5", X := X[::-1] ** 2)
    if change == "damage":
        data = bytearray(Path("m.h5.checkpoint").read_bytes())
        data[len(data) // 2 :: 7] = bytes(len(data[len(data) // 2 :: 7]))
        Path("m.h5.checkpoint").write_bytes(data)
    scale = change == "settings"
    assert cli.json(*command, *["--scale"] * scale)["rows_read"] == 20_000
    assert_exact(load("m.h5"), X, scale=scale)


@posix
def test_real_kills(tmp_path):
    trial, random = Trial(tmp_path, 100_000, 128), np.random.default_rng(0)
    places = [trial.kill(random, after=trace) for trace in list(TRACES.values())[:3]]
    assert any(places)


def start(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", "streampca", *arguments], **pipes)


def wait_for(pattern, process):
    while not any(Path().glob(pattern)):
        assert process.poll() is None, process.communicate()
        time.sleep(0.001)


@pytest.fixture
def endless():
    """A file that takes minutes to read and no room: its chunks were never written."""
    return write_h5("x.h5", None, shape=(10**9, 64), dtype="f8", chunks=(4096, 64), fillvalue=1)


@posix
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_leaves_a_checkpoint(endless, number):
    process = start(
        "fit",
        endless,
        "-o",
        "m.h5",
        "--rows",
        "0:200000000",
        "--checkpoint-every",
        "0",
        "--unwritten",
        "fill",
    )
    wait_for("m.h5.checkpoint", process)
    process.send_signal(number)
    _, errors = process.communicate()
    assert (process.returncode, "Traceback" in errors) == (128 + number, False)
    assert sorted(os.listdir()) == ["m.h5.checkpoint", "x.h5"]


@posix
def test_a_signal_inside_a_long_decomposition_ends_it_and_keeps_the_sums(cli):
    np.save("x.npy", np.random.default_rng(0).random((300, 3200)))
    command = ["fit", "x.npy", "-o", "m.h5", "-k", "300", "--solver", "covariance"]
    wait_for("m.h5.checkpoint", process := start(*command))
    time.sleep(0.3)
    process.terminate()
    process.communicate()
    assert process.returncode == -signal.SIGTERM
    assert cli.json(*command)["rows_read"] == 0
    assert sorted(os.listdir()) == ["m.h5", "x.npy"]


@posix
def test_a_signal_ends_a_command_that_is_stuck_with_the_gil():
    program = """if True:
        import itertools
        from streampca import cli, stopping
        stopping._GRACE_SECONDS = 0.1
        cli.run = lambda _: (print(flush=True), sum(itertools.repeat(0)))
        cli.main()"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            time.sleep(0.1)
            process.terminate()
            assert process.wait(30) in (-signal.SIGKILL, 128 + signal.SIGTERM)
        finally:
            process.kill()


@posix
@pytest.mark.parametrize(
    ("out", "name"), [("s.zarr", "SIGTERM"), ("s.zarr", "SIGKILL"), ("s.h5", "SIGKILL")]
)
def test_an_interrupted_transform(cli, endless, out, name):
    cli.json("fit", write_h5("train.h5", make_data(100, 64)), "-o", "m.h5", "-k", 1)
    process = start("transform", "m.h5", endless, "-o", out, "--unwritten", "fill")
    wait_for(".*draft*/scores/c" if out == "s.zarr" else ".*draft*", process)
    process.send_signal(getattr(signal, name))
    process.communicate()
    assert not os.path.exists(out)
    assert not any(Path().glob("**/zarr.json"))
    cli.json("transform", "m.h5", "train.h5", "-o", out)
    assert sorted(os.listdir()) == ["m.h5", out, "train.h5", "x.h5"]


def test_updates_at_once_lose_nothing():
    X = make_data(500)
    files = [write_h5(f"{n}.h5", part) for n, part in enumerate(np.split(X, 5))]
    processes = [start("update", "m.h5", file, files[0]) for file in files[1:]]
    assert [(process.communicate()[1], process.returncode)[1] for process in processes] == [0] * 4
    assert load("m.h5").n_samples_seen_ == 500
    assert_exact(load("m.h5"), X)
