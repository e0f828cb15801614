PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
TESTS ?=
# CI includes the tests that are marked slow, and a run of named tests the exhaustive ones too.
QUICK = $(if $(TESTS),,-m "not exhaustive$(if $(CI),, and not slow)")

.PHONY: demo test lint notebooks reference bench

demo: $(VENV)/.sklearn
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile $(QUICK) $(TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# NOTEBOOK_FLAGS=--inplace saves the new outputs.
notebooks: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute $(NOTEBOOK_FLAGS) notebooks/*.ipynb

reference: $(VENV)/.dev
	$(BIN)/pdoc --docformat google --output-directory site gdajax gdajax.mcmc gdajax.plot gdajax.sklearn

# Those two variables would slow the peers' BLAS.
bench: $(VENV)/.bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Install the project with one extra.
$(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
