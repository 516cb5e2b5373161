"""The model file: one HDF5 file with no pickle in it. docs/model-format.md describes it."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import h5py
import numpy as np
import xxhash

from streampca.arrays import Array
from streampca.errors import InputError, ModelError
from streampca.model.ledger import Ledger
from streampca.model.model import Drift, Facts, Model, remainder_of
from streampca.model.recipe import Recipe
from streampca.model.sums import Sums
from streampca.moments.blas import strips
from streampca.moments.moments import Gaps, Moments
from streampca.moments.rounding import from_format_1
from streampca.settings import Settings
from streampca.sources.formats import HDF5, format_of
from streampca.sources.input import Habit
from streampca.sources.labels import Coordinate, Features
from streampca.storage.containers.hdf5 import create_file, open_file
from streampca.storage.locations import Location, read_errors
from streampca.storage.publish import Target, output_stamp, publish_file
from streampca.version import __version__

FORMAT_VERSION = 2
_HEADER = "streampca"
_MODEL_ARRAYS = ("mean", "var", "scale", "used", "components", "spectrum")
_SUM_ARRAYS = ("seen", "origin", "offset", "rounding")
_SUM_COUNTS = ("rows", "weight", "empty_rows", "incomplete_rows")


def save(target: Target, sums: Sums, model: Model | None) -> str:
    """Write a model, or with None the unsolved sums of a part. Returns the file's stamp."""

    def write(path: str) -> None:
        with create_file(path) as file:
            _write(file, sums, model)

    return publish_file(target, write)


def as_bytes(sums: Sums, model: Model | None) -> bytes:
    with h5py.File(buffer := io.BytesIO(), "w", libver=("v108", "v108")) as file:
        _write(file, sums, model)
    return buffer.getvalue()


def from_bytes(content: bytes) -> tuple[Sums, Model | None]:
    with h5py.File(io.BytesIO(content)) as file:
        recipe = _read_recipe(file)
        return _read_all_sums(file, recipe), _read_model(file, recipe)


def load(location: Location) -> tuple[Recipe, Model | None, str]:
    """The recipe, the model unless this is a part, and the file's stamp. The sums stay in it."""
    with read_errors(location):
        stamp = output_stamp(location) if location.exists() else ""
    with _opened(location) as file:
        recipe = _read_recipe(file)
        return recipe, _read_model(file, recipe), stamp


def load_sums(location: Location, model: Model | None = None) -> Sums:
    """With `model`, they must still be that model's."""
    with _opened(location) as file:
        if model and _model_id(file) != model.id:
            raise ModelError(
                f"{location}: the file has changed since it was loaded. Load it again."
            )
        return _read_all_sums(file, model.recipe if model else _read_recipe(file))


def _write(file: h5py.File, sums: Sums, model: Model | None) -> None:
    file.attrs.update(format="streampca", format_version=FORMAT_VERSION, written_by=__version__)
    # Text attributes are for other programs. They lie in HDF5's global heap, which has no
    # checksum, and where damage can hang the library. So we read none of them.
    file.attrs["model_id"] = model_id = model.id if model else ""
    _put_json(file, _HEADER, {"model_id": model_id})
    _write_recipe(file, model.recipe if model else sums.recipe)
    _write_sums(file.create_group("sums"), sums.moments)
    _put_json(file, "ledger", sums.ledger.as_json())
    if model:
        _put_json(file, "facts", {**vars(model.facts), "drift": model.drift and vars(model.drift)})
        for name in (*_MODEL_ARRAYS, "mean_remainder"):
            _put(file, name, getattr(model, name))
        _put(file, "explained_variance", model.variances)
        _put(file, "explained_variance_ratio", model.shares)


def _model_id(file: h5py.File) -> str:
    header = file.attrs if file.attrs["format_version"] == 1 else _get_json(file, _HEADER)
    return header["model_id"]


