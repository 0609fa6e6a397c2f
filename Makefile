PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test lint format benchmark cuda

demo: $(INSTALLED)
	$(BIN)/python examples/one_word.py

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# make benchmark ARGS="--data gsm8k/train.jsonl"
benchmark: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

cuda: $(INSTALLED)
	$(BIN)/python -m benchmarks.cuda $(ARGS)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
