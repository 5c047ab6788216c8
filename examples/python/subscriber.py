"""Follows a name with nothing but a stock gRPC client, and receives only what changes. See docs/names.md.

Usage: subscriber.py NAME. It reads versions whose tensors are whole arrays of f32.
"""

import os
import sys
from collections.abc import Iterator

import grpc
import numpy as np
import xxhash
from crossrep.v1 import buffer_pb2, buffer_pb2_grpc, name_pb2, name_pb2_grpc

Weights = dict[str, np.ndarray]


def download(channel: grpc.Channel, entry: name_pb2.Version.Entry, held: Weights) -> np.ndarray:
    """With a base, a piece may have only the elements that differ from it."""
    shape = tuple(entry.buffer.shape.dimensions)
    values = (held[entry.name].copy() if entry.base_buffer else np.empty(shape, "<f4")).reshape(-1)
    request = buffer_pb2.DownloadShardRequest(buffer=entry.buffer.id, base_buffer=entry.base_buffer)
    end = 0
    for piece in buffer_pb2_grpc.TransferServiceStub(channel).DownloadShard(request):
        data = np.frombuffer(piece.data, "<f4")
        start = piece.offset // 4 if piece.HasField("offset") else end
        if piece.is_sparse:
            values[start + np.cumsum(np.array(piece.gaps, np.int64) + 1) - 1] = data
        else:
            end = start + data.size
            values[start:end] = data
    if xxhash.xxh3_128_hexdigest(values.data) != entry.hashes[0]:
        raise SystemExit(f"{entry.name} does not have its hash")
    return values.reshape(shape)


def subscribe(channel: grpc.Channel, name: str) -> Iterator[tuple[int, Weights]]:
    held: Weights = {}
    after = ""
    while True:
        request = name_pb2.ReadVersionRequest(name=name, subscribe=True, after=after)
        # The version's buffers stay for as long as this call is open.
        reading = name_pb2_grpc.NameServiceStub(channel).ReadVersion(request, wait_for_ready=True)
        try:
            version = next(answer.version for answer in reading if answer.HasField("version"))
            held = {entry.name: download(channel, entry, held) for entry in version.tensors}
        except grpc.RpcError as error:
            # A worker or the coordinator was lost, or this process was frozen for long.
            if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.NOT_FOUND):
                raise
            continue
        finally:
            reading.cancel()
        after = version.id
        yield version.number, held


def main() -> None:
    server = os.environ.get("CROSSREP_SERVER", "127.0.0.1:7420").removeprefix("http://")
    with grpc.insecure_channel(server, options=[("grpc.enable_http_proxy", 0)]) as channel:
        for number, weights in subscribe(channel, sys.argv[1]):
            print(number, sum(float(array.sum()) for array in weights.values()), flush=True)


if __name__ == "__main__":
    main()
