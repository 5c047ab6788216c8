# The image of pytorch.yaml and elastic.yaml. From the repository's root:
#   docker build --file deploy/jobs/pytorch.Dockerfile --tag crossrep-pytorch:0.2.0 .

ARG BUILD_IMAGE=docker.io/library/rust:1.95-bookworm
ARG PYTHON_IMAGE=docker.io/library/python:3.13-slim-bookworm

FROM ${BUILD_IMAGE} AS wheel
RUN apt-get update && apt-get install --yes --no-install-recommends python3-pip
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    pip wheel --no-deps --wheel-dir /out ./python

FROM ${PYTHON_IMAGE}
RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu 'torch==2.16.*'
RUN --mount=type=bind,from=wheel,source=/out,target=/wheels pip install --no-cache-dir /wheels/*.whl
COPY examples/torch/train.py examples/torch/train_elastic.py /app/
USER 65532:65532
