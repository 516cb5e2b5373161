"""The accuracy campaign: seeded cases of awkward data, each held to a float64 SVD.

python scripts/campaign.py --cases 5000 --peers
"""

import argparse
import sys
import tempfile
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import h5py
import numpy as np
import oracle
import zarr
from joblib import Parallel, delayed
from scipy import sparse

from streampca import StreamingPCA
from streampca.engine.fit import costs, look

#: Every so many seeds, a case is large enough for float32 products.
LARGE_EVERY = 8
#: Every so many seeds, a case is built to catch one known way of going wrong.
PITFALL_EVERY = 10
KINDS = ["smooth", "smooth", "low rank", "flat", "binary", "counts", "heavy tails", "clusters"]
ORDERS = ["random", "random", "sorted", "drifting", "changing", "outlier"]
FORMS = ["array", "hdf5", "gzip", "zarr", "npy", "files", "batches", "csr", "dask"]
DTYPES = ["f8", "f8", "f8", "f4", "f4", "f4", "f2", "i2", "i4", "i8", "u1"]


@dataclass
class Case:
    seed: int
    X: np.ndarray
    form: str
    options: dict
    sample_weight: np.ndarray | None = None
    traits: dict = field(default_factory=dict)

    def __str__(self):
        options = {name: str(value)[:20] for name, value in self.options.items()}
        weighted = "" if self.sample_weight is None else "weighted "
        data = f"{weighted}{self.X.shape} {self.X.dtype} {self.form}"
        return f"seed {self.seed}: {data} {self.traits} {options}"


def _pick(random, choices):
    return choices[random.integers(len(choices))]


def _between(random, low, high):
    return int(np.exp(random.uniform(np.log(low), np.log(high + 1))))


def _values(random, rows, columns, kind, conditioning):
    if kind == "binary":
        return (random.random((rows, columns)) < random.uniform(0.02, 0.9, columns)).astype(float)
    if kind == "rare flags":
        return (random.random((rows, columns)) < 10 ** random.uniform(-3.5, -1, columns)) * 1.0
    if kind == "counts":
        return random.poisson(random.gamma(1, 3, columns) * random.gamma(4, 0.25, (rows, 1))) * 1.0
    size = min(rows, columns)
    rank = _between(random, 1, size) if kind == "low rank" else size
    spread = (
        1 + 1e-3 * random.random(rank)
        if kind == "flat"
        else np.logspace(0, -conditioning / 2, rank)
    )
    tails = kind == "heavy tails"
    scores = random.standard_t(2.5, (rows, rank)) if tails else random.standard_normal((rows, rank))
    if kind == "clusters":
        scores += 30 * random.standard_normal((5, rank))[random.integers(5, size=rows)]
    return (scores * spread) @ np.linalg.qr(random.standard_normal((columns, rank))).Q.T


def _ordered(random, X, order):
    rows, columns = X.shape
    if order == "sorted":
        return X[np.argsort(X[:, 0])]
    if order == "drifting":
        X += np.linspace(0, 10 ** random.uniform(0, 4), rows)[:, None] * random.standard_normal(
            columns
        )
    if order == "changing":
        X[random.integers(rows) :] *= 10 ** random.uniform(
            -3, 3, columns if random.random() < 0.5 else 1
        )
    if order == "outlier":
        X[random.integers(rows), : _between(random, 1, columns)] += 10 ** random.uniform(2, 8)
    return X


def _stored(random, X, dtype, traits, mild):
    """Scaled, offset and rounded to the type, within its range."""
    columns, dtype = X.shape[1], np.dtype(dtype)
    if dtype.kind != "f" or dtype.itemsize == 2:
        top = min(1e12, float((np.finfo if dtype.kind == "f" else np.iinfo)(dtype).max))
        X = X - X.min()
        if not (traits["kind"] in ("binary", "counts") and X.max() <= top):
            X *= min(top, 10 ** random.uniform(2, 9)) / max(X.max(), 1e-300)
        return (X + (top - X.max()) * _pick(random, [0, 0, 0.99])).astype(dtype)
    largest = 12 if dtype.itemsize == 8 else 5
    traits["offset"] = _pick(random, [0, 10 ** random.uniform(0, 3 if mild else largest)])
    X = X + traits["offset"] * random.uniform(-1, 1, columns)
    traits["units"] = _pick(random, ["one", "one", "one" if mild else "mixed", "same"])
    if traits["units"] != "one":
        reach = 10 if mild else 30
        powers = random.uniform(-reach, reach, columns if traits["units"] == "mixed" else 1)
        room = np.log10(np.finfo(dtype).max) - 4 - np.log10(np.abs(X).max() + 1)
        X *= 10 ** np.minimum(powers, room)
    return X.astype(dtype)


