"""Estimators that the first release pickled still work, and new pickles name no model's class."""

import io
import pickle
import pickletools
import subprocess
import sys

import numpy as np
import pytest
from sklearn.base import clone

import gdajax as gda
from examples.exchangeable import Exchangeable
from gdajax.sklearn import BayesianClassifier, GaussianClassifier
from gdajax.storage.schema import MOVED
from tests.fixtures.generate import FOLDER
from tests.fixtures.pickle_estimators import data
from tests.support import close

RELEASED = FOLDER / "v1" / "estimators.pkl"


def modules_in(pickled):
    words = (argument for _, argument, _ in pickletools.genops(pickled))
    return {word for word in words if isinstance(word, str) and word.startswith("gdajax")}


def test_released_estimators_predict_as_they_did_and_pickle_again():
    for estimator, x, expected in pickle.loads(RELEASED.read_bytes()):
        close(estimator.predict_proba(x), expected, 1e-5)
        again = pickle.loads(pickle.dumps(estimator))
        close(again.predict_proba(x), estimator.predict_proba(x), 0)
        assert repr(clone(again)) == repr(estimator)


def test_a_released_estimator_goes_on_learning_with_its_regularizer():
    estimator = pickle.loads(RELEASED.read_bytes())[0][0]
    x, y = data(3)
    expected = clone(estimator).fit(np.r_[x, 2 * x], np.r_[y, y])
    close(estimator.partial_fit(2 * x, y).predict_proba(x), expected.predict_proba(x), 1e-10)


def test_a_released_pickle_loads_in_a_process_that_has_imported_nothing():
    script = f"import pickle; print(len(pickle.load(open({str(RELEASED)!r}, 'rb'))))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "11"


def test_the_table_of_moved_classes_is_what_the_release_needs():
    # A Student was never part of an estimator, but could be pickled like the other models.
    assert set(MOVED) - modules_in(RELEASED.read_bytes()) == {"gdajax.student"}
    assert pickle.loads(b"cgdajax.student\nStudent\n.") is gda.Student
    with pytest.raises(ModuleNotFoundError):
        import gdajax.estimation  # noqa: F401


@pytest.mark.parametrize("estimator", [GaussianClassifier(), BayesianClassifier()], ids=repr)
def test_a_new_pickle_holds_its_model_in_the_saved_format(estimator):
    estimator.fit(*data(3))
    assert modules_in(pickle.dumps(estimator)) == {type(estimator).__module__}
    state = estimator.__getstate__()
    state["_model"][0]["version"] += 1
    with pytest.raises(gda.FormatError, match="Upgrade gdajax"):
        clone(estimator).__setstate__(state)


def test_a_kind_of_the_users_own_is_pickled_but_not_saved():
    x, y = data(3)
    estimator = GaussianClassifier(covariance=Exchangeable()).fit(x, y)
    again = pickle.loads(pickle.dumps(estimator))
    close(again.predict_proba(x), estimator.predict_proba(x), 0)
    assert again.model_.kind == Exchangeable()
    with pytest.raises(TypeError, match=r"Exchangeable\(\) is not part of the saved format"):
        gda.save(io.BytesIO(), estimator.model_)
