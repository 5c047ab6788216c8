//! A call's steps to compile and to run a program on the cluster.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::argument::{Location, Operand, RunOperand, RunValue};
use super::call::ClientCall;
use super::leases::{BufferLease, ProgramLease};
use super::prepared::PreparedProgram;
use super::transfer::UploadId;
use super::value::{Value, ValueLayout};
use crate::error::{Culprit, Error, ErrorKind, Result, error};
use crate::program::graph::ShardedShape;
use crate::system::id::id_type;
use crate::tensor::Tensor;
use crate::wire::LIMITED_CALL_BYTES;
use crate::wire::backoff::Backoff;
use crate::wire::duration;
use crate::wire::proto::v1::value::Kind;
use crate::wire::proto::v1::{self, compile_request};

/// How many bytes of arguments travel inside the request. It is half of what the coordinator takes, which leaves room
/// for the messages around the data.
const INLINE_BYTES_MAX: usize = 2 << 20;
/// The back-off of a run that waits for room. Each pause is a random part of the delay.
const FIRST_DELAY: Duration = Duration::from_millis(200);
const DELAY_MAX: Duration = Duration::from_secs(4);

id_type! {
    /// The same in every attempt at one run, so that the cluster runs it only once.
    pub(super) struct RequestId;
}

impl ClientCall {
    /// Has the cluster keep the program, so that later runs need not send the graph.
    pub(super) async fn compile(&self, program: &PreparedProgram) -> Result<()> {
        *program.compiled.lock() = Some(self.send_program(program, String::new()).await?);
        Ok(())
    }

    /// Gives the cluster a copy of the program, which ends with `lease` unless that is empty.
    pub(super) async fn send_program(
        &self,
        program: &PreparedProgram,
        lease: String,
    ) -> Result<ProgramLease> {
        let source = Some(compile_request::Source::Graph(program.message.clone()));
        let request = v1::CompileRequest { source, lease, ..Default::default() };
        let compiled = self.programs().compile(request).await?.into_inner().program.unwrap_or_default();
        Ok(self.connection.leases.program(compiled.id.parse()?))
    }

    /// A request with the call's options, and with no program or arguments yet.
    pub(super) fn execute_request(&self, request_id: RequestId) -> v1::ExecuteRequest {
        // The cluster keeps the deadline, so that its error can say what the run was waiting for.
        let left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        v1::ExecuteRequest {
            timeout: left.map(|left| duration::encode(left.max(Duration::from_nanos(1)))),
            retries: self.options.retries,
            copies: self.options.copies,
            selector: self.options.selector.clone(),
            wait_for_pool: self.options.waits_for_pool,
            priority: self.options.priority,
            stall_timeout: self.options.stall_timeout.map(duration::encode),
            request_id: request_id.to_string(),
            record_timelines: self.options.recording.is_some(),
            leased_devices: self.options.leased_devices.clone(),
            ..Default::default()
        }
    }

    /// How many bytes of arguments may travel inside a request.
    pub(super) fn inline_room(&self) -> usize {
        if self.connection.coordinator.limits_call_size() { LIMITED_CALL_BYTES } else { INLINE_BYTES_MAX }
    }

    /// Runs the program, and brings all results into this process.
    pub(super) async fn execute(
        &self,
        program: &PreparedProgram,
        arguments: Vec<RunOperand>,
    ) -> Result<Vec<Value>> {
        // Results that were too large for the response stay on the workers, and leave a gap here until they are
        // downloaded.
        let mut inline = Vec::new();
        let mut resident = Vec::new();
        for result in self.submit(program, arguments, false).await? {
            inline.push(match result {
                Location::Local(value) => Some(value),
                Location::Resident(lease) => {
                    resident.push(lease);
                    None
                }
            });
        }
        let mut downloaded = self.download(&resident).await?.into_iter();
        Ok(inline.into_iter().filter_map(|value| value.or_else(|| downloaded.next())).collect())
    }

