PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

DATA ?= data
SCALE ?= paper
GRID = --data "$(DATA)" --scale $(SCALE) $(if $(METHODS),--methods $(METHODS)) \
	$(if $(LABELS),--labels $(LABELS)) $(if $(SEEDS),--seeds $(SEEDS)) $(FLAGS)

.PHONY: install demo test test-slow lint reproduce-age reproduce-lvef tables bench gpu

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/ucvme demo --out runs/demo

test: install
	$(BIN)/pytest -q -n 2

test-slow: install
	$(BIN)/pytest -q -n 2 -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

reproduce-age: install
	$(BIN)/python -m experiments.reproduce age $(GRID)

reproduce-lvef: install
	$(BIN)/python -m experiments.reproduce lvef $(GRID)

tables: install
	$(BIN)/jupyter execute notebooks/*.ipynb

bench: install
	$(BIN)/python -m experiments.benchmarks.run $(FLAGS)

gpu: install
	$(BIN)/pytest -q -m gpu
	$(BIN)/python -m experiments.benchmarks.run --device cuda $(FLAGS)
