import jax
import numpy as np
import pytest

from gdajax._base import programs


@pytest.fixture(autouse=True)
def _keep_programs(monkeypatch):
    """Tests that count compilations must not meet a release of old programs by chance."""
    monkeypatch.setattr(programs, "MOST_PROGRAMS", np.inf)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[np.float32, np.float64], ids=["f32", "f64"])
def dtype(request):
    """Each float type, with JAX set up as its users would have it."""
    with jax.enable_x64(request.param is np.float64):
        yield request.param
