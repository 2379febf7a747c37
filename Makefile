PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test notebooks lint install

demo: install  ## Train on generated ratings. Needs no network once installed.
	$(BIN)/python -m rp_jax.main --config=configs/demo.py

test: install
	$(BIN)/pytest -n 2 --dist loadfile $(TESTS)

notebooks: install
	PATH="$(abspath $(BIN)):$$PATH" python tests/run_notebooks.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
