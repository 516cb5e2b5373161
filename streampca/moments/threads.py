"""Spreading one product over threads, where there are fewer tasks than cores."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# A thread starts only when there is work for it, so this is just a ceiling.
_HELPERS = ThreadPoolExecutor(1024, "streampca-product")


def side_by_side(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Run some jobs at once. This thread takes the first, and any that no helper has begun."""
    futures = [_HELPERS.submit(job) for job in jobs[1:]]
    try:
        results = [jobs[0]()]
        for job, future in zip(jobs[1:], futures, strict=True):
            results.append(job() if future.cancel() else future.result())
        return results
    finally:
        for future in futures:  # A job writes to memory that its caller may be about to free.
            if not future.cancel():
                future.exception()


def dealt(count: int, hands: int) -> list[list[int]]:
    """Deal out the bands of a triangle, back and forth, so that each hand has about as much."""
    turns = [*range(hands), *reversed(range(hands))]
    return [[at for at in range(count) if turns[at % len(turns)] == hand] for hand in range(hands)]
