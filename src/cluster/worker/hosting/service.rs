//! `RankService` on a worker, which takes the requests for its hosted ranks.

use futures_util::stream;
use prost::Message;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Streaming};

use super::Hosting;
use super::prepared_call::CallReply;
use super::rank::{LeaseGuard, Opening};
use crate::cluster::model::call::{self, HostedCall};
use crate::cluster::model::rpc::{ResponseStream, RpcResult};
use crate::cluster::model::session::first_message;
use crate::cluster::model::shard::{STALL_MAX, next_piece, piece_ranges};
use crate::cluster::server::call::{ClientConnection, caller_of};
use crate::cluster::services::limits::STOCK_MESSAGE_BYTES_MAX;
use crate::cluster::services::rank_service_server::RankService;
use crate::error::{ErrorKind, Result, error, require};
use crate::tensor::Tensor;
use crate::wire::proto::v1::session_request::Kind;
use crate::wire::proto::v1::{self, TensorEncoding, session_response};
use crate::wire::tensor;

#[tonic::async_trait]
impl RankService for Hosting {
    async fn make_call(&self, request: Request<v1::MakeCallRequest>) -> RpcResult<v1::MakeCallResponse> {
        let (owner, connection) = (caller_of(&request).owner, ClientConnection::of(&request));
        let v1::MakeCallRequest { member, call: message, result_encoding } = request.into_inner();
        let guard = self.hold_lease(owner, member.as_ref(), connection)?;
        let call = HostedCall::try_from(message.as_ref())?;
        let encoding = TensorEncoding::try_from(result_encoding)
            .map_err(|_| error!(InvalidArgument, "result_encoding {result_encoding} is unknown"))?;
        let sequence = call.sequence;
        let values = call::values(message).await?;
        call.check_length(values.len(), true)?;
        let mut upload = guard.begin(call).await?;
        upload.push(&values)?;
        drop(values);
        let (reply, request) = upload.finish().await?;
        let result = match reply {
            // A result that is too large fails here, before it counts as answered, so a session can still get it.
            Ok(reply) => Ok(whole_result(sequence, reply, encoding).await?),
            Err(error) => Err(error),
        };
        guard.answer(request)?;
        Ok(Response::new(v1::MakeCallResponse { result: Some(result?) }))
    }

    type SessionStream = ResponseStream<v1::SessionResponse>;

    async fn session(
        &self,
        request: Request<Streaming<v1::SessionRequest>>,
    ) -> RpcResult<Self::SessionStream> {
        let connection = ClientConnection::of(&request);
        let (owner, mut messages) = (caller_of(&request).owner, request.into_inner());
        let open = first_message(&mut messages).await?;
        let guard = self.hold_lease(owner, open.member.as_ref(), connection)?;
        let turn = guard.open_session(open.sequence)?;
        let (outbox, answers) = mpsc::channel(2);
        // The stream of responses owns the task, so that the task stops when the client goes.
        let task = AbortOnDropHandle::new(tokio::spawn(async move {
            let session = RankSession { guard, messages, outbox };
            let ended = turn.token().run_until_cancelled(session.serve()).await;
            ended.unwrap_or_else(|| Err(error!(Cancelled, "the rank has opened another session")))
        }));
        let failure =
            stream::once(async { task.await.unwrap_or_else(|cause| Err(error!(Internal, "{cause}"))) })
                .filter_map(|ended| Some(Err(ended.err()?.into())));
        Ok(Response::new(Box::pin(ReceiverStream::new(answers).map(Ok).chain(failure))))
    }

    async fn join_group(&self, request: Request<v1::JoinGroupRequest>) -> RpcResult<v1::JoinGroupResponse> {
        let (owner, member) = (caller_of(&request).owner, request.get_ref().member.as_ref());
        let guard = self.hold_lease(owner, member, ClientConnection::of(&request))?;
        let place = guard.place(Opening::JoinGroup).await?;
        Ok(Response::new(v1::JoinGroupResponse { place: Some(place) }))
    }

    async fn leave_group(
        &self,
        request: Request<v1::LeaveGroupRequest>,
    ) -> RpcResult<v1::LeaveGroupResponse> {
        let (owner, connection) = (caller_of(&request).owner, ClientConnection::of(&request));
        let v1::LeaveGroupRequest { member, abort_reason } = request.into_inner();
        match self.hold_lease(owner, member.as_ref(), connection) {
            Ok(guard) => guard.leave(&abort_reason).await?,
            Err(error) if error.kind() == ErrorKind::NotFound && abort_reason.is_empty() => {
                self.repeat_leave(owner, member.as_ref())?
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error.into()),
        }
        Ok(Response::new(v1::LeaveGroupResponse {}))
    }
}

