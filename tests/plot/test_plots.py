"""What the plots draw, read back from their artists and their pixels."""

import subprocess
import sys
from dataclasses import replace

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.path import Path
from scipy import linalg, special, stats

import gdajax as gda
from gdajax import plot
from gdajax.plot import _plane
from gdajax.select import CentroidTuning, FriedmanTuning
from gdajax.simulate import ErrorRate, Study
from tests.support import close, gaussian_log_joint, gaussian_posterior, random_data, textbook

X, Y = random_data()
PRIOR, MEANS, COVARIANCES = textbook(X, Y)
PAIR = [3, 1]
MARGINAL = PRIOR, MEANS[:, PAIR], COVARIANCES[:, PAIR][:, :, PAIR]
CENTRES = np.array([[0.0, 0.0], [3.0, 1.0]])
MATRICES = np.array([[[1.0, 0.8], [0.8, 1.0]], [[2.0, -0.5], [-0.5, 0.5]]])


@pytest.fixture
def ax():
    return Figure(figsize=(4, 4)).add_subplot()


@pytest.fixture(scope="module")
def qda():
    return gda.fit(X, Y)


@pytest.fixture(scope="module")
def lda():
    return gda.fit(X, Y, shared=True)


@pytest.fixture(scope="module")
def pair():
    return gda.from_moments(CENTRES, MATRICES)


def tagged(ax, gid):
    return [artist for artist in ax.get_children() if artist.get_gid() == gid]


def vertices(lines):
    return np.concatenate(lines.get_segments())


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def distances(points, centre, matrix):
    return ((points - centre) @ np.linalg.inv(matrix) * (points - centre)).sum(-1)


def shaded_classes(ax, count):
    """Random points of the picture, and the class whose tint is painted there; -1 for grey."""
    for artist in [*ax.collections, *ax.patches, *filter(None, [ax.get_legend()])]:
        artist.set_visible((artist.get_gid() or "").startswith("region"))
    canvas = FigureCanvasAgg(ax.figure)
    canvas.draw()
    spots = ax.transAxes.transform(np.random.default_rng(0).uniform(0.03, 0.97, (600, 2)))
    column, row = spots.astype(int).T
    ink = 1 - np.asarray(canvas.buffer_rgba())[::-1][row, column, :3] / 255
    inks = 1 - np.array([*(to_rgb(plot.colour(k)) for k in range(count)), (0, 0, 0)])
    nearest = (ink @ inks.T / np.linalg.norm(inks, axis=1)).argmax(1)
    return ax.transData.inverted().transform(spots), np.where(nearest == count, -1, nearest)


def agree(painted, expected):
    """All but the few pixels that lie on a border, and every region is among them."""
    assert (painted == expected).mean() > 0.98
    assert set(painted) >= set(expected)


def test_regions_are_those_of_the_marginal_rule(qda, ax):
    assert plot.decision_regions(qda, X, Y, ax=ax, features=PAIR, legend=False) is ax
    top = np.sort(gaussian_log_joint(*MARGINAL, vertices(*tagged(ax, "borders"))))
    assert np.median(top[:, -1] - top[:, -2]) < 1e-3
    points, painted = shaded_classes(ax, 3)
    agree(painted, gaussian_posterior(*MARGINAL, points).argmax(1))


@pytest.mark.parametrize("gain", [0, 5], ids=["costs", "gains"])
def test_a_loss_and_a_prior_move_the_regions(qda, ax, gain):
    loss, prior = np.array([[0, 1, 1], [3, 0, 1], [1, 1, 0], [0.3, 0.3, 0.3]]), [0.2, 0.5, 0.3]
    plot.decision_regions(qda, ax=ax, features=PAIR, loss=loss - gain, class_prior=prior)
    assert legend(ax) == ["class 0", "class 1", "class 2", "action 3"]
    assert [bool(tagged(ax, f"region-{a}")[0].get_hatch()) for a in range(4)] == [0, 0, 0, 1]
    points, painted = shaded_classes(ax, 3)
    actions = (gaussian_posterior(prior, *MARGINAL[1:], points) @ loss.T).argmin(1)
    agree(painted, np.where(actions == 3, -1, actions))