def _options(random, case, large):
    rows, columns = case.X.shape
    most = min(rows, columns)
    ranks = [_between(random, 1, min(most, 4 if large else 24))] * (12 if large else 2) + [
        0.99,
        0.9,
        None,
    ]
    options = {"n_components": _pick(random, ranks), "scale": bool(random.random() < 0.3)}
    # Whitening is hardest on the smallest components.
    options["whiten"] = bool(random.random() < (0.3 if options["n_components"] else 0.6))
    if case.form != "batches" and not large:
        solvers = ["auto", "auto", "covariance", "iterative", "gram" if rows <= 600 else "auto"]
        options["solver"] = _pick(random, solvers)
    if random.random() < 0.15:
        options["feature_weight"] = 10 ** random.uniform(-2, 2, columns)
    if random.random() < 0.15 and not large:
        case.sample_weight = random.integers(1, 5, rows) * 10 ** random.uniform(
            0, _pick(random, [0, 6]), rows
        )
    if random.random() < 0.15 and not large and case.X.dtype.kind == "f" and rows > 30:
        options["missing"] = _pick(random, ["mean", "drop"])
        share = 0.1 if options["missing"] == "mean" else 0.05 / columns
        case.X[random.random(case.X.shape) < share] = np.nan
        if options["missing"] == "drop" and isinstance(options["n_components"], int):
            options["n_components"] = min(options["n_components"], rows // 2)
    return options


def _one_hot(random):
    """Very many equal sparse values, whose rounding errors all point one way."""
    levels = _between(random, 2, 12)
    X = np.log(2) * np.eye(levels)[random.integers(levels, size=_between(random, 10**4, 3 * 10**5))]
    X = np.hstack([X] * _pick(random, [1, 2]))
    X = np.pad(X, ((0, 0), (0, max(0, 13 - X.shape[1]))))  # Empty enough to stay sparse.
    solver = _pick(random, ["covariance", "iterative"])
    return X, "csr", {"n_components": None, "solver": solver}


def _graded(random):
    """Whitening, with columns in units that lie far apart."""
    columns = _between(random, 2, 40)
    X = _values(random, 20 * columns, columns, "smooth", random.uniform(0, 4))
    X *= 10 ** random.uniform(0, random.uniform(6, 15), columns)
    return X, "array", {"n_components": None, "whiten": True}


def _far(random):
    """An offset at which one float64 is too coarse for the mean."""
    columns = _between(random, 2, 40)
    X = _values(random, 500, columns, "smooth", 2) + 1e13 * random.uniform(-1, 1, columns)
    return X, _pick(random, ["array", "csr"]), {"n_components": _between(random, 1, columns)}


def _long_rows(random):
    """Long float32 rows, in a count that leaves one over."""
    X = _values(random, _pick(random, [65, 129, 257]), 16_400, "smooth", 0.5)
    return X.astype(np.float32), "array", {"n_components": _between(random, 1, 4)}


def _plateau(random):
    """One variance just above very many equal ones."""
    columns = _between(random, 100, 600)
    variances = np.where(random.random(columns) < 0.8, 1, 0.01 * random.random(columns))
    variances[0] = 1 + 10 ** random.uniform(-5.8, -4)
    rows = np.sqrt(variances)[:, None] * np.linalg.qr(random.standard_normal((columns,) * 2)).Q
    solver = _pick(random, ["covariance", "iterative"])
    return np.vstack([rows, -rows]), "array", {"n_components": 1, "solver": solver}


PITFALLS = [_one_hot, _graded, _far, _long_rows, _plateau]


def draw_pitfall(seed):
    pitfall = PITFALLS[seed // PITFALL_EVERY % len(PITFALLS)]
    X, form, options = pitfall(np.random.default_rng([21, seed]))
    return Case(seed, X, form, {"scale": False} | options, traits={"kind": pitfall.__name__[1:]})


def draw(seed):
    random, large = np.random.default_rng([20, seed]), seed % LARGE_EVERY == LARGE_EVERY - 1
    columns = _between(random, 4, 200) if large else _between(random, 2, 300)
    rows = 9_000_000 // columns if large else _between(random, 4, 200_000 // columns)
    if large and random.random() < 0.1:
        rows, columns = 600, 15_000
    traits = {"kind": _pick(random, KINDS), "order": _pick(random, ORDERS)}
    worst = _pick(random, [1, 2, 3, 4, 16]) if large else 16
    traits["conditioning"] = round(random.uniform(0, worst), 1)
    X = _ordered(
        random,
        _values(random, rows, columns, traits["kind"], traits["conditioning"]),
        traits["order"],
    )
    dtype = _pick(random, ["f4"] * 9 + ["i2", "i2", "u1", "f2"] if large else DTYPES)
    X = _stored(random, X, dtype, traits, mild=large and random.random() < 0.8)
    form = _pick(random, ["array", "hdf5", "npy", *FORMS[:6]] if large else FORMS)
    case = Case(seed, X, "array" if (form, dtype) == ("csr", "f2") else form, {}, traits=traits)
    case.options = _options(random, case, large)
    return case


def draw_float32(seed):
    """Fewer rows than float32 is really used for, which makes its errors larger."""
    random = np.random.default_rng([22, seed])
    rows, columns = _between(random, 3000, 30_000), _between(random, 17, 120)
    if by_gram := seed % 5 == 0:
        rows, columns = _between(random, 40, 300), _between(random, 1000, 6000)
    traits = {"kind": _pick(random, [*KINDS, "binary", "counts", "rare flags"])}
    traits |= {"order": _pick(random, ORDERS), "conditioning": round(random.uniform(0, 3), 1)}
    X = _values(random, rows, columns, traits["kind"], traits["conditioning"])
    X = _ordered(random, X, traits["order"])
    X = _stored(random, X, _pick(random, ["f4"] * 6 + ["i2", "f2"]), traits, random.random() < 0.8)
    case = Case(seed, X, _pick(random, ["array", "array", "npy", "hdf5"]), {}, traits=traits)
    case.options = _options(random, case, large=True) | {"solver": "gram" if by_gram else "auto"}
    if not by_gram and random.random() < 0.4:
        case.options["n_components"] = _pick(random, [0.5, 0.9, 0.99, columns])
    return case


def try_float32_always():
    """At any size, and with no look at the data: only the check at the solve keeps the promise."""
    costs.LEAST_FLOAT32_VALUES = costs.LEAST_COMPILED_VALUES = costs.GRAM_FLOAT32_ROWS = 0
    look._looks_safe = lambda *_: True


def as_input(case, folder):
    """A function that gives the case's rows in its form, each time that it is called."""
    random, X = np.random.default_rng(case.seed), case.X
    chunks = tuple(_between(random, max(1, size // 12), size) for size in X.shape)
    if X.size > 10**6:  # The first chunks are summed in float64, and must leave some rows.
        chunks = (max(1, chunks[0] // 50), chunks[1])
    cuts = np.sort(random.integers(len(X), size=3 if case.form == "files" else 40))
    if case.form in ("hdf5", "gzip"):
        packing = {"chunks": chunks, "compression": 1, "shuffle": True}
        with h5py.File(folder / "x.h5", "w") as file:
            file.create_dataset("X", data=X, **packing if case.form == "gzip" else {})
    elif case.form == "zarr":
        every_chunk = {"write_empty_chunks": True}
        zarr.create_array(folder / "x.zarr", data=X, chunks=chunks, config=every_chunk)
    elif case.form in ("npy", "files"):
        for number, part in enumerate(np.split(X, cuts if case.form == "files" else [])):
            np.save(folder / f"x.{number}.npy", part)
    elif case.form == "dask":
        import dask.array as da

        return lambda: da.from_array(X, chunks)
    elif case.form == "batches":
        return lambda: iter(np.split(X, cuts))
    else:
        return lambda: sparse.csr_array(X) if case.form == "csr" else X
    return lambda: str(folder / "x.*")


def truth_of(case):
    """The rows that count, and their decomposition."""
    gaps = np.isnan(case.X)
    counted = ~(gaps.any(1) if case.options.get("missing") == "drop" else gaps.all(1))
    weights = None if case.sample_weight is None else case.sample_weight[counted]
    options = {name: case.options.get(name) for name in ("scale", "feature_weight")}
    return counted, weights, oracle.truth(case.X[counted], sample_weight=weights, **options)


def check(case, counted, weights, true):
    """The fitted estimator, and each error as a share of what is promised."""
    with tempfile.TemporaryDirectory() as folder:
        given = as_input(case, Path(folder))
        pca = StreamingPCA(**case.options).fit(given(), sample_weight=case.sample_weight)
        scores = np.asarray(pca.transform(given()), np.float64)
    assert np.isnan(scores[~counted]).all()
    scores, variances = scores[counted], pca.explained_variance_
    errors = {"exact": oracle.exact_error(variances, pca.components_, true)}
    if not pca.whiten:
        mean = oracle.exact_mean(case.X[counted], weights)
        return pca, errors | {"scores": oracle.score_error(scores, case.X[counted], pca, mean)}
    # A component below the numerical rank scores 0, and one well above it must not.
    scoring = scores.any(0) | (variances > 1e-10 * variances[0]) | (case.traits["kind"] == "graded")
    spread = np.square(oracle.centre(scores, weights)).T @ (
        np.ones(len(scores)) if weights is None else weights
    )
    return pca, errors | {"whitened": np.abs(spread[scoring] / true.divisor - 1).max() / 1e-4}


def peers(case, true, count):
    """The peers' errors, on the cases that use nothing that they lack."""
    from sklearn.decomposition import PCA, IncrementalPCA

    plain = not (case.options["scale"] or {"feature_weight", "missing"} & case.options.keys())
    if not plain or case.sample_weight is not None or case.X.shape[1] > 1000:
        return
    for peer in (PCA(count, random_state=0), IncrementalPCA(count, batch_size=5000)):
        try:
            with warnings.catch_warnings(action="ignore"):
                found = peer.fit(case.X).explained_variance_.astype(np.float64)
            wanted = true.variances[:count]
            error = (np.abs(found - wanted) / (1e-6 * wanted + 1e-13 * wanted[0])).max()
        except (ValueError, np.linalg.LinAlgError):
            error = np.inf
        yield f"scikit-learn {type(peer).__name__}: variances", np.nan_to_num(error, nan=np.inf)


def errors_of(seed, with_peers, in_float32=False):
    """Each error of a case, by the name of its row in the table."""
    if in_float32:
        try_float32_always()
    case = (draw_float32 if in_float32 else draw if seed % PITFALL_EVERY else draw_pitfall)(seed)
    counted, weights, true = truth_of(case)
    if not true.variances[0]:  # Rounded to its type, it has no variance left.
        return {}
    try:
        pca, errors = check(case, counted, weights, true)
    except Exception as error:
        print(f"FAILED {case}: {error!r}", flush=True)
        return {"streampca: failed": np.inf}
    if not max(errors.values()) <= 1:
        print(f"BROKEN {case}: {errors}", flush=True)
    summary = pca.summary_
    path = f"{summary['solver']}, {summary.get('gram_precision', summary['precision'])}"
    if path.endswith("float32") and case.traits["kind"] in ("binary", "counts", "rare flags"):
        errors["exact (counts and flags, float32)"] = errors["exact"]
    path += ", pass repeated" * (summary["solver"] == "covariance" and summary["passes"] > 1)
    errors[f"exact ({path})"] = errors["exact"]
    others = dict(peers(case, true, pca.n_components_)) if with_peers else {}
    if others:
        errors["exact (the peers' cases)"] = errors["exact"]
    return others | {f"streampca: {name}": error for name, error in errors.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=5000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--step", type=int, default=1, help="from one seed to the next")
    parser.add_argument("--jobs", type=int, default=-1, help="the processes; all cores by default")
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--float32", action="store_true", help="cases that all try float32 first")
    arguments, found = parser.parse_args(), defaultdict(list)
    seeds = range(arguments.first, 2**62, arguments.step)[: arguments.cases]
    work = (delayed(errors_of)(seed, arguments.peers, arguments.float32) for seed in seeds)
    for errors in Parallel(n_jobs=arguments.jobs)(work):
        for name, error in errors.items():
            found[name].append(error)
    print("| errors, as shares of the promise | cases | worst | over the promise |")
    print("|---|---|---|---|")
    over = {name: sum(not error <= 1 for error in errors) for name, errors in found.items()}
    for name, errors in sorted(found.items()):
        print(f"| {name} | {len(errors):,} | {max(errors):.2g} | {over[name]:,} |")
    return any(count for name, count in over.items() if name.startswith("streampca"))


if __name__ == "__main__":
    sys.exit(main())
