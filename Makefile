PYTHON ?= python3
BIN := .venv/bin
RUN ?=

.PHONY: demo test lint bench

demo: .venv/installed
	$(BIN)/leverbook analyze $(if $(RUN),"$$RUN")

test: .venv/installed-test
	$(BIN)/pytest -n 2 --dist loadfile --nbmake tests notebooks

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed-test
	$(BIN)/python benchmarks/run.py $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[test,lint]'
	touch $@ .venv/installed
