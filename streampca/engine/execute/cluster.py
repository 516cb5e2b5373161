"""Where tasks run: on a Dask cluster if there is one, and else on this process's threads."""

import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, partial
from threading import Semaphore
from typing import Any

from streampca.arrays import MIB
from streampca.engine.execute.runner import Graph, Runner, ThisThread, Threads
from streampca.errors import ClusterError, MissingFileError, redact, require
from streampca.moments.blas import blas_threads
from streampca.settings import Resources
from streampca.sources.source import Source
from streampca.version import __version__

log = logging.getLogger("streampca")

_CONNECT_SECONDS = 10
# Long enough for a batch system to start the first worker.
_WORKER_SECONDS = 1800
# A task that reads a URL mostly waits, so this many share a core.
_REMOTE_TASKS = 4
#: Less than this in memory is done sooner than it could be handed to a thread.
TINY_BYTES = MIB


@contextmanager
def runner_for(resources: Resources, source: Source, slots: int) -> Iterator[Runner]:
    with blas_threads(1):
        if uses_cluster(resources):
            with _connected(resources.scheduler) as client:
                yield _Cluster(slots, client)
        elif source.is_in_memory and source.stored_bytes <= TINY_BYTES:
            yield ThisThread(1)
        else:
            with closing(Threads(min(slots, threads_for(resources, source)))) as runner:
                yield runner


def threads_for(resources: Resources, source: Source) -> int:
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

    def hold(self, steps: dict, keys: list, room: float) -> Sequence[tuple[Any, int]]:
        """The workers hold the results, and spill them to disk if they must."""
        return [(future, 0) for future in self.client.get(steps, keys, sync=False)]

    def persisted(self, future: Any) -> Any:
        return future

    def _wrapped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return partial(_on_worker, __version__, self.slots, function)

    def _submit(self, graph: Graph) -> Any:
        with warnings.catch_warnings():  # Rows in the client's memory have no other way to go.
            warnings.filterwarnings("ignore", "Sending large graph")
            return self.client.get(graph.steps, graph.key, sync=False)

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
