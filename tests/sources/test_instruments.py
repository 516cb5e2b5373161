"""MATLAB and NeXus files, and the choice of an array."""

import h5py
import numpy as np
import pytest
from format_kit import assert_reads, counts, labels, write_matlab

from streampca import open_source
from streampca.errors import InputError

X = counts()


def test_matlab_text_and_vectors_are_not_the_matrix():
    write_matlab("x.mat", X=X.reshape(40, 3, 4), notes=np.ones((3, 9), "u2"), t=np.ones((40, 1)))
    assert_reads("x.mat", X)
    with pytest.raises(InputError, match="is char"):
        open_source("x.mat", key="notes")


def write_nexus(values, signal_attrs=(), **group_attrs):
    with h5py.File("x.nxs", "w") as file:
        group = file.create_group("entry/data")
        file["entry"].attrs["NX_class"], file["entry/mask"] = "NXentry", np.ones((3, 4))
        group.attrs.update(NX_class="NXdata", **group_attrs)
        group.update(counts=values, angle=np.arange(40.0), energy=np.arange(12.0))
        group["counts"].attrs.update(signal_attrs)
    return "x.nxs"


def test_nexus_names_its_signal_and_axes():
    source = open_source(
        write_nexus(X.T, signal="counts", axes=["energy", "angle"]), sample_axes="angle"
    )
    assert_reads(source, X)
    assert labels(source) == {"angle": list(range(40))}


def test_old_nexus_flags_its_signal():
    assert_reads(write_nexus(X, {"signal": 1, "axes": "angle:energy"}), X)
    assert labels("x.nxs") == {"angle": list(range(40))}


def test_a_map_of_spectra_has_a_row_for_each_point():
    spectra = X.reshape(5, 8, 12)
    assert_reads(write_nexus(spectra, {"interpretation": "spectrum"}, signal="counts"), X)


def test_a_lost_signal_is_not_replaced_by_another_array():
    with h5py.File(write_nexus(X, signal="counts"), "r+") as file:
        del file["entry/data/counts"]
        file["entry/data/counts"] = h5py.ExternalLink("gone.h5", "data")
    with pytest.raises(InputError, match="'counts' is gone"):
        open_source("x.nxs")


def test_several_candidates_are_listed_with_their_shapes(cli):
    with h5py.File("x.h5", "w") as file:
        file["train"], file["more/test"], file["y"] = X, X[:5], X[:, 0]
    message = cli.error("fit", "x.h5", "-o", "model.h5")
    assert "train  (40, 12)" in message
    assert "more/test  (5, 12)" in message


@pytest.mark.parametrize("prefix", ["counts_", ""])
def test_nexus_adds_its_offset_and_then_scales(prefix):
    path = write_nexus(X.astype("i2"), signal="counts", axes=["angle", "energy"])
    with h5py.File(path, "r+") as file:
        factors = {f"{prefix}scaling_factor": 0.5, f"{prefix}offset": [3]}
        file["entry/data"].update(factors, angle_scaling_factor=2.0)
    assert_reads(path, (X + 3) * 0.5)
    assert labels(path) == {"angle": list(range(0, 80, 2))}


def test_hyperspys_navigation_axes_count_the_rows():
    with h5py.File("x.hspy", "w") as file:
        signal = file.create_group("Experiments/map")
        signal["data"], signal["learning_results/factors"] = X.reshape(5, 8, 12), X
        for number, name in enumerate(("y", "x", "energy")):
            marks = {"name": name, "navigate": number < 2, "offset": 10.0, "scale": 0.5}
            signal.create_group(f"axis-{number}").attrs.update(marks, units="_None_")
    assert_reads("x.hspy", X)
    assert labels("x.hspy")["x"] == [10 + at / 2 for at in range(8)] * 5
    assert open_source("x.hspy").features.coords["energy"].values[-1] == 15.5
