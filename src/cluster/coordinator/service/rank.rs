//! `RankService` on the coordinator, which finds each rank's worker and relays to it.

use std::net::SocketAddr;

use futures_util::stream;
use tokio_stream::StreamExt;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming};

use super::{ResponseStream, RpcResult, Services};
use crate::cluster::coordinator::attachments::WorkerHandle;
use crate::cluster::coordinator::state::{NewSeat, RankRequest};
use crate::cluster::model::call::HostedCall;
use crate::cluster::model::id::SeatId;
use crate::cluster::model::member::HostedMember;
use crate::cluster::model::session::first_message;
use crate::cluster::server::call::{ClientConnection, caller_of};
use crate::cluster::services::rank_service_client::RankServiceClient;
use crate::cluster::services::rank_service_server::RankService;
use crate::error::{Error, ErrorKind, Result};
use crate::wire::GrpcChannel;
use crate::wire::proto::v1;
use crate::wire::tuning::Window;

impl Services {
    /// A client for the calls that are relayed to a member's worker.
    fn worker_of(
        &self,
        host: &WorkerHandle,
        member: &HostedMember,
    ) -> Result<RankServiceClient<GrpcChannel>> {
        Ok(RankServiceClient::new(self.relays.connections_to(host, member.owner())?.first()))
    }

    /// The same for a request that goes on with call number `sequence`, and came on `connection`.
    fn worker_for_request(
        &self,
        host: &WorkerHandle,
        member: &HostedMember,
        sequence: u64,
        connection: &ClientConnection,
    ) -> Result<RankServiceClient<GrpcChannel>> {
        if !member.depends_on_connection(sequence) {
            return self.worker_of(host, member);
        }
        Ok(RankServiceClient::new(self.mirrors.channel(connection.end.clone(), host, member.owner())?))
    }

    /// Finds a rank's worker with `locate`, and returns once that takes requests for the rank.
    async fn host(
        &self,
        locate: impl FnMut() -> Result<(WorkerHandle, Option<CancellationToken>)> + Send,
    ) -> Result<WorkerHandle> {
        let kinds = [ErrorKind::ResourceExhausted, ErrorKind::NotFound];
        let (host, confirmed) = self.driver.retry_while_workers_arrive(&kinds, locate).await?;
        if let Some(confirmed) = confirmed {
            confirmed.cancelled().await;
        }
        Ok(host)
    }

    /// Finds the worker of `member`, and first gives it one if it is new.
    async fn seat(
        &self,
        member: &HostedMember,
        request: RankRequest,
        client: Option<SocketAddr>,
    ) -> Result<WorkerHandle> {
        let may_be_new = matches!(request, RankRequest::Join(0) | RankRequest::Call(0));
        if may_be_new {
            self.check_other_holder(member).await;
        }
        let client = client.map(|address| address.ip().to_canonical());
        // This is read anew for each attempt, and before the driver's lock is taken.
        let peers =
            || self.groups.of(member.owner()).release_to_match(&member.name.group.text, member.is_newcomer);
        self.host(|| {
            let peers = if may_be_new { peers() } else { None };
            let new = NewSeat { id: SeatId::random(), client, peers };
            self.driver.host(|state, now| state.seat_rank(now, member, request, new))
        })
        .await
    }

    /// If a client with another key holds the rank, asks its worker whether that client's group is broken.
    ///
    /// A worker tells a client that its group is broken before it tells the coordinator. So a job that starts
    /// again at once can get here ahead of that news.
    async fn check_other_holder(&self, member: &HostedMember) {
        let Some(rival) = self.driver.with(|state, _| state.seat_under_other_key(member)) else { return };
        let seat = rival.seat;
        let Ok((host, _)) = self.driver.host(|_, _| Ok(rival)) else { return };
        // The worker refuses this in any case, as it has no rank with this key. NOT_FOUND means that the rank is free.
        let request = v1::JoinGroupRequest { member: Some(member.into()) };
        let Ok(mut worker) = self.worker_of(&host, member) else { return };
        let answer = host.answer(worker.join_group(request)).await;
        if answer.is_err_and(|refusal| refusal.kind() == ErrorKind::NotFound) {
            self.driver.with(|state, _| state.note_seat_broken(&member.name, seat));
        }
    }
}

/// The status for a client. An error about the rank reads the same with and without the relay. An error about
/// reaching the worker names the worker.
fn passed_on(host: &WorkerHandle, error: Error) -> Status {
    if error.kind() == ErrorKind::Unavailable { host.blame(error) } else { error }.into()
}

