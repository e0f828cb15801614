"""What `import gdajax` gives, and what it leaves unloaded."""

import subprocess
import sys

import pytest

import gdajax as gda

OPTIONAL = {"numpyro", "optax", "sklearn", "matplotlib", "arviz", "pandas", "tqdm"}


def test_the_public_names_load_no_optional_package():
    script = "import sys; from gdajax import *; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "gdajax.em" in loaded and not OPTIONAL & set(loaded)


def test_names_that_load_on_first_use():
    from gdajax.em import fit_mixture
    from gdajax.sklearn import GaussianClassifier

    assert gda.fit_mixture is fit_mixture and gda.sklearn.GaussianClassifier is GaussianClassifier
    assert {"fit", "fit_mixture", "bayes"} <= set(dir(gda))
    with pytest.raises(AttributeError, match="fit_mixtures"):
        _ = gda.fit_mixtures
