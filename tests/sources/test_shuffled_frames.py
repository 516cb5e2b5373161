"""The values, labels and weights of a Dask frame come from one computation of it."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from streampca import StreamingPCA
from streampca.errors import SettingsError
from streampca.sources.tables.partitions import may_vary

X = np.random.default_rng(0).normal(size=(60, 4)) * [1, 2, 3, 4]
FRAME = pd.DataFrame(X, columns=list("abcd")).assign(id=range(60), w=np.arange(60.0) + 1)


def reordered(frame):
    """In another order each time that it is computed."""
    random = np.random.default_rng(0)
    return frame.map_partitions(lambda part: part.iloc[random.permutation(len(part))], meta=FRAME)


def check_rows_stay_together(frame, out):
    pca = StreamingPCA(2, columns=list("abcd")).fit(frame, sample_weight="w")
    expected = np.linalg.eigvalsh(np.cov(X.T, fweights=FRAME.w.astype(int)))[:1:-1]
    np.testing.assert_allclose(pca.explained_variance_, expected)
    pca.transform_to(frame, out)
    scores = pd.read_parquet(out).reset_index()
    np.testing.assert_allclose(scores.PC1, pca.transform(X)[scores.id, 0])


@pytest.mark.parametrize(
    "step", [reordered, lambda frame: frame.shuffle("id"), lambda frame: frame.set_index("id")]
)
def test_rows_stay_together(step, tmp_path):
    check_rows_stay_together(step(dd.from_pandas(FRAME, npartitions=3)), tmp_path / "o.parquet")


def test_rows_stay_together_on_a_cluster(tmp_path):
    from distributed import Client

    address = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=1, **address):
        frame = dd.from_pandas(FRAME, npartitions=3).shuffle("id")
        check_rows_stay_together(frame, tmp_path / "o.parquet")


def test_weights_that_are_shuffled_apart_from_their_rows_are_refused():
    frame = dd.from_pandas(FRAME, npartitions=3).shuffle("id")
    with pytest.raises(SettingsError, match="column's name"):
        StreamingPCA(2).fit(frame[list("abcd")], sample_weight=frame.w)


def test_a_plain_query_is_not_copied(tmp_path):
    FRAME.to_parquet(tmp_path / "f.parquet")
    frame = dd.read_parquet(tmp_path / "f.parquet")
    assert not may_vary(frame[frame.a > 0].assign(e=frame.b * 2)[["a", "e"]])
    assert not may_vary(frame.shuffle("id").persist())
