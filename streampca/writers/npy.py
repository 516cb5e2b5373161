"""NumPy's `.npy` output. It holds the array alone."""

import numpy as np

from streampca.writers.base import Writer, raw_write


class NpyWriter(Writer):
    def begin(self) -> None:
        layout, dtype = self.output.layout, self.output.dtype
        shape = tuple(map(int, layout.shape))
        with open(self.location.path, "wb") as file:
            header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            self.write = raw_write(self.location, file.tell(), layout, dtype)
