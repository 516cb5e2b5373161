import html
import json
import re
import shutil
import sys
import tracemalloc
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import h5py
import matplotlib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support import B, make_data

from streampca import StreamingPCA, open_source
from streampca.engine.execute.run import Run
from streampca.model.ledger import Entry, Ledger
from streampca.report import facts, pictures, write_report
from streampca.report.cloud import cloud_of
from streampca.settings import Resources
from streampca.storage.locations import Location
from streampca.storage.publish import Target

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
REPORT = ("report", "model.h5", "-o", "page.html")
NAMES = [
    "</script><script>window.ran = 1</script>",
    "<img src=x onerror='window.ran = 1'>",
    '"><!-- {{ 7 * 7 }} &amp;',
    r"_$\frac{$",
    "基因",
    "bell\a\u202e",
]
SHOWN = [*NAMES[:-1], r"bell\x07\u202e"]


@pytest.fixture
def without_figures(monkeypatch):
    """Drawing takes most of a report's time, and these tests are about the rest."""
    monkeypatch.setattr(pictures, "_picture", lambda text, *_, **__: pictures.Picture(text, ""))


def write_data(path, X):
    with h5py.File(path, "w") as file:
        file["X"], file["side"] = X, X[:, 0] > 3


def fit(cli, *options, data="data.h5", scores="scores.h5"):
    if not Path(data).exists():
        write_data(data, make_data())
    cli.json("fit", data, "-o", "model.h5", "--scores", scores, *options)


def page_text():
    page = re.sub(r"(?s)<(script|style).*?</\1>|<[^>]*>", " ", Path("page.html").read_text("utf-8"))
    return " ".join(html.unescape(page).split())


def cloud_data():
    return json.loads(re.search(r'id="cloud-data">(.*?)<', Path("page.html").read_text("utf-8"))[1])


def write(model, ledger=None, source=None, color=None, folder=Path(), name="model.h5"):
    target = Target(Location.of(folder / "page.html"))
    return write_report(Run(Resources()), model, ledger or Ledger(), name, source, color, target)


@pytest.mark.usefixtures("without_figures")
class TestWords:
    def test_the_choice_of_k(self, cli):
        write_data("data.h5", B)
        fit(cli, "-k", "0.9")
        found = cli.json(*REPORT)
        assert (found["output"], found["passes"]) == ("page.html", 0)
        assert found["bytes_written"] == Path("page.html").stat().st_size
        assert "This model 2 92.9% 26.7% 0.96× 90% 2 92.9% 26.7% 0.96× 95% 3 100.0%" in page_text()

    def test_a_share_that_is_not_reached_is_said_to_be_unknown(self):
        model = StreamingPCA(1).fit(B)._model
        write(replace(model, spectrum=model.variances))
        assert "99% more than 1 – – – The model holds the first 1 of 3 variances" in page_text()

    def test_what_was_left_out(self):
        frame = pd.DataFrame(make_data(), columns=list("abcdef")).assign(b=np.nan, c=1.0)
        frame.iloc[0] = frame.iloc[1:3, 0] = np.nan
        write(StreamingPCA(2, missing="drop", columns=list("abcde")).fit(frame)._model)
        assert (
            "Rows used 197 Rows left out 1 wholly missing; 2 with some values missing "
            "Columns used 4 of 6 Columns left out 1 not selected; 1 wholly missing (b) "
            "Constant columns 1, adding nothing (c)"
        ) in page_text()

    def test_inputs_and_drift_after_an_update(self, cli):
        fit(cli, "-k", "2")
        write_data("later.h5", make_data(50, seed=1))
        drift = cli.json("update", "model.h5", "later.h5")["drift"]
        cli.json(*REPORT)
        assert re.search(r"data\.h5:X 200 200 .*later\.h5:X 50 50", page_text())
        assert f"last update {drift['largest_angle_degrees']:.3g}° at most" in page_text()

    def test_a_dominant_column_is_pointed_out(self):
        write(StreamingPCA(1).fit(B * [1, 100, 1])._model)
        assert "One column (column 1) holds" in page_text()

    def test_the_page_does_not_grow_with_inputs_or_columns(self):
        X = np.zeros((3, 200_000))
        X[:, :2] = B[:3, :2]
        model = StreamingPCA(1, feature_weight=np.ones(X.shape[1])).fit(X)._model
        entries = [Entry(f"{at}.h5", "X", True, "", (), 3, (), 3) for at in range(10_000)]
        assert write(model, Ledger(entries))["bytes_written"] < 20_000
        assert "19.h5:X 3 3 … 9,960 more … 29,880 29,880 9980.h5:X" in page_text()

    def test_secrets_in_urls_are_left_out(self):
        url = "https://user:hunter2@127.0.0.1/a.h5?token=hunter2"
        ledger = Ledger([Entry(url, "", True, "", (), 8, (), 8)])
        write(StreamingPCA(1).fit(B)._model, ledger, name=url)
        assert "127.0.0.1/a.h5" in page_text()
        assert "hunter2" not in page_text()


