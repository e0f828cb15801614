"""Models that are given by their linear discriminants, against SciPy and scikit-learn."""

import io

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special
from sklearn.linear_model import LogisticRegression

import gdajax as gda
from gdajax import calibration, plot, select, simulate
from tests.support import close, random_data

KEY = jax.random.key(0)
X, Y = random_data()
W, B = X[:3], X[3, :3]


@pytest.mark.parametrize("scale", [0, 1e-30, 1, 1e30])
def test_the_posterior_is_the_softmax_at_any_size(scale):
    model = gda.from_linear(scale * W, scale * B, class_prior=[1, 2, 7])
    expected = special.log_softmax(scale * (X @ W.T + B), 1)
    for rows in X, np.float32(X), sparse.csr_array(X):
        close(gda.log_posterior(model, rows), expected, 1e-5 * max(scale, 1))


def test_scikit_learns_coefficients_even_beside_timestamps():
    peer = LogisticRegression().fit(X, Y == 0)
    for parts in (peer.coef_, peer.intercept_), (peer.coef_[0], peer.intercept_[0]):
        close(gda.predict_proba(gda.from_linear(*parts), X), peer.predict_proba(X), 1e-6)
    shift = np.array([1.7e9, 0, 0, 0])
    model = gda.from_linear(peer.coef_, peer.intercept_ - peer.coef_ @ shift)
    gda.save(file := io.BytesIO(), model)
    for own in model, gda.load(io.BytesIO(file.getvalue())):
        for rows in X + shift, sparse.csr_array(X + shift):
            close(gda.predict_proba(own, rows), peer.predict_proba(X), 1e-6)


def test_a_fit_survives_the_round_trip():
    lda = gda.fit(X, Y, shared=True, class_prior=[1, 0, 3])
    model = gda.from_linear(*gda.linear_weights(lda), class_prior=lda.class_prior)
    close(gda.predict_proba(model, X), gda.predict_proba(lda, X), 1e-5)
    other = {"class_prior": [5, 0, 1]}
    close(gda.predict_proba(model, X, **other), gda.predict_proba(lda, X, **other), 1e-5)
    close(gda.decide(model, X, 1 - np.eye(3)), gda.predict(lda, X), 0)
    close(gda.linear_weights(model).weights, gda.linear_weights(lda).weights, 0)
    jax.tree.map(lambda a, b: close(a, b, 1e-5), *(gda.boundary(m, 2, 0) for m in (model, lda)))
    assert select.num_parameters(model) == 5


def test_the_error_is_exact_at_any_size():
    truth, lda = gda.fit(X, Y == 0), gda.fit(X, Y == 0, shared=True)
    weights, intercepts = gda.linear_weights(lda)
    for scale in 1e-30, 1, 1e30:
        model = gda.from_linear(scale * weights, scale * intercepts)
        close(simulate.true_error(KEY, model, truth), [simulate.linear_error(lda, truth), 0], 1e-6)


def test_held_out_scores_and_calibration():
    def method(x, y, weights):
        fitted = gda.fit(x, y, weights=weights, num_classes=3, covariance="diagonal", shared=True)
        return gda.from_linear(*(5 * part for part in gda.linear_weights(fitted)))

    log_p = select.kfold_log_posterior(KEY, method, X, Y)
    better = calibration.calibrate(method(X, Y, None), log_p, Y)
    close(better.class_prior, np.bincount(Y) / len(Y), 1e-6)
    assert gda.metrics.log_loss(gda.log_posterior(better, X), Y) < gda.metrics.log_loss(log_p, Y)


def test_regions_are_drawn():
    ax = plot.decision_regions(gda.from_linear(W[:, :2], B), X[:, :2], Y, mass=None, resolution=20)
    assert any(part.get_gid() == "borders" for part in ax.collections)


def test_frames_are_matched_by_label():
    weights, rows = (pd.DataFrame(part, columns=list("abcd")) for part in (W, X))
    expected = gda.log_posterior(gda.from_linear(W, B), X)
    model = gda.from_linear(weights.iloc[[2, 0, 1]], pd.Series(B).iloc[::-1])
    close(gda.log_posterior(model, rows[list("dcab")]), expected, 1e-5)
    assert gda.from_linear(weights.iloc[0], 0.0).origin.names == tuple("abcd")


def test_what_needs_a_density_is_refused():
    model = gda.from_linear(W, B)
    for call in (
        lambda: gda.log_density(model, X),
        lambda: gda.log_likelihood(model, sparse.csr_array(X)),
        lambda: gda.sample(KEY, model, 3),
        lambda: gda.predict(model, X, observed=np.arange(4) > 0),
        lambda: select.bic(model, X, Y),
        lambda: simulate.bayes_error(KEY, model),
    ):
        with pytest.raises(TypeError, match="from_linear, has posteriors and no density"):
            call()
    for rows in X, sparse.csr_array(X):
        with pytest.raises(ValueError, match="Give from_linear that one"):
            gda.predict(model, rows, class_prior=[1, 1, 2])


def test_bad_values_raise_or_spoil_one_model():
    for parts, message in (
        ((W, B[:2]), "intercepts must have shape"),
        ((W[None], B), "weights must have shape"),
        ((W * np.nan, B), "weights of class 0"),
        ((W * 1e60, B), "beyond the range"),
        ((W, [0, np.inf, 0]), "intercept of class 1"),
    ):
        with pytest.raises(ValueError, match=message):
            gda.from_linear(*parts)
    with pytest.raises(ValueError, match="positive for class 0"):
        gda.from_linear(W, B, class_prior=[0, 1, 1])
    labels = jax.vmap(lambda w: gda.predict(gda.from_linear(w, B), X))(np.stack([W, W * np.inf]))
    assert (labels[0] >= 0).all() and (labels[1] == -1).all()