    /// Runs the program, and leaves all results on the workers.
    pub(super) async fn execute_resident(
        &self,
        program: &PreparedProgram,
        arguments: Vec<RunOperand>,
    ) -> Result<Vec<Arc<BufferLease>>> {
        let resident = |result| match result {
            Location::Resident(lease) => Ok(lease),
            Location::Local(_) => Err(unexpected_results()),
        };
        self.submit(program, arguments, true).await?.into_iter().map(resident).collect()
    }

    /// Runs the program, and tries again for as long as the cluster has no room for it now.
    ///
    /// Runs can crowd each other out with their temporary buffers. So each releases its own, and tries again at a
    /// random time.
    async fn submit(
        &self,
        program: &PreparedProgram,
        arguments: Vec<RunOperand>,
        keep_results: bool,
    ) -> Result<Vec<RunValue>> {
        let request_id = RequestId::random();
        let run = self.retry_while_crowded("the run", || {
            self.submit_once(program, arguments.clone(), keep_results, request_id)
        });
        let outcome = match program.signature.callback_bytes {
            Some(_) => self.with_callbacks(request_id.to_string(), run).await,
            None => run.await,
        };
        outcome.map_err(|error| program.locate(error))
    }

    /// Repeats `attempt` while the cluster is unavailable, or has no room for `subject` now.
    pub(super) async fn retry_while_crowded<T, F: Future<Output = Result<T>>>(
        &self,
        subject: &str,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        let mut backoff = Backoff::new(FIRST_DELAY, DELAY_MAX);
        loop {
            let refusal = match self.retry_while_unavailable(&attempt).await {
                Err(error) if error.is_retryable() => error,
                outcome => return outcome,
            };
            tracing::debug!("{subject} waits for room: {refusal}");
            self.connection.leases.release_dropped().await;
            let resume = Instant::now() + backoff.next_delay().mul_f64(fastrand::f64());
            if let Some(deadline) = self.deadline.filter(|&deadline| deadline <= resume) {
                tokio::time::sleep_until(deadline.into()).await;
                return Err(error!(
                    Timeout,
                    "the deadline passed while {subject} waited for room: {refusal}"
                ));
            }
            tokio::time::sleep_until(resume.into()).await;
        }
    }

    /// Uploads the large arguments, and makes one request to run the program.
    async fn submit_once(
        &self,
        program: &PreparedProgram,
        arguments: Vec<RunOperand>,
        keep_results: bool,
        request_id: RequestId,
    ) -> Result<Vec<RunValue>> {
        let (arguments, temporary) = self.upload_large(program, arguments).await?;
        let attempt = async || {
            let request = v1::ExecuteRequest {
                source: Some(program.source()),
                arguments: arguments.iter().map(encode).collect(),
                keep_results,
                read_callbacks: program.signature.callback_bytes.is_some(),
                ..self.execute_request(request_id)
            };
            self.programs().execute(request).await
        };
        let attempt = async || self.repeat_while_cut_short(attempt).await;
        let response = match attempt().await {
            // The program may have expired, or the coordinator may have restarted.
            Err(error) if error.kind() == ErrorKind::NotFound && program.compiled.lock().is_some() => {
                self.compile(program).await?;
                attempt().await
            }
            response => response,
        };
        // If a temporary buffer was lost with its worker, the error becomes one that is retried.
        if let Err(error) = &response
            && self.options.retries != Some(0)
            && may_be_from_lost_buffer(error)
        {
            for lease in temporary {
                // This call still has the tensors, and can upload them again.
                if self.has_lost(&lease).await {
                    return Err(error!(Unavailable, "{error}"));
                }
            }
        }
        let v1::ExecuteResponse { results, run } = response?.into_inner();
        if let (Some(recording), Some(run)) = (&self.options.recording, run) {
            drop(recording.set(run));
        }
        if results.len() != program.signature.results.len() {
            return Err(unexpected_results());
        }
        let layout = |sharded: &ShardedShape| ValueLayout {
            sharded: sharded.clone(),
            device_count: Some(program.signature.device_count()),
        };
        results
            .into_iter()
            .zip(&program.signature.results)
            .map(|(value, sharded)| self.decode(value, layout(sharded)))
            .collect()
    }

