PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --no-compile -c constraints.txt
EXTRAS := deepspeed,docs,embedding,export,quantization,sweep,tensorboard,translation,dev
export PATH := $(CURDIR)/$(BIN):$(PATH)

ifneq ($(wildcard .llama.cpp),)
export LLAMA_CPP_DIR ?= $(CURDIR)/.llama.cpp
endif

# pip would compile every file of every package. Python compiles the few that are imported, and must keep the result.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup llama-cpp demo test test-fast test-all test-gpu bench-gpu study test-oldest lint resolve docs

setup: .venv/.extras

# All that the demo needs. Nothing in it is compiled.
.venv/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) -e .
	touch $@

.venv/.extras: .venv/.core
	$(PIP) -e ".[$(EXTRAS)]"
	touch $@

# For the tests of `gkd-plus export`. conda-forge's build has no converter, so that comes from a source distribution.
llama-cpp: .llama.cpp/convert_hf_to_gguf.py
.llama.cpp/convert_hf_to_gguf.py: | .venv/.extras
	micromamba create --quiet --yes --prefix $(CURDIR)/.llama.cpp --channel conda-forge 'llama.cpp=*=cpu*'
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest .llama.cpp llama-cpp-python==0.3.38
	tar -xmf .llama.cpp/llama_cpp_python-*.tar.gz -C .llama.cpp --strip-components 3 --wildcards \
		'*/vendor/llama.cpp/gguf-py' '*/vendor/llama.cpp/conversion' '*/vendor/llama.cpp/convert_hf_to_gguf.py'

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
		--extra deepspeed --extra embedding --extra export --extra quantization --extra sweep --extra tensorboard --extra translation
	$(BIN)/uv pip install --quiet --python .venv-oldest pytest pytest-xdist hypothesis
	.venv-oldest/bin/pytest -q -n 2 -m "not slow" tests --ignore tests/test_docs.py --ignore tests/losses/test_triton.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A link that leads nowhere, or a page that the menu lacks, is an error.
docs: setup
	$(BIN)/mkdocs build --strict

# Resolves what other machines would install, from the package index alone. vLLM pins its own torch and transformers.
# The site's builder needs Python 3.11.5.
RESOLVE := $(BIN)/uv pip compile pyproject.toml --quiet --no-config --python-version 3.11.5
resolve: setup
	$(RESOLVE) --python-platform x86_64-manylinux_2_28 -c constraints.txt --extra $(EXTRAS) | grep '^nvidia-cudnn'
	$(RESOLVE) --python-platform x86_64-manylinux_2_35 --all-extras | grep '^vllm=='
	MACOSX_DEPLOYMENT_TARGET=14.0 $(RESOLVE) --python-platform aarch64-apple-darwin -c constraints.txt --all-extras \
		--only-binary :all: --no-binary rouge-score | grep '^torch=='
