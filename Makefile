PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --no-compile -c constraints.txt
EXTRAS := deepspeed,embedding,quantization,sweep,tensorboard,translation,dev
export PATH := $(CURDIR)/$(BIN):$(PATH)

# pip would compile every file of every package. Python compiles the few that are imported, and must keep the result.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-fast test-all test-gpu bench-gpu study test-oldest lint resolve

setup: .venv/.extras

# All that the demo needs. Nothing in it is compiled.
.venv/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) -e .
	touch $@

.venv/.extras: .venv/.core
	$(PIP) -e ".[$(EXTRAS)]"
	touch $@

# One process can use only one GPU, so the demo takes the first that is visible.
demo: .venv/.core
	gpus=$${CUDA_VISIBLE_DEVICES-0}; CUDA_VISIBLE_DEVICES=$${gpus%%,*} $(BIN)/gkd-plus gkd --config recipes/demo.yaml
	$(BIN)/gkd-plus report runs/demo

# These run on the CPU on every machine.
test: setup
	$(BIN)/pytest -q -n 2 -m "not slow"

test-fast: setup
	$(BIN)/pytest -q -n 2 -m "not slow" tests/test_step.py tests/generation tests/golden tests/layouts tests/stored \
		tests/losses/test_losses.py tests/models/test_head.py tests/models/test_one_call.py tests/trainers/test_numbers.py

test-all: setup
	$(BIN)/pytest -q -n 2

test-gpu: setup
	GKD_PLUS_TEST_GPU=1 $(BIN)/pytest -q tests/losses/test_triton.py tests/generation/test_vllm.py
	$(BIN)/gkd-plus check

bench-gpu: setup
	$(BIN)/python benchmarks/gpu.py

# It runs only what benchmarks/results/study.jsonl lacks.
study: setup
	GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(BIN)/python -m benchmarks.study.run

# The core tests, on the lowest version of each dependency that pyproject.toml allows.
test-oldest: setup
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-oldest
	$(BIN)/uv pip install --quiet --python .venv-oldest --resolution lowest-direct -r pyproject.toml \
		--extra deepspeed --extra embedding --extra quantization --extra sweep --extra tensorboard --extra translation
	$(BIN)/uv pip install --quiet --python .venv-oldest pytest pytest-xdist hypothesis
	.venv-oldest/bin/pytest -q -n 2 -m "not slow" tests --ignore tests/test_docs.py --ignore tests/losses/test_triton.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Resolves what other machines would install, from the package index alone. vLLM pins its own torch and transformers.
RESOLVE := $(BIN)/uv pip compile pyproject.toml --quiet --no-config --python-version 3.11
resolve: setup
	$(RESOLVE) --python-platform x86_64-manylinux_2_28 -c constraints.txt --extra $(EXTRAS) | grep '^nvidia-cudnn'
	$(RESOLVE) --python-platform x86_64-manylinux_2_35 --all-extras | grep '^vllm=='
	MACOSX_DEPLOYMENT_TARGET=14.0 $(RESOLVE) --python-platform aarch64-apple-darwin -c constraints.txt --all-extras \
		--only-binary :all: --no-binary rouge-score | grep '^torch=='
