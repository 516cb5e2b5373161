"""Batches as loaders and readers yield them."""

import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from support import assert_exact, make_data, read_h5

from streampca import InputError, StreamingPCA

X = make_data(100)


class Tensor:
    """Like PyTorch's with a gradient: NumPy takes it only once it is detached."""

    def __init__(self, values):
        self.values, self.shape = values, values.shape

    def detach(self):
        return self

    def cpu(self):
        return self.values


class Loader:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


@pytest.mark.parametrize("stream", [Loader, list])
@pytest.mark.parametrize(
    "wrap",
    [lambda x: x, lambda x: [x], lambda x: (x, x[:, 0]), lambda x: [Tensor(x), Tensor(x)]],
)
def test_the_first_item_is_the_data(stream, wrap):
    batches = stream([wrap(rows) for rows in np.array_split(X, 4)])
    pca = StreamingPCA(3)
    scores = pca.fit_transform(batches)
    assert_exact(pca, X)
    assert_allclose(scores, (X - X.mean(0)) @ pca.components_.T, atol=1e-10)
    assert_exact(StreamingPCA(3).partial_fit(iter(batches)), X)


def test_one_batch_with_its_targets():
    assert_exact(StreamingPCA(3).partial_fit([Tensor(X), np.arange(100)]), X)


def test_what_is_unclear_is_refused():
    with pytest.raises(InputError, match=r"numpy\.stack"):
        StreamingPCA().fit(iter([[X, X, X]]))
    with pytest.raises(InputError, match="dictionary"):
        StreamingPCA().fit(iter([{"x": X}]))
    with pytest.raises(InputError, match="only once"):
        StreamingPCA().fit_transform(Loader(iter([X])))


@pytest.mark.parametrize("kind", ["arrow", "pandas"])
def test_batches_keep_their_ids(kind):
    frame = pd.DataFrame(X, columns=list("abcdef")).assign(name=[f"r{n}" for n in range(100)])
    pca = StreamingPCA(2).fit(frame)

    def batches():
        if kind == "arrow":
            return pa.Table.from_pandas(frame).to_reader(30)
        return (frame[start:stop] for start, stop in [(0, 0), (0, 30), (30, 100)])

    pca.transform_to(batches(), "s.parquet")
    pca.transform_to(batches(), "s.h5")
    scores = pd.read_parquet("s.parquet")
    assert list(scores["name"]) == list(read_h5("s.h5", "name").astype(str)) == list(frame["name"])
    assert_allclose(scores[["PC1", "PC2"]], pca.transform(frame))
    assert sorted(os.listdir()) == ["s.h5", "s.parquet"]
