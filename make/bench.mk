.PHONY: bench

# One part, smaller: make bench ARGS='--parts scale --sizes 1024 16384'
bench: $(READY) etcd
	$(BIN)/python -m benchmarks $(ARGS)