@pytest.mark.usefixtures("without_figures")
class TestScores:
    @pytest.mark.parametrize("suffix", [".h5", ".zarr", ".nc", ".npy", ".parquet", ".h5ad"])
    def test_every_format_with_a_label_from_the_training_file(self, cli, suffix):
        fit(cli, "-k", "3", scores=f"z{suffix}")
        found = cli.json(*REPORT, "--scores", f"z{suffix}", "--color", "side")
        assert (found["rows_drawn"], found["passes"]) == (200, 1)
        assert sum(cloud_data()["codes"]) == (make_data()[:, 0] > 3).sum()

    def test_the_labels_of_the_fitted_rows_serve_whitened_float16_scores(self, cli):
        fit(cli, "-k", "3", "--rows", "50:150", "--whiten")
        options = "--rows", "50:150", "--dtype", "float16"
        cli.json("transform", "model.h5", "data.h5", "-o", "z.h5", *options)
        cli.json(*REPORT, "--scores", "z.h5", "--color", "side")
        assert sum(cloud_data()["codes"]) == (make_data()[50:150, 0] > 3).sum()

    def test_a_test_set_of_the_same_length_does_not_get_the_training_labels(self, cli):
        fit(cli)
        write_data("test.h5", make_data(seed=1))
        cli.json("transform", "model.h5", "test.h5", "-o", "z.h5")
        assert "hold other rows" in cli.error(*REPORT, "--scores", "z.h5", "--color", "side")

    def test_a_training_file_that_is_gone(self, cli):
        fit(cli)
        Path("data.h5").unlink()
        assert "not here" in cli.error(*REPORT, "--scores", "scores.h5", "--color", "side")

    def test_an_unknown_label_gets_a_list_of_the_known(self, cli):
        fit(cli)
        message = cli.error(*REPORT, "--scores", "scores.h5", "--color", "sid")
        assert re.search(r"no label 'sid'.*data\.h5:X are: side\.", message)
        assert not Path("page.html").exists()

    def test_another_models_scores_are_refused(self, cli):
        fit(cli)
        StreamingPCA(2).fit(make_data(seed=1)).transform_to("data.h5", "z.parquet")
        assert "another model's" in cli.error(*REPORT, "--scores", "z.parquet")

    @pytest.mark.parametrize("path", ["data.h5", "outliers.h5", "outliers.parquet"])
    def test_what_is_not_scores_is_refused(self, cli, path):
        fit(cli, "-k", "3")
        if path != "data.h5":
            cli.json("outliers", "model.h5", "data.h5", "-o", path)
        assert "not scores" in cli.error(*REPORT, "--scores", path)

    @pytest.mark.parametrize(
        ("rows", "words"), [(0, "It has no rows."), (4, "which are not drawn: 4 of 4.")]
    )
    def test_nothing_to_draw(self, cli, rows, words):
        fit(cli, "-k", "3")
        np.save("z.npy", np.full((rows, 3), np.nan))
        assert cli.json(*REPORT, "--scores", "z.npy")["rows_drawn"] == 0
        assert words in page_text()

    def test_the_page_replaces_nothing_unasked(self, cli):
        fit(cli)
        Path("page.html").write_text("old")
        assert "--overwrite" in cli.error(*REPORT)
        onto_scores = "report", "model.h5", "--scores", "scores.h5", "-o", "scores.h5"
        assert "this job reads" in cli.error(*onto_scores, "--overwrite")
        assert Path("page.html").read_text() == "old"

    def test_memory_does_not_grow_with_the_rows(self):
        X = make_data(400_000, 3, dtype=np.float32)
        pca = StreamingPCA(3).fit(X)
        pca.transform_to(X, "z.h5")
        peaks = []
        for copies in (4, 24):
            source = open_source(["z.h5"] * copies)
            tracemalloc.start()
            cloud = cloud_of(Run(Resources(workers=1)), pca._model, Ledger(), source, None)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        assert cloud.survey.density.image().sum() == 24 * len(X)
        assert peaks[1] < min(1.5 * peaks[0], 100e6)


@pytest.mark.parametrize("package", ["jinja2", "matplotlib"])
def test_a_missing_package_is_named(cli, monkeypatch, package):
    fit(cli)
    monkeypatch.setitem(sys.modules, package, None)
    assert f"pip install {package}" in cli(*REPORT).err


def test_a_map_with_two_components_and_times(cli):
    coords = {"time": pd.date_range("2001", periods=200), "lat": [0, 10], "lon": [0, 10, 20]}
    xr.DataArray(make_data().reshape(-1, 2, 3), coords, name="sst").to_netcdf("sst.nc")
    fit(cli, "-k", "2", data="sst.nc", scores="z.nc")
    cli.json(*REPORT, "--scores", "z.nc", "--color", "time")
    assert "A 3-D view needs three components." in page_text()
    assert "All 200 rows, coloured by time." in page_text()
    assert Path("page.html").read_text("utf-8").count("data:image/png") == 4 + 2 + 2


