"""What `best` achieves on real data, beside tuned logistic regression."""

import numpy as np
import pytest

from experiments import conformal, prediction
from tests.support import reference

HARDEST = "digits:20", "more/meats"


def scores(*names):
    reference("more/meats")  # It skips if the data is not there.
    results = []
    for name, x, y, *test in prediction.suite(*names):
        fits = prediction.fit_best, prediction.fit_logistic
        ours, peers = (prediction.error_and_loss(fit(x, y), *test) for fit in fits)
        assert ours[1] <= 2 * peers[1] + 0.1, name
        results.append(ours)
    return np.array(results)


@pytest.mark.slow
def test_few_images_and_spectra():
    assert (scores(*HARDEST)[:, 0] < [0.12, 0.1]).all()


@pytest.mark.slow
def test_the_whole_suite():
    error, loss = scores().mean(0)
    assert error <= 0.115 and loss <= 0.36


@pytest.mark.slow
def test_conformal_sets_and_alarms_of_the_chosen_model():
    data = reference("more/intents")
    figures = conformal.intents(prediction.fit_best(data["x_train"], data["y_train"]), data)
    assert figures["coverage"].mean() > 0.985 and figures["set size"].mean() < 1.5
    assert figures["outliers flagged"].mean() > 0.88
