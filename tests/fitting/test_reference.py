"""Agreement with the stored outputs of MASS, mclust, pamr and scikit-learn on public data."""

import numpy as np
import pytest

import gdajax as gda
from experiments.data import fit_quietly
from tests.support import KINDS, LDA, QDA, close, reference, tolerance

SETS = "iris vowel smarket default default_income crabs fgl satellite khan pima_complete waveform"
MCLUST = dict(zip(["VVV", "EEE", "VVI", "EEI", "VII", "EII"], KINDS, strict=True))


def peers(data):
    """Each stored posterior that comes from a full-rank covariance, with the matching options."""
    options = {"sklearn_gnb": {**MCLUST["VVI"], "unbiased": False}}
    for name, kind in MCLUST.items():
        options[f"mclust_edda_{name}"] = options[f"mclust_mstep_{name}"] = kind | {
            "unbiased": False
        }
    if data["x_train"].shape[1] < len(data["x_train"]):
        for name, kind in ("lda", LDA), ("qda", QDA):
            for method in "moment", "mle":
                plain = options[f"mass_{name}_{method}"] = kind | {"unbiased": method == "moment"}
                options[f"mass_{name}_{method}_prior"] = plain | {
                    "class_prior": data.get("custom_prior")
                }
    return {name: value for name, value in options.items() if f"{name}_posterior" in data}


@pytest.mark.slow
@pytest.mark.parametrize("name", SETS.split())
def test_posteriors(name, dtype):
    data = reference(name)
    x, queries = data["x_train"].astype(dtype), data["x_test"][data["test_rows"]].astype(dtype)
    assert len(peers(data)) >= 4
    for peer, options in peers(data).items():
        posterior = gda.predict_proba(gda.fit(x, data["y_train"], **options), queries)
        assert posterior.dtype == dtype
        assert np.abs(posterior - data[f"{peer}_posterior"]).max() < tolerance(dtype), peer


@pytest.mark.slow
@pytest.mark.parametrize("name", ["iris", "vowel", "crabs", "fgl", "default_income", "satellite"])
def test_fisher_scores_match_mass_up_to_sign(name, x64):
    data = reference(name)
    params = gda.fit(data["x_train"], data["y_train"], shared=True)
    scores, expected = (
        gda.project(params, data["x_test"][data["test_rows"]]),
        data["mass_lda_moment_scores"],
    )
    close(scores * np.sign((scores * expected).sum(0)), expected, 1e-8)
    strengths = data["mass_lda_moment_svd"] ** 2
    close(gda.fisher_basis(params).explained_ratio, strengths / strengths.sum(), 1e-10)


def test_reduced_rank_matches_mass(dtype):
    data = reference("vowel")
    params = gda.reduce_rank(gda.fit(data["x_train"], data["y_train"], shared=True), 2)
    posterior = gda.predict_proba(params, data["x_test"][data["test_rows"]])
    close(posterior, data["mass_lda_moment_dimen2_posterior"], tolerance(dtype))


@pytest.mark.parametrize(("shared", "errors"), [(True, [0.316, 0.556]), (False, [0.011, 0.528])])
def test_published_vowel_errors(shared, errors):
    data = reference("vowel")
    params = gda.fit(data["x_train"], data["y_train"], shared=shared)
    wrong = [
        gda.predict(params, data[f"x_{part}"]) != data[f"y_{part}"] for part in ("train", "test")
    ]
    assert [round(float(w.mean()), 3) for w in wrong] == errors


@pytest.mark.parametrize(
    ("name", "shared", "loss", "table"),
    [
        ("smarket", True, [[0, 1], [1, 0]], [[35, 35], [76, 106]]),
        ("smarket", False, [[0, 1], [1, 0]], [[30, 20], [81, 121]]),
        ("default", True, [[0, 1], [1, 0]], [[9644, 252], [23, 81]]),
        ("default", True, [[0, 4], [1, 0]], [[9432, 138], [235, 195]]),
    ],
)
def test_published_confusion_tables(name, shared, loss, table):
    data = reference(name)
    actions = gda.decide(
        gda.fit(data["x_train"], data["y_train"], shared=shared), data["x_test"], loss
    )
    assert np.bincount(2 * actions + data["y_test"]).reshape(2, 2).tolist() == table


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vowel", "fgl", "khan"])
def test_shrunken_centroids_match_pamr(name, dtype):
    data = reference(name)
    for i, threshold in enumerate(data["pamr_thresholds"]):
        options = MCLUST["EEI"] | {"regularizer": gda.ShrunkenCentroids(threshold)}
        params = gda.fit(data["x_train"], data["y_train"], **options)
        posterior = gda.predict_proba(params, data["x_test"][data["test_rows"]])
        close(posterior, data[f"pamr_t{i}_posterior"], tolerance(dtype))
        assert np.flatnonzero(params.surviving_features).tolist() == sorted(
            data[f"pamr_t{i}_features"]
        )


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_default_fit_classifies_khan(shared):
    data = reference("khan")
    params = fit_quietly(data["x_train"], data["y_train"], shared=shared)
    assert (gda.predict(params, data["x_test"]) == data["y_test"]).mean() >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_default_fit_is_useful_on_fgl(covariance):
    data = reference("fgl")
    with pytest.warns(gda.FallbackWarning, match="class 4"):
        params = gda.fit(data["x_train"], data["y_train"], covariance=covariance)
    assert np.isfinite(gda.log_posterior(params, data["x_test"])).all()
    # The largest class holds 36% of the rows.
    assert (gda.predict(params, data["x_test"]) == data["y_test"]).mean() > 0.5
