"""`AutoClassifier` beside `select.best`."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.model_selection import GroupKFold, cross_val_predict

import gdajax as gda
from gdajax.sklearn import AutoClassifier
from tests.support import close, random_data

X, Y = random_data(n=36, d=4)
NAMES, GROUPS = np.array([*"abc"])[Y], np.arange(36) % 6


@pytest.mark.slow
def test_it_is_best_with_any_labels_and_survives_pickling():
    frame, prior = pd.DataFrame(np.float32(X), columns=[*"pqrs"]), {"c": 2, "a": 1, "b": 1}
    estimator = AutoClassifier(class_prior=prior).fit(frame, NAMES, groups=GROUPS)
    model, choice = gda.select.best(frame, Y, class_prior=[1, 1, 2], groups=GROUPS)
    estimator, holed = pickle.loads(pickle.dumps(estimator)), frame.assign(q=np.nan)
    close(estimator.predict_proba(frame), gda.predict_proba(model, frame), 1e-6)
    expected = gda.predict_proba(model, holed, observed=holed.notna())
    close(estimator.predict_proba(holed.astype("f4")), expected, 1e-5)
    close(estimator.covariances_, model.covariances, 0)
    close(gda.predict(estimator.model_, frame.iloc[:, ::-1]), gda.predict(model, frame), 0)
    assert estimator.selection_.members == choice.members


def test_groups_can_be_routed_to_it():
    with config_context(enable_metadata_routing=True):
        estimator = AutoClassifier(dtype="float32").set_fit_request(groups=True)
        options = {"cv": GroupKFold(2), "params": {"groups": GROUPS}, "method": "predict_proba"}
        found = cross_val_predict(estimator, X, Y, **options)
    train, test = next(GroupKFold(2).split(X, Y, GROUPS))
    model, _ = gda.select.best(X[train], Y[train], groups=GROUPS[train])
    close(found[test], gda.predict_proba(model, X[test]), 1e-6)
