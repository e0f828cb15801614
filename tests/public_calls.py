"""One small call of every public array function, as a function of rows `x` and labels `y`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import gdajax as gda
from examples.exchangeable import Exchangeable
from gdajax import (
    bayes,
    calibration,
    conformal,
    mcmc,
    metrics,
    outliers,
    select,
    simulate,
    streaming,
    train,
)
from gdajax._base.pytree import map_nodes
from tests.own_model import Laplace
from tests.support import random_data

X, Y = random_data(n=36, d=3)
KEY = jax.random.key(7)
LOSS = np.r_[1 - np.eye(3), np.full((1, 3), 0.3)]
RUNS = np.arange(36) // 4
OBSERVED = np.array([True, False, True])
# Full covariances have tests of their own, and their repairs would take most of the time here.
QUICK = {"num_classes": 3, "covariance": "diagonal"}
STEPS = QUICK | {"max_steps": 2, "tolerance": 0}
CHAINS = QUICK | {"num_warmup": 0, "num_draws": 4, "num_chains": 1, "max_tree_depth": 1}
CHAINS["progress_bar"] = False
SWEEPS = QUICK | {"num_warmup": 2, "num_draws": 4, "num_chains": 1, "labeled": RUNS != 2}
quick_fit = functools.partial(gda.fit, **QUICK)

MODELS = {
    "QDA": lambda: gda.fit(X, Y),
    "LDA": lambda: gda.fit(X, Y, shared=True),
    "naive Bayes": lambda: quick_fit(X, Y),
    "spherical": lambda: gda.fit(X, Y, covariance="spherical"),
    "low rank": lambda: gda.fit(X, Y, covariance=gda.LowRank(1)),
    "own kind": lambda: gda.fit(X, Y, covariance=Exchangeable()),
    "Student": lambda: gda.Student(gda.fit(X, Y), jnp.array([3.0, 5.0, 30.0])),
    "Mixture": lambda: gda.Mixture.of(gda.fit(X, np.arange(36) % 6), [[1, 2]] * 3),
    "Posterior": lambda: bayes.fit(X, Y, **QUICK),
    "Calibrated": lambda: gda.Calibrated(
        (quick_fit(X, Y), quick_fit(X + 1, Y, shared=True)),
        *map(jnp.array, ([2.0, 0.5], [0.7, 0.3], 0.01)),
        df=(5.0, None),
    ),
    "own model": lambda: jax.tree.map(jnp.asarray, Laplace.fit(X, Y)),
}


@functools.cache
def _fitted(name, double):
    with jax.ensure_compile_time_eval():
        return MODELS[name]()


def model(name, x):
    """A model whose means depend on x, so that it is mapped and differentiated too."""

    def moved(params):
        return dataclasses.replace(params, offsets=params.offsets + x[: len(params.offsets)] / 10)

    return map_nodes(gda.Params, moved, _fitted(name, x.dtype == np.float64))


qda, lda, posterior = (functools.partial(model, name) for name in ("QDA", "LDA", "Posterior"))


def stats(x, y):
    return gda.summarize(x, y, **QUICK)


def draws(x):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), qda(x), qda(-x))


def scores(x, y):
    return jax.nn.log_softmax(x / 2 + jax.nn.one_hot(y, 3))


def holes(x):
    return jnp.where(np.arange(x.size).reshape(x.shape) % 11 == 0, jnp.nan, x)


def moments(result):
    return result.means, result.variances if hasattr(result, "variances") else result.counts


def constrained(x):
    free, constrain = train.unconstrain(qda(x))
    return moments(constrain(jax.tree.map(lambda leaf: leaf + 0.1, free)))


def gap(x, y, weights=1.0):
    return (weights * (y == 0) * x[:, 0]).mean()


def robust_fit(x, y):
    model, info = gda.fit_robust(KEY, x, y, **QUICK, strict=True)
    return moments(model), info.flagged, info.subset


def mixture_draws(x, y):
    options = CHAINS | {"num_components": 1}
    return mcmc.sample_mixture(KEY, x, y, **options)[0].means


# Each of these is called with every model.
OF_ANY_MODEL = {
    gda.log_likelihood: gda.log_likelihood,
    gda.log_joint: gda.log_joint,
    gda.log_posterior: functools.partial(gda.log_posterior, observed=OBSERVED),
    gda.predict_proba: gda.predict_proba,
    gda.predict: gda.predict,
    gda.log_density: gda.log_density,
    gda.conditional_risk: lambda m, x: gda.conditional_risk(m, x, LOSS),
    gda.decide: lambda m, x: gda.decide(m, x, LOSS),
    conformal.outlier_scores: conformal.outlier_scores,
    gda.sample: lambda m, x: gda.sample(KEY, m, 5),
    gda.sample_features: lambda m, x: gda.sample_features(KEY, m, Y[:5]),
}

CALLS = {
    gda.fit: lambda x, y: moments(quick_fit(x, y)),
    gda.fit_robust: robust_fit,
    gda.summarize: lambda x, y: moments(stats(x, y)),
    gda.merge: lambda x, y: moments(gda.merge(stats(x, y), stats(2 * x, y))),
    gda.merge_all: lambda x, y: moments(
        gda.merge_all(jax.vmap(stats, (0, None))(jnp.stack([x, 2 * x]), y))
    ),
    gda.estimate: lambda x, y: moments(gda.estimate(stats(x, y))),
    gda.from_linear: lambda x, y: gda.log_posterior(gda.from_linear(x[:3], x[3]), x),
    gda.from_moments: lambda x, y: (
        gda.from_moments(x[:3], jnp.eye(3) + x[0, 0] ** 2, shared=True).covariances
    ),
    gda.diagnose: lambda x, y: gda.diagnose(qda(x)).condition,
    gda.fit_mixture: lambda x, y: (
        gda.fit_mixture(None, x, y, num_components=2, init=X[:, 0].argsort() % 2 == Y % 2, **STEPS)[
            1
        ].bic
    ),
    gda.fit_student: lambda x, y: moments(gda.fit_student(x, y, df=5, **STEPS)[0]),
    gda.fit_incomplete: lambda x, y: moments(gda.fit_incomplete(holes(x), y, **STEPS)[0]),
    gda.fit_lasso: lambda x, y: gda.log_posterior(
        gda.fit_lasso(x, y, penalty=0.3, tolerance=0, num_classes=3)[0], x
    ),
    gda.impute: lambda x, y: gda.impute(model("Mixture", x), holes(x)),
    gda.responsibilities: lambda x, y: gda.responsibilities(model("Mixture", x), x),
    gda.mahalanobis_sq: lambda x, y: gda.mahalanobis_sq(lda(x), x),
    gda.boundary: lambda x, y: gda.boundary(qda(x), 0, 2),
    gda.whiten: lambda x, y: gda.whiten(qda(x), x, 1),
    gda.ellipsoids: lambda x, y: gda.ellipsoids(qda(x), 0.9),
    gda.transform: lambda x, y: moments(gda.transform(model("naive Bayes", x), x[0], x[1])),
    gda.project: lambda x, y: gda.project(lda(x), x),
    gda.fisher_basis: lambda x, y: gda.fisher_basis(lda(x)),
    gda.linear_weights: lambda x, y: gda.linear_weights(lda(x)),
    gda.haufe_patterns: lambda x, y: [gda.haufe_patterns(lda(x), rows) for rows in (None, x)],
    gda.reduce_rank: lambda x, y: gda.reduce_rank(lda(x), 1).means,
    bayes.fit: lambda x, y: moments(bayes.fit(x, y, **QUICK)),
    bayes.from_stats: lambda x, y: moments(bayes.from_stats(stats(x, y))),
    bayes.from_prior: lambda x, y: (
        bayes.from_prior(bayes.Prior(x[0], 1.0, 2.0, 1.0), num_features=3, **QUICK).scales
    ),
    bayes.update: lambda x, y: moments(bayes.update(posterior(x), x, y)),
    bayes.prior_of: lambda x, y: bayes.prior_of(posterior(x)).scales,
    bayes.log_evidence: lambda x, y: bayes.log_evidence(bayes.fit(x, y, **QUICK)),
    bayes.mean: lambda x, y: moments(bayes.mean(posterior(x))),
    bayes.mode: lambda x, y: moments(bayes.mode(posterior(x))),
    bayes.sample: lambda x, y: moments(bayes.sample(KEY, posterior(x), 2)),
    bayes.sample_predictive: lambda x, y: bayes.sample_predictive(KEY, posterior(x), 2, 3),
    # An eager call pads its rows, which gives them other random numbers.
    bayes.gibbs: jax.jit(lambda x, y: bayes.gibbs(KEY, x, y, **SWEEPS)[0].means),
    bayes.replicate: lambda x, y: bayes.replicate(KEY, draws(x), y=y).posterior,
    bayes.predictive: lambda x, y: bayes.predictive(draws(x), x),
    bayes.credible_interval: lambda x, y: bayes.credible_interval(draws(x), x),
    bayes.uncertainty: lambda x, y: bayes.uncertainty(draws(x), x),
    calibration.calibrate: lambda x, y: gda.log_posterior(
        calibration.calibrate(model("naive Bayes", x), scores(x, y), y), x
    ),
    calibration.fit_temperature: lambda x, y: calibration.fit_temperature(scores(x, y), y)[0],
    calibration.apply_temperature: lambda x, y: calibration.apply_temperature(scores(x, y), 2.0),
    calibration.shift_class_prior: lambda x, y: calibration.shift_class_prior(
        scores(x, y), [1, 1, 1], [1, 2, 3]
    ),
    calibration.estimate_class_prior: lambda x, y: calibration.estimate_class_prior(
        scores(0.1 * x, y), [1, 1, 1], tolerance=1e-15
    )[0],
    conformal.set_thresholds: lambda x, y: conformal.set_thresholds(
        scores(x, y), y, level=0.7, by_class=True
    ),
    conformal.prediction_sets: lambda x, y: conformal.prediction_sets(scores(x, y), x[0]),
    conformal.outlier_threshold: lambda x, y: conformal.outlier_threshold(
        x[:, 0], outliers_are="high", weights=y + 1
    ),
    conformal.outlier_p_values: lambda x, y: conformal.outlier_p_values(
        x[:, 1:], held_out=x[:, 0], outliers_are="low"
    ),
    conformal.kfold_outlier_scores: lambda x, y: conformal.kfold_outlier_scores(
        KEY, quick_fit, x, y, num_folds=2, num_classes=3
    ),
    metrics.log_loss: lambda x, y: metrics.log_loss(scores(x, y), y),
    metrics.brier_score: lambda x, y: metrics.brier_score(scores(x, y), y),
    metrics.error_rate: lambda x, y: metrics.error_rate(scores(x, y), y),
    metrics.auc: lambda x, y: metrics.auc(scores(x, y), y),
    metrics.balanced_accuracy: lambda x, y: metrics.balanced_accuracy(scores(x, y), y),
    metrics.confusion_matrix: lambda x, y: metrics.confusion_matrix(
        scores(x, y), y, weights=x[:, 0] ** 2
    ),
    metrics.reliability: lambda x, y: metrics.reliability(scores(x, y), y),
    metrics.calibration_error: lambda x, y: metrics.calibration_error(scores(x, y), y),
    outliers.p_values: lambda x, y: outliers.p_values(lda(x), x),
    outliers.relative_mahalanobis: lambda x, y: outliers.relative_mahalanobis(lda(x), x),
    select.aic: lambda x, y: select.aic(lda(x), x, y),
    select.bic: lambda x, y: select.bic(model("Mixture", x), x, y),
    select.num_parameters: lambda x, y: select.num_parameters(model("Student", x)),
    select.box_m: lambda x, y: select.box_m(x, y, num_classes=3),
    select.wilks_lambda: lambda x, y: select.wilks_lambda(x, y, num_classes=3),
    select.stratified_folds: lambda x, y: [
        select.stratified_folds(KEY, y, groups=groups, num_classes=3) for groups in (None, RUNS)
    ],
    select.kfold_log_posterior: lambda x, y: select.kfold_log_posterior(
        KEY, quick_fit, x, y, num_folds=2, num_classes=3
    ),
    select.loo_log_posterior: lambda x, y: select.loo_log_posterior(x, y, **QUICK),
    select.loo_friedman_grid: lambda x, y: select.loo_friedman_grid(
        x, y, pooling=[0.5], shrinkage=[0.5], num_classes=3
    ),
    select.tune: lambda x, y: select.tune(x, y, gda.Ridge, {"amount": [0.1, 1]}, **QUICK)[1].scores,
    select.tune_friedman: lambda x, y: select.tune_friedman(
        x, y, pooling=[0.5], shrinkage=[0.5], num_classes=3
    )[1],
    select.tune_centroids: lambda x, y: select.tune_centroids(
        x, y, num_thresholds=2, num_classes=3
    )[1],
    select.tune_lasso: lambda x, y: (
        select.tune_lasso(x, y, num_penalties=3, num_folds=2, tolerance=0, num_classes=3)[1].scores
    ),
    select.rank_features: lambda x, y: select.rank_features(x, y, num_classes=3).t,
    select.stepwise: lambda x, y: select.stepwise(x, y, level=1, num_classes=3).wilks_lambda,
    select.fit_selected: lambda x, y: moments(
        select.fit_selected(x, y, features=x[0] > x[0].min(), **QUICK)
    ),
    simulate.batched: lambda x, y: simulate.batched(jnp.sin)(x),
    simulate.bootstrap: lambda x, y: simulate.bootstrap(
        KEY, gap, x, y, replications=4, num_classes=3
    ),
    simulate.bootstrap_weights: lambda x, y: simulate.bootstrap_weights(KEY, y, stratified=True),
    simulate.permutation_test: lambda x, y: simulate.permutation_test(
        KEY, gap, x, y, replications=4, num_classes=3, blocks=RUNS, correction="max"
    ),
    simulate.random_model: lambda x, y: moments(
        simulate.random_model(KEY, num_features=3, separation=x[0, 0] ** 2, **QUICK)
    ),
    simulate.bhattacharyya: lambda x, y: simulate.bhattacharyya(qda(x)),
    simulate.kl_divergence: lambda x, y: simulate.kl_divergence(qda(x)),
    simulate.true_error: lambda x, y: simulate.true_error(KEY, lda(x), qda(x), num_draws=20),
    simulate.bayes_error: lambda x, y: simulate.bayes_error(KEY, qda(x), num_draws=20),
    simulate.exact_error: lambda x, y: simulate.exact_error(
        *(
            gda.from_moments(x[i : i + 2], np.eye(3)[None] + x[i : i + 2, :1, None] ** 2)
            for i in (0, 2)
        )
    ),
    simulate.sample_stats: lambda x, y: simulate.sample_stats(KEY, qda(x), y[:3] + 2).means,
    simulate.linear_error: lambda x, y: simulate.linear_error(
        *(gda.from_moments(x[i : i + 2], np.eye(3), shared=True) for i in (0, 2))
    ),
    streaming.update: lambda x, y: moments(streaming.update(stats(x, y), 2 * x, y, retention=0.5)),
    streaming.remove: lambda x, y: moments(
        gda.estimate(streaming.remove(stats(x, y), x[:5], y[:5]))
    ),
    streaming.subtract: lambda x, y: (
        streaming.subtract(
            *(gda.summarize(x[:n], y[:n], num_classes=3) for n in (36, 5))
        ).covariance.entries
    ),
    streaming.remove_class: lambda x, y: moments(
        gda.estimate(streaming.remove_class(stats(x, y), 1))
    ),
    streaming.forget: lambda x, y: moments(streaming.forget(stats(x, y), 0.5)),
    streaming.grow: lambda x, y: streaming.grow(stats(x, y), 4).covariance.entries,
    train.unconstrain: lambda x, y: constrained(x),
    train.generative_loss: lambda x, y: train.generative_loss(lda(x), x, y),
    train.discriminative_loss: lambda x, y: train.discriminative_loss(lda(x), x, y),
    train.blended_loss: lambda x, y: train.blended_loss(lda(x), x, y, blend=0.5),
    train.fit: lambda x, y: train.fit(model("naive Bayes", x), x, y, num_steps=2)[1].losses,
    mcmc.sample: lambda x, y: mcmc.sample(KEY, x, y, **CHAINS)[0].means,
    mcmc.sample_mixture: mixture_draws,
    mcmc.pointwise_log_likelihood: lambda x, y: mcmc.pointwise_log_likelihood(draws(x), x, y),
}

# A choice on a grid and a Markov chain are no smooth functions of the rows.
WITHOUT_GRADIENT = {select.tune, select.tune_friedman, select.tune_centroids, train.fit}
WITHOUT_GRADIENT |= {mcmc.sample, mcmc.sample_mixture, select.tune_lasso, select.stepwise}
WITHOUT_GRADIENT |= {bayes.gibbs}

NOT_ARRAY_FUNCTIONS = {
    "their result's shape depends on the data": {gda.select_mixture, select.best, bayes.compare},
    "they choose a structure": {select.rank_kinds},
    "they run on the host": {gda.save, gda.load, simulate.study, bayes.to_arviz, bayes.sbc},
    "they describe a study": {simulate.grid, simulate.of_stats, simulate.on_host},
    "they take no array": {gda.pytree, gda.static, streaming.empty, simulate.friedman_setting},
    "they run under NumPyro's handlers": {
        mcmc.gaussian_model,
        mcmc.mixture_model,
        mcmc.prior_model,
        mcmc.replay,
    },
}
