PYTHON ?= python3
MICROMAMBA ?= micromamba
BIN := .venv/bin

.PHONY: demo docs test test-oldest test-install references bench calibrate reproduce

demo: .venv/.data
	MPLBACKEND=Agg $(BIN)/python examples/demo.py

test: .venv/.test .venv/.docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile
	$(MAKE) docs

# Runs every example. The manual opens at build/manual/index.html.
docs: .venv/.docs
	OPENBLAS_NUM_THREADS=1 $(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet --jobs 2 \
		--doctree-dir build/doctrees docs build/manual

# The tests again, with each dependency at the lower bound that setup.cfg gives it.
test-oldest:
	$(PYTHON) -m venv --clear .venv-oldest
	sed -nE 's/^ +([a-z-]+)(\[.*\])?>=/\1==/p' setup.cfg > .venv-oldest/bounds.txt
	.venv-oldest/bin/python -m pip install --quiet --constraint .venv-oldest/bounds.txt -e ".[test]"
	NUMBA_CACHE_DIR=.venv-oldest/kernels OPENBLAS_NUM_THREADS=1 .venv-oldest/bin/pytest -n 2 --dist loadfile

test-install:
	.ci/check-install

# Rewrites the numbers from R that tests compare with. `SCRIPTS="lme4 coxph"` runs only those.
references: .venv/.data .venv-r/.installed .venv-coxme/.installed
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m tests.references .venv-r/bin/Rscript \
		.venv-coxme/bin/Rscript $(SCRIPTS)

# `make bench ROWS="S1 A6"` prints some rows only.
bench: .venv/.data .venv-peers/.installed .venv-r/.installed .venv-coxme/.installed
	$(BIN)/python -m benchmarks $(ROWS)

# `make calibrate OPTIONS="cure --designs 500"` runs part of one study, and records nothing.
calibrate: .venv/.data
	$(BIN)/python -m benchmarks.calibration $(OPTIONS)

# `make reproduce OPTIONS=--quick` only checks that every study runs.
reproduce: .venv/.data
	$(BIN)/python -m benchmarks.reproduction $(OPTIONS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.data .venv/.docs .venv/.test: .venv/.%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

.venv-peers/.installed: benchmarks/peer-requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement $<
	touch $@

.venv-r/.installed .venv-coxme/.installed: .venv-%/.installed: tests/references/%-packages.txt
	@command -v $(MICROMAMBA) >/dev/null || { \
		echo "R is installed by micromamba, which is not on PATH. Get it with"; \
		echo "'brew install micromamba' or 'conda install -c conda-forge micromamba', or see"; \
		echo "'Micromamba Installation' in Mamba's manual. MICROMAMBA=/its/path names a copy."; \
		exit 1; } >&2
	rm -rf $(@D)
	$(MICROMAMBA) create --yes --quiet --prefix "$(CURDIR)/$(@D)" \
		--override-channels --channel conda-forge --file $<
	touch $@