async fn relay<T>(host: &WorkerHandle, answer: impl Future<Output = RpcResult<T>>) -> RpcResult<T> {
    let answer = host.answer(answer).await.map_err(|error| passed_on(host, error))?;
    Ok(Response::new(answer.into_inner()))
}

#[tonic::async_trait]
impl RankService for Services {
    async fn make_call(&self, request: Request<v1::MakeCallRequest>) -> RpcResult<v1::MakeCallResponse> {
        let member = HostedMember::new(caller_of(&request).owner, request.get_ref().member.as_ref())?;
        let connection = ClientConnection::of(&request);
        let (client, request) = (request.remote_addr(), request.into_inner());
        let sequence = HostedCall::try_from(request.call.as_ref())?.sequence;
        let host = self.seat(&member, RankRequest::Call(sequence), client).await?;
        relay(&host, self.worker_for_request(&host, &member, sequence, &connection)?.make_call(request)).await
    }

    type SessionStream = ResponseStream<v1::SessionResponse>;

    /// Relays a session. Each side's stream feeds the other's, so nothing is read faster than it is passed
    /// on.
    async fn session(
        &self,
        request: Request<Streaming<v1::SessionRequest>>,
    ) -> RpcResult<Self::SessionStream> {
        let connection = ClientConnection::of(&request);
        let (owner, client, mut messages) =
            (caller_of(&request).owner, request.remote_addr(), request.into_inner());
        let open = first_message(&mut messages).await?;
        let member = HostedMember::new(owner, open.member.as_ref())?;
        let host = self.seat(&member, RankRequest::Join(open.sequence), client).await?;
        let mut worker = RankServiceClient::new(if member.depends_on_connection(open.sequence) {
            self.mirrors.channel(connection.end.clone(), &host, owner)?
        } else {
            // A connection of its own, so that other ranks' calls do not queue behind its tensors.
            host.address.acting_for(owner).connect_lazily(Window::Narrow)?
        });
        let first =
            v1::SessionRequest { kind: Some(v1::session_request::Kind::Open(open)), ..Default::default() };
        // The stream to the worker cannot fail, but only end. So a failure of the client's stream goes straight into
        // the responses.
        let (fail, failure) = tokio::sync::watch::channel(None);
        let rest = messages.map_while(move |message| message.map_err(|status| fail.send(Some(status))).ok());
        let answers = relay(&host, worker.session(tokio_stream::once(first).chain(rest))).await?.into_inner();
        // A session may be idle for long, so a frozen worker shows only by its leaving the pool.
        let answers = stream::unfold(Some((host, answers, failure, connection)), |relay| async {
            let (host, mut answers, mut failure, connection) = relay?;
            let failed = async { failure.wait_for(Option::is_some).await.ok()?.clone() };
            let answer = tokio::select! {
                biased;
                Some(status) = failed => Err(status.into()),
                answer = host.answer(answers.message()) => answer,
            };
            match answer.transpose()? {
                Ok(message) => Some((Ok(message), Some((host, answers, failure, connection)))),
                Err(error) => Some((Err(passed_on(&host, error)), None)),
            }
        });
        Ok(Response::new(Box::pin(answers)))
    }

    async fn join_group(&self, request: Request<v1::JoinGroupRequest>) -> RpcResult<v1::JoinGroupResponse> {
        let member = HostedMember::new(caller_of(&request).owner, request.get_ref().member.as_ref())?;
        let connection = ClientConnection::of(&request);
        let (client, request) = (request.remote_addr(), request.into_inner());
        let host = self.seat(&member, RankRequest::Join(0), client).await?;
        relay(&host, self.worker_for_request(&host, &member, 0, &connection)?.join_group(request)).await
    }

    async fn leave_group(
        &self,
        request: Request<v1::LeaveGroupRequest>,
    ) -> RpcResult<v1::LeaveGroupResponse> {
        let member = HostedMember::new(caller_of(&request).owner, request.get_ref().member.as_ref())?;
        let request = request.into_inner();
        let is_abort = !request.abort_reason.is_empty();
        match self
            .host(|| self.driver.host(|state, now| state.locate_for_leave(now, &member, is_abort)))
            .await
        {
            Ok(host) => relay(&host, self.worker_of(&host, &member)?.leave_group(request)).await,
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Response::new(v1::LeaveGroupResponse {})),
            Err(error) => Err(error.into()),
        }
    }
}
