#!/usr/bin/env bash
# Builds examples/go/build/client with Debian's packages, and no network:
#   apt-get install golang-go golang-google-grpc-dev golang-github-golang-protobuf-1-5-dev \
#     protobuf-compiler libprotobuf-dev protoc-gen-go protoc-gen-go-grpc
set -euo pipefail
cd "$(dirname "$0")"

options=()
for file in ../../proto/crossrep/v1/*.proto; do
    package="Mcrossrep/v1/${file##*/}=crossrep/v1"
    options+=(--go_opt="$package" --go-grpc_opt="$package" "$file")
done
mkdir -p build/src
protoc -I ../../proto --go_out=build/src --go-grpc_out=build/src "${options[@]}"
GO111MODULE=off GOPATH=$PWD/build:/usr/share/gocode CGO_ENABLED=0 go build -o build/client main.go
