# The coordinator, the sidecar and the operator's commands. From the repository's root:
#   docker build -f deploy/Dockerfile -t meshkeeper:0.3.0 .
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
WORKDIR /src
COPY pyproject.toml README.md ./
# Every dependency but the two that only workers use.
RUN python3 -m venv /opt/meshkeeper \
 && python3 -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    | grep -Ev '^(torch|numpy)\b' > requirements.txt \
 && /opt/meshkeeper/bin/pip install --no-cache-dir -r requirements.txt
COPY proto proto
COPY server server
COPY client client
RUN /opt/meshkeeper/bin/pip install --no-cache-dir --no-deps . \
 && /opt/meshkeeper/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
COPY --from=build /opt/meshkeeper /opt/meshkeeper
RUN install -d -o 65532 -g 65532 /var/lib/meshkeeper
ENV PATH=/opt/meshkeeper/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
WORKDIR /var/lib/meshkeeper
EXPOSE 7470 7471
ENTRYPOINT ["meshkeeper-server"]
CMD ["serve", "--listen=0.0.0.0:7470", "--metrics=0.0.0.0:7471", "--store=sqlite:/var/lib/meshkeeper/meshkeeper.db"]
