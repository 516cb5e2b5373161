import re
from importlib.util import find_spec
from pathlib import Path

import nbclient
import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager

FOLDER = Path(__file__).parents[1] / "notebooks"
#: The packages that each notebook takes its data from, and what it must print.
NOTEBOOKS = {
    "1-compress-images": ([], r"k = 2: 2\.1% of the bytes.*k = 8: 8\.3% of the bytes"),
    "2-speed-up-a-classifier": (
        [],
        r"Pixels: 1,024 columns.*accuracy 9[7-9].*PCA, 95%: \d\d columns.*accuracy 9[7-9]",
    ),
    "3-updates-and-a-cluster": (
        [],
        r"Night 4: read 449 rows, holds 1797.*Again: holds 1797.*model: True.*model: True",
    ),
    "4-single-cell-and-climate": (["scanpy", "eofs"], r"X_pca: \(700, 20\).*Land cells: 90"),
}


def read(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def test_all_are_listed_and_stored_without_outputs():
    assert {path.stem for path in FOLDER.glob("*.ipynb")} == set(NOTEBOOKS)
    assert not [name for name in NOTEBOOKS if outputs_of(read(name))]


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_runs_and_leaves_no_file(name, tmp_path, tmp_path_factory, monkeypatch):
    packages, printed = NOTEBOOKS[name]
    if absent := [package for package in packages if not find_spec(package)]:
        pytest.skip(f"{absent[0]} is not installed")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path_factory.mktemp("ipython")))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    # A kernel that is installed as "python3" may belong to another environment.
    kernel = AsyncKernelManager(
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), ip="127.0.0.1"
    )
    notebook = nbclient.NotebookClient(read(name), kernel, timeout=300).execute(cleanup_kc=True)
    outputs = outputs_of(notebook)
    assert re.search(printed, "".join(output.get("text", "") for output in outputs), re.DOTALL)
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not list(tmp_path.iterdir())
