# An image in which `vllm` is the simulated engine, to try the vLLM manifests with no GPU or weights.
# This file has never been built. From the root of the repository:
#
#   docker build -f docs/examples/deploy/Dockerfile -t registry.example.com/vllm-with-trio-replica .
#
# For the real thing, start from your engine's or your trainer's image, and leave out the last step.
FROM python:3.12-slim

COPY pyproject.toml README.md /tmp/trio-replica/
COPY src /tmp/trio-replica/src
RUN python3 -m pip install --no-cache-dir /tmp/trio-replica

RUN ln -s trio-replica /usr/local/bin/vllm
