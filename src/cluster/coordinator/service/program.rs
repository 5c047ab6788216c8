//! `ProgramService`, which compiles programs and runs them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use tokio::runtime::Handle;
use tokio_stream::wrappers::WatchStream;
use tonic::{Request, Response};

use super::{ResponseStream, RpcResult, Services, page, page_token, stopping};
use crate::cluster::coordinator::background::has_finished;
use crate::cluster::coordinator::compile::{ProgramForm, UncompiledProgram};
use crate::cluster::coordinator::driver::PoolDriver;
use crate::cluster::coordinator::offload::LIGHT_BYTES_MAX;
use crate::cluster::coordinator::request::{self, Pinned, Submitter};
use crate::cluster::coordinator::state::{CompiledProgram, RunOutput};
use crate::cluster::model::id::RunId;
use crate::cluster::server::access::ConnectionInfo;
use crate::cluster::server::call::{Deadline, caller_of};
use crate::cluster::services::account::CallAccount;
use crate::cluster::services::program_service_server::ProgramService;
use crate::error::{Result, error};
use crate::program::compile::Parameter;
use crate::program::graph::ShardedShape;
use crate::tensor::Tensor;
use crate::wire::proto::v1::compile_request::Source;
use crate::wire::proto::v1::value::Kind;
use crate::wire::proto::v1::{self, TensorEncoding};
use crate::wire::tensor;

/// A run whose request has an id outlasts its call by this long. A proxy or a reset may have ended the call, and then a
/// repeat takes the run over. After a reset it waits for the heartbeat timeout too, since the network may be out.
const REPEAT_WAIT_MAX: Duration = Duration::from_secs(1);

/// `ReadCallbacks` answers after this long even if nothing has come, which is sooner than proxies give up on a call.
const CALLBACK_WAIT_MAX: Duration = Duration::from_secs(5);

/// Cancels a run when the call that waits for it is dropped.
struct CancelOnDrop<'a> {
    driver: &'a Arc<PoolDriver>,
    /// `None` once the run has finished.
    run: Option<RunId>,
    may_be_repeated: bool,
    /// Whether the call's connection was reset.
    was_reset: Arc<AtomicBool>,
}

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        let Some(run) = self.run else { return };
        let (driver, was_reset) = (Arc::clone(self.driver), Arc::clone(&self.was_reset));
        match Handle::try_current().ok().filter(|_| self.may_be_repeated) {
            Some(runtime) => drop(runtime.spawn(async move {
                tokio::time::sleep(REPEAT_WAIT_MAX).await;
                if was_reset.load(Relaxed) {
                    tokio::time::sleep(driver.with(|state, _| state.heartbeat_timeout()).silence_max()).await;
                }
                driver.cancel_if_abandoned(run);
            })),
            None => driver.cancel_if_abandoned(run),
        }
    }
}

impl Services {
    fn submitter(&self) -> Submitter<'_> {
        Submitter { driver: &self.driver, offload: &self.offload, catalog: &self.catalog }
    }
}

#[tonic::async_trait]
impl ProgramService for Services {
    async fn compile(&self, request: Request<v1::CompileRequest>) -> RpcResult<v1::CompileResponse> {
        let owner = caller_of(&request).owner;
        let v1::CompileRequest { source, replicas, partitions, ttl, lease } = request.into_inner();
        let lease = (!lease.is_empty()).then(|| lease.parse()).transpose()?;
        let ttl = request::ttl("ttl", ttl)?;
        let form = match source.ok_or_else(|| error!(InvalidArgument, "set either graph or hlo"))? {
            Source::Graph(graph) => ProgramForm::Graph(graph),
            Source::Hlo(module) => ProgramForm::Hlo(module),
        };
        let program = UncompiledProgram { owner, form, replicas, partitions }.compile(&self.offload).await?;
        release_request();
        self.driver.with(|state, now| state.keep_program(now, Arc::clone(&program), ttl, lease))?;
        Ok(Response::new(v1::CompileResponse { program: Some(describe(&program)) }))
    }

    async fn release_program(
        &self,
        request: Request<v1::ReleaseProgramRequest>,
    ) -> RpcResult<v1::ReleaseProgramResponse> {
        let id = request.get_ref().program.parse()?;
        self.driver.with(|state, now| state.release_program(now, caller_of(&request), id));
        Ok(Response::new(v1::ReleaseProgramResponse {}))
    }

