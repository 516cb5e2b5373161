"""Output formats. The suffix picks one."""

from importlib import import_module

from streampca.errors import OutputError
from streampca.storage.locations import Location
from streampca.writers.base import Output, Writer

__all__ = ["Output", "Writer", "writer_for"]

# Each module is imported only when it is used, with the library that it needs.
_WRITERS = {
    ".h5": ("hdf5", "HDF5Writer"),
    ".hdf5": ("hdf5", "HDF5Writer"),
    ".zarr": ("zarr", "ZarrWriter"),
    ".nc": ("netcdf", "NetCDFWriter"),
    ".npy": ("npy", "NpyWriter"),
    ".parquet": ("parquet", "ParquetWriter"),
    ".h5ad": ("h5ad", "H5adWriter"),
}


def writer_for(location: Location) -> type[Writer]:
    if location.suffix not in _WRITERS:
        raise OutputError(
            f"{location}: the suffix picks the format. Use one of: {', '.join(_WRITERS)}."
        )
    module, name = _WRITERS[location.suffix]
    return getattr(import_module(f"streampca.writers.{module}"), name)
