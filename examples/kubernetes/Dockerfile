# The examples' training image. From the repository's root:
#   docker build -f examples/kubernetes/Dockerfile -t meshkeeper-example:0.3.0 .
ARG BASE=python:3.12-slim

FROM ${BASE}
WORKDIR /app
COPY . .
RUN python3 -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir .
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
RUN useradd --uid 1000 --create-home trainer
USER 1000:1000
