import subprocess
import sys
from dataclasses import replace
from io import BytesIO

import matplotlib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from sklearn.exceptions import NotFittedError
from support import B, make_data

from streampca import InputError, ModelError, SettingsError, StreamingPCA, open_source, plot
from streampca.engine.execute.run import Run
from streampca.plot import origins, survey
from streampca.plot.colouring import colouring_of
from streampca.plot.density import Density
from streampca.plot.text import shortened
from streampca.settings import Resources

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
MANY = 3 * survey.SAMPLE_ROWS
NAMES = [r"$\frac{$", r"a\$b", "_hidden", "bell\a\n", "基因", "W" * 5000]
SHOWN = [r"$\frac{$", r"a\$b", "_hidden", r"bell\x07\n"]


@pytest.fixture
def ax():
    """Axes that must still render when the test is over."""
    figure = Figure(dpi=40, layout="constrained")
    yield figure.add_subplot()
    figure.savefig(BytesIO(), format="raw")


@pytest.fixture(scope="module")
def pca():
    return StreamingPCA(3).fit(make_data())


def texts(items):
    return [item.get_text() for item in items]


def offsets(ax):
    """The scatter's points, which are drawn in a shuffled order."""
    points = np.asarray(ax.collections[0].get_offsets())
    return points[points[:, 0].argsort()]


def in_order(points):
    return points[points[:, 0].argsort()]


def fitted_on(shape, dims=None, **coords):
    values = np.random.default_rng(0).standard_normal((12, *shape))
    data = xr.DataArray(values, coords, ("time", *dims)) if dims else values
    return StreamingPCA(2).fit(data)


def surveyed(scores, deviations, **means):
    run = Run(Resources(**means))
    projection = origins.stored(open_source(scores), [1, 2][: scores.shape[1]])
    return survey.survey(run, projection, deviations), run


def test_scree_shows_the_shares_and_the_chosen_k(ax):
    assert plot.scree(StreamingPCA(0.9).fit(B), ax) is ax
    kept, rest, chosen = ax.lines
    np.testing.assert_allclose(kept.get_ydata(), [9 / 14, 4 / 14])
    np.testing.assert_allclose(rest.get_ydata(), [4 / 14, 1 / 14])
    assert chosen.get_xdata() == [2, 2]


def test_cumulative_names_the_k_that_a_fit_would_choose(ax):
    X = make_data(columns=30, decay=0.85)
    plot.cumulative(StreamingPCA(None).fit(X)._model, ax=ax)
    wanted = [f"{s:.0%}: k = {StreamingPCA(s).fit(X).n_components_}" for s in (0.9, 0.95, 0.99)]
    assert texts(ax.get_legend().get_texts())[1:] == wanted


def test_cumulative_finds_the_variances_that_a_small_k_left_unsolved(ax):
    X = make_data(1500, 600, decay=0.97)
    plot.cumulative(StreamingPCA(2, solver="covariance").fit(X), ax=ax)
    wanted = [f"{s:.0%}: k = {StreamingPCA(s).fit(X).n_components_}" for s in (0.9, 0.95, 0.99)]
    assert texts(ax.get_legend().get_texts())[1:] == wanted


def test_cumulative_does_not_guess_past_the_known_variances(ax):
    model = StreamingPCA(2).fit(B)._model
    plot.cumulative(replace(model, spectrum=model.variances), ax)
    assert texts(ax.get_legend().get_texts())[1:] == ["90%: k = 2", "95%: k > 2", "99%: k > 2"]


def test_the_error_curve_is_the_error_of_a_reconstruction(ax, pca):
    X = make_data()
    error = np.linalg.norm(X - pca.inverse_transform(pca.transform(X)))
    drawn = plot.reconstruction_error(pca, ax).lines[0].get_ydata()[-1]
    assert drawn == pytest.approx(error / np.linalg.norm(X - X.mean(0)))


def test_the_compression_ratio_counts_the_model(ax, pca):
    drawn = plot.compression(pca, ax).lines[0].get_ydata()[-1]
    assert drawn == pytest.approx(200 * 6 / (200 * 3 + 3 * 6 + 6))


