"""Running small Dask graphs in order, on threads or on a cluster, a bounded number at a time."""

import logging
import os
import sys
import time
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from threading import Semaphore
from typing import Any, NamedTuple
from uuid import uuid4

from streampca.arrays import ceil_div
from streampca.errors import ClusterError, MissingFileError, redact, require
from streampca.moments.blas import blas_threads
from streampca.settings import Resources
from streampca.sources.source import Source
from streampca.version import __version__

log = logging.getLogger("streampca")
_CONNECT_SECONDS = 10
_REMOTE_TASKS = 4
# Long enough for a batch system to start the first worker.
_WORKER_SECONDS = 1800


class Job(NamedTuple):
    """A Dask graph, and the key of its result."""

    graph: dict
    key: str


def new_key(prefix: str) -> str:
    """Dask caches results by key, and a file may have changed since the last run."""
    return f"streampca-{prefix}-{uuid4().hex}"


class Runner(ABC):
    #: Whether tasks share this process's memory, and run once each.
    in_process: bool

    def __init__(self, slots: int) -> None:
        #: The tasks that fit in one process's budget at once.
        self.slots = slots

    def task(self, function: Callable[..., Any], *keys: Any, graph: dict | None = None) -> Job:
        """One call, on the results of some keys of `graph`."""
        key = new_key(getattr(function, "func", function).__name__.strip("_"))
        return Job({**(graph or {}), key: (self._wrapped(function), *keys)}, key)

    def tree(self, jobs: list[Job], merge: Callable[..., Any]) -> Job:
        """Merge results pairwise. The tree is fixed, and so is the rounding."""
        if len(jobs) == 1:
            return jobs[0]
        half = ceil_div(len(jobs), 2)
        left, right = self.tree(jobs[:half], merge), self.tree(jobs[half:], merge)
        merging = partial(merge, consume=self.in_process)
        return self.task(merging, left.key, right.key, graph=left.graph | right.graph)

    def results(
        self, jobs: Iterable[Job], tasks_each: int, on_wait: Callable[[], None], ahead: bool = True
    ) -> Iterator[Any]:
        """Each job's result in turn. Later jobs run meanwhile, so that no core waits."""
        running: deque[Any] = deque()
        try:
            for job in jobs:
                running.append(self._submit(job))
                while len(running) >= max(1, ceil_div(self._capacity(), tasks_each)) + ahead:
                    yield self._result(running, on_wait)
            while running:
                yield self._result(running, on_wait)
        finally:
            for future in running:
                future.cancel()

    def _result(self, running: deque[Any], on_wait: Callable[[], None]) -> Any:
        while not self._finishes(running[0], 0.25):
            on_wait()
        return running.popleft().result()

    def _wrapped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def _capacity(self) -> int:
        return self.slots

    @abstractmethod
    def _submit(self, job: Job) -> Any: ...

    @abstractmethod
    def _finishes(self, future: Any, seconds: float) -> bool: ...


class _Threads(Runner):
    """Dask's threaded scheduler. Its `get` blocks, so each graph in flight has a thread to wait."""

    in_process = True

    def __init__(self, slots: int) -> None:
        super().__init__(slots)
        self.workers = ThreadPoolExecutor(slots, "streampca")
        self.waiters = ThreadPoolExecutor(slots + 1, "streampca-graph")

    def _submit(self, job: Job) -> Any:
        from dask.threaded import get

        return self.waiters.submit(get, job.graph, job.key, pool=self.workers)

    def _finishes(self, future: Any, seconds: float) -> bool:
        from concurrent.futures import wait

        return bool(wait([future], seconds).done)


class _Cluster(Runner):
    in_process = False

    def __init__(self, slots: int, client: Any) -> None:
        super().__init__(slots)
        self.client = client
        self._threads, self._counted, self._worker_seen = 0, 0.0, time.monotonic()
        self._check_versions()

    def _check_versions(self) -> None:
        def installed() -> str | None:  # Nested, so that it is sent whole and needs no streampca.
            from importlib import import_module, util

            return import_module("streampca").__version__ if util.find_spec("streampca") else None

        for worker, version in self.client.run(installed, on_error="ignore").items():
            _check_version(version, __version__, f"The worker {worker}")
        if not self._capacity():
            log.info("Waiting for the cluster's first worker")

    def _capacity(self) -> int:
        if (now := time.monotonic()) > self._counted + 1:
            self._threads, self._counted = sum(self.client.nthreads().values()), now
            self._worker_seen = now if self._threads else self._worker_seen
        if now > self._worker_seen + _WORKER_SECONDS:
            raise ClusterError(
                "The cluster has had no worker for 30 minutes. Start one, and run again."
            )
        # Twice the threads, since each result takes a round trip to replace.
        return 2 * self._threads

    def _wrapped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return partial(_on_worker, __version__, self.slots, function)

    def _submit(self, job: Job) -> Any:
        with warnings.catch_warnings():  # Rows in the client's memory have no other way to go.
            warnings.filterwarnings("ignore", "Sending large graph")
            return self.client.get(job.graph, job.key, sync=False)

    def _finishes(self, future: Any, seconds: float) -> bool:
        self._capacity()
        # `distributed.wait` serves only the default client.
        with suppress(TimeoutError):
            future.exception(seconds)
        return future.done()


