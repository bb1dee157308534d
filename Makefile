PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint bench peers schema

demo: .venv/.base
	$(BIN)/tracker demo

# Many tests wait for servers and processes, so three workers keep two cores busy.
test: .venv/.dev
	$(BIN)/python -m pytest -n 3 --dist loadfile --no-loadscope-reorder

lint: .venv/.dev node_modules/.package-lock.json
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm run --silent lint

# TypeScript checks the browser view's scripts. Nothing else needs Node.js.
node_modules/.package-lock.json: package.json package-lock.json
	npm ci --silent --ignore-scripts --no-audit --no-fund

# For example: make bench BENCH="call fit --json figures.json"
bench: .venv/.dev peers
	@$(BIN)/python -m benchmarks $(BENCH)

peers: .venv-peers/.installed

.venv-peers/.installed: benchmarks/peers.txt constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --constraint constraints.txt --requirement $<
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/.base

schema: .venv/.base
	$(BIN)/python -c 'import json, tracker._log.format as f; print(json.dumps(f.json_schema(), indent=1))' > docs/log.schema.json
