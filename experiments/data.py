"""The reference data sets, and a simulated one."""

import warnings
from pathlib import Path

import numpy as np

import gdajax as gda

REFERENCE = Path(__file__).resolve().parents[2] / "shared" / "reference"


def base_data(seed=0, rows=40, width=3):
    """Three classes, class k ~ N(2.5·e_k, I)."""
    y = np.repeat(np.arange(3), rows)
    return np.random.default_rng(seed).normal(size=(len(y), width)) + 2.5 * np.eye(3, width)[y], y


def fit_quietly(x, y, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gda.FallbackWarning)
        return gda.fit(x, y, **options)


def load_reference(name):
    """A data set with the peers' outputs."""
    with np.load(REFERENCE / f"{name}.npz") as file:
        return dict(file)