def _read_model(file: h5py.File, recipe: Recipe) -> Model | None:
    if not (model_id := _model_id(file)):
        return None
    facts = _get_json(file, "facts")
    drift = facts.pop("drift")
    arrays: dict[str, Any] = {name: _get(file, name) for name in _MODEL_ARRAYS}
    if "mean_remainder" in file:
        arrays["mean_remainder"] = _get(file, "mean_remainder")
    else:
        arrays["mean_remainder"] = remainder = np.zeros_like(arrays["mean"])
        parts = _get(file, "sums/origin"), _get(file, "sums/offset")
        remainder[arrays["used"]] = remainder_of(*parts)
    identity: dict[str, Any] = {"id": model_id, "drift": drift and Drift(**drift)}
    return Model(recipe, Facts(**facts), **arrays, **identity)


def _read_all_sums(file: h5py.File, recipe: Recipe) -> Sums:
    moments = _read_sums(file["sums"])
    if file.attrs["format_version"] == 1:
        rounding, bias = from_format_1(moments.rounding, moments.squares)
        moments = replace(moments, rounding=rounding, bias=bias)
    return Sums(recipe, Ledger.from_json(_get_json(file, "ledger")), moments)


def load_ledger(location: Location) -> Ledger:
    with _opened(location) as file:
        return Ledger.from_json(_get_json(file, "ledger"))


def is_model(location: Location) -> bool:
    with read_errors(location):
        if format_of(location) is not HDF5:
            return False
        with open_file(location) as file:
            return _is_ours(file)


def _is_ours(file: h5py.File) -> bool:
    if "format_version" not in file.attrs:
        return False
    if _HEADER in file:
        return True
    found = file.attrs.get("format")
    return isinstance(found, str) and found == "streampca"


@contextmanager
def _opened(location: Location) -> Iterator[h5py.File]:
    not_a_model = f"{location}: this is not a streampca model. Check the arguments' order."
    try:
        with read_errors(location, "the model cannot be read"):
            if not location.is_remote and location.exists() and not h5py.is_hdf5(location.path):
                raise ModelError(not_a_model)
            with open_file(location) as file:
                if not _is_ours(file):
                    raise ModelError(not_a_model)
                if (version := file.attrs["format_version"]) > FORMAT_VERSION:
                    raise ModelError(
                        f"{location}: its format version {version} is newer than this streampca's "
                        f"({FORMAT_VERSION}). Upgrade streampca."
                    )
                yield file
    except InputError as error:
        raise ModelError(str(error)) from error.__cause__


def _put(group: h5py.Group, name: str, values: Array) -> None:
    """Each dataset carries its hash, since HDF5 checks only its own metadata."""
    values = np.ascontiguousarray(values)
    dataset = group.create_dataset(name, data=values)
    _sign(dataset, xxhash.xxh3_64(values.data))


def _get(group: h5py.Group, name: str) -> Array:
    dataset = _stored(group, name)
    values = dataset[...]
    _check(dataset, xxhash.xxh3_64(values.data))
    return values


def _stored(group: h5py.Group, name: str) -> h5py.Dataset:
    """A dataset that is as large in the file as it says, so that its size can be trusted."""
    dataset = group[name]
    if dataset.id.get_storage_size() < dataset.nbytes:
        raise ValueError(f"'{name}' is shorter than its shape")
    return dataset


def _sign(dataset: h5py.Dataset, digest: Any) -> None:
    dataset.attrs["xxh3"] = np.bytes_(digest.hexdigest())  # Of fixed length, so not in the heap.


def _check(dataset: h5py.Dataset, digest: Any) -> None:
    if np.bytes_(dataset.attrs["xxh3"]) != digest.hexdigest().encode():
        raise ValueError(f"'{dataset.name}' does not match its checksum")


def _put_json(group: h5py.Group, name: str, value: Any) -> None:
    _put(group, name, np.frombuffer(json.dumps(value).encode(), np.uint8))


def _get_json(group: h5py.Group, name: str) -> Any:
    return json.loads(_get(group, name).tobytes())


