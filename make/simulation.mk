SCHEDULES ?= 100000

.PHONY: simulate
simulate: $(READY)
	$(BIN)/python -m tests.simulation --schedules $(SCHEDULES)