/// The result with its values, if a stock client can take it in one message.
async fn whole_result(sequence: u64, reply: CallReply, encoding: TensorEncoding) -> Result<v1::CallResult> {
    /// More than the response adds to the result.
    const WRAPPING_BYTES: usize = 16;
    let mut result = reply.outline(sequence);
    let Some((shape, data)) = reply.tensor else { return Ok(result) };
    let too_large = || {
        error!(
            ResourceExhausted,
            "call {sequence} was made, but {shape} does not fit in a response of 4 MiB; \
             to get it in pieces, repeat the call in the streaming call RankService.Session"
        )
    };
    if encoding != TensorEncoding::Lists {
        if let Some(tensor) = &mut result.tensor {
            tensor.data = data;
        }
    } else if shape.element_count() <= STOCK_MESSAGE_BYTES_MAX {
        let (elements, shape) = (shape.element_count(), shape.clone());
        let list = move || Ok(tensor::encode(&Tensor::from_bytes(shape, &data)?, encoding));
        result.tensor = Some(call::convert(elements, list).await?);
    } else {
        return Err(too_large());
    }
    if result.encoded_len() + WRAPPING_BYTES > STOCK_MESSAGE_BYTES_MAX {
        Err(too_large())
    } else {
        Ok(result)
    }
}

/// One `Session` stream, which takes a call at a time.
struct RankSession {
    guard: LeaseGuard,
    messages: Streaming<v1::SessionRequest>,
    outbox: mpsc::Sender<v1::SessionResponse>,
}

impl RankSession {
    async fn serve(mut self) -> Result<()> {
        let opened = session_response::Kind::Opened(self.guard.place(Opening::Session).await?);
        self.send(v1::SessionResponse { kind: Some(opened), ..Default::default() }).await?;
        loop {
            let message = tokio::select! {
                biased;
                message = self.messages.message() => message?,
                end = self.guard.gone() => return Err(end.reason),
            };
            let Some(v1::SessionRequest { kind, data, more }) = message else { return Ok(()) };
            match kind {
                Some(Kind::Call(call)) => self.call(call, data, more).await?,
                Some(Kind::Leave(leave)) => return self.guard.leave(&leave.abort_reason).await,
                Some(Kind::Open(_)) => return Err(error!(InvalidArgument, "the session is open already")),
                None => return Err(error!(InvalidArgument, "a piece came with no call, or after its last")),
            }
        }
    }

    /// Receives the rest of a call's values, makes the call, and sends its result in pieces.
    async fn call(&mut self, message: v1::Call, data: bytes::Bytes, mut more: bool) -> Result<()> {
        let call = HostedCall::try_from(Some(&message))?;
        let sequence = call.sequence;
        let values = call::values(Some(message)).await?;
        let mut upload = self.guard.begin(call).await?;
        // The values may be inside the call, or follow it as pieces.
        for piece in [values, data] {
            upload.push(&piece)?;
        }
        while more {
            let cut_short = || error!(InvalidArgument, "the stream ended in the middle of call {sequence}");
            let piece = next_piece(&mut self.messages).await?.ok_or_else(cut_short)?;
            require!(piece.kind.is_none(), "call {sequence} was to have another piece");
            upload.push(&piece.data)?;
            more = piece.more;
        }
        let (reply, request) = upload.finish().await?;
        self.guard.answer(request)?;
        let reply = reply?;
        let mut kind = Some(session_response::Kind::Result(reply.outline(sequence)));
        let data = reply.tensor.map(|(_, data)| data).unwrap_or_default();
        for range in piece_ranges(data.len()) {
            let more = range.end < data.len();
            self.send(v1::SessionResponse { kind: kind.take(), data: data.slice(range), more }).await?;
        }
        Ok(())
    }

    /// This is not an `async fn`, whose future would borrow all of `self`. The incoming stream is not `Sync`.
    fn send(&self, message: v1::SessionResponse) -> impl Future<Output = Result<()>> + Send {
        let sent = timeout(STALL_MAX, self.outbox.send(message));
        async {
            let stalled = |_| error!(Timeout, "the result was not read for {} seconds", STALL_MAX.as_secs());
            sent.await.map_err(stalled)?.map_err(|_| error!(Cancelled, "the client went away"))
        }
    }
}
