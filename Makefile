PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
INPUTS := pyproject.toml setup.py constraints.txt $(wildcard shard/tokenloom_shard/kernels/c/*)

# Python caches only the modules that are used, which is quicker than pip compiling them all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-all lint stubs gpu-check

# Flags go in ARGS: make serve ARGS="--port 8000"
serve: .venv/serve.stamp
	@exec $(BIN)/tokenloom serve $(ARGS)

test: .venv/dev.stamp
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow" $(ARGS)

test-all: .venv/dev.stamp
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs a GPU and no network. It installs nothing: it uses .venv if there is one, and otherwise what $(PYTHON) has.
gpu-check: export PYTHONPATH := proto:text:shard:$(PYTHONPATH)
gpu-check: RUN := $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu-check:
	@$(RUN) -c "import sys, torch; sys.exit(not torch.cuda.is_available() and 'torch sees no GPU' or 0)"
	$(RUN) -m pytest --confcutdir tests/gpu tests/gpu
	$(RUN) -m benchmarks.shard

# Generated code refuses a runtime older than its generator, so this is the oldest one that pyproject.toml allows.
stubs:
	$(PYTHON) -m venv build/protoc
	build/protoc/bin/pip install --quiet grpcio-tools==1.66.2 'setuptools<80'
	cd proto && ../build/protoc/bin/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. --grpc_python_out=. \
		tokenloom_proto/v1/shard.proto tokenloom_proto/tgi/generate.proto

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
