"""Latency, scaling, updates, memory and the cluster. Each case prints its figure and its target."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import h5py
import numpy as np
from sklearn.decomposition import PCA, IncrementalPCA

from benchmarks.data import Dense, write
from benchmarks.headline import MORE, NINE, TABLE
from benchmarks.measure import best_seconds, command, in_own_process, print_head, print_row
from streampca import StreamingPCA

_AT_START = re.compile(r"_compiled \(|importlib|numba")


def _ratio(ours, theirs, peer):
    return f"{ours:.3g} s; {peer} {theirs:.3g} s: {theirs / ours:.2f}×"


def _ten_tables(folder):
    return write(replace(TABLE, rows=10 * TABLE.rows), folder / "ten-tables.h5")


def update(folder):
    table = NINE["table"]
    path = table.path(folder)
    peer = min(
        in_own_process(tool, path, 16, batches=table.batches(tool)).get("seconds", 99)
        for tool in ("scanpy", "sklearnex")
    )
    ours = in_own_process("streampca_update", path, 16)["seconds"]
    yield '"table" by `update`', _ratio(ours, peer, "the fastest peer"), "1.3×"


def medium_batches(folder):
    from sklearnex.preview.decomposition import IncrementalPCA

    batches = np.split(Dense(1_600_000, 60).whole(), 400)
    ours, theirs = (
        best_seconds(lambda kind=kind: _fed(kind(16), batches), 5)
        for kind in (StreamingPCA, IncrementalPCA)
    )
    yield "`partial_fit`, 400 batches of 4,000 × 60", _ratio(ours, theirs, "sklearnex"), "2×"


def _fed(pca, batches):
    for batch in batches:
        pca.partial_fit(batch)
    return pca.components_


def gil(folder):
    """The share of the tasks' time in which they hold the GIL, from py-spy's samples."""
    for name in [name for name in NINE if name != "project"]:
        fit = f"for _ in range(3): StreamingPCA(16, workers=1).fit({NINE[name].path(folder)!r})"
        program = [sys.executable, "-c", f"from streampca import StreamingPCA\n{fit}"]
        samples = []
        for only in ["--gil"], []:
            options = ["--format", "raw", "--rate", "500", "-o", folder / "stacks", *only]
            subprocess.run(["py-spy", "record", *options, "--", *program], capture_output=True)
            stacks = (folder / "stacks").read_text().splitlines()
            # A kernel is compiled, and a library is imported, only once.
            own = [one for one in stacks if "_work (" in one and not _AT_START.search(one)]
            samples.append(sum(int(one.rpartition(" ")[2]) for one in own))
        yield f'the GIL, in the tasks of "{name}"', f"{samples[0] / samples[1]:.1%}", "2%"


def in_memory(folder):
    X = Dense(1_000_000, 100).whole()
    ours, theirs = (
        best_seconds(lambda kind=kind: kind(16).fit(X), 7) for kind in (StreamingPCA, PCA)
    )
    yield "an array of 1M × 100, k = 16", _ratio(ours, theirs, "`PCA`"), "1×"


def small_batches(folder):
    batches = np.split(Dense(100_000, 256).whole(), 1000)

    ours, theirs = (
        best_seconds(lambda kind=kind: _fed(kind(16), batches))
        for kind in (StreamingPCA, IncrementalPCA)
    )
    yield (
        "`partial_fit`, 1,000 batches of 100 × 256",
        _ratio(ours, theirs, "`IncrementalPCA`"),
        "20×",
    )


def one_row(folder):
    X = Dense(2000, 256).whole()
    ours, theirs = (
        best_seconds(lambda pca=pca: [pca.transform(row) for row in X[:1000, None]], 7)
        for pca in (StreamingPCA(16).fit(X), PCA(16).fit(X))
    )
    yield "`transform` of one row, 1,000 times", _ratio(ours, theirs, "`PCA`"), "1×"


def start_up(folder):
    def seconds(*line):
        return best_seconds(
            lambda: subprocess.run([sys.executable, *line], check=True, capture_output=True), 7
        )

    numpy, small = seconds("-c", "import numpy"), write(Dense(4096, 64), folder / "small.h5")
    fit = ["fit", small, "-o", folder / "model.h5", "--overwrite"]
    for title, arguments, target in (("`--help`", ["--help"], 4), ("`fit` of 1 MB", fit, 12)):
        found = seconds("-m", "streampca", *arguments)
        yield title, f"{found:.2f} s: {found / numpy:.1f} imports of NumPy", f"{target} at most"


def two_workers(folder):
    path = NINE["table"].path(folder)
    one, two = (best_seconds(lambda n=n: StreamingPCA(16, workers=n).fit(path), 5) for n in (1, 2))
    yield '"table" on two workers', _ratio(two, one, "one"), "1.8×"


def ten_times_the_rows(folder):
    model = ["-o", folder / "model.h5", "-k", 16, "--overwrite"]
    (short, small), (long, large) = (
        (
            best_seconds(lambda path=path: StreamingPCA(16).fit(path)),
            command("fit", path, *model)[1],
        )
        for path in (NINE["table"].path(folder), _ten_tables(folder))
    )
    yield '"table" at ten times the rows', f"{long / short:.1f} times as long", "11 at most"
    yield (
        "the command's peak on the two",
        f"{small / 1e6:.0f} and {large / 1e6:.0f} MB",
        "200 MB, and ±10%",
    )


def cluster(folder):
    from distributed import Client

    path = _ten_tables(folder)
    threads = best_seconds(lambda: StreamingPCA(16, workers=2).fit(path))
    with Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as client:
        processes = best_seconds(lambda: StreamingPCA(16, scheduler=client).fit(path))
    yield "10 GB on two worker processes", _ratio(processes, threads, "two threads"), "0.85×"


def huge_plan(folder):
    import zarr

    path = folder / "huge.zarr"
    zarr.create_array(
        path, shape=(25 * 10**9, 1000), chunks=(10_000, 1000), dtype="f4", overwrite=True
    )
    seconds, _, plan = min(
        command("fit", path, "-o", folder / "none.h5", "--dry-run", "--unwritten", "fill")
        for _ in range(2)
    )
    yield "the plan for 100 TB, as a command", f"{seconds:.2f} s, {plan['tasks']:,} tasks", "2 s"


def long_ledger(folder):
    shutil.rmtree(days := folder / "days", ignore_errors=True)
    os.mkdir(days)
    update, times = ["update", days / "model", days / "*.h5"], []
    for day, block in enumerate(np.split(Dense(100_030, 32).whole(), 10_003)):
        with h5py.File(days / f"{day}.h5", "w") as file:
            file["X"] = block
        if day >= 9999:
            times.append(command(*update)[0])
    shutil.rmtree(days)
    yield "`update` with one file more than the 10,000 held", f"{min(times[1:]):.2f} s", "3 s"


def memory(folder):
    """Whole commands: the measured peak beside the prediction of --dry-run."""
    jobs = {
        name: (one.path(folder), "-k", one.k)
        for name, one in (NINE | MORE).items()
        if name != "project"
    }
    jobs["103 × 207,400"] = (write(Dense(103, 207_400), folder / "few.h5"),)
    jobs["20,000 columns, k = 1,000"] = (
        *(write(Dense(8000, 20_000, rank=3000), folder / "widest.h5"), "-k", 1000),
        *("--solver", "covariance", "--memory", "6GB"),
    )
    for name, budget in [
        ("table", 140),
        ("gzip", 200),
        ("broad", 450),
        ("wide", 420),
        ("wide-sparse", 600),
    ]:
        jobs[f"{name} in {budget} MB"] = (*jobs[name], "--memory", f"{budget}MB")
    for name, job in jobs.items():
        fit = ["fit", *job, "-o", folder / "model.h5", "--overwrite"]
        predicted, (seconds, peak, summary) = (
            command(*fit, "--dry-run")[2]["predicted_memory"],
            command(*fit),
        )
        how = f"{summary['solver']}, {summary['passes']} pass{'es' * (summary['passes'] > 1)}"
        yield (
            f"`fit`: {name}",
            f"{peak / 1e6:,.0f} MB, {seconds:.1f} s ({how})",
            f"{predicted / 1e6:,.0f} MB ±30%",
        )


CASES = (
    *(update, medium_batches, gil, in_memory, small_batches, one_row, start_up, two_workers),
    *(ten_times_the_rows, cluster, huge_plan, long_ledger, memory),
)


def main(arguments):
    print_head("case", "measured", "target")
    for case in CASES:
        if not arguments.names or case.__name__ in arguments.names:
            for row in case(arguments.data.absolute()):
                print_row(*row)
