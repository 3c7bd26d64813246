# Each target sets up $(VENV) itself. It needs only make and Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
GPU_VENV ?= .venv-gpu
SOAK ?= 1
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --dist worksteal

.PHONY: demo dream test test-long soak lint docs bench bench-memory gpu gpu-found gpu-test gpu-bench check-llm check-gpt2 check-resnet bench-llm torch-numbers

demo: $(VENV)/.examples
	$(BIN)/python examples/actor_critic.py $(ARGS)

dream: $(VENV)/.examples
	$(BIN)/python examples/dreamer $(ARGS)

test: lint
	$(PYTEST) --maxprocesses 8 -m "not long" $(ARGS)

test-long: $(VENV)/.dev
	$(PYTEST) --maxprocesses 8 -m long $(ARGS)

# Compiles for an H100, with no GPU. Its environment is its own, and needs Python 3.12 or later.
.PHONY: test-gpu-compiler
test-gpu-compiler:
	$(MAKE) VENV=.venv-gpu-compiler .venv-gpu-compiler/.test-gpu-compiler
	JAX_PLATFORMS=cpu .venv-gpu-compiler/bin/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal tests/gpu $(ARGS)

soak: $(VENV)/.dev
	CELLAX_SOAK=$(SOAK) $(PYTEST) tests/oracle tests/life tests/calls tests/budgets $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/run.py $(ARGS)

bench-memory: $(VENV)/.bench
	$(BIN)/python -m benchmarks.memory.chart $(ARGS)

# On an NVIDIA GPU, in an environment of its own: the tests, and then the benchmarks.
gpu:
	$(MAKE) gpu-test
	$(MAKE) gpu-bench

gpu-test gpu-bench: export JAX_PLATFORMS = cuda,cpu

gpu-test: gpu-found
	$(GPU_VENV)/bin/python -m pytest -q -n auto --maxprocesses 16 --dist worksteal $(ARGS)

gpu-bench: gpu-found
	$(GPU_VENV)/bin/python benchmarks/run.py --gpu $(ARGS)

gpu-found:
	$(MAKE) VENV=$(GPU_VENV) $(GPU_VENV)/.gpu
	$(GPU_VENV)/bin/python -c "import jax; print(jax.devices('gpu')[0].device_kind)"

# These download a model, and install PyTorch.
check-llm: $(VENV)/.llm
	$(BIN)/python -m benchmarks.llm check

check-gpt2: $(VENV)/.llm
	$(BIN)/python -m benchmarks.llm gpt2

check-resnet: $(VENV)/.llm
	$(BIN)/python -m benchmarks.resnet.check

bench-llm: $(VENV)/.llm
	$(BIN)/python -m benchmarks.llm $(ARGS)

# Installs PyTorch, and writes anew the numbers that `make test` holds the layers to.
torch-numbers: $(VENV)/.torch
	$(BIN)/python tests/nn/torch_numbers.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One marker file for each extra that is installed.
.PRECIOUS: $(VENV)/.%
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e ".[$*]"
	touch $@
