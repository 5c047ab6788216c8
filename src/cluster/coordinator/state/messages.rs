//! Checks the messages of workers, and passes each to the method that handles it.

use std::time::Instant;

use super::runs::RunPart;
use super::{PoolState, WorkerRegistration};
use crate::cluster::coordinator::protocol::agree_on_version;
use crate::cluster::model::buffer::Holding;
use crate::cluster::model::id::{BufferId, RunId, WorkerId};
use crate::cluster::model::labels::labels;
use crate::cluster::model::ledger::Resources;
use crate::error::{Error, Result, check_name, error, require};
use crate::wire::duration;
use crate::wire::endpoint::endpoint;
use crate::wire::proto::pool::v1 as pool;
use crate::wire::proto::pool::v1::attach_request::Kind as Message;
use crate::wire::proto::v1;

/// Reads an answer in which no failure means success.
fn outcome<T>(failure: Option<v1::Failure>, value: T) -> Result<T> {
    failure.map_or(Ok(value), |failure| Err(failure.into()))
}

impl PoolState {
    fn part_of(&mut self, run: RunId, worker: WorkerId) -> Option<&mut RunPart> {
        self.runs.active.get_mut(&run)?.parts.get_mut(&worker)
    }

    /// Handles any message after the `Hello`. Fails if the worker has broken the protocol.
    pub(crate) fn handle_message(
        &mut self,
        now: Instant,
        worker: WorkerId,
        message: Option<Message>,
    ) -> Result<()> {
        // Every message counts as a sign of life, since a heartbeat may be stuck behind many others.
        self.hear_from(now, worker);
        match message {
            Some(Message::Heartbeat(pool::Heartbeat {
                load,
                used_buffers,
                runs,
                memory_bytes,
                idle_program_bytes,
                has_lacked_memory,
            })) => {
                self.has_worker_lacked_memory |= has_lacked_memory;
                runs.into_iter().try_for_each(|waits| self.handle_run_waits(now, worker, waits))?;
                self.workers
                    .entry(worker)
                    .and_modify(|record| record.idle_program_bytes = idle_program_bytes);
                self.send_allowances(worker);
                let used =
                    used_buffers.iter().map(|buffer| buffer.parse()).collect::<Result<Vec<BufferId>>>()?;
                self.handle_heartbeat(now, worker, load, &used);
                if let Some(bytes) = memory_bytes {
                    self.resize_worker(now, worker, bytes);
                }
            }
            Some(Message::Reserved(pool::Reserved { buffer, failure })) => {
                self.handle_reserved(now, worker, buffer.parse()?, outcome(failure, ()));
            }
            Some(Message::Report(pool::Report { run, failure, results, timelines })) => {
                let run = run.parse()?;
                if let Some(part) = self.part_of(run, worker) {
                    part.waits.clear();
                    part.timelines = timelines;
                }
                self.handle_report(now, worker, run, outcome(failure, results));
            }
            Some(Message::Filled(pool::ShardName { buffer, shard })) => {
                self.handle_filled(now, worker, buffer.parse()?, shard as usize);
            }
            Some(Message::Copied(pool::Copied { buffer, shards, failure })) => {
                let shards = Vec::from_iter(shards.into_iter().map(|shard| shard as usize));
                self.handle_copied(now, worker, buffer.parse()?, &shards, outcome(failure, ()));
            }
            Some(Message::Leaving(pool::Leaving { grace, timeout })) => {
                let (grace, timeout) =
                    (duration::decode("grace", grace)?, duration::decode("timeout", timeout)?);
                self.handle_leaving(now, worker, grace.unwrap_or_default(), timeout.unwrap_or_default());
            }
            Some(Message::Callbacks(pool::Callbacks { run, batch })) => {
                self.handle_callbacks(worker, run.parse()?, batch.unwrap_or_default());
            }
            Some(Message::Hosted(hosted)) => self.handle_hosted(now, worker, hosted.try_into()?),
            Some(Message::Measured(measured)) => self.handle_measured(worker, measured),
            Some(Message::Recalled(answer)) => self.handle_recalled(now, worker, answer)?,
            Some(Message::Hello(_) | Message::Resume(_)) => {
                return Err(error!(Internal, "it broke the protocol"));
            }
            // A piece of a large message, or a kind that a later release has added.
            None => {}
        }
        Ok(())
    }
}

impl TryFrom<pool::Hello> for WorkerRegistration {
    type Error = Error;

    fn try_from(hello: pool::Hello) -> Result<Self> {
        let protocol_version =
            agree_on_version("worker", hello.protocol_version, hello.oldest_protocol_version)?;
        check_name("the worker's name", &hello.name)?;
        check_name("the kind of CPU", &hello.cpu_kind)?;
        require!(hello.slots > 0, "a worker needs at least one slot");
        let message = hello.endpoint.unwrap_or_default();
        let transfer_port = u16::try_from(hello.port).ok().filter(|&port| port != 0);
        Ok(Self {
            id: WorkerId::of(endpoint(&message, "")?.node),
            name: if hello.name.is_empty() { "worker".to_owned() } else { hello.name },
            capacity: Resources { slots: hello.slots as usize, bytes: hello.memory_bytes },
            labels: labels("the worker", hello.labels)?,
            endpoint: message,
            transfer_port: transfer_port
                .ok_or_else(|| error!(InvalidArgument, "{} is not a port", hello.port))?,
            holdings: hello.holdings.into_iter().map(Holding::try_from).collect::<Result<_>>()?,
            hosted: hello.hosted.unwrap_or_default().try_into()?,
            programs: hello.programs.into_iter().map(TryInto::try_into).collect::<Result<_>>()?,
            further_programs: hello.further_programs.iter().map(|it| it.parse()).collect::<Result<_>>()?,
            protocol_version,
            cpu_kind: hello.cpu_kind,
            incarnation: hello.incarnation.parse().ok(),
            attachment: hello.attachment.parse().ok(),
        })
    }
}