def test_a_region_can_surround_another(ax):
    rings = gda.from_moments(0 * CENTRES, [np.eye(2), 9 * np.eye(2)])
    plot.decision_regions(rings, ax=ax, legend=False)
    radius = (4 * np.log(3) / (1 - 1 / 9)) ** 0.5
    close(np.linalg.norm(vertices(*tagged(ax, "borders")), axis=1), radius, 1e-3)
    points, painted = shaded_classes(ax, 2)
    agree(painted, np.linalg.norm(points, axis=1) > radius)


def test_a_tie_goes_to_the_first_class_as_in_predict(ax):
    plot.decision_regions(gda.from_moments(0 * CENTRES, [np.eye(2)] * 2), ax=ax, legend=False)
    assert not tagged(ax, "borders")[0].get_segments()
    assert not shaded_classes(ax, 2)[1].any()


def test_rows_are_drawn_by_class_within_the_frame(qda, ax):
    rows = X.copy()
    rows[0, 3] = np.nan
    names = {"class_names": list("abc"), "feature_names": list("pqrs")}
    plot.decision_regions(qda, rows, Y, ax=ax, features=PAIR, **names)
    assert (legend(ax), ax.get_xlabel(), ax.get_ylabel()) == (["a", "b", "c"], "s", "q")
    for k, points in enumerate(ax.get_legend_handles_labels()[0]):
        close(np.ma.compress_rows(points.get_offsets()), X[1:][Y[1:] == k][:, PAIR], 0)
        assert to_hex(points.get_facecolor()[0]) == plot.colour(k).lower()
    assert all(ax.viewLim.contains(*point) for point in X[1:, PAIR])


def test_a_class_without_rows_is_not_drawn(ax):
    labels = np.where(Y == 1, 2, Y)
    plot.decision_regions(gda.fit(X, labels), X, labels, ax=ax)
    assert legend(ax) == ["class 0", "class 2"]
    assert not tagged(ax, "region-1") + tagged(ax, "ellipse-1")


def test_units_and_offsets_change_nothing(qda, ax):
    scales, shifts = np.array([1, 1e-6, 1, 1.0]), np.array([0, 0, 0, 1.7e9])
    other = plot.decision_regions(qda, X, Y, ax=Figure().add_subplot(), features=PAIR)
    moved = X * scales + shifts
    plot.decision_regions(gda.fit(moved, Y), moved, Y, ax=ax, features=PAIR)
    for gid, read in [("borders", vertices), ("ellipse-2", lambda patch: patch.get_xy())]:
        restored = (read(*tagged(ax, gid)) - shifts[PAIR]) / scales[PAIR]
        close(restored, read(*tagged(other, gid)), 1e-3)


def test_dataframe_columns_are_found_by_name_in_any_order(ax):
    frame = pd.DataFrame(X, columns=list("pqrs"))
    plot.decision_regions(gda.fit(frame, Y), frame[list("srqp")], Y, ax=ax, features=("s", "q"))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("s", "q")
    close(ax.collections[0].get_offsets(), X[Y == 0][:, PAIR], 0)
    points, painted = shaded_classes(ax, 3)
    agree(painted, gaussian_posterior(*MARGINAL, points).argmax(1))


def test_the_grid_of_a_wide_model_is_built_in_parts(qda, ax, monkeypatch):
    whole = plot.decision_regions(qda, ax=Figure().add_subplot())
    monkeypatch.setattr(_plane, "CHUNK", 4 * 10_000)
    plot.decision_regions(qda, ax=ax)
    close(vertices(*tagged(ax, "borders")), vertices(*tagged(whole, "borders")), 1e-3)


def test_gaussian_ellipses_are_level_sets_of_the_given_mass(qda, ax):
    assert plot.ellipses(qda, ax=ax, features=PAIR, mass=[0.5, 0.9], ls="--", color="red") is ax
    for k in range(3):
        for patch, mass in zip(tagged(ax, f"ellipse-{k}"), [0.5, 0.9], strict=True):
            radii = distances(patch.get_xy(), MARGINAL[1][k], MARGINAL[2][k])
            close(radii, stats.chi2(2).ppf(mass), 1e-4)
            assert (patch.get_linestyle(), to_hex(patch.get_edgecolor())) == ("--", "#ff0000")
            assert all(ax.viewLim.contains(*point) for point in patch.get_xy())


