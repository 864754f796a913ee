ROUNDS ?= 50

.PHONY: etcd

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
