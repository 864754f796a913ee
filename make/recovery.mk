# Longer checks of recover(). `make test` runs the first seed of the kills.

KILL_SEEDS ?= 15

.PHONY: test-kills bench-recovery

test-kills: $(READY)
	KILL_SEEDS=$(KILL_SEEDS) $(BIN)/python -m pytest -s tests/recovery/test_random_kills.py $(ARGS)

bench-recovery: $(READY)
	$(BIN)/python -m benchmarks.recovery $(ARGS)
