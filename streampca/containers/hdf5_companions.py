"""The other files behind a linked, external or virtual dataset. HDF5 reads lost bytes as zeros."""

import os
from collections.abc import Iterator

import h5py

from streampca.arrays import MIB
from streampca.containers.hdf5 import open_file
from streampca.containers.hdf5_filters import Vetting, load_filters
from streampca.errors import InputError
from streampca.locations import Location

# HDF5 decodes a virtual dataset's chunks unseen. Vetting them all would be a second pass.
_VETTED_BYTES = 32 * MIB
_DEEPEST = 16


class Companions:
    """Finds the files behind a dataset, and refuses it if one is lost."""

    def __init__(self, place: str) -> None:
        self.place, self.room = place, _VETTED_BYTES

    def behind(self, dataset: h5py.Dataset, path: str, depth: int = 0) -> Iterator[str]:
        home = os.path.abspath(dataset.file.filename)
        if not os.path.samefile(home, path):
            yield home
        yield from self._external(dataset, os.path.dirname(home))
        mappings = dataset.virtual_sources() if dataset.is_virtual else ()
        if depth > _DEEPEST:
            raise InputError(f"{self.place}: the virtual dataset is its own source. Make it again.")
        for name, key in dict.fromkeys((one.file_name, one.dset_name) for one in mappings):
            if "%b" not in name + key:  # A pattern, which HDF5 follows as far as its files exist.
                found = home if name == "." else _find_source(name, os.path.dirname(home))
                yield from self._source(Location.of(found), key, depth + 1)

    def _external(self, dataset: h5py.Dataset, home: str) -> Iterator[str]:
        folder, left = _prefix("HDF5_EXTFILE_PREFIX", home), dataset.nbytes
        for name, offset, size in dataset.external or ():
            path, size = os.path.abspath(os.path.join(folder, name)), min(size, left)
            if not os.path.isfile(path) or os.path.getsize(path) < offset + size:
                raise InputError(
                    f"{self.place}: its external file {path} is gone or truncated. Restore it, or "
                    "name its folder in HDF5_EXTFILE_PREFIX."
                )
            yield path
            if not (left := left - size):
                return

    def _source(self, source: Location, key: str, depth: int) -> Iterator[str]:
        if source.exists():
            with open_file(source) as file:
                if isinstance(dataset := file.get(key), h5py.Dataset):
                    self._vet(dataset)
                    yield from (source.path, *self.behind(dataset, source.path, depth))
                    return
        raise InputError(
            f"{self.place}: the virtual dataset's source {source}:{key} is gone. Restore it."
        )

    def _vet(self, dataset: h5py.Dataset) -> None:
        if load_filters(dataset, self.place) and dataset.id.get_storage_size() <= self.room:
            self.room -= dataset.id.get_storage_size()
            Vetting(dataset).everything()


def _prefix(variable: str, home: str) -> str:
    return os.environ.get(variable, "").replace("${ORIGIN}", home)


def _find_source(name: str, home: str) -> str:
    """Look where HDF5 looks for the source of a virtual dataset."""
    name = name.replace("%%", "%")
    folders = (*_prefix("HDF5_VDS_PREFIX", home).split(os.pathsep), home, "")
    relative = os.path.basename(name) if os.path.isabs(name) else name
    places = [os.path.join(folder, relative) for folder in folders]
    return next(filter(os.path.exists, [os.path.join(home, name), *places]), name)
