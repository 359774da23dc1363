PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint browser gpu

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	DS_BUILD_OPS=0 $(BIN)/pip install --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/beit-adapt demo --out runs/demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# One test opens a report in Chromium. On a Debian machine that runs as root, it is installed; elsewhere it is optional.
browser:
	@command -v chromium >/dev/null || [ "$$(id -u)" != 0 ] || ! command -v apt-get >/dev/null || \
		{ apt-get update -qq && apt-get install -qq --yes --no-install-recommends chromium; }

# A file stays in one process, so that its fixtures are made once.
test: lint browser
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder

gpu: install
	$(BIN)/pytest -q -m gpu
	$(BIN)/python -m benchmarks.speed --out runs/benchmarks/$$(date +%F-%H%M%S)
