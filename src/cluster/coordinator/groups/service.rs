//! `GroupService`, through which ranks join. A rank keeps its `Join` stream open for as long as it is a member.

use std::pin::pin;
use std::time::Duration;

use tokio::time::Instant;
use tokio_stream::StreamExt;
use tonic::{Request, Response, Streaming};

use super::lineages::EpochKey;
use super::owners::Groups;
use crate::cluster::coordinator::protocol::agree_on_version;
use crate::cluster::model::rpc::{ResponseStream, RpcResult};
use crate::cluster::server::call::caller_of;
use crate::cluster::server::revocation::Revocation;
use crate::cluster::services::group_service_server::GroupService;
use crate::error::{Result, check_name, error};
use crate::rank::{JoinRequest, SizeRange};
use crate::wire::duration;
use crate::wire::endpoint::endpoint;
use crate::wire::proto::pool::v1 as pool;
use crate::wire::proto::pool::v1::join_request::Kind;
use crate::wire::version::Release;

const APPLICATION_WAIT_MAX: Duration = Duration::from_secs(10);
/// How often the wait of an elastic applicant is looked at.
const REVIEW_INTERVAL: Duration = Duration::from_millis(100);
/// A spare is told at least this often that it is one. nginx ends a stream that is idle for a minute.
const SPARE_WAIT_MAX: Duration = Duration::from_secs(20);

#[tonic::async_trait]
impl GroupService for Groups {
    type JoinStream = ResponseStream<pool::JoinResponse>;

    async fn join(&self, request: Request<Streaming<pool::JoinRequest>>) -> RpcResult<Self::JoinStream> {
        let directory = self.of(caller_of(&request).owner);
        let revocation = request.extensions().get::<Revocation>().cloned();
        let mut messages = request.into_inner();
        let first = tokio::time::timeout(APPLICATION_WAIT_MAX, messages.message()).await;
        let first = first.map_err(|_| error!(Timeout, "no application came"))??;
        let Some(Kind::Application(message)) = first.and_then(|message| message.kind) else {
            return Err(error!(InvalidArgument, "the first message must be an application").into());
        };
        let join_request = checked(&message)?;
        let mut expiry = pin!(tokio::time::sleep(join_request.timeout));
        let is_elastic = message.is_newcomer && message.claim.is_none() && join_request.sizes.is_some();
        let spare_wait =
            if message.was_spare { SPARE_WAIT_MAX.min(join_request.timeout / 2) } else { Duration::ZERO };
        let spare_until = Instant::now() + spare_wait;

        // Some applications must wait for news that may be on its way.
        if let Some(claim) = &message.claim {
            if !message.is_returning && directory.may_be_inherited(EpochKey::try_from(claim)?.lineage) {
                tokio::time::sleep_until(directory.regroup_ends).await;
            }
        } else if is_elastic {
            tokio::time::sleep_until(directory.regroup_ends).await;
        } else if !message.is_newcomer && !directory.is_repeat(&message) {
            let release = Release::of(&message.endpoint.clone().unwrap_or_default());
            directory.probe_obstacles(&join_request, &release).await;
        }

        let (ticket, mut formation) = directory.apply(&message, join_request)?;
        let mut next_review = Instant::now();
        let answer = loop {
            if is_elastic && Instant::now() >= next_review {
                next_review = Instant::now() + REVIEW_INTERVAL;
                let is_spare = ticket.review(Instant::now().into_std());
                if is_spare && Instant::now() >= spare_until && ticket.withdraw() {
                    let answer = pool::JoinResponse { is_spare: true, ..Default::default() };
                    return Ok(Response::new(Box::pin(tokio_stream::once(Ok(answer)))));
                }
            }
            tokio::select! {
                biased;
                answer = &mut formation => break answer,
                () = tokio::time::sleep_until(next_review), if is_elastic => {}
                () = &mut expiry => {
                    ticket.time_out()?;
                    break formation.await;
                }
                message = messages.message() => match message?.and_then(|message| message.kind) {
                    Some(Kind::Absences(absences)) => ticket.report_absences(absences),
                    _ => return Err(error!(Cancelled, "the rank has withdrawn").into()),
                },
            }
        };
        // A first response without a formation tells the rank to apply again.
        let first = pool::JoinResponse { formation: answer.ok().transpose()?, ..Default::default() };

        // The probes end when the ticket is dropped. That ends the responses, which tells the rank that its place is free.
        let probes = ticket.probes(message.answers_probes);
        tokio::spawn(async move {
            while let Ok(Some(message)) = messages.message().await {
                if let Some(Kind::Activity(activity)) = message.kind {
                    ticket.report_activity(activity);
                }
            }
            drop(messages);
            if let Some(revocation) = revocation {
                ticket.leave_and_watch(revocation).await;
            }
        });
        Ok(Response::new(Box::pin(tokio_stream::once(first).chain(probes).map(Ok))))
    }

    async fn count_newcomers(
        &self,
        request: Request<pool::CountNewcomersRequest>,
    ) -> RpcResult<pool::CountNewcomersResponse> {
        Ok(Response::new(self.of(caller_of(&request).owner).news(request.get_ref())?))
    }
}

/// Checks the fields that all kinds of application have.
fn checked(message: &pool::Application) -> Result<JoinRequest> {
    agree_on_version("rank", message.protocol_version, message.oldest_protocol_version)?;
    check_name("the process", &message.process)?;
    endpoint(&message.endpoint.clone().unwrap_or_default(), "")?;
    let join_request = JoinRequest {
        group: message.group.clone(),
        world_size: message.world_size as usize,
        rank: message.rank.map(|rank| rank as usize),
        sizes: SizeRange::decode(message.min_size, message.max_size),
        process: message.process.clone(),
        timeout: duration::decode("timeout", message.timeout)?.unwrap_or_default(),
    };
    join_request.check()?;
    Ok(join_request)
}