def test_student_ellipses_hold_their_mass(pair, ax):
    plot.ellipses(gda.Student(pair, np.array([2.5, np.inf], np.float32)), ax=ax, mass=0.8)
    laws = (
        stats.multivariate_t(CENTRES[0], MATRICES[0], df=2.5),
        stats.multivariate_normal(CENTRES[1], MATRICES[1]),
    )
    for patch, law in zip(ax.patches, laws, strict=True):
        close(Path(patch.get_xy()).contains_points(law.rvs(20_000, 0)).mean(), 0.8, 0.01)


def test_a_posterior_gets_the_ellipses_of_its_predictive(ax):
    plot.ellipses(gda.bayes.fit(X, Y, prior=gda.bayes.Jeffreys()), ax=ax, features=PAIR)
    for k, n in enumerate(np.bincount(Y)):  # Geisser's predictive, in 4 dimensions.
        scale = MARGINAL[2][k] * (n - 1) * (n + 1) / (n * (n - 4))
        radii = distances(ax.patches[k].get_xy(), MARGINAL[1][k], scale)
        close(radii, 2 * stats.f(2, n - 4).ppf(0.95), 1e-3)


def test_a_mixture_gets_an_ellipse_for_each_used_component(pair, ax):
    for mixing, widths in [([[0.9, 0.1]], 2), ([[0.0, 1.0]], 1)]:
        ax.clear()
        model = gda.Mixture(pair, np.array(mixing, np.float32), np.ones(1, np.float32))
        patches = tagged(plot.ellipses(model, ax=ax), "ellipse-0")
        assert len({patch.get_linewidth() for patch in patches}) == len(ax.patches) == widths
        close(distances(patches[-1].get_xy(), CENTRES[1], MATRICES[1]), 5.9915, 1e-3)


def test_a_constant_column_gives_flat_ellipses_in_a_frame_with_room(ax):
    rows = X * [1, 0, 1, 1] + [0, 0.1, 0, 0]
    plot.decision_regions(gda.fit(rows, Y), rows, Y, ax=ax)
    close(tagged(ax, "ellipse-0")[0].get_xy()[:, 1], 0.1, 1e-7)
    assert ax.get_ylim()[0] < 0.099 < 0.101 < ax.get_ylim()[1]
    assert all(np.ptp(line[:, 0]) < 1e-4 for line in tagged(ax, "borders")[0].get_segments())


@pytest.mark.parametrize("odds", [1, 4], ids=["probable", "least-risk"])
def test_boundaries_show_each_draw_and_their_mean(ax, odds):
    # Draw i has its means at ±1 about i, so its log-odds are 2·(x − i).
    models = [gda.from_moments([[i - 1.0, 0], [i + 1, 0]], [np.eye(2)] * 2) for i in range(6)]
    draws = jax.tree.map(lambda *leaves: np.reshape(leaves, (2, 3, *leaves[0].shape)), *models)
    loss = None if odds == 1 else [[0, 1], [odds, 0]]
    assert plot.boundaries(draws, ax=ax, num_draws=3, loss=loss, limits=[[-2, 8], [-1, 1]]) is ax
    for lines, shift in zip(tagged(ax, "draw"), [0, 2, 5], strict=True):
        close(vertices(lines)[:, 0], shift + np.log(odds) / 2, 1e-3)
    border = vertices(*tagged(ax, "borders"))[:, :1]
    close(special.expit(2 * (border - [0, 2, 5])).mean(1), odds / (1 + odds), 1e-3)


def fisher_scores():
    """The rows and means in Fisher's coordinates, and the eigenvalues, by SciPy."""
    within, gaps = textbook(X, Y, shared=True)[2][0], MEANS - PRIOR @ MEANS
    values, vectors = linalg.eigh(gaps.T * PRIOR @ gaps, within)
    scaling = vectors[:, :-3:-1] * -np.sign(gaps[0] @ vectors[:, :-3:-1])
    return (X - PRIOR @ MEANS) @ scaling, gaps @ scaling, values[:-3:-1]


def test_the_projection_is_fishers(lda, ax):
    rows, centres, values = fisher_scores()
    assert plot.projection(lda, X, Y, ax=ax, legend=False) is ax
    assert ax.get_ylabel() == f"Fisher coordinate 1 ({values[1] / values.sum():.0%})"
    for k in range(3):
        close(ax.collections[k].get_offsets(), rows[k == Y], 1e-4)
        close(
            distances(tagged(ax, f"ellipse-{k}")[0].get_xy(), centres[k], np.eye(2)), 5.9915, 1e-3
        )
    points, painted = shaded_classes(ax, 3)
    agree(painted, gaussian_posterior(PRIOR, centres, [np.eye(2)] * 3, points).argmax(1))


