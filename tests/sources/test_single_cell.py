"""AnnData, 10x Genomics and loom, and sparse matrices on disk."""

import io
import json
import subprocess
import sys
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from format_kit import (
    assert_fits,
    assert_reads,
    cells,
    counts,
    labels,
    save_cells,
    write_10x,
    write_loom,
)
from scipy import sparse
from support import assert_exact

from streampca import StreamingPCA, load, open_source
from streampca.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore")
X = counts()
CELLS = [f"cell{at}" for at in range(len(X))]
GENES = [f"gene{at}" for at in range(X.shape[1])]


@pytest.fixture(params=["h5ad", "zarr", "memory", "backed"])
def atlas(request):
    data = cells(sparse.csr_matrix(X), layers={"dense": 2 * X, "csc": sparse.csc_matrix(3 * X)})
    data.obsm["latent"] = X[:, :5]
    data.obs["weight"] = pd.array(np.arange(len(X)) % 3, "Int64")
    data.var["chosen"] = pd.array([True, False, None] * 4, "boolean")
    data.raw = cells(sparse.csr_matrix(counts(40, 20)))
    if request.param == "memory":
        return data
    path = save_cells(data, "x.zarr" if request.param == "zarr" else "x.h5ad")
    return anndata.read_h5ad(path, backed="r") if request.param == "backed" else path


def test_every_matrix_of_an_anndata(atlas):
    expected = {None: X, "dense": 2 * X, "layers/csc": 3 * X, "obsm/latent": X[:, :5]}
    for key, values in (expected | {"raw/X": counts(40, 20)}).items():
        source = open_source(atlas, key=key)
        assert_reads(source, values)
        assert labels(source) == {"obs_names": CELLS}
    assert open_source(atlas).features.names.tolist() == GENES
    with pytest.raises(InputError, match="layers/dense"):
        open_source(atlas, key="absent")


def test_annotations_choose_columns_and_weigh_rows(atlas):
    pca = StreamingPCA(3, columns="chosen").fit(atlas, sample_weight="weight")
    assert_exact(pca, X * (np.arange(12) % 3 == 0), sample_weight=np.arange(len(X)) % 3)


def test_a_view_gives_its_own_cells():
    backed = anndata.read_h5ad(save_cells(cells(sparse.csr_matrix(X)), "x.h5ad"), backed="r")
    assert_reads(backed[5:20], X[5:20])
    assert_reads(cells(X)[::2, 3:], X[::2, 3:])


def test_anndata_from_before_its_tags():
    with h5py.File("x.h5ad", "w") as file:
        for key, matrix in {"X": sparse.csr_array(X), "raw.X": sparse.csc_array(2 * X)}.items():
            group = file.create_group(key)
            group.attrs.update(h5sparse_format=matrix.format, h5sparse_shape=X.shape)
            group.update(data=matrix.data, indices=matrix.indices, indptr=matrix.indptr)
        file["obs"] = np.rec.fromarrays([CELLS, np.arange(40) % 2], [("index", "S9"), ("a", "i1")])
        file["var"] = file["raw.var"] = np.rec.fromarrays([GENES], [("index", "S9")])
        file["uns/a_categories"] = np.array(["B", "T"], "S")
    assert_reads(open_source("x.h5ad", key="raw/X"), 2 * X)
    assert_fits("x.h5ad", X).transform_to("x.h5ad", "scores.h5ad")
    obs = anndata.read_h5ad("scores.h5ad").obs
    assert (obs.index.tolist(), obs["a"].tolist()) == (CELLS, ["B", "T"] * 20)


def test_genes_as_samples_are_remembered():
    path = save_cells(cells(sparse.csr_matrix(X)), "x.h5ad")
    pca = assert_fits(open_source(path, sample_axes=1), X.T)
    np.testing.assert_allclose(pca.transform(path), pca.transform(X.T), atol=1e-4)


