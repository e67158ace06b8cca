PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
INPUTS := pyproject.toml setup.py constraints.txt $(wildcard shard/tokenloom_shard/kernels/c/*)

# Python caches only the modules that are used, which is quicker than pip compiling them all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-slow test-all lint stubs gpu-rehearsal gpu-variants gpu-wheels gpu-check

# Flags go in ARGS: make serve ARGS="--port 8000"
serve: .venv/serve.stamp
	@exec $(BIN)/tokenloom serve $(ARGS)

test: .venv/dev.stamp
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow" $(ARGS)

test-slow: .venv/dev.stamp
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow $(ARGS)

test-all: .venv/dev.stamp
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs no GPU. It runs real shapes on a stand-in card, and compiles a sample of their kernels for six real ones.
gpu-rehearsal: .venv/dev.stamp
	$(BIN)/pytest --numprocesses 2 --dist worksteal -raP --confcutdir tests/rehearsal tests/rehearsal $(ARGS)

# Compiles all of those kernels.
gpu-variants:
	ALL_VARIANTS=1 $(MAKE) gpu-rehearsal ARGS="-k test_compiling $(ARGS)"

WHEELS := build/gpu-wheels
RESULTS ?= build/gpu-check.txt

# Packs what a GPU host without a network lacks. Copy the folder there with the source tree.
gpu-wheels:
	$(PYTHON) -m tests.gpu.wheels $(WHEELS)

# Needs a GPU and no network: make gpu-check STAGES="smoke benchmark" RESULTS=results.txt
# It uses .venv, unless there is none or PYTHON is given. Then it adds the packed wheels to what that Python has.
gpu-check: VENV_PYTHON := $(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python))
gpu-check:
	@exec $(or $(VENV_PYTHON),$(PYTHON)) -m tests.gpu.stages $(STAGES) --results "$(RESULTS)" \
		$(if $(VENV_PYTHON),,--wheels $(WHEELS))

# Generated code refuses a runtime older than its generator, so this is the oldest one that pyproject.toml allows.
stubs:
	$(PYTHON) -m venv build/protoc
	build/protoc/bin/pip install --quiet grpcio-tools==1.66.2 'setuptools<80'
	cd proto && ../build/protoc/bin/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. --grpc_python_out=. \
		tokenloom_proto/v1/shard.proto tokenloom_proto/tgi/generate.proto
	cd proto && ../build/protoc/bin/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. \
		tokenloom_proto/internal/ranks.proto

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/serve.stamp: $(INPUTS) | $(BIN)/pip
	@echo "Installing tokenloom into .venv (a few minutes the first time)"
	$(PIP) --editable .
	@touch $@

.venv/dev.stamp: $(INPUTS) | $(BIN)/pip
	$(PIP) --no-compile --editable '.[dev]'
	$(PIP) --no-deps text-generation  # TGI's client; it pins an old huggingface_hub that it does not need
	@touch $@ .venv/serve.stamp
