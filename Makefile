PYTHON ?= python3
BIN := .venv/bin
RUN ?=
PIP_FLAGS ?=

# The tests start Python hundreds of times, and each start would compile again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-long lint bench docs

demo: .venv/installed
	$(BIN)/leverbook analyze $(if $(RUN),"$$RUN")

test: .venv/installed-test
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder --nbmake -m "not long" tests notebooks

test-quick: .venv/installed-test
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow and not long" tests

test-long: .venv/installed-test
	$(BIN)/pytest -n 2 --dist loadfile --nbmake -m long tests

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache importlinter.toml
	$(BIN)/mypy

bench: .venv/installed-test
	$(BIN)/python benchmarks/run.py $(ONLY)

docs: .venv/installed
	$(BIN)/python docs/make_api.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-test: pyproject.toml | $(BIN)/python
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(BIN)/python -m pip install --quiet $(PIP_FLAGS) --editable '.[test,lint]'
	touch $@ .venv/installed
