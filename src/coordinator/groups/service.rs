//! `GroupService`, through which ranks join.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::registry::{Registry, Ticket};
use crate::communicator::Application;
use crate::error::{Quoted, Result, check_name, error};
use crate::rpc::duration;
use crate::rpc::pool::{check_version, endpoint};
use crate::rpc::proto::pool::v1::join_request::Kind;
use crate::rpc::proto::pool::v1::{self as pool, group_service_server::GroupService};
use crate::rpc::proto::v1;
use crate::system::id::Id;

const APPLICATION_WAIT_MAX: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct Groups {
    heartbeat_timeout: Duration,
    inner: Arc<Mutex<Inner>>,
}

#[derive(Default)]
struct Inner {
    registry: Registry,
    applicants: HashMap<Ticket, oneshot::Sender<pool::Formation>>,
    first_failure: Option<v1::Failure>,
}

/// A member's place, which it gives up when this is dropped.
struct Place {
    groups: Groups,
    ticket: Ticket,
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut inner = self.groups.inner.lock();
        inner.applicants.remove(&self.ticket);
        inner.registry.leave(self.ticket);
    }
}

impl Groups {
    /// A group's largest report, with room to spare.
    pub(in crate::coordinator) const MESSAGE_BYTES_MAX: usize = 64 << 10;

    pub(in crate::coordinator) fn new(heartbeat_timeout: Duration) -> Self {
        Self { heartbeat_timeout, inner: Arc::default() }
    }

    /// The first reason that any member has given for a broken group. It outlasts the group.
    #[cfg(feature = "cli")]
    pub(crate) fn first_failure(&self) -> Option<v1::Failure> {
        self.inner.lock().first_failure.clone()
    }

    pub(crate) fn describe(&self) -> Vec<v1::Group> {
        self.inner.lock().registry.describe()
    }

    fn apply(
        &self,
        application: Application,
        endpoint: pool::Endpoint,
    ) -> Result<(Place, oneshot::Receiver<pool::Formation>)> {
        let (mut inner, name) = (self.inner.lock(), application.group.clone());
        let (ticket, formation) = inner.registry.join(application, endpoint)?;
        let (admit, admitted) = oneshot::channel();
        inner.applicants.insert(ticket, admit);
        if let Some(formation) = formation {
            tracing::info!(world_size = formation.len(), "group {} has formed", Quoted(&name));
            let (tickets, endpoints): (Vec<_>, _) = formation.into_iter().unzip();
            let heartbeat_timeout = Some(duration::encode(self.heartbeat_timeout));
            let roster = Bytes::from(
                pool::Roster { secret: Id::random().to_string(), endpoints, heartbeat_timeout }
                    .encode_to_vec(),
            );
            for (rank, ticket) in (0..).zip(tickets) {
                inner
                    .applicants
                    .remove(&ticket)
                    .map(|admit| admit.send(pool::Formation { rank, roster: roster.clone() }));
            }
        }
        Ok((Place { groups: self.clone(), ticket }, admitted))
    }
}

#[tonic::async_trait]
impl GroupService for Groups {
    type JoinStream = ReceiverStream<Result<pool::JoinResponse, Status>>;

    async fn join(
        &self,
        request: Request<Streaming<pool::JoinRequest>>,
    ) -> Result<Response<Self::JoinStream>, Status> {
        let mut messages = request.into_inner();
        let first = tokio::time::timeout(APPLICATION_WAIT_MAX, messages.message()).await;
        let first = first.map_err(|_| error!(Timeout, "no application came"))??;
        let Some(Kind::Application(message)) = first.and_then(|message| message.kind) else {
            return Err(error!(InvalidArgument, "the first message must be an application").into());
        };
        let (application, endpoint) = checked(message)?;
        let timeout = application.timeout;
        let (place, mut admitted) = self.apply(application, endpoint)?;
        let formation = match tokio::time::timeout(timeout, &mut admitted).await {
            Ok(formation) => formation,
            Err(_) => {
                let absence = self.inner.lock().registry.time_out(place.ticket);
                absence.map_or(Ok(()), Err)?;
                admitted.await
            }
        };
        let (answer, answers) = mpsc::channel(1);
        drop(answer.try_send(Ok(pool::JoinResponse { formation: formation.ok() })));
        tokio::spawn(async move {
            while let Ok(Some(pool::JoinRequest { kind: Some(Kind::Activity(activity)) })) =
                messages.message().await
            {
                let mut inner = place.groups.inner.lock();
                inner.first_failure = inner.first_failure.take().or_else(|| activity.failure.clone());
                inner.registry.report(place.ticket, activity);
            }
            // In this order, the end of the stream tells the rank that its place is free.
            drop((place, answer));
        });
        Ok(Response::new(ReceiverStream::new(answers)))
    }
}

fn checked(message: pool::Application) -> Result<(Application, pool::Endpoint)> {
    check_version("rank", message.protocol_version)?;
    check_name("the process", &message.process)?;
    let address = message.endpoint.unwrap_or_default();
    endpoint(&address, "")?;
    let application = Application {
        group: message.group,
        world_size: message.world_size as usize,
        rank: message.rank.map(|rank| rank as usize),
        process: message.process,
        timeout: duration::decode("timeout", message.timeout)?.unwrap_or_default(),
    };
    application.check().map(|()| (application, address))
}
