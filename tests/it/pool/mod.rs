//! The coordinator and its workers, through stock gRPC clients.

mod buffers;
mod chains;
mod commands;
mod endings;
mod large;
mod names;
mod parallel;
mod restart;
mod runs;
mod standard;
mod versions;

use bytes::Bytes;
use tonic::transport::Channel;
use tonic::{Code, Response, Status};

use crate::harness::proto::transfer_service_client::TransferServiceClient;
use crate::harness::proto::value::Kind;
use crate::harness::proto::{self, RunState, from_text};
use crate::harness::{Cluster, eventually};

const UNKNOWN_ID: &str = "0123456789abcdef0123456789abcdef";

/// Sums the replicas' ids.
fn sum_of_ids(replicas: u32) -> proto::ExecuteRequest {
    let nodes = r#"nodes { name: "id" replica_id {} }
        nodes { name: "sum" inputs: "id" all_reduce { reduction: REDUCTION_SUM } }"#;
    from_text(&format!("replicas: {replicas} graph {{ computations {{ {nodes} }} }}"))
}

fn u64_shape(length: usize) -> String {
    format!("shape {{ element_type: ELEMENT_TYPE_U64 dimensions: {length} }}")
}

/// Sums the replicas' `x`, a vector of u64.
fn sum_graph(length: usize) -> proto::Graph {
    from_text(&format!(
        r#"name: "sum" computations {{
            nodes {{ name: "x" parameter {{}} {} }}
            nodes {{ name: "sum" inputs: "x" all_reduce {{ reduction: REDUCTION_SUM }} }}
        }}"#,
        u64_shape(length)
    ))
}

fn sum_of(replicas: u32, length: usize, argument: Kind) -> proto::ExecuteRequest {
    proto::ExecuteRequest {
        source: Some(proto::execute_request::Source::Graph(sum_graph(length))),
        replicas,
        arguments: vec![proto::Value { kind: Some(argument) }],
        ..Default::default()
    }
}

fn bytes_of(values: &[u64]) -> Bytes {
    Bytes::copy_from_slice(bytemuck::cast_slice(values))
}

fn tensor(values: &[u64]) -> proto::Tensor {
    let (element_type, dimensions) = (proto::ElementType::U64.into(), vec![values.len() as i64]);
    proto::Tensor { element_type, dimensions, data: bytes_of(values), ..Default::default() }
}

fn per_device(tensors: impl IntoIterator<Item = proto::Tensor>) -> Kind {
    Kind::PerDevice(proto::TensorList { tensors: tensors.into_iter().collect() })
}

#[track_caller]
fn ok<T>(answer: Result<Response<T>, Status>) -> T {
    answer.unwrap().into_inner()
}

#[track_caller]
fn refused<T>(answer: Result<T, Status>, code: Code, text: &str) -> Status {
    let status = answer.err().expect("the call must fail");
    assert!(status.code() == code && status.message().contains(text), "{status}");
    status
}

async fn upload(
    mut client: TransferServiceClient<Channel>,
    buffer: &str,
    shard: u32,
    pieces: impl IntoIterator<Item = Bytes, IntoIter: Send + 'static>,
) -> Result<(), Status> {
    let buffer = buffer.to_owned();
    let messages = pieces.into_iter().map(move |data| proto::UploadShardRequest {
        buffer: buffer.clone(),
        shard,
        data,
        ..Default::default()
    });
    client.upload_shard(tokio_stream::iter(messages)).await.map(drop)
}

async fn download(
    mut client: TransferServiceClient<Channel>,
    buffer: &str,
    shard: u32,
) -> Result<Vec<u8>, Status> {
    let request = proto::DownloadShardRequest { buffer: buffer.to_owned(), shard, ..Default::default() };
    let (mut messages, mut bytes) = (client.download_shard(request).await?.into_inner(), Vec::new());
    while let Some(message) = messages.message().await? {
        bytes.extend_from_slice(&message.data);
    }
    Ok(bytes)
}

/// A client of the worker that holds a shard.
async fn holder(buffer: &proto::Buffer, shard: usize) -> TransferServiceClient<Channel> {
    let proto::shard::Holder { host, port, .. } = &buffer.shards[shard].holders[0];
    TransferServiceClient::connect(format!("http://{host}:{port}")).await.unwrap()
}

/// Shorthands for these tests.
trait Calls {
    /// The one result of a run.
    async fn result_of(&self, request: proto::ExecuteRequest) -> Kind;
    async fn start_run(&self, request: proto::ExecuteRequest) -> proto::Run;
    async fn empty_buffer(&self, device_count: u32, length: usize) -> proto::Buffer;
    async fn describe_buffer(&self, buffer: &str) -> Result<proto::Buffer, Status>;
    async fn release(&self, buffer: &str);
    /// Waits until the newest run is in this state.
    async fn newest_run(&self, state: RunState) -> proto::Run;
    /// Waits until the workers have these slots and bytes in use.
    async fn wait_for_use(&self, expected: &[(u32, u64)]);
    async fn check_that_a_run_spans(&self, workers: u32);
}

impl Calls for Cluster {
    async fn result_of(&self, request: proto::ExecuteRequest) -> Kind {
        let [result] = ok(self.programs().execute(request).await).results.try_into().unwrap();
        result.kind.unwrap()
    }

    async fn start_run(&self, request: proto::ExecuteRequest) -> proto::Run {
        ok(self
            .programs()
            .start_run(proto::StartRunRequest { execution: Some(request), ..Default::default() })
            .await)
        .run
        .unwrap()
    }

    async fn empty_buffer(&self, device_count: u32, length: usize) -> proto::Buffer {
        let request = proto::CreateBufferRequest { device_count, ..from_text(&u64_shape(length)) };
        ok(self.buffers().create_buffer(request).await).buffer.unwrap()
    }

    async fn describe_buffer(&self, buffer: &str) -> Result<proto::Buffer, Status> {
        let answer = self.buffers().get_buffer(proto::GetBufferRequest { buffer: buffer.to_owned() }).await;
        Ok(answer?.into_inner().buffer.unwrap())
    }

    async fn release(&self, buffer: &str) {
        ok(self
            .buffers()
            .release_buffers(proto::ReleaseBuffersRequest { buffers: vec![buffer.to_owned()] })
            .await);
    }

    async fn newest_run(&self, state: RunState) -> proto::Run {
        eventually(state.as_str_name(), async || {
            let runs = ok(self.programs().list_runs(proto::ListRunsRequest::default()).await).runs;
            runs.into_iter().next().filter(|run| run.state() == state)
        })
        .await
    }

    async fn wait_for_use(&self, expected: &[(u32, u64)]) {
        eventually(&format!("a use of {expected:?}"), async || {
            let used =
                self.status().await.workers.into_iter().map(|it| (it.slots_used, it.memory_used_bytes));
            used.eq(expected.iter().copied()).then_some(())
        })
        .await
    }

    async fn check_that_a_run_spans(&self, workers: u32) {
        let count = u64::from(workers);
        let argument = per_device((0..count).map(|device| tensor(&[1, device])));
        let response = ok(self.programs().execute(sum_of(workers, 2, argument)).await);
        let sums = per_device((0..count).map(|_| tensor(&[count, (0..count).sum()])));
        assert_eq!(response.results, [proto::Value { kind: Some(sums) }]);
        assert_eq!(response.run.unwrap().placements.len(), workers as usize);
    }
}
