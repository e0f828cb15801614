"""Run by a Python that has gdajax installed without extras, away from the checkout."""

import importlib
import importlib.util
import tempfile
from pathlib import Path

import gdajax as gda

package = Path(gda.__file__).parent
assert "site-packages" in package.parts and (package / "py.typed").exists()
assert not any(map(importlib.util.find_spec, ["numpyro", "optax", "sklearn", "matplotlib"]))

params = gda.fit([[-2.0], [0.0], [0.0], [2.0]], [0, 0, 1, 1], shared=True)
with tempfile.TemporaryDirectory() as folder:
    gda.save(f"{folder}/model.npz", params)
    params = gda.load(f"{folder}/model.npz")
assert abs(gda.predict_proba(params, [0.5])[1] - 0.6224593) < 1e-6

for module, extra in ("mcmc", "numpyro"), ("sklearn", "sklearn"), ("plot", "plot"):
    try:
        importlib.import_module(f"gdajax.{module}")
    except ImportError as error:
        assert f"[{extra}]" in str(error), error
    else:
        raise AssertionError(f"gdajax.{module} was imported without its extra")
print(f"gdajax works from {package}")
