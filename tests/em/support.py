"""Data and a textbook EM for the tests of the EM fits."""

import warnings

import jax
import numpy as np
from scipy import special

import gdajax as gda
from tests.support import gaussian_log_joint

KEY = jax.random.key(0)


def two_modes(seed=0, gap=6.0):
    """The shape of the base data, (120, 3) in three classes, each with two modes."""
    rng, y = np.random.default_rng(seed), np.repeat(np.arange(3), 40)
    modes = np.tile(np.arange(40) % 2, 3)
    x = rng.normal(size=(120, 3)) + 2.5 * np.eye(3)[y]
    return x + gap * (modes[:, None] - 0.5) * np.eye(3)[(y + 1) % 3], y, modes


def with_holes(x, seed=0, share=0.25):
    return np.where(np.random.default_rng(seed).random(x.shape) < share, np.nan, x)


def quietly(function, *arguments, **options):
    with warnings.catch_warnings():
        for category in gda.FallbackWarning, gda.CollapseWarning, gda.ConvergenceWarning:
            warnings.simplefilter("ignore", category)
        return function(*arguments, **options)


def climbs(info, slack=1e-10):
    history = np.asarray(info.history, float)
    return np.isfinite(history).all() and np.diff(history).min() >= -slack * abs(history[-1])


def textbook_m_step(x, shares, covariance="full", shared=False):
    """Joint weights `(K, M)`, means and dense covariances from shares `(n, K, M)`."""
    counts, identity = shares.sum(0), np.eye(x.shape[1])
    means = np.einsum("nkm,nd->kmd", shares, x) / counts[..., None]
    residuals = x[:, None, None] - means
    scatters = np.einsum("nkm,nkmi,nkmj->kmij", shares, residuals, residuals)
    axes = {False: (), "class": (1,), True: (0, 1)}[shared]
    matrices = scatters.sum(axes, keepdims=True) / counts[..., None, None].sum(axes, keepdims=True)
    if covariance == "diagonal":
        matrices = matrices * identity
    elif covariance == "spherical":
        matrices = np.einsum("kmii->km", matrices)[..., None, None] / len(identity) * identity
    return counts / counts.sum(), means, np.broadcast_to(matrices, scatters.shape)


def textbook_e_step(x, allowed, joint, means, matrices):
    """Shares `(n, K, M)` and each row's log-likelihood, over the `allowed` classes `(n, K)`."""
    width = x.shape[1]
    flat = np.ravel(joint), np.reshape(means, (-1, width)), np.reshape(matrices, (-1, width, width))
    scores = gaussian_log_joint(*flat, x).reshape(len(x), *np.shape(joint))
    scores = np.where(allowed[..., None], scores, -np.inf)
    totals = special.logsumexp(scores, (1, 2))
    return np.exp(scores - totals[:, None, None]), totals


def parts_of(model):
    """A mixture as the textbook steps take it."""
    joint = np.asarray(model.class_prior)[:, None] * np.asarray(model.mixing)
    return joint, np.asarray(model.means), np.asarray(model.covariances)
