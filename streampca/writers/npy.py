"""NumPy's `.npy` output. It holds the array alone."""

import numpy as np

from streampca.arrays import Array
from streampca.storage.containers.raw import RawArray
from streampca.writers.base import Writer


class NpyWriter(Writer):
    def begin(self) -> None:
        shape, dtype = self.output.layout.shape, self.output.dtype
        self.file = self.handles.enter_context(open(self.location.path, "wb"))  # noqa: SIM115
        header = {"descr": dtype.str, "fortran_order": False, "shape": tuple(map(int, shape))}
        np.lib.format.write_array_header_1_0(self.file, header)
        self._array = RawArray(shape, dtype, (1,) * len(shape), self.location, self.file.tell())

    def write(self, rows: range, block: Array) -> None:
        for box, view in self.output.layout.regions(rows, range(block.shape[1]), block):
            offsets = self._array.run_offsets(box)
            runs = np.ascontiguousarray(view).reshape(len(offsets), -1)
            for offset, run in zip(offsets, runs, strict=True):
                self.file.seek(offset)
                self.file.write(run.data)