    async fn execute(&self, request: Request<v1::ExecuteRequest>) -> RpcResult<v1::ExecuteResponse> {
        let call_ends: Option<Instant> = request.extensions().get().map(|&Deadline(ends)| ends);
        let connection = request.extensions().get::<ConnectionInfo>();
        let was_reset = connection.map(|it| Arc::clone(&it.was_reset)).unwrap_or_default();
        let encoding = request.get_ref().result_encoding();
        let caller = caller_of(&request);
        let mut execution = request.into_inner();
        let pinned = self.submitter().pin(caller, &mut execution, false).await?;
        let (submission, _held) = self.submitter().submission(caller, execution, &pinned, call_ends).await?;
        release_request();
        let program = submission.program.clone();
        let may_be_repeated = !submission.request_id.is_empty();
        // It is made before the receiver, so that it is dropped after it.
        let mut cancel_on_drop = CancelOnDrop { driver: &self.driver, run: None, may_be_repeated, was_reset };
        let (id, result) =
            self.driver.execute(submission).map_err(|refusal| self.catalog.make_room(refusal))?;
        cancel_on_drop.run = Some(id);
        let outcome = result.await;
        cancel_on_drop.run = None;
        let (run, outputs) =
            outcome.map_err(|_| stopping())?.map_err(|refusal| self.catalog.make_room(refusal))?;

        // Results are passed on as the workers' bytes, unless they must be turned into lists or joined from tiles.
        let inline = outputs
            .iter()
            .zip(&program.signature().results)
            .filter(|(output, _)| matches!(output, RunOutput::Inline(_)));
        let bytes = inline.map(|(_, sharded)| sharded.shape.byte_count()).sum::<usize>()
            * program.signature().device_count();
        let is_copied = encoding == TensorEncoding::Lists
            || program.signature().results.iter().any(|sharded| sharded.tiling.is_some());
        let results = self.offload.run(caller.owner, is_copied && bytes > LIGHT_BYTES_MAX, move || {
            outputs
                .into_iter()
                .zip(&program.signature().results)
                .map(|(output, sharded)| value(output, sharded, encoding))
                .collect()
        });
        Ok(Response::new(v1::ExecuteResponse { results: results.await?, run: Some(run) }))
    }

    async fn start_run(&self, request: Request<v1::StartRunRequest>) -> RpcResult<v1::StartRunResponse> {
        let caller = caller_of(&request);
        let mut request = request.into_inner();
        let execution =
            request.execution.take().ok_or_else(|| error!(InvalidArgument, "execution is not set"))?;
        if execution.read_callbacks {
            return Err(error!(
                InvalidArgument,
                "read_callbacks is for Execute, since a run would wait for ever for a client that has gone"
            )
            .into());
        }
        if let Some(v1::execute_request::Source::Chain(chain)) = &execution.source
            && chain.results.iter().any(|result| result.is_inline)
        {
            return Err(error!(
                InvalidArgument,
                "is_inline is for Execute, since StartRun answers before there are results"
            )
            .into());
        }
        if self.background.is_needed_for(&request, &execution) {
            let run = self.background.start(caller, request, execution).await?;
            return Ok(Response::new(v1::StartRunResponse { run: Some(run) }));
        }
        let execution = v1::ExecuteRequest { keep_results: true, ..execution };
        let (submission, _) =
            self.submitter().submission(caller, execution, &Pinned::default(), None).await?;
        let run = self.driver.with(|state, now| {
            if let Some(earlier) = state.run_of(&submission) {
                return state.describe_run(now, caller, earlier);
            }
            let id = submission.id;
            state.submit(now, submission)?;
            state.describe_run(now, caller, id)
        });
        let run = run.map_err(|refusal| self.catalog.make_room(refusal))?;
        Ok(Response::new(v1::StartRunResponse { run: Some(run) }))
    }

    async fn get_run(&self, request: Request<v1::GetRunRequest>) -> RpcResult<v1::GetRunResponse> {
        let id = request.get_ref().run.parse()?;
        let run = self.background.get(caller_of(&request), id).await?;
        Ok(Response::new(v1::GetRunResponse { run: Some(run) }))
    }