def test_10x_keeps_gene_expression_as_scanpy_does():
    kinds = ["Gene Expression", "Gene Expression", "Antibody Capture"] * 4
    theirs = sc.read_10x_h5(write_10x("x.h5", sparse.csr_array(X), kinds))
    assert_fits("x.h5", theirs.X)
    assert open_source("x.h5").features.names.tolist() == theirs.var_names.tolist()
    assert labels("x.h5") == {"obs_names": CELLS}


def test_old_10x_has_a_group_for_each_genome():
    assert_reads(write_10x("x.h5", sparse.csr_array(X), genome="hg19"), X)
    write_10x("x.h5", sparse.csr_array(2 * X), genome="mm10")
    with pytest.raises(InputError, match=r"(?s)hg19.*mm10"):
        open_source("x.h5")
    assert_reads(open_source("x.h5", key="mm10"), 2 * X)


def test_loom_layers_flags_and_weights():
    source = open_source(write_loom("x.loom", X), key="spliced")
    pca = StreamingPCA(3, columns="Selected").fit(source, sample_weight="weight")
    assert_exact(pca, 2 * X * (np.arange(12) % 2), sample_weight=np.arange(40) % 3)
    assert labels(source) == {"obs_names": CELLS}


def test_loom_over_a_file_object_is_still_by_cell():
    with h5py.File(io.BytesIO(Path(write_loom("x.loom", X)).read_bytes())) as file:
        assert_reads(file["matrix"], X)
        assert labels(file["matrix"]) == {"obs_names": CELLS}


@pytest.mark.parametrize("group", ["mod/rna", "tables/cells"])
def test_an_anndata_below_the_root_keeps_its_annotations(group):
    data = cells(sparse.csr_matrix(X), obsm={"X_umap": X[:, :2]})
    data.obs["weight"], data.var["chosen"] = np.arange(40) % 3, np.arange(12) % 2
    with h5py.File("x.h5", "w") as file:
        anndata.io.write_elem(file, group, data)
        file.attrs["encoding-type"] = "MuData" if group == "mod/rna" else "dict"
    for key in (f"{group}/X", group, *[None, "rna"] * (group == "mod/rna")):
        source = open_source("x.h5", key=key)
        assert (source.features.names.tolist(), labels(source)) == (GENES, {"obs_names": CELLS})
    pca = StreamingPCA(3, columns="chosen").fit(source, sample_weight="weight")
    assert_exact(pca, X * (np.arange(12) % 2), sample_weight=np.arange(40) % 3)
    pca.transform_to(source, "scores.h5ad")
    assert anndata.read_h5ad("scores.h5ad").obs.equals(data.obs)


def write_sparse(file, key, matrix):
    file.update({f"{key}/{name}": getattr(matrix, name) for name in ("data", "indices", "indptr")})


def test_h5seurat():
    with h5py.File("x.h5seurat", "w") as file:
        file.attrs["active.assay"], file["cell.names"] = ["RNA"], CELLS
        write_sparse(file, "assays/RNA/counts", sparse.csc_array(X.T))
        file["assays/RNA"].update({"features": GENES, "variable.features": GENES[:5]})
        file["assays/RNA"].update({"scale.data": X[:, 3:6], "scaled.features": GENES[3:6]})
        file["reductions/umap/cell.embeddings"] = X[:, :2].T
        file["meta.data/kind/levels"], file["meta.data/kind/values"] = ["B", "T"], [1, 2] * 20
    expected = {None: X, "assays/RNA/scale.data": X[:, 3:6], "reductions/umap": X[:, :2]}
    for key, values in expected.items():
        source = open_source("x.h5seurat", key=key)
        assert_reads(source, values)
        assert labels(source) == {"obs_names": CELLS}
        assert source.first.per_row("kind").read(range(40)).tolist() == ["B", "T"] * 20
    features = open_source("x.h5seurat").features
    assert features.names[features.flags["variable.features"]].tolist() == GENES[:5]