def _write_recipe(file: h5py.File, recipe: Recipe) -> None:
    features, group = recipe.features, file.create_group("features")
    coords = {}
    for number, (name, coordinate) in enumerate(features.coords.items()):
        values = coordinate.values
        coords[name] = {
            "dims": coordinate.dims,
            "attrs": coordinate.attrs,
            "dtype": values.dtype.str,
        }
        if values.dtype == object:
            coords[name]["values"] = values.tolist()
        else:
            _put(
                group,
                f"coordinate_{number}",
                values.view("i8") if values.dtype.kind in "mM" else values,
            )
    for name in ("selected", "column_weights"):
        if getattr(recipe, name) is not None:
            _put(group, name, getattr(recipe, name))
    names = None if features.names is None else features.names.tolist()
    _put_json(
        group,
        "labels",
        {"shape": features.shape, "dims": features.dims, "names": names, "coords": coords},
    )
    how = {"reading": vars(recipe.habit), "weight_key": recipe.weight_key, "attrs": recipe.attrs}
    _put_json(file, "settings", recipe.settings.as_dict() | how)


def _read_recipe(file: h5py.File) -> Recipe:
    group, settings = file["features"], _get_json(file, "settings")
    labels = _get_json(group, "labels")
    coords = {}
    for number, (name, entry) in enumerate(labels["coords"].items()):
        if "values" in entry:
            values = np.array(entry["values"], object)
        else:
            values = _get(group, f"coordinate_{number}").view(entry["dtype"])
        coords[name] = Coordinate(tuple(entry["dims"]), values, entry["attrs"])
    names = None if labels["names"] is None else np.array(labels["names"], object)
    features = Features(
        tuple(labels["shape"]), names, labels["dims"] and tuple(labels["dims"]), coords
    )
    how = {name: settings.pop(name) for name in ("weight_key", "attrs")}
    how |= {name: _get(group, name) for name in ("selected", "column_weights") if name in group}
    habit = Habit(**settings.pop("reading"))
    return Recipe(Settings(**settings), features, habit, **how)


def _write_sums(group: h5py.Group, moments: Moments) -> None:
    _put_json(group, "counts", {name: getattr(moments, name) for name in _SUM_COUNTS})
    for name in (*_SUM_ARRAYS, "bias"):
        _put(group, name, getattr(moments, name))
    if moments.is_diagonal:
        _put(group, "squares", moments.scatter)
        return
    if moments.gaps:
        _put(group, "pairs", moments.gaps.pairs)
        _put(group, "cross", moments.gaps.cross)
    size, digest = len(moments.scatter), xxhash.xxh3_64()
    dataset = group.create_dataset("scatter", (_triangle(size),), np.float64)
    for rows in strips(size):
        packed = np.concatenate([moments.scatter[row, : row + 1] for row in range(size)[rows]])
        dataset[_triangle(rows.start) : _triangle(rows.stop)] = packed
        digest.update(packed.data)
    _sign(dataset, digest)


def _read_sums(group: h5py.Group) -> Moments:
    arrays: dict[str, Any] = {name: _get(group, name) for name in _SUM_ARRAYS}
    arrays["bias"] = _get(group, "bias") if "bias" in group else np.zeros_like(arrays["rounding"])
    if "squares" in group:
        return Moments(scatter=_get(group, "squares"), **arrays, **_get_json(group, "counts"))
    size, digest, dataset = len(arrays["origin"]), xxhash.xxh3_64(), _stored(group, "scatter")
    if dataset.shape != (_triangle(size),):
        raise ValueError("its sums are not as wide as its mean")
    scatter = np.zeros((size, size))
    for rows in strips(size):
        packed = dataset[_triangle(rows.start) : _triangle(rows.stop)]
        digest.update(packed.data)
        for row in range(size)[rows]:
            scatter[row, : row + 1] = packed[_triangle(row) - _triangle(rows.start) :][: row + 1]
    _check(dataset, digest)
    moments = Moments(scatter=scatter, **arrays, **_get_json(group, "counts"))
    if "pairs" in group:
        return replace(moments, gaps=Gaps(_get(group, "pairs"), _get(group, "cross")))
    return moments


def _triangle(size: int) -> int:
    return size * (size + 1) // 2