def test_one_coordinate_gives_histograms_under_the_class_densities(lda, ax):
    rows, centres, _ = fisher_scores()
    plot.projection(lda, X, Y, ax=ax, coordinates=1)
    for k, (bars, curve) in enumerate(zip(ax.patches, ax.lines, strict=True)):
        heights, edges, _ = bars.get_data()
        edges = edges + np.linspace(-1e-4, 1e-4, len(edges))
        close(heights * np.diff(edges) * len(X), np.histogram(rows[k == Y, 1], edges)[0], 0.01)
        close(curve.get_ydata(), PRIOR[k] * stats.norm(centres[k, 1]).pdf(curve.get_xdata()), 1e-4)


def test_the_reliability_diagram_has_a_point_for_each_used_bin(ax):
    sure, y = np.array([0.55] * 4 + [0.95] * 2), [0, 0, 0, 1, 0, 1]
    log_p = np.log([sure, 1 - sure]).T
    assert plot.reliability({"a": log_p, "b": log_p[:, ::-1]}, y, ax=ax) is ax
    (first, second), _ = ax.get_legend_handles_labels()
    close(first.get_xydata(), [[0.55, 0.75], [0.95, 0.5]], 1e-6)
    close(second.get_xydata(), [[0.55, 0.25], [0.95, 0.5]], 1e-6)
    assert legend(ax) == ["a (ECE 0.283)", "b (ECE 0.350)"]
    assert np.diff(ax.collections[0].get_sizes()) < 0
    with pytest.raises(ValueError, match="Some row of b holds no probabilities"):
        plot.reliability({"a": log_p, "b": np.nan * log_p}, y)


def test_the_heat_map_sorts_its_grids_and_boxes_the_choice(ax):
    scores = np.array([[0.3, 0.1, 0.2], [np.nan, 0.5, 0.9]])
    info = FriedmanTuning(1.0, 0.7, 0.1, scores, np.array([1, 0.0]), np.array([0, 0.7, 0.25]))
    assert plot.tuning(info, ax=ax) is ax
    close(ax.images[0].get_array().filled(-1), [[-1, 0.9, 0.5], [0.3, 0.2, 0.1]], 0)
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["0", "0.25", "0.7"]
    close(tagged(ax, "chosen")[0].get_center(), [2, 1], 0)
    texts = {text.get_position(): (text.get_text(), text.get_color()) for text in ax.texts}
    assert [texts[at] for at in [(0, 0), (1, 0), (2, 1)]] == [
        ("singular", "black"),
        ("0.900", "white"),
        ("0.100", "black"),
    ]


def test_a_threshold_path_is_a_curve(ax):
    plot.tuning(CentroidTuning(1.0, 0.1, np.array([0.3, 0.2, 0.1]), np.array([2, 0, 1.0])), ax=ax)
    close(ax.lines[0].get_xydata(), [[0, 0.2], [1, 0.1], [2, 0.3]], 0)
    close(tagged(ax, "chosen")[0].get_xdata(), 1, 0)


def study():
    errors = np.random.default_rng(0).uniform(0.1, 0.5, (2, 3, 8))
    errors[1, 1, 0] = np.nan
    return Study(("a", "b"), (100, 10, 30), {"error": errors}, np.isnan(errors), errors > 1)


def test_learning_curves_show_means_errors_and_failures(ax):
    errors = study().values["error"][1, [1, 2, 0]]
    assert plot.learning_curves(study(), ax=ax, methods="b", bayes_error=ErrorRate(0.05, 0)) is ax
    (curve, floor, _), names = ax.get_legend_handles_labels()
    assert names == ["b", "Bayes error", "some fits failed or shrunk"]
    close(curve.get_xydata(), np.c_[[10, 30, 100], np.nanmean(errors, 1)], 1e-12)
    bars = np.array(ax.collections[0].get_segments())[..., 1]
    close(np.ptp(bars, axis=1), 4 * stats.sem(errors, 1, nan_policy="omit"), 1e-12)
    close(tagged(ax, "hollow")[0].get_xydata(), curve.get_xydata()[:1], 0)
    assert (curve.get_color(), floor.get_ydata()[0]) == (plot.colour(1), 0.05)


