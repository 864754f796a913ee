# Real frameworks, stock against `meshkeeper run --share`. Not part of CI: each gets an environment
# of its own, of 1 to 2 GB with a CPU build of torch.

FRAMEWORKS := megatron torchtitan torchrec accelerate
FRAMEWORK_ROUNDS ?= 5

PACKAGES_megatron := megatron-core==0.16.1
PACKAGES_torchtitan := torchtitan==0.4.0
PACKAGES_accelerate := accelerate==1.16.0 transformers
# TorchRec requires the CUDA build of FBGEMM by name, so it is installed without its requirements.
PACKAGES_torchrec := fbgemm-gpu-cpu==1.8.0 tensordict torchmetrics==1.0.3 tqdm pyre-extensions
BARE_PACKAGES_torchrec := torchrec==1.8.0

FRAMEWORK_TESTS := $(FRAMEWORKS:%=test-framework-%)
.PHONY: test-frameworks $(FRAMEWORK_TESTS)

test-frameworks: $(FRAMEWORK_TESTS)

$(FRAMEWORK_TESTS): test-framework-%: .venv-%/.ready
	OMP_NUM_THREADS=1 .venv-$*/bin/meshkeeper local -- \
		.venv-$*/bin/python tests/frameworks/compare.py $* $(FRAMEWORK_ROUNDS)

$(FRAMEWORKS:%=.venv-%/.ready): .venv-%/.ready: pyproject.toml make/frameworks.mk
	test -x .venv-$*/bin/python || $(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet '$(TORCH)' $(PACKAGES_$*) --editable .
	$(if $(BARE_PACKAGES_$*),.venv-$*/bin/python -m pip install --quiet --no-deps $(BARE_PACKAGES_$*))
	touch $@
