PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
READY := $(VENV)/.ready
STUBS_VENV := .venv-stubs
STUBS_OUT ?= proto

.PHONY: setup demo test lint stubs check-stubs clean
.DEFAULT_GOAL := setup

# Each file adds the targets of one area, and may add prerequisites to `test`.
-include make/*.mk

setup: $(READY)

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)' --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/meshkeeper demo

test: $(READY)
	$(BIN)/python -m pytest $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Stubs refuse a protobuf runtime older than their generator, so the generator is pinned to the
# oldest supported release, in an environment of its own.
$(STUBS_VENV)/.ready:
	$(PYTHON) -m venv $(STUBS_VENV)
	$(STUBS_VENV)/bin/python -m pip install --quiet grpcio-tools==1.71.0 mypy-protobuf==3.6.0
	touch $@

stubs: $(STUBS_VENV)/.ready
	PATH="$(abspath $(STUBS_VENV))/bin:$$PATH" python -m grpc_tools.protoc -Iproto \
		--python_out=$(STUBS_OUT) --mypy_out=quiet:$(STUBS_OUT) proto/meshkeeper_proto/v1/*.proto
	PATH="$(abspath $(STUBS_VENV))/bin:$$PATH" python -m grpc_tools.protoc -Iproto \
		--grpc_python_out=$(STUBS_OUT) --mypy_grpc_out=quiet:$(STUBS_OUT) \
		proto/meshkeeper_proto/v1/meshkeeper.proto

check-stubs:
	out=$$(mktemp -d) && trap 'rm -rf "$$out"' EXIT && $(MAKE) stubs STUBS_OUT="$$out" && \
		diff -r -x '*.proto' -x __init__.py -x __pycache__ "$$out/meshkeeper_proto/v1" proto/meshkeeper_proto/v1

clean:
	rm -rf $(VENV) .venv-* .tools build dist
