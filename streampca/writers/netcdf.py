"""NetCDF 4 output, through netCDF4-python."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.containers.netcdf3 import NETCDF_LOCK
from streampca.errors import OutputError, require
from streampca.writers.tree import TreeWriter

netCDF4 = require("netCDF4", "Writing NetCDF")


class NetCDFWriter(TreeWriter):
    def open(self) -> None:
        if self.output.dtype == np.float16:
            raise OutputError(
                f"{self.location}: NetCDF has no float16. Choose another dtype or format."
            )
        self.file = self.handles.enter_context(netCDF4.Dataset(self.location.path, "w"))
        self.file.setncatts({"Conventions": "CF-1.8", "model_id": self.output.model.id})
        self.file.set_fill_off()
        for dim, size in zip(self.output.dims, self.output.layout.shape, strict=True):
            self.file.createDimension(dim, size)

    def create(
        self,
        name: str,
        dims: tuple[str, ...],
        shape: tuple[int, ...],
        dtype: np.dtype,
        attrs: Mapping[str, str],
    ) -> Any:
        stored = {"O": str, "b": np.int8}.get(
            dtype.kind, np.float32 if dtype == np.float16 else dtype.newbyteorder("=")
        )
        fill = np.nan if name == self.output.name else None
        variable = self.file.createVariable(name, stored, dims, fill_value=fill)
        variable.set_auto_maskandscale(False)
        variable.setncatts({**attrs, **({"dtype": "bool"} if dtype.kind == "b" else {})})
        return variable

    def write(self, rows: range, block: Array) -> None:
        with NETCDF_LOCK:  # Tasks may be reading NetCDF 3 through the same library.
            super().write(rows, block)