@pytest.mark.parametrize(
    "draw", [plot.scree, plot.cumulative, plot.reconstruction_error, plot.compression]
)
@pytest.mark.parametrize("X", [B[:, :1], np.outer(B[:, 0], [1, 2, 3])], ids=["column", "rank 1"])
def test_curves_of_degenerate_data(ax, draw, X):
    assert np.isfinite(draw(StreamingPCA(None).fit(X), ax).lines[0].get_ydata()[0])


def test_without_axes_a_figure_is_made_and_no_setting_changes(pca):
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    before = dict(matplotlib.rcParams)
    try:
        assert plot.scree(pca).figure is not plot.scores(pca, make_data()).figure
        panels = plot.components(pca, [1, 3])
        assert [one.get_title()[:3] for one in panels] == ["PC1", "PC3"]
    finally:
        pyplot.close("all")
    assert dict(matplotlib.rcParams) == before


def test_importing_loads_neither_matplotlib_nor_scikit_learn():
    code = "import sys, streampca.report; print({'matplotlib', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_missing_matplotlib_is_named(pca, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        plot.scree(pca)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda pca, ax: plot.scree(StreamingPCA(), ax), NotFittedError, "not fitted"),
        (lambda pca, ax: plot.scree("model.h5", ax), SettingsError, "streampca.load"),
        (lambda pca, ax: plot.components(pca, 0, ax), SettingsError, "count from 1"),
        (lambda pca, ax: plot.components(pca, [1, 2], ax), SettingsError, "one for each"),
        (lambda pca, ax: plot.components(pca, ax=ax, shape=(4, 4)), SettingsError, "6 columns"),
        (lambda pca, ax: plot.scores(pca, ax=ax), SettingsError, r"scores\(pca, X\)"),
        (lambda pca, ax: plot.scores(pca, iter([B]), ax), InputError, "batches"),
        (lambda pca, ax: plot.scores(B, ax, components=(1, 4)), SettingsError, "no component 4"),
        (lambda pca, ax: plot.scores(B, ax, color=[1, 2]), SettingsError, "8 rows"),
        (lambda pca, ax: plot.scores(B, ax, color="class"), InputError, "no label 'class'"),
        (lambda pca, ax: plot.scores(B, ax, kind="hexbin"), SettingsError, "density"),
    ],
)
def test_mistakes_are_explained(pca, call, error, words):
    with pytest.raises(error, match=words):
        call(pca, Figure().add_subplot())


