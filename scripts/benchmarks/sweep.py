"""Random shapes, types, storage and operations, each beside the best that a user could do."""

import pickle
import shutil
import subprocess
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import partial
from io import StringIO
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks import baselines, contenders
from benchmarks.data import Dense
from benchmarks.measure import command, print_head, print_row, timed
from benchmarks.storage import STORES, Stored, slow_s3
from streampca import StreamingPCA, load

OUTPUTS = ("h5", "zarr", "npy", "nc", "parquet", "h5ad")
VARIANTS = (
    "plain",
    "plain",
    "default k",
    "all",
    "drop",
    "mean",
    "weights",
    "preprocess",
    "ill-conditioned",
)
_NOTICEABLE_SECONDS = 0.2
_LOOP = """
import sys
from benchmarks import baselines, contenders
baselines.numpy_fit(lambda: contenders.batches(sys.argv[1], int(sys.argv[2])), int(sys.argv[3]), {})
"""


@dataclass
class Case:
    data: Dense
    folder: Path
    k: int | float | None
    options: dict = field(default_factory=dict)
    weights: np.ndarray | None = None
    output: str = "h5"
    stored: Stored | None = None

    def pca(self, **more):
        return StreamingPCA(self.k, **self.options, **more)

    def batch_sizes(self):
        return {
            max(min(2 * self.data.columns, 4096), size // self.data.columns)
            for size in (2**20, 2**24)
        }

    def best_fit(self, true):
        """The quickest loop whose answer is right."""
        loops = [baselines.gram_fit if self.data.rows < self.data.columns else baselines.numpy_fit]
        if (
            self.weights is None
            and self.options.get("missing") != "mean"
            and self.data.columns <= 4096
        ):
            loops.append(baselines.peer_fit)
        found = []
        for loop in loops:
            for rows in self.batch_sizes():
                with suppress(Exception):  # The peer refuses some types, and sparse batches.
                    seconds, variances = _twice(
                        partial(
                            loop,
                            partial(self.stored.batches, rows),
                            self.k,
                            self.options,
                            self.weights,
                        )
                    )
                    if np.allclose(variances[: len(true)], true, 1e-3, 1e-10 * true[0]):
                        found.append(
                            (seconds, "sklearnex" if loop is baselines.peer_fit else "NumPy")
                        )
        return min(found)


def _twice(action):
    first = timed(action)
    return first if first[0] > 5 else min(first, timed(action), key=lambda run: run[0])


def _fitting(method):
    def run(case):
        seconds, variances = _twice(lambda: method(case).explained_variance_)
        return seconds, *case.best_fit(variances)

    return run


def _in_batches(case):
    pca, rows, start = case.pca(), max(100, 2**18 // case.data.columns), 0
    for block in case.stored.batches(rows):
        weights = None if case.weights is None else case.weights[start : start + block.shape[0]]
        pca.partial_fit(block, sample_weight=weights)
        start += block.shape[0]
    return pca


def _on_a_cluster(case):
    from distributed import Client

    with Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as client:
        case.pca(scheduler=client).fit(case.stored.given)
        seconds, pca = _twice(lambda: case.pca(scheduler=client).fit(case.stored.given))
    return seconds, *case.best_fit(pca.explained_variance_)


def _by_command(case):
    ours = min(
        command("fit", case.stored.given, "-o", case.folder / "m.h5", "-k", case.k, "--overwrite")[
            0
        ]
        for _ in range(2)
    )
    lines = (
        [sys.executable, "-c", _LOOP, case.stored.given, str(rows), str(case.k)]
        for rows in case.batch_sizes()
    )
    return (
        ours,
        min(
            _twice(partial(subprocess.run, line, cwd=Path(__file__).parents[1], check=True))[0]
            for line in lines
        ),
        "NumPy",
    )


def _applying(operation, method):
    def run(case):
        pca, stored = case.pca().fit(case.stored.given), case.stored
        if operation == "inverse":
            pca.transform_to(stored.given, scores := str(case.folder / "scores.npy"))
            stored = Stored(scores, partial(contenders.batches, scores))
        ours, theirs = (str(case.folder / f"{name}.{case.output}") for name in ("ours", "theirs"))
        loops = (
            partial(
                baselines.apply,
                operation,
                pca,
                partial(stored.batches, rows),
                case.data.rows,
                theirs,
            )
            for rows in case.batch_sizes()
        )
        return (
            _twice(partial(getattr(pca, method), stored.given, ours, overwrite=True))[0],
            min(_twice(loop)[0] for loop in loops),
            "NumPy",
        )

    return run


def _merging(case):
    parts = [case.pca().partial_fit(block) for block in np.array_split(case.data.whole(), 8)]
    scatters = [np.cov(block.T) for block in np.array_split(case.data.whole(), 8)]
    ours = _twice(lambda: parts[0].merge(*parts[1:]).components_)[0]
    return ours, _twice(lambda: baselines.decompose(sum(scatters), case.k))[0], "NumPy"


def _storing(case):
    pca, sums, path = (
        case.pca().update(case.stored.given),
        np.ones([case.data.columns] * 2),
        case.folder / "m.h5",
    )
    ours = _twice(lambda: (pca.save(path, overwrite=True), load(path)))[0]
    return (
        ours,
        _twice(lambda: (path.write_bytes(pickle.dumps(sums)), pickle.loads(path.read_bytes())))[0],
        "pickle",
    )


def _reporting(case):
    from streampca.cli import run

    model, scores, page = (str(case.folder / name) for name in ("m.h5", "scores.npy", "page.html"))
    (pca := case.pca().fit(case.stored.given)).save(model)
    pca.transform_to(case.stored.given, scores)
    with redirect_stdout(None), redirect_stderr(StringIO()):
        ours = _twice(
            lambda: run(["report", model, "--scores", scores, "-o", page, "--overwrite", "--json"])
        )[0]
    picture = partial(
        baselines.density_picture, partial(contenders.batches, scores, 2**18), case.folder / "p.png"
    )
    return ours, _twice(picture)[0], "one picture"


OPERATIONS = {
    "fit": _fitting(lambda case: case.pca().fit(case.stored.given, sample_weight=case.weights)),
    "update": _fitting(lambda case: case.pca().update(case.stored.given, case.weights)),
    "partial_fit": _fitting(_in_batches),
    "fit on a cluster": _on_a_cluster,
    "fit command": _by_command,
    "transform": _applying("transform", "transform_to"),
    "inverse": _applying("inverse", "inverse_transform_to"),
    "outliers": _applying("outliers", "outlier_scores_to"),
    "merge": _merging,
    "save and load": _storing,
    "report": _reporting,
}


def _schedule(random):
    """Every store is fitted and transformed, and every operation and output comes up."""
    plain = ["HDF5", "HDF5, gzip", "Zarr, own chunks", "npy", "NetCDF 4, zlib", "Parquet, lists"]
    for store in STORES:
        yield "fit", store, "plain"
        yield "transform", store, "plain"
    for variant in VARIANTS[2:]:
        for operation in ("fit", str(random.choice(["update", "partial_fit"]))):
            yield operation, str(random.choice(plain)), variant
    for operation in list(OPERATIONS)[1:]:
        for _ in range(0 if operation == "transform" else 6 if operation == "inverse" else 2):
            yield operation, str(random.choice(plain)), "plain"
    yield from (("fit", "HDF5", size) for size in ("1,000 rows", "20,000 columns", "10 GB"))


def _draw(random, store, variant):
    floats = variant in ("drop", "mean", "ill-conditioned") or store.startswith(("Parquet", "h5ad"))
    dtype = str(
        random.choice(
            ["f4", "f8"]
            if floats or store.startswith("NetCDF")
            else ["f4", "f4", "f8", "f2", "i2", "u1"]
        )
    )
    dtype = str(random.choice(["i2", "u1"])) if variant == "preprocess" else dtype
    columns = int(
        np.exp(random.uniform(np.log(200 if store.startswith("h5ad") else 3), np.log(3000)))
    )
    values = int(
        np.exp(random.uniform(np.log(8e6), np.log(3e7 if store.startswith("S3") else 1.2e8)))
    )
    rows = min(max(values // columns, 2 * columns), 200_000 if "one-row" in store else 10**7)
    if "huge" in store:
        rows = 500_000_000 // (columns * np.dtype(dtype).itemsize)
    if variant == "10 GB":
        columns = int(random.integers(64, 512))
    sizes = {
        "1,000 rows": (1000, columns),
        "20,000 columns": (int(random.integers(1000, 4000)), 20_000),
        "10 GB": (10**10 // (columns * np.dtype(dtype).itemsize), columns),
    }
    gaps = {"drop": 0.1 / columns, "mean": 0.05}.get(variant, 0)
    decay = 12 if variant == "ill-conditioned" else random.uniform(0.5, 2.5)
    return Dense(
        *sizes.get(variant, (rows, columns)), dtype, decay, int(random.integers(2**31)), gaps
    )


def _case(random, folder, store, variant, number):
    data = _draw(random, store, variant)
    k = {"default k": 0.99, "all": None}.get(
        variant, int(random.integers(2, min(data.columns, 50) + 1))
    )
    options = {
        "drop": {"missing": "drop"},
        "mean": {"missing": "mean"},
        "preprocess": {"preprocess": "total=1e4,log1p"},
    }
    weights = random.uniform(0.5, 2, data.rows) if variant == "weights" else None
    stored = STORES[store](data, folder, random)
    return Case(data, folder, k, options.get(variant, {}), weights, OUTPUTS[number % 6], stored)


def _run(seed, number, folder, operation, store, variant):
    """Print the case. Return our seconds and the alternative's."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    # Transforms are every other case, and must still take turns with all the outputs.
    turn = number // 2 if operation == "transform" else number
    case = _case(np.random.default_rng([seed, number]), folder, store, variant, turn)
    ours, theirs, name = OPERATIONS[operation](case)
    shutil.rmtree(folder)
    writes = operation in ("transform", "inverse", "outliers")
    data = f"{case.data.rows:,} × {case.data.columns:,} {np.dtype(case.data.dtype)}, k = {case.k}"
    print_row(
        number,
        operation + f" to .{case.output}" * writes,
        store,
        data + f", {variant}" * (variant != "plain"),
        f"{ours:.2f} s",
        f"{name}, {theirs:.2f} s",
        f"{theirs / ours:.2f}×" + " LOSS" * (ours > max(_NOTICEABLE_SECONDS, theirs)),
    )
    return ours, theirs


def main(arguments):
    seed = np.random.SeedSequence().entropy % 10**6 if arguments.seed is None else arguments.seed
    print(f"Seed {seed}\n")
    print_head("", "operation", "storage", "data", "streampca", "alternative", "speed-up")
    warnings.simplefilter("ignore")
    with slow_s3():
        times = [
            _run(seed, number, arguments.data.absolute() / "sweep", *case)
            for number, case in enumerate(_schedule(np.random.default_rng(seed)))
            if not arguments.names or str(number) in arguments.names
        ]
    mean = geometric_mean(theirs / ours for ours, theirs in times)
    losses = sum(ours > max(_NOTICEABLE_SECONDS, theirs) for ours, theirs in times)
    print(f"\n{len(times)} cases, geometric mean {mean:.2f}×, {losses} lost")
