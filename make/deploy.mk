# The programs that tests/deploy needs, and the checks there that are too slow for `make test`.

CHART := deploy/helm/meshkeeper

.PHONY: deploy-tools dashboard test-deploy

deploy-tools: .tools/helm/bin/helm .tools/prometheus/bin/promtool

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

dashboard: $(READY)
	$(BIN)/python deploy/grafana/dashboard.py > $(CHART)/files/dashboard.json

test-deploy: $(READY) deploy-tools etcd .tools/kubernetes/bin/kube-apiserver
	$(BIN)/python -m pytest tests/deploy/*_checks.py $(ARGS)
