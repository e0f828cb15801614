"""What discriminative training, a temperature and a re-estimated prior gain on held-out rows."""

import jax
import numpy as np
from scipy import special
from sklearn.linear_model import LogisticRegression

import gdajax as gda
from benchmarks.harness import Table
from gdajax import calibration, metrics, train

SEEDS = range(10)
SOURCE, TARGET = np.array([0.5, 0.3, 0.2]), np.array([0.1, 0.2, 0.7])


def _summary(values, digits=3):
    """Each column's mean over the seeds, with its standard error."""
    values = np.array(values, float)
    pairs = zip(values.mean(0), values.std(0, ddof=1) / len(values) ** 0.5, strict=True)
    return [f"{mean:.{digits}f} ± {error:.{digits}f}" for mean, error in pairs]


def _repeated_signal(rng, y):
    return (rng.normal(size=len(y)) + y)[:, None] + 0.3 * rng.normal(size=(len(y), 4))


def _skewed(rng, y):
    return np.exp(rng.normal(size=(len(y), 4)) + np.eye(3, 4)[y])


def _independent(rng, y):
    return rng.normal(size=(len(y), 4)) + np.eye(3, 4)[y]


def _training():
    blended = jax.tree_util.Partial(train.blended_loss, blend=0.25)
    rows = []
    for name, draw in [
        ("four columns repeat one signal", _repeated_signal),
        ("log-normal columns", _skewed),
        ("the model is right", _independent),
    ]:
        losses = []
        for rng in map(np.random.default_rng, SEEDS):
            y, test_y = rng.integers(0, 3, 1000), rng.integers(0, 3, 10_000)
            x, test = draw(rng, y), draw(rng, test_y)
            start = gda.fit(x, y, covariance="diagonal")
            models = start, train.fit(start, x, y)[0], train.fit(start, x, y, loss=blended)[0]
            scores = [gda.log_posterior(model, test) for model in models]
            scores.append(LogisticRegression(alpha=0).fit(x, y).predict_log_proba(test))
            losses.append([metrics.log_loss(log_p, test_y) for log_p in scores])
        rows.append([name, *_summary(losses)])
    return Table(
        "Discriminative training",
        "The held-out log-loss of naive Bayes, fitted to 1,000 simulated rows of three classes and "
        "then trained by `train.fit` with its defaults. Means and standard errors over 10 seeds.",
        ["truth", "closed form", "discriminative", "blend of 0.25", "logistic regression"],
        rows,
    )


def _corrections():
    def draw(rng, prior):
        y = rng.permutation(np.repeat(np.arange(3), np.round(3000 * prior).astype(int)))
        return np.tile(rng.normal(size=(3000, 3)) + 2 * np.eye(3)[y], 5), y

    results = {}
    for rng in map(np.random.default_rng, SEEDS):
        training, (held, held_y), (x, y) = (draw(rng, prior) for prior in (SOURCE, SOURCE, TARGET))
        model = gda.fit(*training, covariance="diagonal")
        plain, equal = gda.log_posterior(model, x), np.ones(3)
        held, level = (gda.log_posterior(model, rows, class_prior=equal) for rows in (held, x))
        temperature, _ = calibration.fit_temperature(held, held_y, weights=1 / SOURCE[held_y])
        scaled = calibration.apply_temperature(level, temperature)
        right = gda.log_posterior(gda.fit(*training, shared=True), x)
        steps = {}
        for name, log_p, source in [
            ("LDA", right, model.class_prior),
            ("naive Bayes", plain, model.class_prior),
            ("naive Bayes with equal priors and a temperature", scaled, equal),
        ]:
            prior, _ = calibration.estimate_class_prior(log_p, source)
            steps[name] = log_p
            steps[f"{name}, shifted"] = calibration.shift_class_prior(log_p, source, prior)
        steps["the true posterior"] = special.log_softmax(2 * x[:, :3] + np.log(TARGET), -1)
        for name, log_p in steps.items():
            gap = np.abs(np.exp(log_p).mean(0) - TARGET).max()
            measures = gap, metrics.log_loss(log_p, y), metrics.calibration_error(log_p, y)
            results.setdefault(name, []).append(measures)
    return Table(
        "Calibration and label shift",
        "Three columns are each recorded five times, so LDA is right and naive Bayes is "
        "overconfident. Each is fitted with class shares 0.5, 0.3, 0.2, and used on 3,000 rows "
        "with shares 0.1, 0.2, 0.7, before and after `estimate_class_prior`. The estimated shares "
        "are the mean posteriors. Means and standard errors over 10 seeds.",
        ["model", "largest error in a share", "log-loss", "calibration error"],
        [[name, *_summary(values)] for name, values in results.items()],
    )


def run():
    return [_training(), _corrections()]


if __name__ == "__main__":
    for table in run():
        print(table.markdown())
