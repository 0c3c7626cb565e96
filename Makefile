PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
BENCH = $(BIN)/python -m pytest bench -q --benchmark-quiet $(if $(REAL),--real=$(REAL))

.PHONY: demo compile test lint bench bench-avx2 bench-save bench-compare bench-tiny install-check

demo: $(VENV)/has-plot
	$(BIN)/python examples/demo.py

compile: $(VENV)/has-plot
	$(BIN)/python -m fastnmm compile

test: $(VENV)/has-test compile
	$(BIN)/python -m pytest -q --cov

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

install-check: $(VENV)/has-dev
	$(BIN)/python scripts/check_install.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-peers: $(VENV)/has-dev
	$(BIN)/python -m pip install -q mkl_random || echo "mkl_random does not install here: its rows will be skipped"
	touch $@

.PRECIOUS: $(VENV)/has-%
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
