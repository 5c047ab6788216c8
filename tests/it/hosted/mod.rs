//! Hosted ranks, through stock gRPC clients.

mod calls;
mod failures;
mod joining;
mod reform;
mod repeats;
mod sessions;

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};
use tonic_types::StatusExt;

use crate::harness::proto::rank_service_client::RankServiceClient;
use crate::harness::proto::{self, from_text, session_request, session_response};
use crate::harness::{Cluster, PATIENCE, eventually};

const SUM: &str = "all_reduce { reduction: REDUCTION_SUM }";
const BARRIER: &str = "barrier {}";
const PIECE_BYTES: usize = 1 << 20;

/// An s64 tensor, as a field of a call.
fn tensor(dimensions: &[usize], values: &[i64]) -> String {
    format!("tensor {{ element_type: ELEMENT_TYPE_S64 dimensions: {dimensions:?} ints: {values:?} }}")
}

fn sum_of(values: &[i64]) -> String {
    format!("{SUM} {}", tensor(&[values.len()], values))
}

fn values(result: Result<proto::CallResult, Status>) -> Vec<i64> {
    result.unwrap().tensor.unwrap().ints
}

/// Checks an error, and returns the ranks that its details blame.
#[track_caller]
fn refused<T>(answer: Result<T, Status>, code: Code, text: &str) -> String {
    let status = answer.err().expect("the call must fail");
    assert!(status.code() == code && status.message().contains(text), "{status}");
    status.get_details_error_info().unwrap().metadata.remove("ranks").unwrap_or_default()
}

/// The client of one hosted rank.
#[derive(Clone)]
struct Rank {
    client: RankServiceClient<Channel>,
    member: proto::Member,
}

impl Rank {
    /// `more` has further fields of the member.
    fn new(cluster: &Cluster, group: &str, world_size: u32, rank: u32, more: &str) -> Self {
        let member = proto::Member { group: group.into(), world_size, rank: Some(rank), ..from_text(more) };
        Self { client: RankServiceClient::new(cluster.channel()), member }
    }

    /// All ranks of the group "g".
    fn all<const N: usize>(cluster: &Cluster, more: &str) -> [Self; N] {
        std::array::from_fn(|rank| Self::new(cluster, "g", N as u32, rank as u32, more))
    }

    /// The same, once the group is complete.
    async fn joined<const N: usize>(cluster: &Cluster, more: &str) -> [Self; N] {
        let ranks = Self::all(cluster, more);
        join_all(ranks.iter().map(async |rank| rank.join().await.unwrap())).await;
        ranks
    }

    fn number(&self) -> i64 {
        self.member.rank().into()
    }

    async fn call(&self, sequence: u64, call: &str) -> Result<proto::CallResult, Status> {
        self.make(proto::Call { sequence, ..from_text(call) }, proto::TensorEncoding::Lists).await
    }

    async fn make(
        &self,
        call: proto::Call,
        encoding: proto::TensorEncoding,
    ) -> Result<proto::CallResult, Status> {
        let (member, result_encoding) = (Some(self.member.clone()), encoding.into());
        let request = proto::MakeCallRequest { member, call: Some(call), result_encoding };
        Ok(self.client.clone().make_call(request).await?.into_inner().result.unwrap())
    }

    async fn join(&self) -> Result<proto::Place, Status> {
        let request = proto::JoinGroupRequest { member: Some(self.member.clone()) };
        Ok(self.client.clone().join_group(request).await?.into_inner().place.unwrap())
    }

    async fn leave(&self, abort_reason: &str) -> Result<(), Status> {
        let request =
            proto::LeaveGroupRequest { member: Some(self.member.clone()), abort_reason: abort_reason.into() };
        self.client.clone().leave_group(request).await.map(drop)
    }

    /// The same rank, without the relay.
    async fn direct(&self) -> Self {
        let proto::Place { host, port, .. } = self.join().await.unwrap();
        let client = RankServiceClient::connect(format!("http://{host}:{port}")).await.unwrap();
        Self { client, member: self.member.clone() }
    }

    async fn open(&self, sequence: u64) -> Result<(Session, proto::Place), Status> {
        let (outbox, messages) = mpsc::channel(1);
        let open = session_request::Open { member: Some(self.member.clone()), sequence };
        outbox.try_send(message(session_request::Kind::Open(open))).unwrap();
        let answers = self.client.clone().session(ReceiverStream::new(messages)).await?.into_inner();
        let mut session = Session { outbox, answers };
        match session.next().await?.and_then(|answer| answer.kind) {
            Some(session_response::Kind::Opened(place)) => Ok((session, place)),
            other => panic!("{other:?} came in place of opened"),
        }
    }
}

fn message(kind: session_request::Kind) -> proto::SessionRequest {
    proto::SessionRequest { kind: Some(kind), ..Default::default() }
}

struct Session {
    outbox: mpsc::Sender<proto::SessionRequest>,
    answers: Streaming<proto::SessionResponse>,
}

impl Session {
    async fn next(&mut self) -> Result<Option<proto::SessionResponse>, Status> {
        tokio::time::timeout(PATIENCE, self.answers.message()).await.unwrap()
    }

    /// Sends a call in pieces, and says that `more` will follow them or not.
    async fn send(&mut self, sequence: u64, call: &str, data: &Bytes, more: bool) {
        let mut kind = Some(session_request::Kind::Call(proto::Call { sequence, ..from_text(call) }));
        for start in (0..data.len().max(1)).step_by(PIECE_BYTES) {
            let end = data.len().min(start + PIECE_BYTES);
            let piece = proto::SessionRequest {
                kind: kind.take(),
                data: data.slice(start..end),
                more: more || end < data.len(),
            };
            if self.outbox.send(piece).await.is_err() {
                return;
            }
        }
    }

    async fn call(&mut self, sequence: u64, call: &str, data: &Bytes) -> Result<Vec<u8>, Status> {
        self.send(sequence, call, data, false).await;
        let mut answer = self.next().await?.unwrap();
        assert!(matches!(&answer.kind, Some(session_response::Kind::Result(it)) if it.sequence == sequence));
        let mut bytes = answer.data.to_vec();
        while answer.more {
            answer = self.next().await?.unwrap();
            bytes.extend_from_slice(&answer.data);
        }
        Ok(bytes)
    }

    async fn leave(mut self) -> Result<(), Status> {
        drop(self.outbox.send(message(session_request::Kind::Leave(Default::default()))).await);
        self.next().await.map(|answer| assert_eq!(answer, None))
    }
}

/// Waits until the workers have these slots and bytes in use.
async fn wait_for_use(cluster: &Cluster, expected: &[(u32, u64)]) {
    eventually(&format!("a use of {expected:?}"), async || {
        let used = cluster.status().await.workers.into_iter().map(|it| (it.slots_used, it.memory_used_bytes));
        used.eq(expected.iter().copied()).then_some(())
    })
    .await
}

/// Waits until the status shows that a rank is held up, and returns that.
async fn wait_of(cluster: &Cluster, rank: u32) -> proto::group::Wait {
    eventually("a rank to wait", async || {
        let mut members = cluster.status().await.groups.into_iter().flat_map(|group| group.members);
        members.find(|member| member.rank == Some(rank))?.waits.pop()
    })
    .await
}
