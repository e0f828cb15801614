"""Whole jobs, each in a process that has started JAX and compiled nothing else.

`python -m benchmarks.cold NAME...` times those entries of `JOBS` alone. A job imports its own peers
before its clock starts, so that no other job finds their libraries loaded.
"""

import functools
import sys
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import gdajax as gda
from benchmarks import obvious
from benchmarks.harness import Table, in_new_process, ratio, require_close

TRIES = 3
CURVE = {"sizes": (60, 80, 120, 160, 240, 340, 500, 700), "replications": 1000, "test_size": 500}
OTHER_CURVE = {"sizes": (45, 90, 180, 360, 720), "replications": 600, "test_size": 300}


def gaussians(width, classes, seed=0):
    """Means, and roots of covariances."""
    random = np.random.default_rng(seed)
    roots = np.eye(width) + random.normal(size=(classes, width, width)) / (3 * width**0.5)
    return 1.5 * random.normal(size=(classes, width)) / width**0.5, roots


def drawn(random, truth, count):
    y = random.integers(len(truth[0]), size=count)
    noise = random.normal(size=(count, truth[0].shape[1]))
    return truth[0][y] + np.einsum("nij,nj->ni", truth[1][y], noise), y


def rows(count, width, classes):
    random = np.random.default_rng(count)
    y = np.arange(count) % classes
    return random.normal(size=(count, width)) + gaussians(width, classes)[0][y], y


def on_device(x, y):
    return jax.device_put((x.astype(np.float32), y.astype(np.int32)))


def learning_curve(width, classes, design, methods):
    means, roots = gaussians(width, classes)

    def job():
        truth = gda.from_moments(means, roots @ roots.mT)
        return gda.simulate.study(
            jax.random.key(0), truth, methods(), progress=False, **design
        ).mean()

    return job


def partials():
    return {
        "LDA": functools.partial(gda.fit, shared=True),
        "QDA": gda.fit,
        "naive Bayes": functools.partial(gda.fit, covariance="diagonal"),
    }


def lambdas():
    return {
        "LDA": lambda x, y: gda.fit(x, y, num_classes=2, shared=True),
        "QDA": lambda x, y: gda.fit(x, y, num_classes=2),
        "naive Bayes": lambda x, y: gda.fit(x, y, num_classes=2, covariance="diagonal"),
    }


def curve_by_loop(width, classes, design):
    from sklearn import discriminant_analysis as peers
    from sklearn.naive_bayes import GaussianNB

    truth, random = gaussians(width, classes), np.random.default_rng(1)
    estimators = [
        peers.LinearDiscriminantAnalysis(solver="lsqr"),
        peers.QuadraticDiscriminantAnalysis(),
        GaussianNB(),
    ]

    def metrics(estimator, train, test):
        try:
            p = estimator.fit(*train).predict_proba(test[0])
        except np.linalg.LinAlgError:
            return [np.nan] * 3
        true = p[np.arange(len(p)), test[1]]
        brier = ((p**2).sum(1) - 2 * true + 1).mean()
        return (p.argmax(1) != test[1]).mean(), brier, -np.log(true).mean()

    def replication():
        test = drawn(random, truth, design["test_size"])
        trains = [drawn(random, truth, size) for size in design["sizes"]]
        return [[metrics(estimator, train, test) for train in trains] for estimator in estimators]

    return lambda: np.nanmean([replication() for _ in range(design["replications"])], 0)[..., 0]


def jitted(shape, **options):
    x, y = on_device(*rows(*shape))
    fit = functools.partial(gda.fit, num_classes=shape[2], unbiased=False, **options)
    return functools.partial(jax.jit(lambda x, y: gda.log_posterior(fit(x, y), x)), x, y)


def jitted_obviously(shape, fit=obvious.fit_qda, score=obvious.score_qda):
    x, y = on_device(*rows(*shape))
    return functools.partial(jax.jit(lambda x, y: score(fit(x, y, shape[2]), x)), x, y)


def few_shot(scores):
    """The gradient, in an embedding's weights, of the loss on 8 episodes of 5 classes."""
    random = np.random.default_rng(0)
    y = np.tile(np.arange(5, dtype=np.int32), (8, 15))
    x = random.normal(size=(8, 75, 64)) + random.normal(size=(5, 64))[y] / 4
    embedding = (random.normal(size=(64, 48)) / 8).astype(np.float32)

    def episode(embedding, x, y):
        features = jnp.tanh(x @ embedding)
        log_p = scores(features[:25], y[:25], features[25:])
        return -jnp.take_along_axis(log_p, y[25:, None], 1).mean()

    def loss(embedding, x, y):
        return jax.vmap(episode, (None, 0, 0))(embedding, x, y).mean()

    return functools.partial(jax.jit(jax.grad(loss)), jax.device_put(embedding), *on_device(x, y))


