#!/usr/bin/env bash
# Makes the environment examples/python/.venv, and generates the client's code beside it.
# Arguments go to pip.
set -euo pipefail
cd "$(dirname "$0")"

python3 -m venv .venv
.venv/bin/pip install --quiet --disable-pip-version-check --requirement requirements.txt "$@"
.venv/bin/python -m grpc_tools.protoc -I ../../proto --python_out=. --pyi_out=. --grpc_python_out=. \
    ../../proto/crossrep/v1/*.proto