def test_learning_curves_of_a_design_get_panels_or_line_styles(ax):
    errors = np.random.default_rng(0).uniform(0.1, 0.5, (3, 1, 2, 8))
    factors = {"gap": np.array([1.0, 2.0, 3.5])}
    design = Study(("a",), (10, 30), {"error": errors}, errors > 1, errors > 1, factors)
    panels = plot.learning_curves(design, bayes_error=[0.1, 0.2, 0.3]).figure.axes
    assert [panel.get_title() for panel in panels] == ["gap = 1", "gap = 2", "gap = 3.5"]
    curve, floor = panels[2].get_legend_handles_labels()[0]
    close(curve.get_ydata(), errors[2, 0].mean(-1), 1e-12)
    close(floor.get_ydata(), 0.3, 0)
    curves, names = plot.learning_curves(design, ax=ax).get_legend_handles_labels()
    assert names == ["a, gap = 1", "a, gap = 2", "a, gap = 3.5"]
    close([curve.get_ydata() for curve in curves], errors[:, 0].mean(-1), 1e-12)


def test_classes_differ_in_marker_as_well_as_colour():
    assert len({plot.colour(k) for k in range(8)}) == len({plot.marker(k) for k in range(8)}) == 8
    assert len({(plot.colour(k), plot.marker(k)) for k in range(72)}) == 72


BAD_CALLS = {
    "returns .model, info": lambda m: plot.decision_regions((m, None)),
    "The model is NaN": lambda m: plot.ellipses(replace(m, class_prior=np.full(3, np.nan))),
    "number in 0..3, not 4": lambda m: plot.decision_regions(m, features=(0, 4)),
    "two different columns": lambda m: plot.decision_regions(m, features=(1, 1)),
    r"x must have shape \(..., 4\)": lambda m: plot.decision_regions(m, X[:, :2], Y),
    r"x must have shape \(n, 4\)": lambda m: plot.decision_regions(m, X[0]),
    "need their rows": lambda m: plot.decision_regions(m, y=Y),
    r"y must be labels \(90,\)": lambda m: plot.decision_regions(m, X, Y[1:]),
    "(?i)label": lambda m: plot.decision_regions(m, X, Y + 1),
    "class_names must hold 3": lambda m: plot.decision_regions(m, class_names="abc"),
    "mass must be": lambda m: plot.ellipses(m, mass=95),
    "limits must be": lambda m: plot.decision_regions(m, limits=[[1, 0], [0, 1]]),
    "resolution must be at most": lambda m: plot.decision_regions(m, resolution=10**6),
    "a column for each": lambda m: plot.decision_regions(m, loss=np.ones((3, 2))),
    "No row of x is finite": lambda m: plot.decision_regions(m, np.nan * X, mass=None),
    "one Matplotlib Axes": lambda m: plot.ellipses(m, ax=np.array([None, None])),
    "no axis of draws": plot.boundaries,
    "fit with shared=True": lambda m: plot.projection(m, X),
    "Expected the info": plot.tuning,
    "Expected the Study": plot.learning_curves,
    "not 'c'": lambda m: plot.learning_curves(study(), methods=["c"]),
    "not 'auc'": lambda m: plot.learning_curves(study(), metric="auc"),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_named_and_leaves_no_figure(qda, message):
    before = plt.get_fignums()
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_CALLS[message](qda)
    assert plt.get_fignums() == before


def test_coordinates_must_exist(lda):
    with pytest.raises(ValueError, match=r"one or two of \[0, 1\]"):
        plot.projection(lda, X, coordinates=(1, 2))


def test_without_axes_a_new_figure_is_made():
    first, second = plot.learning_curves(study()), plot.learning_curves(study())
    assert first.figure is not second.figure
    assert {first.figure.number, second.figure.number} <= set(plt.get_fignums())
    plt.close("all")


def test_matplotlib_is_optional():
    script = """
import sys, gdajax
assert "matplotlib" not in sys.modules
sys.modules["matplotlib"] = None
import gdajax.plot
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.rstrip().endswith('pip install ".[plot]"')


def test_a_linear_rule_has_regions_and_no_ellipses(ax):
    plot.decision_regions(gda.from_linear([1.0, 0.0], 0.0), limits=[[-1, 1], [-1, 1]], ax=ax)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["class 0", "class 1"]
