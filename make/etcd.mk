FAULT_ROUNDS ?= 56
FAULT_SEED ?= 1

.PHONY: etcd faults bench-failover

test: etcd

# Puts etcd in .tools/etcd/bin, unless it is there or on PATH. Without it, its tests skip.
etcd:
	@test -x .tools/etcd/bin/etcd || command -v etcd >/dev/null || { \
		mkdir -p .tools && \
		micromamba create --quiet --yes --prefix "$(abspath .tools/etcd)" -c conda-forge etcd; \
	} || { \
		rm -rf .tools/etcd && mkdir -p .tools/etcd && cd .tools/etcd && \
		apt-get download etcd-server && dpkg-deb --extract etcd-server_*.deb . && mv usr/bin bin; \
	} || echo "etcd could not be installed with micromamba or apt-get; its tests will skip."

faults: $(READY) etcd
	FAULT_ROUNDS=$(FAULT_ROUNDS) FAULT_SEED=$(FAULT_SEED) \
		$(BIN)/python -m pytest --capture=no tests/ha/test_faults.py $(ARGS)

bench-failover: $(READY) etcd
	$(BIN)/python -m benchmarks.failover $(ARGS)
