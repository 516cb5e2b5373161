"""Files that other people's tools wrote, against results that other tools gave."""

import numpy as np
import pytest
from format_kit import read

RANK_ONE = (1, 0, 0)
PBMC = (0.052577, 0.034134, 0.024241)
# The key, whether it is the default, the shape and the first three shares.
FILES = {
    "10x-10k-subset.zarr": ("X", True, (10000, 1000), (0.462606, 0.304335, 0.057153)),
    "pbmc68k_anndata05.h5ad": ("X", True, (700, 765), PBMC),
    "pbmc68k_reduced.zarr.zip": ("X", True, (700, 765), PBMC),
    "sharded_index_start.zarr": (None, True, (16, 256), RANK_ONE),
    "blosc_F_order.zarr": (None, True, (10, 10), RANK_ONE),
    "smpl_f64be.h5": ("TestArray", True, (6, 5), RANK_ONE),
    "anndataR_example.h5ad": (
        "layers/csc_counts",
        False,
        (50, 100),
        (0.056644, 0.049554, 0.048165),
    ),
    "10x_v3_filtered.h5": ("matrix", True, (1107, 507), (0.437110, 0.094339, 0.036206)),
    "L1_DRG_20_example.loom": ("matrix", True, (20, 20), (0.867575, 0.051731, 0.018946)),
    "ostia_monthly.nc": ("surface_temperature", True, (54, 7776), (0.580698, 0.217570, 0.069520)),
    "sst_ndjfm_anom.nc": ("sst", True, (50, 540), (0.460100, 0.131727, 0.075877)),
    "hrv_v73.mat": ("Res/HRV/TimeVar/tvPSD", False, (601, 175), (0.853793, 0.079141, 0.025130)),
    "dlc_pandas_table.h5": ("df_with_missing", True, (116, 8), (0.903814, 0.059860, 0.025248)),
}


@pytest.mark.parametrize("name", FILES)
def test_listed_shares(name, sample_files, cli):
    key, is_default, shape, shares = FILES[name]
    path, by_key = sample_files / name, ["--key", key] if key else []
    found = cli.json("fit", path, *by_key, "-k", 3, "-o", "model.h5", "--scores", "scores.h5ad")
    assert (found["n_samples"], found["n_features"]) == shape
    np.testing.assert_allclose(found["explained_variance_ratio"], shares, atol=1e-6)
    if is_default:
        assert cli.json("info", path)["key"] == (key or "")


def test_scattered_gaps_in_packed_data(sample_files, cli):
    path = sample_files / "goes_cloud_top_height.nc"
    assert "missing" in cli.error("fit", path, "-o", "model.h5")
    values = read(path, step=300)
    assert (values.shape, np.isnan(values).sum()) == ((300, 500), 57_432)
    assert np.nansum(values) == pytest.approx(6.876926e8, rel=1e-6)


def test_scanpys_stored_result(sample_files, cli):
    path = sample_files / "pbmc68k_anndata05.h5ad"
    found = cli.json("fit", path, "--columns", "highly_variable", "-k", 3, "-o", "model.h5")
    shares = (0.0977095, 0.0669207, 0.0463978)
    np.testing.assert_allclose(found["explained_variance_ratio"], shares, atol=1e-6)


def test_eofs_result(sample_files, cli):
    path = sample_files / "sst_ndjfm_anom.nc"
    found = cli.json("fit", path, "--feature-weight", "coslat", "-k", 3, "-o", "model.h5")
    np.testing.assert_allclose(found["explained_variance"], (58.193699, 15.346943, 8.471452), 1e-6)
