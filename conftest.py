"""Settings for the whole suite, doctests included."""

import gc
import os
from importlib.util import find_spec
from pathlib import Path

import jax
import pytest

from tests import shapes
from tests.exhaustive import is_repeat

# The suite's time is nearly all compilation of small programs, which these flags cut severalfold.
# GDAJAX_DEFAULT_COMPILER=1 tests the programs exactly as users get them.
if not os.environ.get("GDAJAX_DEFAULT_COMPILER"):
    flags = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
    flags.append("--xla_llvm_disable_expensive_passes=true")
    flags.append("--xla_backend_extra_options=xla_cpu_disable_tiled_emitter")
    if find_spec("jax_plugins"):  # A GPU's compiler needs its optimiser.
        flags = ["--xla_gpu_autotune_level=0"]
    os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers share any GPU.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Idle threads would spin on the others' cores.
jax.config.update("jax_traceback_in_locations_limit", 0)
# Tests share their compiled programs, with each other and with later runs.
if not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
    jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parent / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(200_000)  # Tracing makes very many small objects.

# The shapes in the annotations are checked at each call, which under jit means each trace.
shapes.check_imports_of("gdajax")


def pytest_configure(config):
    # In pyproject.toml, these filters would import gdajax before that hook is in place.
    for rule in (
        "error::gdajax.FallbackWarning",
        "error::gdajax.PrecisionWarning",
        "error::RuntimeWarning:gdajax",
        "ignore::gdajax.FewRowsWarning",
    ):
        config.addinivalue_line("filterwarnings", rule)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if is_repeat(item.nodeid):
            item.add_marker("exhaustive")


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Thousands of live programs would exhaust the process's memory mappings."""
    yield
    mappings = Path("/proc/self/maps")
    if not mappings.exists() or mappings.read_bytes().count(b"\n") > 20_000:
        jax.clear_caches()
