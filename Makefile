PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup demo test lint

setup: .venv/.installed

# torch goes first, because DeepSpeed's build looks for it.
.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e ".[deepspeed,embedding,quantization,tensorboard,dev]"
	touch $@

demo: setup
	$(BIN)/gkd-plus gkd --config recipes/demo.yaml
	$(BIN)/gkd-plus report runs/demo

test: setup
	$(BIN)/pytest -q -n 2

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
