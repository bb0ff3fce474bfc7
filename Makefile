# Every target first sets up what it needs, in .venv, .venv-oldest or (for the docs) .quarto-env.
PYTHON ?= python3
QUARTO_ENV ?= $(CURDIR)/.quarto-env
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))

BIN := .venv/bin
INSTALLED := .venv/.installed
OLDEST := .venv-oldest
TWO_WORKERS := -n 2 --dist loadgroup --no-loadscope-reorder
PYTEST := $(BIN)/pytest $(TWO_WORKERS)
WITH_QUARTO = "$(CONDA)" run -p "$(QUARTO_ENV)"

.PHONY: demo test test-oldest docs bench lint install quarto

demo: $(INSTALLED)
	$(BIN)/python tools/demo.py

# With one GPU the tests run on virtual devices, which hide it, so those that need it get a run of their own.
test: $(INSTALLED)
	$(PYTEST)
	@if [ "$$($(BIN)/python -c 'import torch; print(torch.cuda.device_count())')" = 1 ]; then \
		BLURR_MP_TEST_DEVICES=cuda $(BIN)/pytest -m gpu; \
	fi

# The tests that need one process, on the oldest libraries that settings.ini accepts, in a virtual environment of their own.
test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest $(TWO_WORKERS) --ignore tests/ranks

docs: $(INSTALLED) quarto
	PATH="$(CURDIR)/$(BIN):$$PATH" $(WITH_QUARTO) "$(CURDIR)/$(BIN)/nbdev-docs"
	PATH="$(CURDIR)/$(BIN):$$PATH" $(WITH_QUARTO) "$(CURDIR)/$(BIN)/nbdev-readme"

# After the tables come the cases of the tests' matrices that `make test` leaves out.
bench: $(INSTALLED)
	$(BIN)/python benchmarks/run.py
	BLURR_MP_TEST_SWEEPS=1 $(PYTEST) -m sweep

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

install: $(INSTALLED)

$(INSTALLED): settings.ini setup.py pyproject.toml constraints.txt
	@test -x $(BIN)/pip || $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "blurr_mp needs Python 3.11 or newer. Name one: make PYTHON=python3.11" >&2; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

$(OLDEST)/.installed: settings.ini setup.py pyproject.toml constraints-oldest.txt
	test -x $(OLDEST)/bin/pip || $(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --constraint constraints-oldest.txt --editable '.[dev]'
	touch $@

quarto:
	@test -n "$(CONDA)" || { echo "The docs need Quarto from conda-forge. Install micromamba or conda." >&2; exit 1; }
	test -x "$(QUARTO_ENV)/bin/quarto" || "$(CONDA)" create -y -p "$(QUARTO_ENV)" --override-channels -c conda-forge quarto
