"""Which array is read, when a key is remembered or part of a file cannot be understood."""

import h5py
import numpy as np
import pytest
from format_kit import assert_reads, cells, counts, field, save_cells, write_matlab
from scipy import sparse

from streampca import StreamingPCA, open_source
from streampca.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore")
X = counts()


def write(path="x.h5", **members):
    with h5py.File(path, "w") as file:
        file.update(members)
    return path


def test_a_given_layer_is_never_replaced_by_x():
    with_layer = cells(X, layers={"counts": 2 * X})
    for given in (with_layer, save_cells(with_layer, "a.h5ad")):
        pca = StreamingPCA(3).fit(open_source(given, key="layers/counts"))
        for later in (cells(X), save_cells(cells(X), "b.h5ad")):
            with pytest.raises(InputError, match=r"no (array )?'layers/counts'"):
                pca.transform(later)
        np.testing.assert_allclose(pca.transform(with_layer), pca.transform(2 * X), atol=1e-4)


def test_a_given_variable_is_never_replaced_by_another():
    field(X).to_netcdf("a.nc")
    pca = StreamingPCA(3).fit(open_source("a.nc", key="sst"))
    rain = field(X).to_dataset(name="precip")
    rain.to_netcdf("b.nc")
    for later in (rain, "b.nc"):
        with pytest.raises(InputError, match=r"(?s)'sst'.*precip"):
            pca.transform(later)


def test_a_plain_files_only_matrix_may_have_any_name():
    pca = StreamingPCA(3).fit(write("a.h5", train=X))
    np.testing.assert_array_equal(pca.transform(write("b.h5", test=X)), pca.transform("a.h5"))


@pytest.mark.parametrize("link", [h5py.ExternalLink("gone.h5", "data"), h5py.SoftLink("/gone")])
def test_a_broken_link_may_be_the_data(link):
    write(**{"scan/frames": link, "flat": X})
    for key in (None, "scan/frames"):
        with pytest.raises(InputError, match=r"'scan/frames'.*gone"):
            open_source("x.h5", key=key)
    assert_reads(open_source("x.h5", key="flat"), X)


def test_an_embedding_does_not_stand_in_for_a_lost_x():
    with h5py.File(save_cells(cells(X, obsm={"X_umap": X[:, :2]}), "x.h5ad"), "r+") as file:
        del file["X"]
        file["X"] = h5py.ExternalLink("gone.h5", "X")
    with pytest.raises(InputError, match="'X' may be the data"):
        open_source("x.h5ad")


def test_a_sparse_group_of_unknown_shape_is_not_passed_over():
    matrix = sparse.csr_array(X)
    parts = {f"counts/{name}": getattr(matrix, name) for name in ("data", "indices", "indptr")}
    with pytest.raises(InputError, match=r"(?s)several.*counts  sparse.*umap"):
        open_source(write(**parts, umap=X[:, :2]))
    with pytest.raises(InputError, match=r"sparse matrix.*'shape'"):
        open_source("x.h5", key="counts")
    assert_reads(write(**parts, **{"counts/shape": X.shape}), X)


def test_larger_complex_data_is_not_passed_over():
    with pytest.raises(InputError, match="complex"):
        open_source(write(waves=X * 1j, rotation=np.eye(3)))


def test_complex_matlab_data_is_not_passed_over():
    waves = np.rec.fromarrays([X, X], names="real,imag")
    with pytest.raises(InputError, match="waves"):
        open_source(write_matlab("x.mat", waves=waves, rotation=np.eye(3), rate=np.ones((1, 1))))


def test_a_matlab_cell_array_is_not_passed_over():
    with pytest.raises(InputError, match="#refs#/a"):
        open_source(write_matlab("x.mat", **{"#refs#/a": X, "rotation": np.eye(3)}))


def test_a_group_stands_for_its_only_matrix():
    with h5py.File(write(**{"monday/frames": X, "tuesday/frames": 2 * X})) as file:
        assert_reads(file["tuesday"], 2 * X)
    assert_reads(open_source("x.h5", key="monday"), X)
