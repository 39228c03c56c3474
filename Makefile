PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint leaderboard gpu

install: .venv/installed

.venv/runnable: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ .venv/runnable

demo: .venv/runnable
	$(BIN)/bench demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist worksteal

# With the Python and the torch that are there: such machines often have no network.
gpu:
	$(PYTHON) -m bench.cli.gpu $(if $(DATA),--data "$(DATA)") $(if $(REPORT),--out "$(REPORT)")

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

leaderboard: install
	for board in leaderboards/measured/*; do $(BIN)/bench leaderboard $$board --out $$board/leaderboard $(FLAGS) || exit; done