    /// Replaces the arguments that do not fit in the request with buffers, which it also returns.
    pub(super) async fn upload_large(
        &self,
        program: &PreparedProgram,
        mut arguments: Vec<RunOperand>,
    ) -> Result<(Vec<RunOperand>, Vec<Arc<BufferLease>>)> {
        let mut room = self.inline_room();
        // The new buffers go to the workers of the first argument that has a shard for each device.
        let mut beside = None;
        let mut places = Vec::new();
        let mut large = Vec::new();
        for (place, argument) in arguments.iter().enumerate() {
            let Operand::Given(argument) = argument else { continue };
            match argument {
                Location::Local(value) if value.byte_count() <= room => room -= value.byte_count(),
                Location::Local(value) => {
                    places.push(place);
                    large.push(program.shards(place, value)?);
                }
                Location::Resident(lease) if lease.layout.device_count.is_some() => {
                    beside.get_or_insert_with(|| Arc::clone(lease));
                }
                Location::Resident(_) => {}
            }
        }
        let upload_id = (!large.is_empty()).then(UploadId::random);
        let temporary = self.upload(&large, beside, upload_id).await.map_err(|error| match error.kind() {
            ErrorKind::ResourceExhausted if self.options.waits_for_pool => error.retryable(true),
            _ => error,
        })?;
        for (place, lease) in places.into_iter().zip(&temporary) {
            arguments[place] = Operand::Given(Location::Resident(Arc::clone(lease)));
        }
        Ok((arguments, temporary))
    }

    /// Reads one result from the coordinator's answer.
    pub(super) fn decode(&self, result: v1::Value, layout: ValueLayout) -> Result<RunValue> {
        match result.kind {
            Some(Kind::Buffer(id)) => {
                Ok(Location::Resident(self.connection.leases.buffer(id.parse()?, layout)))
            }
            Some(Kind::PerDevice(list)) if list.tensors.len() == layout.shard_count() => {
                let tensors =
                    list.tensors.iter().map(|it| Tensor::from_bytes(layout.sharded.shape.clone(), &it.data));
                Ok(Location::Local(Value::PerDevice(tensors.collect::<Result<_>>()?)))
            }
            Some(Kind::Replicated(whole)) => {
                Ok(Location::Local(Tensor::from_bytes(layout.sharded.whole, &whole.data)?.into()))
            }
            _ => Err(unexpected_results()),
        }
    }
}

/// Whether a run's error may only mean that one of its arguments was lost. If the coordinator blames the loss of workers on
/// the request, that must not be tried again.
pub(super) fn may_be_from_lost_buffer(error: &Error) -> bool {
    match error.kind() {
        ErrorKind::PeerLost => error.culprit() != Culprit::Request,
        kind => matches!(kind, ErrorKind::FailedPrecondition | ErrorKind::NotFound),
    }
}

pub(super) fn encode(argument: &RunOperand) -> v1::Value {
    let argument = match argument {
        Operand::Given(argument) => argument,
        Operand::Named(tensor) => return v1::Value { kind: Some(Kind::Named(tensor.clone())) },
    };
    let kind = match argument {
        Location::Local(Value::Replicated(tensor)) => Kind::Replicated(tensor.into()),
        Location::Local(Value::PerDevice(tensors)) => {
            Kind::PerDevice(v1::TensorList { tensors: tensors.iter().map(Into::into).collect() })
        }
        Location::Resident(lease) => Kind::Buffer(lease.id.to_string()),
    };
    v1::Value { kind: Some(kind) }
}

pub(super) fn unexpected_results() -> Error {
    error!(Internal, "the coordinator's answer does not have the program's results")
}