class TestComponents:
    def test_named_columns_give_bars_with_the_largest_first(self, ax):
        pca = StreamingPCA(2).fit(pd.DataFrame(make_data(), columns=list("abcdef")))
        assert plot.components(pca, 2, ax, top=3) is ax
        order = np.argsort(-np.abs(pca.components_[1]))[:3]
        assert texts(ax.get_yticklabels()) == ["abcdef"[at] for at in order]
        assert [bar.get_width() for bar in ax.patches] == pca.components_[1, order].tolist()

    def test_names_stay_text(self, ax):
        plot.components(StreamingPCA(1).fit(pd.DataFrame(make_data(), columns=NAMES)), ax=ax)
        shown = texts(ax.get_yticklabels())
        assert {*SHOWN, r"\u57fa\u56e0"} < set(shown)
        assert max(map(len, shown)) <= 28

    def test_a_map_has_north_up_and_its_gaps(self, ax):
        values = np.random.default_rng(0).standard_normal((12, 4, 3))
        values[:, 1, 0] = np.nan
        coords = {"lon": [340.0, 350, 0, 10], "lat": [20.0, 10, 0]}
        pca = StreamingPCA(2).fit(xr.DataArray(values, coords, ("time", "lon", "lat")))
        (image,) = plot.components(pca, ax=ax).images
        np.testing.assert_array_equal(
            image.get_array().filled(np.nan), pca.components_on_grid()[0].T
        )
        assert (image.origin, list(image.get_extent())) == ("lower", [335, 375, 25, -5])
        assert ax.get_ylim() == (-5, 25)

    def test_an_uneven_grid_keeps_its_spacing(self, ax):
        plot.components(fitted_on((3, 2), ("lat", "lon"), lat=[0, 10, 40], lon=[0, 30]), ax=ax)
        assert ax.collections[0].get_coordinates()[:, 0, 1].tolist() == [-5, 5, 25, 55]

    @pytest.mark.parametrize("hole", [False, True])
    def test_a_curvilinear_grid_is_a_mesh_unless_it_has_holes(self, ax, hole):
        y, x = np.mgrid[:4, :5] * 1.0
        y[0, 0] = np.nan if hole else 0
        place = {"lat": (("y", "x"), y + x / 5), "lon": (("y", "x"), x - y / 5)}
        plot.components(fitted_on((4, 5), ("y", "x"), **place), ax=ax)
        assert (len(ax.images), len(ax.collections)) == (hole, not hole)

    def test_stations_are_points_on_a_map(self, ax):
        place = {"lat": ("site", [5.0, -3, 9]), "lon": ("site", [1.0, 2, 7])}
        plot.components(fitted_on((3,), ("site",), **place), ax=ax)
        assert offsets(ax).tolist() == [[1, 5], [2, -3], [7, 9]]

    def test_a_volume_shows_its_strongest_level(self, ax):
        values = np.random.default_rng(0).standard_normal((12, 3, 2, 2))
        values[:, 1] *= 100
        coords = {"depth": [5, 50, 500], "lat": [0, 1], "lon": [0, 1]}
        plot.components(StreamingPCA(1).fit(xr.DataArray(values, coords, ("time", *coords))), ax=ax)
        assert ax.get_title().endswith("strongest at depth 50")

    @pytest.mark.parametrize(
        ("shape", "drawn"),
        [
            ((5, 6), (5, 6)),
            ((5, 6, 1), (5, 6)),
            ((5, 6, 3), (5, 6, 3)),
            ((3, 5, 6), (5, 6, 3)),
            ((2, 5, 2, 6), (5, 6)),
        ],
    )
    def test_images(self, ax, shape, drawn):
        assert plot.components(fitted_on(shape), ax=ax).images[0].get_array().shape == drawn

    def test_flat_rows_can_be_given_a_shape(self, ax, pca):
        image = plot.components(pca, ax=ax, shape=(2, 3)).images[0].get_array()
        np.testing.assert_array_equal(image, pca.components_[0].reshape(2, 3))

    @pytest.mark.parametrize("as_table", [False, True])
    def test_a_spectrum_lies_along_its_wavelengths(self, ax, as_table):
        nm = [400, 410, 450, 500, 520, 700]
        table = pd.DataFrame(make_data(), columns=list(map(str, nm)))
        pca = StreamingPCA(1).fit(table) if as_table else fitted_on((6,), ("nm",), nm=nm)
        line = plot.components(pca, ax=ax).lines[0]
        np.testing.assert_array_equal(line.get_xydata().T, [nm, pca.components_[0]])


