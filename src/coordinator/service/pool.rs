//! `PoolService`, through which workers attach.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Streaming};

use super::{Answer, Messages, Services};
use crate::coordinator::driver::{Driver, Ticket};
use crate::coordinator::state::Registration;
use crate::error::{Result, check_name, error, require};
use crate::rpc::pool::{Holding, check_version, endpoint};
use crate::rpc::proto::pool::v1::attach_request::Kind as Message;
use crate::rpc::proto::pool::v1::{self as pool, pool_service_server::PoolService};
use crate::system::id::Id;
use crate::worker::ledger::Resources;

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
const LABELS_MAX: usize = 64;

#[tonic::async_trait]
impl PoolService for Services {
    type AttachStream = Messages<pool::AttachResponse>;

    async fn attach(&self, request: Request<Streaming<pool::AttachRequest>>) -> Answer<Self::AttachStream> {
        let mut messages = request.into_inner();
        let first = tokio::time::timeout(HELLO_TIMEOUT, messages.message()).await;
        let first = first.map_err(|_| error!(Timeout, "no hello came"))??;
        let Some(Message::Hello(hello)) = first.and_then(|message| message.kind) else {
            return Err(error!(InvalidArgument, "the first message must be a hello").into());
        };
        let registration = registration(hello)?;
        let address =
            self.address.of_worker(&registration.endpoint.host, registration.transfer_port.into())?;
        let (ticket, commands) = self.driver.attach(registration, address)?;
        let attached = Attached { driver: Arc::clone(&self.driver), ticket };
        let listener = AbortOnDropHandle::new(tokio::spawn(async move {
            let Err(reason) = attached.listen(messages).await;
            attached.driver.with_worker(ticket, |state, now| state.lose_worker(now, ticket.worker, reason));
        }));
        Ok(Response::new(Box::pin(ReceiverStream::new(commands).map(move |command| {
            // The stream owns the listener, so that either ends with the other.
            let _ = &listener;
            Ok(pool::AttachResponse { kind: Some(command?) })
        }))))
    }
}

/// Removes its worker from the pool when it is dropped.
struct Attached {
    driver: Arc<Driver>,
    ticket: Ticket,
}

impl Attached {
    async fn listen(&self, mut messages: Streaming<pool::AttachRequest>) -> Result<Infallible> {
        let worker = self.ticket.worker;
        loop {
            let message = messages.message().await.ok().flatten().ok_or_else(closed)?;
            let handled = self.driver.with_worker(self.ticket, |state, now| {
                match message.kind {
                    Some(Message::Heartbeat(pool::Heartbeat { load, used_buffers })) => {
                        let used =
                            used_buffers.iter().map(|buffer| buffer.parse()).collect::<Result<Vec<Id>>>()?;
                        state.handle_heartbeat(now, worker, load, &used);
                    }
                    Some(Message::Reserved(pool::Reserved { buffer, failure })) => {
                        state.handle_reserved(
                            now,
                            worker,
                            buffer.parse()?,
                            failure.map_or(Ok(()), |it| Err(it.into())),
                        );
                    }
                    Some(Message::Report(pool::Report { run, failure, results })) => {
                        state.handle_report(
                            now,
                            worker,
                            run.parse()?,
                            failure.map_or(Ok(results), |it| Err(it.into())),
                        );
                    }
                    Some(Message::Hosted(hosted)) => state.handle_hosted(now, worker, hosted.try_into()?),
                    Some(Message::Hello(_)) | None => return Err(error!(Internal, "it broke the protocol")),
                }
                Ok(())
            });
            handled.ok_or_else(closed)??;
        }
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        self.driver
            .with_worker(self.ticket, |state, now| state.lose_worker(now, self.ticket.worker, closed()));
    }
}

fn closed() -> crate::Error {
    error!(Unavailable, "its connection closed")
}

fn registration(hello: pool::Hello) -> Result<Registration> {
    check_version("worker", hello.protocol_version)?;
    check_name("the worker's name", &hello.name)?;
    require!(hello.slots > 0, "a worker needs at least one slot");
    require!(
        hello.labels.len() <= LABELS_MAX,
        "the worker has {} labels; the limit is {LABELS_MAX}",
        hello.labels.len()
    );
    hello
        .labels
        .iter()
        .flat_map(|(key, value)| [key, value])
        .try_for_each(|text| check_name("a label", text))?;
    let message = hello.endpoint.unwrap_or_default();
    let transfer_port = u16::try_from(hello.port).ok().filter(|&port| port != 0);
    Ok(Registration {
        id: endpoint(&message, "")?.node,
        name: if hello.name.is_empty() { "worker".to_owned() } else { hello.name },
        capacity: Resources { slots: hello.slots as usize, bytes: hello.memory_bytes },
        labels: hello.labels.into_iter().collect(),
        endpoint: message,
        transfer_port: transfer_port
            .ok_or_else(|| error!(InvalidArgument, "{} is not a port", hello.port))?,
        holdings: hello.holdings.into_iter().map(Holding::try_from).collect::<Result<_>>()?,
        hosted: hello.hosted.unwrap_or_default().try_into()?,
        incarnation: hello.incarnation.parse().ok(),
    })
}
