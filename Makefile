PYTHON ?= python3
BIN := .venv/bin
# With an NVIDIA driver, install the GPU libraries too. Override with `make install EXTRAS=dev`.
EXTRAS ?= dev$(shell nvidia-smi -L >/dev/null 2>&1 && echo ,gpu)
# The releases that are tested: 2.11 on a GPU, as the gpu extra asks, and 2.13 on a CPU.
TORCH ?= torch==$(if $(findstring gpu,$(EXTRAS)),2.11.0,2.13.0)
# Outside truth for the tests. Only their clients and reference code are run, so they get no dependencies.
PEERS := sglang==0.5.8 autoawq==0.2.7.post3

.PHONY: install demo test lint

install: .venv/.installed

.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "nibbleflow needs Python 3.11 or later: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) '$(TORCH)' --editable '.[$(EXTRAS)]'
	touch $@

.venv/peers: .venv/.installed
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --upgrade --target $@ $(PEERS)
	touch $@

demo: install
	$(BIN)/nibbleflow demo

test: install .venv/peers
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=loadgroup $(if $(SLOW),,-m 'not slow')

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
