"""The work that makes a Dask input's blocks.

A pass sends its tasks a few at a time, to bound its memory. Left at that, a result that many blocks
share, such as the mean in `X - X.mean(0)`, would be computed again for each task. So it is computed
once, and held until the last block that needs it has been sent.
"""

from collections.abc import Collection
from typing import Any

from streampca.engine.execute.runner import Runner


class Upstream:
    def __init__(self, runner: Runner, room: float) -> None:
        self._runner, self._room = runner, room
        #: For each shared key: what stands for its result, its bytes, and its last block.
        self._held: dict[Any, tuple[Any, int, int]] = {}
        self._too_large: set[Any] = set()

    def blocks_of(self, matrix: Any, rows: range) -> tuple[dict, list, int]:
        """The graph and the keys of the blocks that hold some rows, and the first block's row."""
        first, last = map(matrix.row_bands.number, (rows.start, rows.stop - 1))
        self._held = {key: held for key, held in self._held.items() if held[2] >= first}
        keys = matrix.work.block_keys[first : last + 1]
        return self._graph(matrix.work, keys, last), keys, matrix.row_bands.edges[first]

    def _graph(self, work: Any, keys: Collection[Any], last: int) -> dict:
        """What it takes to compute some keys, once the shared results that they need are held."""
        graph, shared = self._walk(work, keys, last)
        if not shared:
            return graph
        self._hold(work, shared, last)
        return self._graph(work, keys, last)

    def _hold(self, work: Any, keys: list, last: int) -> None:
        # One that needs another waits for it, or Dask would keep all that lies between the two.
        self._graph(work, {needed for key in keys for needed in work.needs[key]}, last)
        if not (keys := [key for key in keys if not (key in self._held or key in self._too_large)]):
            return
        graph = self._graph(work, {needed for key in keys for needed in work.needs[key]}, last)
        graph |= {key: work.tasks[key] for key in keys}
        room = self._room - sum(size for _, size, _ in self._held.values())
        for key, held in zip(keys, self._runner.hold(graph, keys, room), strict=True):
            if held:
                self._held[key] = (*held, work.last_block[key])
            else:
                self._too_large.add(key)

    def _walk(self, work: Any, keys: Collection[Any], last: int) -> tuple[dict, list]:
        """The graph below some keys, down to the shared ones; and those of them not yet held."""
        graph, shared, waiting = {}, [], list(keys)
        while waiting:
            if (key := waiting.pop()) in graph:
                continue
            graph[key] = work.tasks[key]
            if key in self._held:
                graph[key] = self._held[key][0]
            elif key in work.persisted:
                graph[key] = self._runner.persisted(work.tasks[key])
            elif work.last_block.get(key, -1) > last and key not in self._too_large:
                shared.append(key)
            else:
                waiting += work.needs[key]
        return graph, shared
