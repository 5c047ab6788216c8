"""Runs a graph on the cluster, and then acts as one rank of a group. See docs/hosted.md."""

import os
import queue
import uuid

import grpc
import numpy as np
from crossrep.v1 import call_pb2, program_pb2, program_pb2_grpc, rank_pb2, rank_pb2_grpc
from crossrep.v1.collective_pb2 import REDUCTION_SUM
from crossrep.v1.tensor_pb2 import ELEMENT_TYPE_F32, ELEMENT_TYPE_S32, TENSOR_ENCODING_LISTS, Tensor
from google.protobuf import text_format

LENGTH = 16 << 20  # 64 MiB of f32
PIECE_BYTES = 1 << 20

SUM_OF_IDS = """
    graph { computations {
      nodes { name: "id" replica_id {} }
      nodes { name: "sum" inputs: "id" all_reduce { reduction: REDUCTION_SUM } }
    } }
    replicas: 3
    result_encoding: TENSOR_ENCODING_LISTS
"""


def run_graph(channel: grpc.Channel) -> list[int]:
    request = text_format.Parse(SUM_OF_IDS, program_pb2.ExecuteRequest())
    response = program_pb2_grpc.ProgramServiceStub(channel).Execute(request)
    return [tensor.uints[0] for tensor in response.results[0].per_device.tensors]


def gather_ranks(channel: grpc.Channel, member: rank_pb2.Member) -> list[int]:
    """A small tensor takes one unary call."""
    tensor = Tensor(element_type=ELEMENT_TYPE_S32, dimensions=[1], ints=[member.rank])
    call = call_pb2.Call(sequence=0, all_gather=call_pb2.AllGatherCall(), tensor=tensor)
    request = rank_pb2.MakeCallRequest(member=member, call=call, result_encoding=TENSOR_ENCODING_LISTS)
    return list(rank_pb2_grpc.RankServiceStub(channel).MakeCall(request).result.tensor.ints)


def sum_and_leave(channel: grpc.Channel, member: rank_pb2.Member, values: np.ndarray) -> np.ndarray:
    """A large tensor goes through a session, in pieces."""
    outbox: queue.SimpleQueue[rank_pb2.SessionRequest | None] = queue.SimpleQueue()
    answers = rank_pb2_grpc.RankServiceStub(channel).Session(iter(outbox.get, None))
    outbox.put(rank_pb2.SessionRequest(open=rank_pb2.SessionRequest.Open(member=member, sequence=1)))
    next(answers)

    tensor = Tensor(element_type=ELEMENT_TYPE_F32, dimensions=values.shape)
    call = call_pb2.Call(
        sequence=1, all_reduce=call_pb2.AllReduceCall(reduction=REDUCTION_SUM), tensor=tensor
    )
    data = values.astype("<f4").tobytes()
    outbox.put(rank_pb2.SessionRequest(call=call, more=bool(data)))
    for start in range(0, len(data), PIECE_BYTES):
        end = start + PIECE_BYTES
        outbox.put(rank_pb2.SessionRequest(data=data[start:end], more=end < len(data)))
    pieces = [next(answers)]
    while pieces[-1].more:
        pieces.append(next(answers))

    outbox.put(rank_pb2.SessionRequest(leave=rank_pb2.SessionRequest.Leave()))
    outbox.put(None)
    next(answers, None)  # Raises if the ranks made different calls.
    return np.frombuffer(b"".join(piece.data for piece in pieces), "<f4").reshape(values.shape)


def main() -> None:
    server = os.environ.get("CROSSREP_SERVER", "127.0.0.1:7420").removeprefix("http://")
    rank, size = int(os.environ.get("CROSSREP_RANK", "0")), int(os.environ.get("CROSSREP_WORLD_SIZE", "1"))
    group = os.environ.get("CROSSREP_GROUP", "example")
    member = rank_pb2.Member(group=group, world_size=size, rank=rank, key=str(uuid.uuid4()))

    with grpc.insecure_channel(server, options=[("grpc.enable_http_proxy", 0)]) as channel:
        print(f"python: the graph gave {run_graph(channel)}")
        print(f"python: rank {rank} is among {gather_ranks(channel, member)}")
        ramp = (np.arange(LENGTH) % 1021).astype(np.float32)
        total = sum_and_leave(channel, member, ramp * (rank + 1))
        if not np.array_equal(total, ramp * (size * (size + 1) // 2)):
            raise SystemExit("the sum is wrong")
        print(f"python: 64 MiB summed over {size} ranks")


if __name__ == "__main__":
    main()
