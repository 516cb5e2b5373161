"""The groups of options that the commands share, as they are typed."""

from dataclasses import dataclass
from typing import Annotated

from cyclopts import Group, Parameter

Inputs = Annotated[
    str, Parameter(required=True, help="Data files, globs or URLs, stacked in this order.")
]
Model = Annotated[str, Parameter(help="The model file.")]
Output = Annotated[
    str,
    Parameter(
        name=["--output", "-o"],
        help="The file to write: .h5, .zarr, .nc, .npy, .parquet or .h5ad.",
    ),
]
NewModel = Annotated[str, Parameter(name=["--output", "-o"], help="The model file to write.")]
Rank = Annotated[
    str | None,
    Parameter(
        name=["--n-components", "-k"],
        help="A count, a share of the variance such as 0.99, 'mle' or 'all'.",
    ),
]
Shard = Annotated[
    str | None, Parameter(help="I/N: take part I of N, counted from 0, for a job array.")
]
Dtype = Annotated[str | None, Parameter(help="The output's type: float16, float32 or float64.")]
Missing = Annotated[
    str | None, Parameter(help="For NaN in these rows: error, drop or mean. Default: the model's.")
]
Overwrite = Annotated[bool, Parameter(help="Replace an output that exists.")]
DryRun = Annotated[bool, Parameter(help="Print the plan, and read no rows.")]
Interval = Annotated[float, Parameter(help="The seconds between checkpoints.")]


@Parameter(name="*", group=Group.create_ordered("Statistics"))
@dataclass(frozen=True, kw_only=True)
class StatisticsOptions:
    """An option that is not given is None, since `update` then takes the model's."""

    scale: bool | None = None
    "Divide each column by its standard deviation."
    whiten: bool | None = None
    "Give the scores unit variance."
    missing: str | None = None
    "For scattered NaN: error (the default), drop or mean."
    preprocess: str | None = None
    "Row-wise steps, as in total=1e4,log1p. Also l2 and sqrt."
    columns: str | None = None
    "Names or indices with commas, an annotation such as highly_variable, or @FILE."
    feature_weight: str | None = None
    "coslat, numbers with commas, or @FILE (text or .npy)."
    sample_weight: str | None = None
    "The key of the array or column that holds each row's weight."
    solver: str | None = None
    "auto (the default), covariance, gram or iterative."
    precision: str | None = None
    "auto (the default), or float64 to force float64 products."


@Parameter(name="*", group=Group.create_ordered("Reading"))
@dataclass(frozen=True, kw_only=True)
class ReadingOptions:
    key: str | None = None
    "The array inside each file."
    sample_axes: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    "The axes that count samples, by number or name, as in 1,2."
    rows: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    "A slice of the stacked rows, as in 0:8000."
    id_columns: str | None = None
    "The columns of a table that label its rows, with commas."
    missing_value: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    "Stored numbers that mean missing, with commas, as in -9999."
    unwritten: str | None = None
    "For chunks that were never written: fill (read the fill value) or skip (their rows)."
    storage_options: str | None = None
    "A JSON object that is passed to fsspec for URLs."


@Parameter(name="*", group=Group.create_ordered("Resources"))
@dataclass(frozen=True, kw_only=True)
class ResourceOptions:
    memory: str | None = None
    "The budget of each process, as in 2GB. Default: half of what is allowed."
    workers: int | None = None
    "The number of threads. Default: the cores that are allowed."
    scheduler: str | None = None
    "The address or the scheduler file of a Dask cluster."
    progress: Annotated[bool | None, Parameter(negative="--no-progress")] = None
    "Show a progress bar. Default: in a terminal, after a second."


@Parameter(name="*", group=Group.create_ordered("Messages"))
@dataclass(frozen=True, kw_only=True)
class MessageOptions:
    json: bool = False
    "Print the result as one JSON object."
    debug: bool = False
    "Print the traceback of an error."