def test_biom_has_a_row_for_each_sample():
    with h5py.File("x.biom", "w") as file:
        write_sparse(file, "observation/matrix", sparse.csr_array(X.T))
        write_sparse(file, "sample/matrix", sparse.csc_array(X.T))
        file["observation/ids"], file["sample/ids"] = GENES, CELLS
        file["sample/metadata/depth"] = np.arange(40)
    for key in (None, "observation/matrix"):
        source = open_source("x.biom", key=key)
        assert_reads(source, X)
        assert (source.features.names.tolist(), labels(source)) == (GENES, {"obs_names": CELLS})
        assert source.first.per_row("depth").read(range(40)).tolist() == list(range(40))


@pytest.mark.parametrize("dtype", ["u1", "f4", "f8"])
def test_unsorted_and_repeated_indices(dtype):
    random = np.random.default_rng(0)
    data, indices = random.integers(150, 250, 400).astype(dtype), random.integers(0, 12, 400)
    matrix = sparse.csr_array((data.copy(), indices.copy(), np.arange(0, 401, 10)), (40, 12))
    expected = np.zeros((40, 12))
    np.add.at(expected, (np.arange(400) // 10, indices), data)
    assert_fits(write_10x("x.h5", matrix), expected)
    assert_fits(matrix, expected)
    np.testing.assert_array_equal([matrix.data, matrix.indices], [data, indices])


def test_transform_aligns_by_name_or_names_what_is_absent():
    pca = StreamingPCA(3).fit(cells(X))
    shuffled = save_cells(cells(sparse.csr_matrix(X))[:, ::-1].copy(), "shuffled.h5ad")
    np.testing.assert_allclose(pca.transform(shuffled), pca.transform(X), atol=1e-4)
    with pytest.raises(InputError, match="gene0"):
        pca.transform(cells(X)[:, 1:])


@pytest.mark.parametrize("columns", ["highly_variable", "@genes.txt"])
def test_the_scanpy_recipe(columns, cli):
    data = cells(sparse.csr_matrix(counts(300, 120)))
    data.var["highly_variable"] = chosen = np.arange(120) % 3 > 0
    np.savetxt("genes.txt", data.var_names[chosen].tolist(), "%s")
    recipe = ("--preprocess", "total=1e4,log1p", "--columns", columns, "--scale", "-k", 50)
    cli.json("fit", save_cells(data, "x.h5ad"), *recipe, "-o", "model.h5", "--scores", "pcs.h5ad")
    data.X = data.X.toarray().astype(float)  # Sparse data would have scanpy compile its loops.
    sc.pp.normalize_total(data, target_sum=1e4)
    sc.pp.log1p(data)
    sc.pp.scale(data)
    sc.pp.pca(data, 50, dtype="float64")
    variances = load("model.h5").explained_variance_
    np.testing.assert_allclose(variances, data.uns["pca"]["variance"], 1e-6)
    ours = anndata.read_h5ad("pcs.h5ad")
    np.testing.assert_allclose(abs(ours.obsm["X_pca"]), abs(data.obsm["X_pca"]), atol=1e-4)
    np.testing.assert_allclose(abs(ours.varm["PCs"]), abs(data.varm["PCs"]), atol=1e-5)


def test_csc_that_does_not_fit_the_budget_is_read_in_bands():
    def fit(*options):
        command = [sys.executable, "-m", "streampca", "fit", "x.h5", "-o", "model.h5", "--json"]
        done = subprocess.run([*command, "-k", "3", *options], capture_output=True, check=True)
        return json.loads(done.stdout)

    values = counts(150_000, 60)
    with h5py.File("x.h5", "w") as file:
        anndata.io.write_elem(file, "X", sparse.csc_matrix(values))
    plan = fit("--dry-run", "--workers", "1")
    while plan["passes"] == 1:  # A plan gives up the kernel before it reads twice.
        budget = str(plan["predicted_memory"] - 30 * 10**6)
        plan = fit("--dry-run", "--workers", "1", "--memory", budget)
    assert fit("--memory", budget)["passes"] > 1
    assert_exact(load("model.h5"), values)