class TestScores:
    @pytest.mark.parametrize(
        "arguments",
        [
            lambda pca, X: [pca.transform(X)],
            lambda pca, X: [pca, X],
            lambda pca, X: [pca, pca.transform(X)],
            lambda pca, X: [pca.transform_to(X, "z.parquet")["output"]],
            lambda pca, X: [pca, pca.transform_to(X, "z.h5")["output"]],
            lambda pca, X: [open_source(pca.transform_to(X, "z.zarr")["output"])],
        ],
    )
    def test_every_way_in_gives_the_same_points(self, ax, pca, arguments):
        X = make_data()
        assert plot.scores(*arguments(pca, X), ax=ax, components=(3, 1)) is ax
        np.testing.assert_allclose(offsets(ax), in_order(pca.transform(X)[:, [2, 0]]), atol=1e-9)

    def test_whitened_scores_below_the_rank_are_zero_here_too(self, ax):
        X = np.outer(B[:, 0], [1, 0.3, 0.7])
        plot.scores(StreamingPCA(3, whiten=True).fit(X), X, ax, components=(2, 3))
        assert not offsets(ax).any()

    def test_one_component_is_drawn_against_the_row(self, ax):
        plot.scores(B[:, :1], ax)
        assert offsets(ax).T.tolist() == [list(range(8)), B[:, 0].tolist()]
        assert (ax.get_xlabel(), ax.get_ylabel()) == ("Row", "PC1")

    def test_another_models_scores_are_refused(self, ax, pca):
        StreamingPCA(3).fit(make_data(seed=1)).transform_to(make_data(), "z.h5")
        with pytest.raises(ModelError, match="another model's"):
            plot.scores(pca, "z.h5", ax)

    def test_many_rows_give_an_image_that_counts_them_all(self, ax, pca):
        plot.scores(pca, make_data(MANY), ax)
        assert (ax.images[0].get_array().sum(), len(ax.collections)) == (MANY, 0)

    def test_each_point_has_its_own_rows_colour(self, ax):
        Z = make_data(3 * 2**17, 2)
        Z[::3] = np.nan
        plot.scores(Z, ax, color=Z[:, 0] > 3)
        points, colours = ax.collections[0].get_offsets(), ax.collections[0].get_facecolors()
        is_orange = colours[:, 0] > 0.5
        np.testing.assert_array_equal(is_orange, points[:, 0] > 3)
        assert ax.images[0].get_array().sum() == 2 * 2**17

    def test_categories_stay_text(self, ax):
        frame = pd.DataFrame(B[:6]).assign(**{"$_$": NAMES})
        legend = plot.scores(frame, ax, color="$_$").get_legend()
        assert set(SHOWN) < set(texts(legend.get_texts()))
        assert legend.get_title().get_text() == "$_$"

    def test_one_colour_for_all(self, ax):
        colours = plot.scores(B, ax, color="red").collections[0].get_facecolors()
        assert colours[:, :3].tolist() == [[1, 0, 0]]

    def test_an_outlier_goes_to_the_edge_and_is_counted(self, ax):
        Z = make_data(columns=2)
        Z[7] = 1e30
        plot.scores(Z, ax)
        assert (len(offsets(ax)), ax.get_xlim()[1] < 100) == (200, True)
        assert ax.get_title("right").startswith("1 row beyond")

    @pytest.mark.parametrize("kind", ["scatter", "density"])
    @pytest.mark.parametrize(
        "Z", [np.empty((0, 2)), np.full((5, 2), np.nan), np.ones((1, 2)), np.zeros((30, 2))]
    )
    def test_no_rows_and_equal_rows(self, ax, Z, kind):
        plot.scores(Z, ax, kind=kind, color=np.arange(len(Z)))
        drawn = len(offsets(ax)) if kind == "scatter" else ax.images[0].get_array().filled(0).sum()
        assert drawn == np.isfinite(Z[:, 0]).sum()


