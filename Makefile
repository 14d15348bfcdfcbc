PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs install

demo: install
	$(BIN)/sealfed run

test: install
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: install
	$(BIN)/python docs/generate_settings.py

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "sealfed needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12")'
	@printf 'Installing into .venv, which takes a few minutes the first time '
	@$(PYTHON) -m venv .venv
	@{ $(BIN)/pip install --constraint constraints.txt --editable '.[dev]' 2>&1 && touch $@.new; } \
	  | tee .venv/pip.log | while read -r word rest; do [ "$$word" != Collecting ] || printf .; done
	@if [ -e $@.new ]; then mv $@.new $@; echo ' done'; \
	  else echo ' failed'; cat .venv/pip.log >&2; exit 1; fi
