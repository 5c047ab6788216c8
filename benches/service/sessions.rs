//! Two clients, each of which streams a tensor out and reads one back: to an echo, or as a hosted rank.

use std::time::Duration;

use bytes::Bytes;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;

use crate::proto::rank_service_client::RankServiceClient;
use crate::proto::session_request::{Kind, Open};
use crate::proto::*;
use crate::{Client, Result, ramp};

pub(crate) const PIECE_BYTES: usize = 256 << 10;

struct Session {
    outbox: mpsc::UnboundedSender<SessionRequest>,
    answers: Streaming<SessionResponse>,
    sequence: u64,
    input: Bytes,
    output: Vec<u8>,
    expected: Bytes,
}

impl Session {
    fn open(url: &str, member: Option<Member>, input: Bytes, expected: Bytes) -> Result<(Client, Self)> {
        let (client, (outbox, messages)) = (Client::connect(url)?, mpsc::unbounded_channel());
        outbox.send(SessionRequest {
            kind: Some(Kind::Open(Open { member, sequence: 0 })),
            ..Default::default()
        })?;
        let mut ranks = RankServiceClient::new(client.channel.clone());
        let mut answers =
            client.runtime.block_on(ranks.session(UnboundedReceiverStream::new(messages)))?.into_inner();
        client.runtime.block_on(answers.message())?;
        Ok((client, Self { outbox, answers, sequence: 0, input, output: Vec::new(), expected }))
    }

    async fn call(&mut self) -> Result<()> {
        let (element_type, dimensions) = (ElementType::F32.into(), vec![self.input.len() as i64 / 4]);
        let mut kind = Some(Kind::Call(Call {
            sequence: self.sequence,
            tensor: Some(Tensor { element_type, dimensions, ..Default::default() }),
            within: None,
            op: Some(call::Op::AllReduce(AllReduceCall { reduction: Reduction::Sum.into() })),
        }));
        self.sequence += 1;
        let mut pieces = self.input.chunks(PIECE_BYTES);
        while let Some(piece) = pieces.next() {
            let (data, more) = (self.input.slice_ref(piece), pieces.len() > 0);
            self.outbox.send(SessionRequest { kind: kind.take(), data, more })?;
        }
        self.output.clear();
        loop {
            let piece = self.answers.message().await?.ok_or("the session ended")?;
            self.output.extend_from_slice(&piece.data);
            if !piece.more {
                return Ok(());
            }
        }
    }
}

pub(crate) struct Pair(Vec<(Client, Session)>);

/// Does the work for both ranks at once, on a thread each.
fn both<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    std::thread::scope(|scope| {
        let start = |item| scope.spawn(|| work(item).map_err(|error| error.to_string()));
        let threads = Vec::from_iter(items.into_iter().map(start));
        threads.into_iter().map(|thread| Ok(thread.join().map_err(|_| "a client panicked")??)).collect()
    })
}

impl Pair {
    pub(crate) fn echoed(urls: &[String; 2], bytes: usize) -> Result<Self> {
        both(0..2, |rank| Session::open(&urls[rank], None, ramp(bytes, rank + 1), ramp(bytes, rank + 1)))
            .map(Self)
    }

    pub(crate) fn hosted(server: &str, is_direct: bool, bytes: usize) -> Result<Self> {
        let open = |rank: u32| {
            let group = if is_direct { "direct" } else { "relayed" }.to_owned();
            let member = Some(Member { group, world_size: 2, rank: Some(rank), ..Default::default() });
            let client = Client::connect(server)?;
            let mut ranks = RankServiceClient::new(client.channel.clone());
            let joined =
                client.runtime.block_on(ranks.join_group(JoinGroupRequest { member: member.clone() }))?;
            let Place { host, port, .. } = joined.into_inner().place.ok_or("no place")?;
            let url = if is_direct { &format!("http://{host}:{port}") } else { server };
            Session::open(url, member, ramp(bytes, rank as usize + 1), ramp(bytes, 3))
        };
        both(0..2, open).map(Self)
    }

    /// The slower client's.
    pub(crate) fn mean(&mut self, calls: u32) -> Result<Duration> {
        let times = both(&mut self.0, |(client, session)| client.mean(calls, async || session.call().await))?;
        Ok(times.into_iter().max().unwrap_or_default())
    }

    pub(crate) fn check(&self) -> Result<()> {
        let is_right = self.0.iter().all(|(_, session)| session.output == session.expected);
        if is_right { Ok(()) } else { Err("a session's result is wrong".into()) }
    }
}
