"""NetCDF 4 output. netCDF4-python lays the file out, and h5py fills it.

The NetCDF library is not thread-safe, and during the pass xarray may be reading through it.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from streampca.errors import OutputError, require
from streampca.storage.containers.hdf5 import create_file
from streampca.storage.containers.netcdf3 import NETCDF_LOCK
from streampca.writers.base import unused
from streampca.writers.hdf5 import direct_write
from streampca.writers.text import GZIP_LEVEL, TEXT_ROWS
from streampca.writers.tree import TreeWriter

netCDF4 = require("netCDF4", "Writing NetCDF")

# For text, booleans and float16.
_STAND_INS = {"O": str, "?": np.int8, "e": np.float32}


class NetCDFWriter(TreeWriter):
    def begin(self) -> None:
        if self.output.dtype == np.float16:
            raise OutputError(
                f"{self.location}: NetCDF has no float16. Choose another dtype or format."
            )
        with NETCDF_LOCK, self.handles:
            super().begin()
            keys = {name: variable.name for name, variable in self.labels.items()}
        file = self.handles.enter_context(create_file(self.location.path, "r+"))
        self.write = direct_write(self.location, file[self.output.name], self.output.layout)
        self.labels = {name: file[key] for name, key in keys.items()}

    def open(self) -> None:
        self.file = self.handles.enter_context(netCDF4.Dataset(self.location.path, "w"))
        self.file.setncatts({"Conventions": "CF-1.8", "model_id": self.output.model.id})
        self.file.set_fill_off()
        for dim, size in zip(self.dims, self.output.layout.shape, strict=True):
            self.file.createDimension(dim, size)

    def create(
        self,
        name: str,
        dims: tuple[str, ...],
        shape: tuple[int, ...],
        dtype: np.dtype,
        attrs: Mapping[str, str],
    ) -> Any:
        if dtype.kind == "S":
            return self._create_letters(name, dims, dtype.itemsize, attrs)
        stored = _STAND_INS.get(dtype.char, dtype.newbyteorder("="))
        fill = np.nan if name == self.output.name else None
        variable = self.file.createVariable(name, stored, dims, fill_value=fill)
        variable.set_auto_maskandscale(False)
        variable.setncatts({**attrs, **({"dtype": "bool"} if dtype.kind == "b" else {})})
        return variable

    def _create_letters(
        self, name: str, dims: tuple[str, ...], width: int, attrs: Mapping[str, str]
    ) -> Any:
        """NetCDF's text of a fixed length. Its readers join the letters, given the encoding."""
        letters = self.file.createDimension(unused(f"{name}_letter", self._taken), width).name
        variable = self.file.createVariable(
            name, "S1", (*dims, letters), "zlib", GZIP_LEVEL, chunksizes=(TEXT_ROWS, width)
        )
        variable.setncatts({**attrs, "_Encoding": "utf-8"})
        return variable
