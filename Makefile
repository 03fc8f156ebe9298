PYTHON ?= python3
BIN := .venv/bin
TORCH := 2.13.0
CUDA_BIN := .venv-cuda/bin
CUDA_INSTALL ?= $(CUDA_BIN)/pip install
# The Space's Python. pyenv may have one that is not on PATH.
SPACE_PYTHON ?= $(firstword $(wildcard $(HOME)/.pyenv/versions/3.12*/bin/python) python3.12)

.PHONY: run test test-fast test-cuda lint

run: .venv/.ready
	$(BIN)/python app.py

test: .venv/.ready-dev
	$(BIN)/pytest -n 3 --dist worksteal

test-fast: .venv/.ready-dev
	$(BIN)/pytest -n 2 -m "not slow"

test-cuda: .venv-cuda/.ready
	$(CUDA_BIN)/pytest -n 2 --dist worksteal --confcutdir tests/cuda tests/cuda

lint: .venv/.ready-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# On Linux, plain torch brings gigabytes of CUDA. With no NVIDIA driver, take a CPU build if pip's own sources
# or PyTorch's index have one. A torch that is already installed, such as a ROCm build, is left alone.
.venv/.ready: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "nanogpt needs Python 3.11: set PYTHON=")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@$(BIN)/pip show -q torch 2>/dev/null || command -v nvidia-smi >/dev/null || test "$$(uname)" != Linux \
		|| $(BIN)/pip install -q "torch==$(TORCH)+cpu" 2>/dev/null \
		|| $(BIN)/pip install -q --retries 1 --index-url https://download.pytorch.org/whl/cpu "torch==$(TORCH)" \
		|| echo "No CPU build of torch was found, so the default one is installed."
	$(BIN)/pip install -q -e .
	touch $@

.venv/.ready-dev: .venv/.ready
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

# What a ZeroGPU Space installs, with the CUDA build of torch: about 6 GB. `===` rules out a `+cpu` build.
.venv-cuda/.ready: requirements.txt
	@test -x $(CUDA_BIN)/python || $(SPACE_PYTHON) -m venv .venv-cuda \
		|| { echo "make test-cuda needs Python 3.12: set SPACE_PYTHON="; exit 1; }
	$(CUDA_INSTALL) -q "torch===$(TORCH)" "gradio[oauth,mcp]" spaces -r requirements.txt pytest pytest-xdist
	touch $@
