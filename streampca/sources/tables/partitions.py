"""A Dask frame whose rows may differ, or come in another order, each time that it is computed.

Its values, labels and weights are read at different times. So it is computed once, and kept.
"""

import os
import shutil
import tempfile
import weakref
from typing import Any

# Dask's names for kinds of step. One that is not listed is taken to reorder rows, as a join does.
_STEADY = {"ReadParquet", "FromPandas", "FromArray", "FromGraph", "Elemwise", "Filter"}
_STEADY |= {"Partitions", "Repartition", "Concat", "Reduction", "DropnaFrame"}
# These keep to one partition, but may run the user's own functions.
_PARTITIONWISE = {"Blockwise", "IO"}


def may_vary(collection: Any, trust_functions: bool = False) -> bool:
    """Whether two computations of a Dask frame or series may give other rows."""
    known = _STEADY | _PARTITIONWISE if trust_functions else _STEADY
    kinds = {type(step) for step in collection.expr.walk()}
    return any(known.isdisjoint(base.__name__ for base in kind.__mro__) for kind in kinds)


def computed_once(frame: Any) -> list[Any]:
    """Its partitions, as delayed frames: held by the active cluster, or else in temporary files."""
    import dask
    from dask.base import get_scheduler

    if hasattr(getattr(get_scheduler(), "__self__", None), "scheduler"):
        return frame.persist().to_delayed()
    spill, partitions = _Spill(), frame.to_delayed()
    dask.compute(*(dask.delayed(spill.write)(one, at) for at, one in enumerate(partitions)))
    return [dask.delayed(spill.read)(at) for at in range(len(partitions))]


class _Spill:
    """A private folder, which lasts as long as a graph can read it. It holds only our own files."""

    def __init__(self) -> None:
        self._folder = tempfile.mkdtemp(prefix="streampca-")
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)

    def write(self, partition: Any, number: int) -> None:
        partition.to_pickle(os.path.join(self._folder, str(number)))

    def read(self, number: int) -> Any:
        import pandas as pd

        return pd.read_pickle(os.path.join(self._folder, str(number)))
