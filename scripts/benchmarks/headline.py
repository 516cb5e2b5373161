"""The headline workloads: each tool in a process of its own, one after another."""

from dataclasses import dataclass, field
from statistics import geometric_mean

import numpy as np

from benchmarks import machine
from benchmarks.data import Dense, Sparse, true_variances, write
from benchmarks.measure import in_own_process, print_head, print_row

TITLES = {
    "streampca": "streampca",
    "streampca_project": "streampca",
    "scanpy": "scanpy on Dask",
    "sklearnex": "sklearnex IncrementalPCA",
    "incremental": "scikit-learn IncrementalPCA",
    "dask_ml": "dask-ml PCA",
    "xeofs": "xeofs",
    "loop_project": "scikit-learn in a loop",
    "in_memory": "scikit-learn PCA, in memory",
}
_SLOW = ("incremental", "dask_ml")
_TALL = ("scanpy", "sklearnex", *_SLOW, "in_memory")
# A peer that is further off than this has not done the job, and its time is no yardstick.
_WRONG = 0.05


@dataclass(frozen=True)
class Workload:
    file: str
    data: Dense | Sparse
    target: float
    peers: tuple[str, ...] = _TALL
    storage: dict = field(default_factory=dict)
    k: int = 16
    #: What streampca is asked for, if not k. A peer is never asked for more than k.
    own_k: float | None = None

    def path(self, folder):
        return write(self.data, folder / self.file, **self.storage)

    def batches(self, peer):
        """From a block that stays in cache to one of a quarter of a gigabyte."""
        if peer == "in_memory":
            return (None,)
        sizes = (2**22, 2**24) if peer in (*_SLOW, "xeofs") else (2**18, 2**20, 2**22, 2**24, 2**26)
        least = 2 * self.data.columns if self.data.rows > 10 * self.data.columns else 32
        return sorted({max(least, size // self.data.columns) for size in sizes}, reverse=True)


TABLE = Dense(1_000_000, 256)
NINE = {
    "narrow": Workload("narrow.h5", Dense(8_000_000, 32), 4),
    "table": Workload("table.h5", TABLE, 2.2),
    "gzip": Workload("gzip.h5", TABLE, 3.3, storage={"shuffle": True, "compression": "gzip"}),
    "zarr": Workload("table.zarr", TABLE, 1.7),
    "embeddings": Workload("embeddings.h5", Dense(330_000, 768), 2),
    "broad": Workload(
        "broad.h5", Dense(60_000, 4096), 3.1, ("scanpy", "sklearnex", "dask_ml", "in_memory")
    ),
    "sparse": Workload("sparse.h5ad", Sparse(400_000, 2000, 0.066), 3.5, ("scanpy", "in_memory")),
    "wide": Workload("wide.h5", Dense(2000, 120_000), 8, ("xeofs", "dask_ml", "in_memory")),
    "project": Workload("table.h5", TABLE, 2.5, ("loop_project",)),
}
MORE = {
    "default-table": Workload("table.h5", TABLE, 2, ("scanpy", "sklearnex"), own_k=0.99),
    "default-embeddings": Workload(
        "embeddings.h5", Dense(330_000, 768), 1.7, ("scanpy", "sklearnex"), own_k=0.99
    ),
    "int16": Workload("int16.h5", Dense(1_000_000, 256, "i2"), 3.5, ("scanpy", "sklearnex")),
    "float64": Workload(
        "float64.h5", Dense(1_000_000, 256, "f8"), 2.8, ("scanpy", "sklearnex", "in_memory")
    ),
    "netcdf": Workload(
        "grid.nc",
        Dense(1500, 64_800),
        3,
        ("xeofs", "in_memory"),
        {"grid": (180, 360), "compression": "zlib", "chunksizes": (1, 180, 360)},
    ),
    "parquet": Workload("table.parquet", TABLE, 2, ("sklearnex", "in_memory")),
    "wide-sparse": Workload(
        "wide-sparse.h5ad", Sparse(200_000, 30_000, 0.03), 2, ("in_memory",), k=50
    ),
}


def _limit_seconds(name, workload, path):
    """The read, and the products at the rate of sgemm."""
    if name not in NINE or name == "sparse":
        return None
    small, large = sorted(workload.data.shape)
    operations = large * small * (2 * workload.k if name == "project" else small)
    return (
        machine.read_seconds(path) * (2 if name == "wide" else 1)
        + operations / machine.sgemm_rate()
    )


def _run(name, workload, path, tool):
    batches = workload.batches(tool) if tool in workload.peers else (None,)
    k = workload.k if tool in workload.peers else workload.own_k or workload.k
    found = in_own_process(tool, path, k, batches=batches)
    if "failure" in found:
        print_row(name, TITLES[tool], found["failure"], "", "", "")
        return None
    result = (
        found["result"] if isinstance(found["result"], dict) else {"variances": found["result"]}
    )
    if "error" not in result:
        true = true_variances(workload.data, path, workload.k)
        result["error"] = np.abs(result["variances"][: workload.k] / true - 1).max()
    peak = f"{found['peak'] / 1e6:,.0f}" if found["peak"] else ""
    note = f"batches of {found['batch']:,}" if found["batch"] else ""
    note = f"{result['passes']} passes" if result.get("passes", 1) > 1 else note
    print_row(name, TITLES[tool], f"{found['seconds']:.3g}", peak, f"{result['error']:.0e}", note)
    return found["seconds"] if result["error"] < _WRONG or tool == "in_memory" else None


def main(arguments):
    rows = {}
    print_head("workload", "tool", "seconds", "peak MB", "error", "note")
    for name in arguments.names or NINE | MORE:
        workload = (NINE | MORE)[name]
        path = workload.path(arguments.data)
        ours = _run(name, workload, path, "streampca_project" if name == "project" else "streampca")
        skipped = _SLOW if arguments.quick and name != "table" else ()
        tools = [tool for tool in workload.peers if tool not in skipped]
        peers = {tool: seconds for tool in tools if (seconds := _run(name, workload, path, tool))}
        loaded = peers.get("in_memory")
        streaming = {tool: peers[tool] for tool in peers if tool != "in_memory"} or peers
        if ours and streaming:
            best = min(streaming, key=streaming.get)
            rows[name] = ours, best, streaming[best], loaded, _limit_seconds(name, workload, path)
    _summarise(rows)
    if arguments.chart:
        _draw({name: row for name, row in rows.items() if name in NINE}, arguments.chart)


def _summarise(rows):
    print()
    titles = "streampca", "fastest streaming peer", "speed-up", "target", "in memory"
    print_head("workload", *titles, "share of the limit")
    for name, (ours, peer, theirs, loaded, limit) in rows.items():
        print_row(
            name,
            f"{ours:.2f} s",
            f"{TITLES[peer]}, {theirs:.2f} s",
            f"{theirs / ours:.1f}×",
            f"{(NINE | MORE)[name].target}×",
            f"{loaded:.2f} s" if loaded else "",
            f"{limit / ours:.0%}" if limit else "",
        )
    if ratios := [row[2] / row[0] for name, row in rows.items() if name in NINE]:
        print(f"\nGeometric mean over {len(ratios)} of the nine: {geometric_mean(ratios):.2f}×")


def _draw(rows, path):
    from matplotlib.figure import Figure

    figure = Figure((7, 3.6), dpi=110, layout="constrained")
    ax, ratios = figure.subplots(), [row[2] / row[0] for row in rows.values()]
    labels = [f"{row[2] / row[0]:.1f}× {TITLES[row[1]]}" for row in rows.values()]
    ax.bar_label(ax.barh(list(rows), ratios, color="#3b7dd8"), labels, padding=4, fontsize=8)
    ax.axvline(1, color="0.2", linewidth=1)
    ax.set(xlabel="speed-up over the fastest streaming peer", xlim=(0, 1.4 * max(ratios)))
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
