PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
OLDEST = .venv-oldest
NEWEST = .venv-newest
# The newest Python for which numba-cuda has a wheel.
NEWEST_PYTHON = 3.14
CUDA ?= 13
PYTEST = $(BIN)/python -m pytest -q -n auto --dist loadfile
BENCH = $(BIN)/python -m pytest bench -q --benchmark-quiet $(if $(REAL),--real=$(REAL))

.PHONY: demo compile test test-slow test-gpu test-oldest test-newest lint install-check
.PHONY: bench bench-avx2 bench-save bench-compare bench-tiny bench-cores bench-serial bench-gpu

demo: $(VENV)/has-plot
	$(BIN)/python examples/demo.py

compile: $(VENV)/has-plot
	$(BIN)/python -m fastnmm compile

test: $(VENV)/has-test compile
	$(PYTEST) -m "not slow" --ignore tests/gpu

test-slow: $(VENV)/has-test compile
	$(PYTEST) -m slow --ignore tests/gpu

# On a GPU if CuPy finds one, and otherwise in a simulator.
test-gpu: $(VENV)/has-dev compile
	$(PYTEST) tests/gpu

test-oldest: $(OLDEST)/has-oldest
	$(OLDEST)/bin/python -m pytest -q -n auto --dist loadfile -m "not slow" fastnmm tests/inputs \
		tests/means/test_regression.py tests/test_plot.py \
		tests/cli --ignore tests/cli/test_compile.py --ignore tests/cli/test_stopping.py

# Here a deprecation that our own code meets is an error too.
test-newest: $(NEWEST)/has-newest
	$(NEWEST)/bin/python -m pytest -q -n auto --dist loadfile -m "not slow" \
		-o filterwarnings=error::DeprecationWarning:fastnmm -W error::RuntimeWarning \
		fastnmm tests/inputs tests/gpu tests/cli/test_arrays.py tests/cli/test_bayes.py

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/has-peers
	$(BENCH) --write-docs

bench-avx2: $(VENV)/has-peers
	NUMBA_CPU_NAME=x86-64-v3 NUMBA_CPU_FEATURES=+avx2,+fma $(BENCH)

bench-save: $(VENV)/has-peers
	$(BENCH) --benchmark-autosave

bench-compare: $(VENV)/has-peers
	$(BENCH) --benchmark-compare --benchmark-compare-fail=min:20%

bench-tiny: $(VENV)/has-dev
	$(BENCH) --tiny
	$(BIN)/python -m bench.cores --scale 0.01

bench-cores: $(VENV)/has-dev
	$(BIN)/python -m bench.cores --write-docs

bench-serial: $(VENV)/has-dev
	$(BIN)/python -m bench.serial

bench-gpu: $(VENV)/has-cuda$(CUDA)
	$(BIN)/python -m pip install -q torch "jax[cuda$(CUDA)]"
	$(BIN)/python -m bench.gpu

install-check: $(VENV)/has-dev
	$(BIN)/python scripts/check_install.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-peers: $(VENV)/has-dev
	$(BIN)/python -m pip install -q mkl_random || echo "mkl_random does not install here: its rows will be skipped"
	touch $@

$(OLDEST)/has-oldest: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/python scripts/oldest_versions.py > $(OLDEST)/constraints.txt
	$(OLDEST)/bin/python -m pip install -q -c $(OLDEST)/constraints.txt -e ".[test]"
	touch $@

# Where that Python is not installed, micromamba fetches it from conda-forge.
$(NEWEST)/has-newest: pyproject.toml
	rm -rf $(NEWEST)
	python$(NEWEST_PYTHON) -m venv $(NEWEST) 2> /dev/null || \
		micromamba create -q -y -p "$(abspath $(NEWEST))" -c conda-forge python=$(NEWEST_PYTHON) pip
	$(NEWEST)/bin/python -m pip install -q -e ".[dev]"
	touch $@

.PRECIOUS: $(VENV)/has-%
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