def ridge_scores(x, y, queries):
    params = gda.fit(x, y, num_classes=5, regularizer=gda.Ridge(0.5), unbiased=False)
    return gda.log_posterior(params, queries)


def obvious_ridge_scores(x, y, queries):
    return obvious.score_qda(obvious.fit_qda(x, y, 5, ridge=0.5), queries)


def lengths(counts, width=6):
    sets = [rows(count, width, 3) for count in counts]
    return lambda: [gda.predict_proba(gda.fit(x, y), x) for x, y in sets][0]


def on_data(name, call):
    from sklearn import datasets

    return functools.partial(call, *getattr(datasets, f"load_{name}")(return_X_y=True))


def best(x, y):
    return gda.select.best(x, y)[0]


def grid_search(name):
    from sklearn import discriminant_analysis as peers
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import StandardScaler

    shrinkages = np.linspace(0.001, 1, 30)
    grid = [
        {"fit": [peers.LinearDiscriminantAnalysis(solver="lsqr")], "fit__shrinkage": shrinkages},
        {"fit": [peers.QuadraticDiscriminantAnalysis()], "fit__reg_param": shrinkages},
    ]
    steps = Pipeline([("scale", StandardScaler()), ("fit", peers.LinearDiscriminantAnalysis())])
    return on_data(name, lambda x, y: GridSearchCV(steps, grid, cv=10).fit(x, y).best_score_)


def on_rows(call, shape=(600, 5, 3)):
    return functools.partial(call, *rows(*shape))


def mixture(x, y):
    return gda.fit_mixture(jax.random.key(0), x, y, num_components=2)[0]


def mixture_by_class():
    from sklearn.mixture import GaussianMixture

    peer = GaussianMixture(2, n_init=3, random_state=0)
    return on_rows(lambda x, y: [peer.fit(x[y == k]).means_ for k in set(y)])


def sampled():
    from gdajax import mcmc

    return on_rows(lambda x, y: mcmc.sample(jax.random.key(0), x, y, progress_bar=False)[0])


def friedman():
    from benchmarks.studies import friedmans_studies

    return lambda: [result.mean() for result in friedmans_studies().values()]


QDA, OTHER = (210, 7, 3), (1500, 20, 4)
NAIVE_BAYES = obvious.fit_naive_bayes, obvious.score_naive_bayes
MANY = range(100, 2001, 50)
JOBS = {
    "curve": lambda: learning_curve(8, 3, CURVE, partials),
    "curve loop": lambda: curve_by_loop(8, 3, CURVE),
    "other curve": lambda: learning_curve(5, 2, OTHER_CURVE, lambdas),
    "other curve loop": lambda: curve_by_loop(5, 2, OTHER_CURVE),
    "jit": lambda: jitted(QDA),
    "jit strict": lambda: jitted(QDA, strict=True),
    "jit obvious": lambda: jitted_obviously(QDA),
    "other jit strict": lambda: jitted(OTHER, strict=True),
    "other jit obvious": lambda: jitted_obviously(OTHER),
    "naive": lambda: jitted(OTHER, covariance="diagonal"),
    "naive obvious": lambda: jitted_obviously(OTHER, *NAIVE_BAYES),
    "few-shot": lambda: few_shot(ridge_scores),
    "few-shot obvious": lambda: few_shot(obvious_ridge_scores),
    "lengths": lambda: lengths(MANY),
    "one length": lambda: lengths(MANY[:1]),
    "best": lambda: on_data("breast_cancer", best),
    "grid search": lambda: grid_search("breast_cancer"),
    "other best": lambda: on_data("wine", best),
    "other grid search": lambda: grid_search("wine"),
    "friedman": friedman,
    "mixture": lambda: on_rows(mixture),
    "mixture peer": mixture_by_class,
    "select_mixture": lambda: on_rows(lambda *xy: gda.select_mixture(jax.random.key(0), *xy)[0]),
    "mcmc": sampled,
    "wilks": lambda: on_rows(gda.select.wilks_lambda),
    "wide": lambda: on_rows(gda.fit, (3000, 384, 3)),
}

