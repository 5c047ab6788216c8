#!/usr/bin/env bash
# Builds the Python, Node and Go clients and the embedded Rust rank, and runs them as one group on two workers.
set -euo pipefail
cd "$(dirname "$0")"

cargo build --locked --bin crossrep --example embedded_rank
built=${CARGO_TARGET_DIR:-../target}/debug
python/build.sh
npm ci --prefix node --no-audit --no-fund --loglevel error
go/build.sh

log=$(mktemp)
trap 'kill $(jobs -p) 2>/dev/null; rm "$log"' EXIT
"$built/crossrep" serve --listen 127.0.0.1:0 --workers 2 2>"$log" &
until CROSSREP_SERVER=$(grep -m1 'listening on' "$log" | grep -o 'http://.*'); do
    kill -0 $! 2>/dev/null || { cat "$log" >&2; exit 1; }
    sleep 0.1
done

export CROSSREP_SERVER CROSSREP_GROUP=languages CROSSREP_WORLD_SIZE=4
ranks=()
start() {
    CROSSREP_RANK=${#ranks[@]} timeout 300 "$@" &
    ranks+=($!)
}
start python/.venv/bin/python python/client.py
start node node/client.js
start go/build/client
start "$built/examples/embedded_rank"
for rank in "${ranks[@]}"; do
    wait "$rank"
done