class TestSurvey:
    @pytest.mark.parametrize(
        ("change", "passes"),
        [
            (lambda Z: Z, 1),
            (lambda Z: Z + 1e6, 2),
            (lambda Z: Z * 1e-3, 2),
            (lambda Z: np.vstack([Z, [[1e200, 0], [np.inf, 0], [np.nan, np.nan]]]), 1),
        ],
        ids=["as trained", "far away", "narrow", "outliers"],
    )
    def test_the_counts_are_a_histogram_of_all_the_rows(self, change, passes):
        Z = change(np.random.default_rng(0).standard_normal((MANY, 2)))
        found, run = surveyed(Z, np.ones(2))
        Z, density = Z[np.isfinite(Z).all(1)], found.density
        inner = density.counts[1:-1, 1:-1]
        np.testing.assert_array_equal(inner, np.histogram2d(*Z.T, inner.shape, density.frame)[0])
        assert (density.image().sum(), found.scored, run.passes) == (len(Z), len(Z), passes)
        assert density.beyond == len(Z) - MANY
        assert (inner > 0).sum() > 5000

    def test_the_result_does_not_depend_on_the_workers(self):
        Z = make_data(600_000, 2)
        (one, _), (other, _) = (surveyed(Z, None, workers=count) for count in (1, 3))
        np.testing.assert_array_equal(one.density.counts, other.density.counts)
        np.testing.assert_array_equal(one.points, Z[other.point_rows])
        assert one.point_rows[0] < 1000 < 599_000 < one.point_rows[-1]

    def test_on_a_cluster(self):
        from distributed import Client, LocalCluster

        Z = make_data(MANY, 1)
        local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
        with (
            LocalCluster(n_workers=1, processes=False, **local) as cluster,
            Client(cluster) as client,
        ):
            found, run = surveyed(Z, np.array([10.0]), scheduler=client)
        alone, _ = surveyed(Z, np.array([10.0]))
        np.testing.assert_array_equal(found.density.counts, alone.density.counts)
        assert run.passes == 1

    @given(st.floats(-12, 12), st.floats(0.01, 25), st.integers(24, 240))
    def test_a_crop_loses_no_row_and_covers_its_frame(self, low, size, bins):
        fine = Density.of(make_data(columns=2), np.array([[-10.0, 10], [-10, 10]]), 256)
        if crop := fine.cropped(np.array([[low, low + size], [-9, 9]]), bins):
            assert crop.image().sum() == 200
            assert crop.frame[0, 0] - 1e-9 <= low < low + size <= crop.frame[0, 1] + 1e-9
        else:
            assert low < -10 or low + size > 8 or size < bins * 10 / 256


class TestColouring:
    def test_categories_are_in_natural_order_with_the_missing_last(self):
        found = colouring_of("", np.array(["c10", "", "c2", "c10"], object), {})
        assert (found.names, found.codes.tolist()) == (["c2", "c10", "(missing)"], [1, 2, 0, 1])

    def test_rare_categories_share_a_colour(self):
        found = colouring_of("", np.array([f"id{at}" for at in [*range(500), 499]], object), {})
        assert found.names[-2:] == ["id499", "(480 more)"]
        assert len(set(found.palette)) == 21

    def test_a_few_whole_numbers_are_categories(self):
        found = colouring_of("", np.array([3, -1, np.nan, 10, -2]), {})
        assert found.names == ["-2", "-1", "3", "10", "(missing)"]

    def test_numbers_are_graded_and_an_outlier_does_not_flatten_them(self):
        found = colouring_of(
            "depth", np.array([*np.linspace(0, 1, 99), 1e9, np.nan]), {"units": "m"}
        )
        assert (np.diff(found.codes) >= 0).all()
        assert len(set(found.codes)) > 30
        assert (found.title, found.ticks[0]) == ("depth (m)", (0, "0"))

    @pytest.mark.parametrize(
        ("values", "attrs", "last"),
        [
            (np.arange(60.0), {"units": "days since 2001-01-01"}, "2001-03-01"),
            (
                np.arange(60),
                {"units": "days since 2001-01-01", "calendar": "360_day"},
                "2001-02-30",
            ),
            (np.array(["2001-01-01", "NaT", "2001-03-01"], "M8[ns]"), {}, "2001-03-01"),
            (
                np.arange("2001-01", "2001-03", dtype="M8[D]").astype(str).astype("O"),
                {},
                "2001-02-28",
            ),
        ],
    )
    def test_times_are_shown_as_dates(self, values, attrs, last):
        ticks = colouring_of("time", values, attrs).ticks
        assert (ticks[0], ticks[-1]) == ((0, "2001-01-01"), (1, last))

    def test_durations_are_numbers_with_a_unit(self):
        assert colouring_of("wait", np.arange(50).astype("m8[h]"), {}).title == "wait (hours)"


@given(st.text(), st.integers(4, 30))
def test_a_shortened_name_keeps_its_ends(name, most):
    short = shortened(name, most)
    assert (len(short), short[:1], short[-1:]) == (min(len(name), most), name[:1], name[-1:])
