"""Studies of several truths, and of rows with faults put in."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import gdajax as gda
from gdajax.simulate import Scenario, grid, study
from gdajax.simulate.scenarios import Source
from tests.support import close

KEY = jax.random.key(0)
OPTIONS = {"sizes": 30, "replications": 8, "test_size": 20, "devices": jax.devices()[:1]}
CENTROIDS = {"centroids": partial(gda.fit, covariance="spherical", shared=True)}


def spheres(gap=2.0, width=1, classes=2):
    means = gap * np.arange(classes)[:, None] * np.eye(1, width)
    return gda.from_moments(means, 1.0, covariance="spherical", shared=True)


def rows(count=40_000, **options):
    source = Source.of(Scenario(spheres(width=2, classes=3), **options), 3)
    return map(np.asarray, source.rows(KEY, count, source.labels(count, count)))


def test_a_grid_gives_what_a_loop_over_its_truths_does():
    result = study(
        KEY, grid(spheres, width=[1, 2], gap={"near": 1.0, "far": 3.0}), CENTROIDS, **OPTIONS
    )
    table = pd.DataFrame(result.summary())
    assert table[["width", "gap"]].to_numpy().tolist() == [
        [1, "near"],
        [1, "far"],
        [2, "near"],
        [2, "far"],
    ]
    alone = study(KEY, spheres(1.0, 2), CENTROIDS, **OPTIONS)
    np.testing.assert_equal(result.where(width=2, gap="near").values, alone.values)
    assert list(result.where(gap="far").factors) == ["width"]
    records = pd.DataFrame(result.records()).groupby(["width", "gap"], sort=False)
    close(records.brier.agg(["mean", "sem"]), table[["brier", "brier_se"]], 1e-6)
    assert result.difference("centroids", "centroids")["gap"].tolist() == table.gap.tolist()
    with pytest.raises(ValueError, match="No setting"):
        result.where(gap="nearer")


def test_the_test_rows_may_have_another_truth():
    truths = {"same": spheres(), "shifted": Scenario(spheres(), test=spheres(4.0))}
    result = study(KEY, truths, {"truth": lambda x, y: spheres()}, **OPTIONS)
    assert result.summary()["truth"].tolist() == ["same", "shifted"]
    close(result.mean().ravel(), [stats.norm.cdf(-1), stats.norm.cdf([-1, -3]).mean()], 1e-6)


def test_class_sizes_can_be_fixed():
    metrics = {"first": lambda run: run.model.counts[0]}
    truth, options = Scenario(spheres(), class_shares=[1, 2]), OPTIONS | {"sizes": [30, 20]}
    result = study(KEY, truth, CENTROIDS, metrics=metrics, **options)
    assert (result.values["first"] == np.array([10, 7])[:, None]).all()
    x, y = rows(9000, class_shares=[2, 0, 1])
    assert np.bincount(y[:30]).tolist() == [20, 0, 10]
    assert stats.kstest(x[:, 0] - 2 * y, "norm").pvalue > 0.01


def test_label_noise_changes_labels_alone():
    (clean, true), matrix = rows(), [[1, 0, 0], [0.3, 0.7, 0], [0, 0.1, 0.9]]
    for noise, expected in (0.2, 0.1 + 0.7 * np.eye(3)), (matrix, matrix):
        x, y = rows(label_noise=noise)
        assert np.array_equal(x, clean)
        close(pd.crosstab(true, y, normalize="index"), expected, 0.012)


def test_outliers_come_from_a_wider_class_or_another_model():
    (clean, y), far = rows(), spheres(100.0, 2, 3)
    x, _ = rows(outliers=0.1, outlier_source=3.0)
    moved = (x != clean).any(1)
    assert stats.binomtest(int(moved.sum()), len(x), 0.1).pvalue > 0.01
    assert stats.kstest((x[:, 0] - 2 * y)[moved] / 3, "norm").pvalue > 0.01
    x, _ = rows(outliers=0.1, outlier_source=far)
    assert stats.kstest((x[:, 0] - 100 * y)[moved], "norm").pvalue > 0.01


def test_missing_cells_reach_the_method_and_the_scores():
    (clean, _), (x, _) = rows(), rows(missing=0.3)
    assert stats.binomtest(int(np.isnan(x).sum()), x.size, 0.3).pvalue > 0.01
    assert ((x == clean) | np.isnan(x)).all()
    truth = Scenario(spheres(), missing=0.5, test=Scenario(spheres(), missing=1.0))
    metrics = {"holes": lambda run: jnp.isnan(run.x).mean()}
    result = study(KEY, truth, {"truth": lambda x, y: spheres()}, metrics=metrics, **OPTIONS)
    close(result.mean("log_loss"), np.log(2), 1e-6)
    close(result.mean("holes"), 0.5, 0.12)


@pytest.mark.parametrize(
    ("truth", "message"),
    [
        (dict, "one or more different levels"),
        (lambda: grid(spheres, gap=[1, 1.0]), "different levels"),
        (lambda: grid(lambda size: spheres(), size=[1]), "factor cannot be named 'size'"),
        (lambda: Scenario(spheres(), test=spheres(width=2)), "1 features, and the test rows 2"),
        (lambda: Scenario(spheres(), label_noise=[[1, 1], [0, 1]]), "each row sums to 1"),
        (lambda: Scenario(spheres(), missing=2), "between 0 and 1"),
        (lambda: Scenario(spheres(), class_shares=[1, 1, 1]), "class_shares"),
        (lambda: Scenario(partial(gda.sample, model=spheres()), outliers=0.1), "must be a model"),
    ],
)
def test_bad_designs_are_named(truth, message):
    with pytest.raises(ValueError, match=message):
        study(KEY, truth(), CENTROIDS, num_classes=2, **OPTIONS)
