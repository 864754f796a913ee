.PHONY: bench-errors release-cycles

bench-errors: $(READY)
	$(BIN)/python -m benchmarks.errors $(ARGS)

release-cycles: $(READY)
	RELEASE_CYCLES=1000 $(BIN)/python -m pytest --capture=no tests/client -k cycles_of_get
