VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
# With `VENV=`, nothing is installed and PYTHON runs the checkout: make gpu PYTHON=python3 VENV=
VENV ?= .venv
RUN := $(if $(VENV),$(VENV)/bin/python,$(PYTHON)) -m
INSTALLED := $(if $(VENV),$(VENV)/.installed-$(VERSION))

DATA ?= data
SCALE ?= paper
GRID = --data "$(DATA)" --scale $(SCALE) $(if $(METHODS),--methods $(METHODS)) \
	$(if $(LABELS),--labels $(LABELS)) $(if $(SEEDS),--seeds $(SEEDS)) $(FLAGS)

.PHONY: install demo test test-slow lint reproduce-age reproduce-lvef accuracy tables bench gpu

install: $(INSTALLED)

$(VENV)/.installed-$(VERSION): pyproject.toml
	@$(PYTHON) -c "" 2>/dev/null || { echo "$(PYTHON) is missing: get it with 'uv python install \
	$(VERSION)' or from python.org, or name it with PYTHON=/path/to/python." >&2; exit 1; }
	@# An environment of another Python cannot be upgraded in place.
	@if [ -f $(VENV)/pyvenv.cfg ] && [ "$$($(VENV)/bin/python -V)" != "$$($(PYTHON) -V)" ]; \
	then $(PYTHON) -m venv --clear $(VENV); else $(PYTHON) -m venv $(VENV); fi
	$(RUN) pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(RUN) ucvme demo --out runs/demo

test: install
	$(RUN) pytest -q -n 2

test-slow: install
	$(RUN) pytest -q -n 2 -m slow

lint: install
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

reproduce-age: install
	$(RUN) experiments.reproduce age $(GRID)

reproduce-lvef: install
	$(RUN) experiments.reproduce lvef $(GRID)

accuracy: install
	$(RUN) experiments.accuracy.run --data "$(DATA)" $(if $(SETS),--sets $(SETS)) \
		$(if $(SEEDS),--seeds $(SEEDS)) $(FLAGS)
	@$(RUN) experiments.accuracy.table $(FLAGS)

tables: install
	$(RUN) jupyter execute notebooks/*.ipynb
	$(RUN) experiments.accuracy.table

bench: install
	$(RUN) experiments.benchmarks.run $(FLAGS)

gpu: install
	$(RUN) pytest -q -m gpu
	$(RUN) experiments.benchmarks.run --device cuda $(FLAGS)