# What is timed, its job, the peer, the peer's job, and how closely their results must agree.
ROWS = [
    ("learning curve", "curve", "scikit-learn loop", "curve loop", 0.01),
    ("second learning curve †", "other curve", "scikit-learn loop", "other curve loop", 0.01),
    ("`jit` of QDA's fit and scores, 210 × 7", "jit", "obvious JAX", "jit obvious", 1e-3),
    ("the same, `strict`", "jit strict", "obvious JAX", "jit obvious", 1e-3),
    ("the same, 1,500 × 20 †", "other jit strict", "obvious JAX", "other jit obvious", 1e-3),
    ("`jit` of naive Bayes, 1,500 × 20 †", "naive", "obvious JAX", "naive obvious", 1e-3),
    ("few-shot gradient", "few-shot", "obvious JAX", "few-shot obvious", 1e-3),
    ("39 lengths, eagerly", "lengths", "the first alone", "one length", 0),
    ("`select.best`, breast cancer", "best", "`GridSearchCV`", "grid search", None),
    ("`select.best`, wine †", "other best", "`GridSearchCV`", "other grid search", None),
    ("Friedman's table", "friedman", "", None, None),
    ("`fit_mixture`", "mixture", "`GaussianMixture`", "mixture peer", None),
    ("`select_mixture`", "select_mixture", "", None, None),
    ("`mcmc.sample`", "mcmc", "", None, None),
    ("`wilks_lambda`", "wilks", "", None, None),
    ("`fit`, 3,000 × 384", "wide", "", None, None),
]


def first_and_second(name):
    return twice(JOBS[name])


def twice(make_job):
    """The seconds that a job takes the first time and the second, and its result."""
    warnings.simplefilter("ignore")
    jax.jit(lambda value: value + 1)(0).block_until_ready()
    job, times = make_job(), []
    for _ in range(2):
        start = time.perf_counter()
        result = jax.block_until_ready(job())
        times.append(time.perf_counter() - start)
    return *times, jax.device_get(result)


@functools.cache
def timed(name):
    firsts, seconds, results = zip(
        *(in_new_process(first_and_second, name) for _ in range(TRIES)), strict=True
    )
    return min(firsts), min(seconds), results[0]


def row(title, name, peer, peer_name, tolerance):
    cold, warm, result = timed(name)
    if peer_name is None:
        return [title, f"{cold:.2f}", f"{warm:.2g}", "", "", "", "", ""]
    peer_cold, peer_warm, expected = timed(peer_name)
    if tolerance is not None:
        require_close(result, expected, tolerance, title)
    times = f"{cold:.2f}", f"{warm:.2g}", peer, f"{peer_cold:.2f}", f"{peer_warm:.2g}"
    return [title, *times, compared(cold, peer_cold), compared(warm, peer_warm)]


def compared(ours, peers):
    return f"{ratio(peers, ours)} faster" if ours < peers else f"{ratio(ours, peers)} slower"


def run():
    method = (
        "Each job runs in a new process, in which JAX has started, without a persistent cache. "
        "Cold is its first run, with all compilation, and warm its second. Both sides get the best "
        f"of {TRIES} processes. The learning curve is of LDA, QDA and naive Bayes for 3 classes at "
        "d = 8: 8 sizes from 60 to 700, 1,000 replications and 500 test rows. The second has 2 "
        "classes at d = 5, 5 sizes from 45 to 720, 600 replications and 300 test rows, and its "
        "methods are lambdas. The few-shot loss is of 8 episodes through QDA with `Ridge(0.5)`, at "
        "d = 48. The lengths run from 100 to 2,000 rows at d = 6, each fitted and scored. The grid "
        "search is of LDA and QDA over 30 shrinkages, with 10 folds. "
        "[Friedman's table](#friedmans-equal-spherical-setting) is below. Other jobs have 600 × 5 "
        "rows in 3 classes. Nothing was tuned to those marked †."
    )
    columns = ["job", "cold, s", "warm, s", "peer", "cold, s", "warm, s", "cold", "warm"]
    return [Table("Whole jobs, from a fresh process", method, columns, [row(*r) for r in ROWS])]


if __name__ == "__main__":
    for name in sys.argv[1:]:
        cold, warm, _ = in_new_process(first_and_second, name)
        print(f"{name}: {cold:.2f} s cold, {warm:.2g} s warm", flush=True)
