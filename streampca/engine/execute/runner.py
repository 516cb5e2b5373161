"""Running small Dask graphs in order, a bounded number of tasks at a time."""

import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from threading import Lock
from typing import Any, NamedTuple
from uuid import uuid4

from streampca.arrays import ceil_div

# How often a waiting client redraws its progress bar and looks after its cluster.
_POLL_SECONDS = 0.25


class Graph(NamedTuple):
    """Dask's steps, the key of their result, and how many tasks of ours are among them."""

    steps: dict
    key: str
    tasks: int = 1


def new_key(name: str) -> str:
    """Dask caches results by key, and a file may have changed since the last run."""
    return f"streampca-{name}-{uuid4().hex}"


class Runner(ABC):
    #: Whether tasks share this process's memory.
    in_process = True

    def __init__(self, slots: int) -> None:
        #: The tasks that fit in one process's budget at once.
        self.slots = slots

    def call(self, function: Callable[..., Any], keys: Sequence[Any], steps: dict) -> Graph:
        """One call, on the results of some keys of `steps`."""
        key = new_key(getattr(function, "func", function).__name__.strip("_"))
        return Graph({**steps, key: (self._wrapped(function), *keys)}, key)

    def tree(self, graphs: list[Graph], merge: Any) -> Graph:
        """Merge results pairwise. The tree is fixed, and so is the rounding."""
        if len(graphs) == 1:
            return graphs[0]
        half = ceil_div(len(graphs), 2)
        left, right = self.tree(graphs[:half], merge), self.tree(graphs[half:], merge)
        merging = partial(merge, consume=self.in_process)
        merged = self.call(merging, (left.key, right.key), left.steps | right.steps)
        return merged._replace(tasks=len(graphs))

    def results(
        self, graphs: Iterable[Graph], on_wait: Callable[[], None], ahead: bool
    ) -> Generator[Any, None, None]:
        """Each graph's result in turn. Later graphs run meanwhile, so that no core waits."""
        running: deque[tuple[Any, int]] = deque()

        def are_enough_running() -> bool:
            tasks = sum(count for _, count in running) - ahead * running[0][1]
            return tasks >= max(1, self._capacity())

        def oldest_result() -> Any:
            while not self._finishes(running[0][0], _POLL_SECONDS):
                on_wait()
            return running.popleft()[0].result()

        try:
            for graph in graphs:
                running.append((self._submit(graph), graph.tasks))
                while running and are_enough_running():
                    yield oldest_result()
            while running:
                yield oldest_result()
        finally:
            for future, _ in running:
                future.cancel()

    def hold(self, steps: dict, keys: list, room: float) -> Sequence[tuple[Any, int] | None]:
        """Compute some keys. For each: a step that gives its result, and the bytes that it takes.

        It is None for a result that did not fit in `room`, and was let go.
        """
        from dask.core import quote
        from dask.sizeof import sizeof

        lock, used = Lock(), 0

        def kept(result: Any) -> tuple[Any, int] | None:
            nonlocal used
            with lock:
                used += (size := sizeof(result))
                return (quote(result), size) if used <= room else None

        keepers = [self.call(kept, [key], {}) for key in keys]
        steps = steps | {one.key: one.steps[one.key] for one in keepers}
        graph = self.call(_gathered, [one.key for one in keepers], steps)
        return self._submit(graph).result()

    def persisted(self, future: Any) -> Any:
        """A step that gives a result which a cluster holds."""
        return (future.result,)

    def _wrapped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def _capacity(self) -> int:
        return self.slots

    def _finishes(self, future: Any, seconds: float) -> bool:
        return future.done() or bool(wait([future], seconds).done)

    @abstractmethod
    def _submit(self, graph: Graph) -> Any: ...


def _gathered(*results: Any) -> tuple[Any, ...]:
    return results


class ThisThread(Runner):
    """For work that is done sooner than it could be handed to another thread."""

    def _submit(self, graph: Graph) -> Any:
        from dask.core import get

        future: Future[Any] = Future()
        is_one_call = len(graph.steps) == 1
        future.set_result(graph.steps[graph.key][0]() if is_one_call else get(*graph[:2]))
        return future


class Threads(Runner):
    """Dask's threaded scheduler. Its `get` blocks, so each graph in flight has a thread to wait."""

    def __init__(self, slots: int) -> None:
        super().__init__(slots)
        self._workers = ThreadPoolExecutor(slots, "streampca")
        self._waiters = ThreadPoolExecutor(slots + 2, "streampca-graph")

    def _submit(self, graph: Graph) -> Any:
        from dask.threaded import get

        return self._waiters.submit(get, graph.steps, graph.key, pool=self._workers)

    def close(self) -> None:
        # An interrupt must not wait for tasks. An error must, or they might still write.
        is_interrupt = isinstance(sys.exception(), KeyboardInterrupt)
        self._workers.shutdown(wait=not is_interrupt, cancel_futures=True)
        self._waiters.shutdown(wait=False, cancel_futures=True)
