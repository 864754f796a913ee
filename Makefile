# `make help` lists the targets. Each one sets up what it needs. ARGS=... goes to its command.

PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PYTEST := $(BIN)/python -m pytest
# A test's timeout only raises an exception, and its clean-up may hang too. This ends it, with stacks.
LAST_RESORT := -o faulthandler_timeout=360 -o faulthandler_exit_on_timeout=true

# Every target with a help text is phony.
.PHONY: $(shell sed -n 's/^\([a-z-]*\):.* \#\# .*/\1/p' $(MAKEFILE_LIST))
.DEFAULT_GOAL := setup

##@ Every day

help: ## List these targets
	@awk -F ':.* ## ' '/^##@/ { print "\n" substr($$0, 5) } \
		/^[a-z-]+:.* ## / { printf "  %-20s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

setup: $(READY) ## Install the project and its tools in .venv

# Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the source again.
$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)' --editable '.[dev]'
	$(BIN)/python -m compileall -q client proto server
	touch $@

demo: $(READY) ## Run `meshkeeper demo`
	$(BIN)/meshkeeper demo $(ARGS)

test-quick: $(READY) ## About a minute of tests: the protocol, the core and one job on real ranks
	$(PYTEST) tests/*.py tests/proto tests/server/core tests/server/rpc \
		tests/client/arguments tests/client/runtime/test_reuse.py \
		-m 'not slow and not long and not nccl' $(ARGS)

# One process runs the tests that start ranks, one at a time, and a second runs all the others.
test: $(READY) etcd ## The tests, on real ranks, gRPC, SQLite and etcd
	$(PYTEST) $(LAST_RESORT) --numprocesses 2 --dist loadgroup -m 'not slow and not long and not nccl' $(ARGS)

test-slow: $(READY) etcd ## The tests that take too long for `make test`
	$(PYTEST) $(LAST_RESORT) --numprocesses 2 --dist loadgroup -m 'slow and not long and not nccl' $(ARGS)

CUDA_TORCH ?= torch==2.14.1

.venv-cuda/.ready: pyproject.toml
	test -x .venv-cuda/bin/python || $(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/python -m pip install --quiet '$(CUDA_TORCH)' --editable '.[dev]'
	touch $@

test-nccl: .venv-cuda/.ready ## The tests on NCCL: on GPUs, or without any on a stand-in (6 GB)
	.venv-cuda/bin/python -m pytest $(LAST_RESORT) -m nccl $(ARGS)

lint: $(READY) ## ruff, strict mypy, and the layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

clean: ## Remove the environments, the tools and all that was built
	rm -rf $(VENV) .venv-* .tools build dist

##@ Generated files

STUBS_VENV := .venv-stubs
STUBS_OUT ?= proto

# Stubs refuse a protobuf runtime older than their generator, so the generator is pinned to the
# oldest supported release, in an environment of its own.
$(STUBS_VENV)/.ready:
	$(PYTHON) -m venv $(STUBS_VENV)
	$(STUBS_VENV)/bin/python -m pip install --quiet grpcio-tools==1.71.0 mypy-protobuf==3.6.0
	touch $@

stubs: $(STUBS_VENV)/.ready ## Generate the gRPC stubs again
	PATH="$(abspath $(STUBS_VENV))/bin:$$PATH" python -m grpc_tools.protoc -Iproto \
		--python_out=$(STUBS_OUT) --mypy_out=quiet:$(STUBS_OUT) proto/meshkeeper_proto/v1/*.proto
	PATH="$(abspath $(STUBS_VENV))/bin:$$PATH" python -m grpc_tools.protoc -Iproto \
		--grpc_python_out=$(STUBS_OUT) --mypy_grpc_out=quiet:$(STUBS_OUT) \
		proto/meshkeeper_proto/v1/meshkeeper.proto

check-stubs: ## Fail if the gRPC stubs are stale
	out=$$(mktemp -d) && trap 'rm -rf "$$out"' EXIT && $(MAKE) stubs STUBS_OUT="$$out" && \
		diff -r -x '*.proto' -x __init__.py -x __pycache__ "$$out/meshkeeper_proto/v1" proto/meshkeeper_proto/v1

dashboard: $(READY) ## Generate the Grafana dashboard again
	$(BIN)/python deploy/grafana/dashboard.py > deploy/helm/meshkeeper/files/dashboard.json

page-picture: $(READY) ## Take the README's picture of the page again, with Chromium
	PYTHONPATH=. $(BIN)/python docs/images/take_page_picture.py

##@ Longer checks

# torch is installed only half way through, because everything but the ranks must run without it.
check-wheel: $(READY) ## Build the wheel, and try it outside the checkout as a user would
	TORCH='$(TORCH)' $(BIN)/python tests/client/cli/check_wheel.py

test-long: $(READY) etcd ## The tests that take too long for CI
	$(PYTEST) -m 'long and not nccl' $(ARGS)

SCHEDULES ?= 100000

simulate: $(READY) ## Simulate SCHEDULES random schedules each of plain, elastic and linked jobs, and a tenth as many launches
	$(BIN)/python -m tests.simulation --schedules $(SCHEDULES)
	$(BIN)/python -m tests.simulation --schedules $(SCHEDULES) --elastic
	$(BIN)/python -m tests.simulation --schedules $(SCHEDULES) --links
	$(BIN)/python -m tests.simulation --schedules $$(($(SCHEDULES) / 10)) --nodes

EXAMPLE_SEEDS ?= 1-30

test-elastic-example: $(READY) ## Kill the elastic example's workers at the points that EXAMPLE_SEEDS pick
	EXAMPLE_SEEDS=$(EXAMPLE_SEEDS) $(PYTEST) --capture=no tests/client/elastic/test_example.py -k any_point $(ARGS)

FAULT_ROUNDS ?= 56
FAULT_SEED ?= 1

faults: $(READY) etcd ## Kill and freeze coordinators and etcd members, FAULT_ROUNDS times
	FAULT_ROUNDS=$(FAULT_ROUNDS) FAULT_SEED=$(FAULT_SEED) \
		$(PYTEST) --capture=no tests/server/replicas/test_faults.py $(ARGS)

KILL_SEEDS ?= 15

test-kills: $(READY) ## Kill random ranks of a job that recovers, with KILL_SEEDS seeds
	KILL_SEEDS=$(KILL_SEEDS) $(PYTEST) -m 'not nccl' --capture=no tests/client/recovery/test_random_kills.py $(ARGS)

test-kills-nccl: .venv-cuda/.ready ## The same on NCCL: 5 seeds of 4 rounds
	KILL_SEEDS=5 .venv-cuda/bin/python -m pytest -m nccl --capture=no tests/client/recovery/test_random_kills.py $(ARGS)

ELASTIC_SEEDS ?= 1-16
ELASTIC_FAULTS = ELASTIC_SEEDS=$(ELASTIC_SEEDS) ELASTIC_ROUNDS=3
RANDOM_FAULTS := --capture=no tests/client/elastic/test_random_faults.py

test-elastic-faults: $(READY) ## Kill and freeze random ranks of elastic jobs, for ELASTIC_SEEDS
	$(ELASTIC_FAULTS) $(PYTEST) -m 'not nccl' $(RANDOM_FAULTS) $(ARGS)

test-elastic-faults-nccl: .venv-cuda/.ready ## The same on NCCL
	$(ELASTIC_FAULTS) .venv-cuda/bin/python -m pytest -m nccl $(RANDOM_FAULTS) $(ARGS)

HEALTHY_SECONDS ?= 600

test-healthy: $(READY) ## Train for HEALTHY_SECONDS on 8 ranks, and fail on any verdict but healthy
	HEALTHY_SECONDS=$(HEALTHY_SECONDS) $(PYTEST) --timeout 0 tests/client/watching/test_false_verdicts.py $(ARGS)

SOAK_SECONDS ?= 1800

soak: $(READY) namespaces ## Launch a job on several hosts, with seeded faults for SOAK_SECONDS; it needs root
	SOAK_SECONDS=$(SOAK_SECONDS) $(PYTEST) --capture=no tests/cluster/test_soak.py $(ARGS)

release-cycles: $(READY) ## Get and release a mesh 1,000 times, and look for leaks
	RELEASE_CYCLES=1000 $(PYTEST) --capture=no tests/client -k cycles_of_get

test-s3: $(READY) .tools/moto/bin/moto_server ## Checkpoints in memory before S3, as moto serves it
	$(BIN)/python -m pip install --quiet s3fs
	$(PYTEST) tests/client/checkpoint/s3_checks.py $(ARGS)

test-deploy: $(READY) deploy-tools etcd .tools/kubernetes/bin/kube-apiserver ## The chart, against a real API server
	$(PYTEST) tests/deploy/*_checks.py $(ARGS)

test-operator-schemas: $(READY) etcd .tools/kubernetes/bin/kube-apiserver ## The TrainJob example, against its CRDs in OPERATORS
	@test -d '$(OPERATORS)' || { echo 'Set OPERATORS to a checkout of kubeflow/trainer.'; exit 1; }
	OPERATORS='$(OPERATORS)' $(PYTEST) tests/deploy/operator_schemas.py $(ARGS)

OLDEST_TORCH ?= torch==2.9.1
NEWEST_TORCH ?= torch
CLIENT_TESTS ?= tests/client
UV := .tools/uv/bin/uv

TORCH_oldest = $(OLDEST_TORCH)
TORCH_newest = $(NEWEST_TORCH)
.PHONY: torch-oldest torch-newest

# On Linux, each of the two is a CUDA build of several GB. The upgrade keeps "newest" true on a
# later run.
torch-oldest torch-newest: torch-%: $(UV)
	test -x .venv-$@/bin/python || $(PYTHON) -m venv .venv-$@
	$(UV) pip install --quiet --python .venv-$@/bin/python --upgrade-package torch '$(TORCH_$*)' \
		--editable '.[dev]'
	.venv-$@/bin/python -c 'import torch; print("Testing with torch", torch.__version__)'

# Both are tested even if the first fails.
test-torch-versions: ## The client's tests on Gloo, on the oldest and the newest torch
	@status=0; for torch in torch-oldest torch-newest; do \
		$(MAKE) $$torch && .venv-$$torch/bin/python -m pytest -m 'not nccl' $(CLIENT_TESTS) $(ARGS) \
			|| status=1; \
	done; exit $$status

test-nccl-oldest: torch-oldest ## `make test-nccl` on the oldest torch
	.venv-$</bin/python -m pytest -m nccl $(ARGS)

test-nccl-newest: torch-newest ## `make test-nccl` on the newest torch, whose `nccl` is a new backend
	.venv-$</bin/python -m pytest -m nccl $(ARGS)

# Each framework gets an environment of its own, of 1 to 2 GB with a CPU build of torch.
FRAMEWORKS := megatron torchtitan torchrec accelerate
FRAMEWORK_ROUNDS ?= 5
FRAMEWORK_TESTS := $(FRAMEWORKS:%=test-framework-%)
.PHONY: $(FRAMEWORK_TESTS)

PACKAGES_megatron := megatron-core==0.16.1
PACKAGES_torchtitan := torchtitan==0.4.0
PACKAGES_accelerate := accelerate==1.16.0 transformers
# TorchRec requires the CUDA build of FBGEMM by name, so it is installed without its requirements.
PACKAGES_torchrec := fbgemm-gpu-cpu==1.8.0 tensordict torchmetrics==1.0.3 tqdm pyre-extensions
BARE_PACKAGES_torchrec := torchrec==1.8.0

test-frameworks: $(FRAMEWORK_TESTS) ## Four real frameworks, stock against `run --share`

$(FRAMEWORK_TESTS): test-framework-%: .venv-%/.ready
	OMP_NUM_THREADS=1 .venv-$*/bin/meshkeeper local -- \
		.venv-$*/bin/python tests/frameworks/compare.py $* $(FRAMEWORK_ROUNDS)

