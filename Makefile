PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-gpu lint results

install: .venv/.installed

.venv/.installed: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/picca-tui run demo $(ARGS)

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

test-gpu: install
	$(BIN)/pytest -m gpu $(ARGS)

results: install
	$(if $(DATA),,$(error give the folder of X-TAIL's sets, as in: make results DATA=~/data))
	$(BIN)/python -m benchmarks.methods.results "$(DATA)" $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