def _check_version(theirs: str | None, ours: str, worker: str) -> None:
    if theirs != ours:
        found = f"streampca {theirs}" if theirs else "no streampca"
        raise ClusterError(
            f"{worker} has {found}, and the client has version {ours}. Install the same."
        )


_gate = cache(Semaphore)


def _on_worker(version: str, slots: int, function: Callable[..., Any], *results: Any) -> Any:
    from distributed import get_worker

    worker = f"The worker {get_worker().address}"
    _check_version(sys.modules["streampca"].__version__, version, worker)
    try:
        with _gate(slots), blas_threads(1):
            return function(*results)
    except MissingFileError as error:
        raise ClusterError(
            f"{worker} cannot see a file that the client can: {error} Workers need the same paths: "
            "use a shared file system or a URL."
        ) from None


def threads_for(resources: Resources, source: Source) -> int:
    """A task that reads a URL mostly waits, so by default several of them share a core."""
    waits = resources.workers is None and not source.is_local
    return resources.threads * (_REMOTE_TASKS if waits else 1)


def uses_cluster(resources: Resources) -> bool:
    return (
        resources.scheduler != "threads" and (resources.scheduler or _active_client()) is not None
    )


def _active_client() -> Any:
    if (distributed := sys.modules.get("distributed")) is None:
        return None
    try:
        distributed.get_worker()
    except ValueError:
        try:
            return distributed.default_client()
        except ValueError:
            pass
    return None  # A task that waited on its own cluster could starve it.


@contextmanager
def running(
    resources: Resources, source: Source, slots: int, threads_each: int | None = None
) -> Iterator[Runner]:
    """A runner for the user's scheduler. With `threads_each`, always this process's threads."""
    with blas_threads(threads_each or 1):
        if threads_each is None and uses_cluster(resources):
            with _connected(resources.scheduler) as client:
                yield _Cluster(slots, client)
            return
        runner = _Threads(min(slots, threads_for(resources, source)))
        try:
            yield runner
        finally:
            # An interrupt must not wait for tasks. An error must, or they might still write.
            patient = not isinstance(sys.exception(), KeyboardInterrupt)
            runner.workers.shutdown(wait=patient, cancel_futures=True)
            runner.waiters.shutdown(wait=False, cancel_futures=True)


@contextmanager
def _connected(scheduler: Any) -> Iterator[Any]:
    distributed = require("distributed", "A Dask cluster")
    from concurrent.futures import CancelledError

    from distributed.comm import CommClosedError

    with ExitStack() as stack:
        client = scheduler or _active_client()
        if not isinstance(client, distributed.Client):
            client = stack.enter_context(_connect(distributed, client))
        try:
            yield client
        except distributed.KilledWorker as error:
            raise ClusterError(
                f"Workers died on one task repeatedly, the last at {error.last_worker.address}. "
                "If they ran out of memory, set memory below their limit."
            ) from error
        except (CancelledError, CommClosedError, ConnectionError) as error:
            raise ClusterError(
                f"The scheduler was lost: {error}. Start it, and run again."
            ) from error


def _connect(distributed: Any, scheduler: Any) -> Any:
    address = getattr(scheduler, "scheduler_address", None) or os.fspath(scheduler)
    is_file = "://" not in address and (os.path.exists(address) or ":" not in address)
    try:
        if is_file:  # The client itself would wait for ever for the file to appear.
            deadline = time.monotonic() + _CONNECT_SECONDS
            while not os.path.exists(address) and time.monotonic() < deadline:
                time.sleep(0.1)
            os.stat(address)
        where = {"scheduler_file" if is_file else "address": address}
        return distributed.Client(**where, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ClusterError(
            f"The scheduler {redact(address)} cannot be reached: {error}. "
            "Check the address, and that it is running."
        ) from error
