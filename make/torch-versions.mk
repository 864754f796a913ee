# The client's tests on the oldest supported torch and on the newest release. Not part of CI:
# on Linux, each of the two is a CUDA build of several GB.

OLDEST_TORCH ?= torch==2.9.1
NEWEST_TORCH ?= torch
CLIENT_TESTS ?= tests/client tests/run tests/recovery
UV := .tools/uv/bin/uv

.PHONY: test-torch-versions

$(UV):
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/python -m pip install --quiet uv

# Both are tested even if the first fails. The upgrade keeps "newest" true on a later run.
test-torch-versions: $(UV)
	@status=0; for pair in 'oldest $(OLDEST_TORCH)' 'newest $(NEWEST_TORCH)'; do \
		set -- $$pair; python=.venv-torch-$$1/bin/python; \
		{ test -x $$python || $(PYTHON) -m venv .venv-torch-$$1; } && \
		$(UV) pip install --quiet --python $$python --upgrade-package torch "$$2" \
			--editable '.[dev]' && \
		$$python -c 'import torch; print("Testing with torch", torch.__version__)' && \
		$$python -m pytest $(CLIENT_TESTS) $(ARGS) || status=1; \
	done; exit $$status