def test_one_component_gives_the_same_bytes_whatever_matplotlibs_settings(cli):
    fit(cli, "-k", "1")
    cli.json(*REPORT, "--scores", "scores.h5")
    first = Path("page.html").read_bytes()
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        cli.json(*REPORT, "--scores", "scores.h5", "--overwrite")
        assert matplotlib.rcParams["axes.facecolor"] == "black"
    assert Path("page.html").read_bytes() == first


def test_noisy_pictures_stay_small():
    X = np.random.default_rng(0).standard_normal((3, 400, 400, 3))
    (picture,) = pictures.loadings(StreamingPCA(1).fit(X)._model)["pictures"]
    assert len(picture.address) < 300_000


def test_genes_and_cell_types_of_a_real_file(sample_files):
    path = str(sample_files / "pbmc68k_anndata05.h5ad")
    pca = StreamingPCA(3).fit(path)
    pca.transform_to(path, "z.h5ad")
    cloud = cloud_of(Run(Resources()), pca._model, Ledger(), open_source("z.h5ad"), "bulk_labels")
    assert "CD14+ Monocyte" in cloud.colouring.names
    assert facts.component_rows(pca._model)[0]["loadings"][0][0] == "LST1"


@pytest.fixture(scope="module")
def browser():
    executable = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if executable is None:
        pytest.skip("Chromium is not on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture(scope="module")
def awkward_page(tmp_path_factory):
    """Everything that can have a name has one that looks like markup."""
    folder = tmp_path_factory.mktemp("report")
    frame = pd.DataFrame(make_data(300), columns=NAMES).assign(**{"<b>kind": NAMES * 50})
    pca = StreamingPCA(None).fit(frame)
    pca.transform_to(frame, folder / "z.parquet")
    ledger = Ledger([Entry(name, "X", True, "", (), 50, (), 50) for name in NAMES])
    write(pca._model, ledger, open_source(folder / "z.parquet"), "<b>kind", folder, NAMES[1])
    return folder / "page.html"


@contextmanager
def opened(browser, path, **options):
    """A page that must ask for nothing and complain of nothing."""
    requests, complaints = [], []
    with browser.new_context(offline=True, **options) as context:
        context.on("request", lambda request: requests.append(request.url))
        page = context.new_page()
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error.message))
        page.goto(path.as_uri())
        page.locator("canvas").scroll_into_view_if_needed()
        yield page
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    assert complaints == []


def canvas_of(page):
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return page.evaluate("document.querySelector('canvas').toDataURL()")


def centre_of(page):
    box = page.locator("canvas").bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


class TestInChromium:
    def test_pictures_load_and_names_stay_text(self, browser, awkward_page):
        with opened(browser, awkward_page) as page:
            widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
            assert len(widths) == 4 + 2 + 6
            assert min(widths) > 500
            assert page.evaluate("[window.ran, document.scripts.length]") == [None, 2]
            assert page.inner_text("h1") == NAMES[1]
            assert page.inner_text("#key h3") == "<b>kind"
            assert set(page.locator("#key button").all_inner_texts()) == set(SHOWN)
            assert set(page.locator("#largest bdi").all_inner_texts()) == set(SHOWN)
            assert page.locator("#inputs code").all_inner_texts() == [f"{n}:X" for n in SHOWN]

    def test_the_mouse_the_keys_and_the_legend_change_the_view(self, browser, awkward_page):
        with opened(browser, awkward_page) as page:
            views, (x, y) = [canvas_of(page)], centre_of(page)
            page.mouse.move(x, y)
            assert canvas_of(page) == views[0]
            page.mouse.down()
            page.mouse.move(x + 80, y + 20)
            page.mouse.up()
            views.append(canvas_of(page))
            for key in ("ArrowLeft", "ArrowUp", "+", "0"):
                page.locator("canvas").press(key)
                views.append(canvas_of(page))
            assert views.pop() == views[0]
            page.locator("#key button").first.click()
            assert len({*views, canvas_of(page)}) == 6

    def test_on_a_phone_a_finger_turns_it_and_two_zoom(self, browser, awkward_page):
        phone = {"has_touch": True, "viewport": {"width": 390, "height": 800}}
        with opened(browser, awkward_page, **phone) as page:
            assert page.evaluate("document.documentElement.scrollWidth") <= 390
            views, (x, y) = [canvas_of(page)], centre_of(page)
            devtools = page.context.new_cdp_session(page)
            for start, end in [([0], [60]), ([-20, 20], [-70, 70])]:
                for kind, fingers in {
                    "touchStart": start,
                    "touchMove": end,
                    "touchEnd": [],
                }.items():
                    touches = [{"x": x + at, "y": y, "id": n} for n, at in enumerate(fingers)]
                    devtools.send(
                        "Input.dispatchTouchEvent", {"type": kind, "touchPoints": touches}
                    )
                views.append(canvas_of(page))
            assert len(set(views)) == 3