$(FRAMEWORKS:%=.venv-%/.ready): .venv-%/.ready: pyproject.toml
	test -x .venv-$*/bin/python || $(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet '$(TORCH)' $(PACKAGES_$*) --editable .
	$(if $(BARE_PACKAGES_$*),.venv-$*/bin/python -m pip install --quiet --no-deps $(BARE_PACKAGES_$*))
	touch $@

NCCL_FRAMEWORKS := megatron torchtitan

# Both go into one environment, since its CUDA build of torch takes 6 GB.
.venv-frameworks-cuda/.ready: pyproject.toml
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet '$(CUDA_TORCH)' --editable '.[dev]' \
		$(foreach name,$(NCCL_FRAMEWORKS),$(PACKAGES_$(name)))
	touch $@

test-frameworks-nccl: .venv-frameworks-cuda/.ready ## Two frameworks' NCCL communicators, stock and shared
	for name in $(NCCL_FRAMEWORKS); do \
		$(<D)/bin/python -m tests.frameworks.communicators $$name || exit; \
	done

##@ Benchmarks

bench: $(READY) etcd ## All of them; for one, ARGS='--parts scale --sizes 1024 16384'
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu-memory: .venv-cuda/.ready ## The GPU memory that reuse saves; one GPU is enough
	.venv-cuda/bin/python -m benchmarks --parts gpu-memory $(ARGS)

bench-errors: $(READY) ## The time from a mistake or a death to its error
	$(BIN)/python -m benchmarks.errors $(ARGS)

bench-failover: $(READY) etcd ## The time from a leader's end to the next one's answer
	$(BIN)/python -m benchmarks.failover $(ARGS)

bench-recovery: $(READY) ## The time from a worker's death to the next step
	$(BIN)/python -m benchmarks.recovery $(ARGS)

bench-launch: $(READY) ## The time from a kill or a hang to a Trainer's next step, beside torchrun
	$(BIN)/python -m benchmarks.launch $(ARGS)

# torchft gets an environment of its own, with the OpenTelemetry release that it was made for.
TORCHFT := torchft==0.2.0 numpy $(foreach part,api sdk exporter-otlp-proto-http,opentelemetry-$(part)==1.39.0)

.venv-torchft/.ready:
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet '$(TORCH)' $(TORCHFT)
	touch $@

bench-elastic: $(READY) .venv-torchft/.ready ## Useful steps under kills, beside torchrun and torchft
	$(BIN)/python -m benchmarks.elastic $(ARGS)

##@ Programs that tests need, in .tools. Without one, its tests skip.

etcd: ## etcd, unless it is on PATH
	@test -x .tools/etcd/bin/etcd || command -v etcd >/dev/null || { \
		mkdir -p .tools && \
		micromamba create --quiet --yes --prefix "$(abspath .tools/etcd)" -c conda-forge etcd; \
	} || { \
		rm -rf .tools/etcd && mkdir -p .tools/etcd && cd .tools/etcd && \
		apt-get download etcd-server && dpkg-deb --extract etcd-server_*.deb . && mv usr/bin bin; \
	} || echo "etcd could not be installed with micromamba or apt-get; its tests will skip."

chromium: ## Debian's Chromium, for the page's tests, unless one is on PATH; it needs root
	command -v chromium >/dev/null || { apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium fonts-inter; }

namespaces: ## Debian's iproute2 and nftables, for the tests on several hosts; it needs root
	{ command -v ip && command -v nft; } >/dev/null || { apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends iproute2 nftables; }

# Installing would start Slurm's services, now and at each boot. The tests start their own. A
# package that was there before is left as it is.
launchers: ## Debian's Open MPI and Slurm, unless they are installed; it needs root
	new=$$(for name in openmpi-bin slurm-client munge slurmctld slurmd; do \
		dpkg-query -W -f '$${Status}' $$name 2>/dev/null | grep -q ' installed' || echo $$name; done); \
	test -z "$$new" || { apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive SYSTEMD_OFFLINE=1 RUNLEVEL=1 \
			apt-get install -qq --no-install-recommends $$new && \
		for name in $$new; do test ! -e /etc/init.d/$$name || update-rc.d $$name disable; done; }

deploy-tools: .tools/helm/bin/helm .tools/prometheus/bin/promtool ## Helm, Compose and Prometheus

.tools/helm/bin/helm:
	micromamba create -q -y -p $(abspath .tools/helm) -c conda-forge kubernetes-helm docker-compose

# conda-forge has no promtool. Debian's package is only unpacked: installing starts a service.
.tools/prometheus/bin/promtool:
	mkdir -p .tools/prometheus
	apt-get update -qq
	cd .tools/prometheus && apt-get download prometheus && dpkg -x prometheus_*.deb . && \
		rm prometheus_*.deb && ln -sfn usr/bin bin

.tools/kubernetes/bin/kube-apiserver:
	micromamba create -q -y -p $(abspath .tools/kubernetes) -c conda-forge kubernetes-server kubernetes-client

.tools/moto/bin/moto_server:
	$(PYTHON) -m venv .tools/moto
	.tools/moto/bin/python -m pip install --quiet 'moto[s3]' flask flask-cors

$(UV):
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/python -m pip install --quiet uv
