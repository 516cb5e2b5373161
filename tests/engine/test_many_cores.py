"""Plans for many cores, and results that do not depend on how many there are."""

import numpy as np
import pytest
from support import assert_exact, make_data

from streampca import StreamingPCA, open_source
from streampca.engine import conductor
from streampca.settings import Resources, Settings


def plan(shape, workers, memory="64GB"):
    source = open_source(np.broadcast_to(np.float32(0), shape))
    return conductor.plan(source, Settings(16), Resources(memory, workers)).plan


@pytest.mark.parametrize(
    "shape",
    [
        *[(80_000_000, 32), (10_000_000, 256), (3_300_000, 768)],
        *[(600_000, 4096), (1_000_000, 4097), (2000, 1_200_000)],
    ],
    ids=str,
)
def test_sixty_four_workers_are_kept_busy_in_little_memory(shape):
    many = plan(shape, 64)
    assert many.busy >= 48
    assert min(many.slots, 64) * 8 * min(shape) ** 2 <= max(2**29, 8 * 8 * min(shape) ** 2)
    assert many.memory < 4e9
    assert many.shape == plan(shape, 1).shape


@pytest.mark.parametrize("memory", [None, "300MB"])
def test_threads_that_share_a_product_change_no_bit(memory):
    X = make_data(6000, 1500, decay=0.97, dtype=np.float32)
    fits = [StreamingPCA(4, workers=n, memory=memory, solver="covariance").fit(X) for n in (1, 7)]
    assert plan(X.shape, 7, memory).threads > 1
    assert fits[0].components_.tobytes() == fits[1].components_.tobytes()
    assert_exact(fits[1], X)
