// Runs a graph on the cluster, and then acts as one rank of a group. See docs/hosted.md.

import { randomUUID } from "node:crypto";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";

import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const LENGTH = 16 << 20; // 64 MiB of f32
const PIECE_BYTES = 1 << 20;

const definitions = protoLoader.loadSync(["crossrep/v1/program.proto", "crossrep/v1/rank.proto"], {
  includeDirs: [fileURLToPath(new URL("../../proto", import.meta.url))],
  longs: Number,
  defaults: true,
});
const { ProgramService, RankService } = grpc.loadPackageDefinition(definitions).crossrep.v1;

async function runGraph(programs) {
  const nodes = [
    { name: "id", replicaId: {} },
    { name: "sum", inputs: ["id"], allReduce: { reduction: "REDUCTION_SUM" } },
  ];
  const request = { graph: { computations: [{ nodes }] }, replicas: 3, resultEncoding: "TENSOR_ENCODING_LISTS" };
  const response = await promisify(programs.execute.bind(programs))(request);
  return response.results[0].perDevice.tensors.map((tensor) => tensor.uints[0]);
}

// A small tensor takes one unary call.
async function gatherRanks(ranks, member) {
  const tensor = { elementType: "ELEMENT_TYPE_S32", dimensions: [1], ints: [member.rank] };
  const request = { member, call: { sequence: 0, allGather: {}, tensor }, resultEncoding: "TENSOR_ENCODING_LISTS" };
  return (await promisify(ranks.makeCall.bind(ranks))(request)).result.tensor.ints;
}

// A large tensor goes through a session, in pieces.
async function sumAndLeave(ranks, member, values) {
  const session = ranks.session();
  const answers = session[Symbol.asyncIterator]();
  session.write({ open: { member, sequence: 1 } });
  await answers.next();

  const tensor = { elementType: "ELEMENT_TYPE_F32", dimensions: [values.length] };
  const data = Buffer.from(values.buffer);
  session.write({ call: { sequence: 1, allReduce: { reduction: "REDUCTION_SUM" }, tensor }, more: data.length > 0 });
  for (let start = 0; start < data.length; start += PIECE_BYTES) {
    const end = start + PIECE_BYTES;
    session.write({ data: data.subarray(start, end), more: end < data.length });
  }
  const total = new Uint8Array(data.length);
  for (let filled = 0, more = true; more; ) {
    const { value: piece } = await answers.next();
    total.set(piece.data, filled);
    filled += piece.data.length;
    more = piece.more;
  }

  // The stream's end may come before its status, which says whether the ranks made the same calls.
  const ended = new Promise((resolve) => session.on("status", resolve));
  session.end({ leave: {} });
  const status = await ended;
  if (status.code !== grpc.status.OK) throw new Error(status.details);
  return new Float32Array(total.buffer);
}

const { env } = process;
const server = (env.CROSSREP_SERVER ?? "127.0.0.1:7420").replace("http://", "");
const [rank, size] = [Number(env.CROSSREP_RANK ?? 0), Number(env.CROSSREP_WORLD_SIZE ?? 1)];
const member = { group: env.CROSSREP_GROUP ?? "example", worldSize: size, rank, key: randomUUID() };
const connect = (Service) => new Service(server, grpc.credentials.createInsecure(), { "grpc.enable_http_proxy": 0 });

console.log(`node: the graph gave [${(await runGraph(connect(ProgramService))).join(", ")}]`);
const ranks = connect(RankService);
console.log(`node: rank ${rank} is among [${(await gatherRanks(ranks, member)).join(", ")}]`);
const ramp = (factor) => new Float32Array(LENGTH).map((_, index) => (index % 1021) * factor);
const [total, expected] = [await sumAndLeave(ranks, member, ramp(rank + 1)), ramp((size * (size + 1)) / 2)];
if (!total.every((value, index) => value === expected[index])) throw new Error("the sum is wrong");
console.log(`node: 64 MiB summed over ${size} ranks`);