    async fn list_runs(&self, request: Request<v1::ListRunsRequest>) -> RpcResult<v1::ListRunsResponse> {
        let (from, size) = page(&request.get_ref().page_token, request.get_ref().page_size)?;
        let (runs, next) = self.background.list(caller_of(&request), from, size).await;
        Ok(Response::new(v1::ListRunsResponse { runs, next_page_token: page_token(next) }))
    }

    type WatchRunStream = ResponseStream<v1::WatchRunResponse>;

    async fn watch_run(&self, request: Request<v1::WatchRunRequest>) -> RpcResult<Self::WatchRunStream> {
        let updates = self.background.watch(caller_of(&request), request.get_ref().run.parse()?).await?;
        // The stream ends after the finished run, or with the coordinator.
        let stopped = self.driver.stopped.clone().cancelled_owned();
        let states = stream::unfold(Some(WatchStream::new(updates)), async |updates| {
            let mut updates = updates?;
            let run = updates.next().await?;
            let rest = (!has_finished(&run)).then_some(updates);
            Some((Ok(v1::WatchRunResponse { run: Some(run) }), rest))
        });
        Ok(Response::new(Box::pin(states.take_until(stopped))))
    }

    async fn read_callbacks(
        &self,
        request: Request<v1::ReadCallbacksRequest>,
    ) -> RpcResult<v1::ReadCallbacksResponse> {
        let batch = self.driver.read_callbacks(caller_of(&request), request.get_ref());
        Ok(Response::new(tokio::time::timeout(CALLBACK_WAIT_MAX, batch).await.unwrap_or_default()))
    }

    async fn cancel_run(&self, request: Request<v1::CancelRunRequest>) -> RpcResult<v1::CancelRunResponse> {
        let id = request.get_ref().run.parse()?;
        let run = self.background.cancel(caller_of(&request), id).await?;
        Ok(Response::new(v1::CancelRunResponse { run: Some(run) }))
    }
}

/// Frees the memory of the present call's request, which has been turned into a program or a run.
fn release_request() {
    if let Some(account) = CallAccount::current() {
        account.release_request();
    }
}

fn describe(program: &CompiledProgram) -> v1::Program {
    let parameter = |Parameter { name, sharded }: &Parameter| v1::program::Parameter {
        name: name.clone(),
        shape: Some((&sharded.shape).into()),
        tiling: sharded.tiling.as_ref().map(Into::into),
        whole_shape: Some((&sharded.whole).into()),
    };
    v1::Program {
        id: program.id.to_string(),
        name: program.signature.name.clone(),
        replicas: program.signature.replicas() as u32,
        partitions: program.signature.partitions() as u32,
        parameters: program.signature.parameters.iter().map(parameter).collect(),
        results: program.signature.results.iter().map(|sharded| (&sharded.shape).into()).collect(),
        working_bytes: program.signature.peak_bytes,
    }
}

/// The message for one result. One that is tiled over the devices is joined into the whole array.
fn value(
    output: RunOutput,
    ShardedShape { shape, tiling, .. }: &ShardedShape,
    encoding: TensorEncoding,
) -> Result<v1::Value> {
    let message = |data: bytes::Bytes| {
        if encoding == TensorEncoding::Lists {
            return Ok(tensor::encode(&Tensor::from_bytes(shape.clone(), &data)?, encoding));
        }
        let v1::Shape { element_type, dimensions, .. } = shape.into();
        Ok(v1::Tensor { element_type, dimensions, data, ..Default::default() })
    };
    let kind = match output {
        RunOutput::Buffer(id) => Kind::Buffer(id.to_string()),
        RunOutput::Inline(devices) if let Some(tiling) = tiling => {
            let tiles = tiling
                .holders()
                .into_iter()
                .map(|device| Tensor::from_bytes(shape.clone(), &devices[device]));
            Kind::Replicated(tensor::encode(&tiling.assemble(&tiles.collect::<Result<Vec<_>>>()?)?, encoding))
        }
        RunOutput::Inline(devices) => Kind::PerDevice(v1::TensorList {
            tensors: devices.into_iter().map(message).collect::<Result<_>>()?,
        }),
    };
    Ok(v1::Value { kind: Some(kind) })
}
