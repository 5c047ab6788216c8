//! Runs that outlive their client, and publish their results.

use std::sync::Arc;

use super::argument::{self, Argument, RunOperand};
use super::call::ClientCall;
use super::execution::{RequestId, encode};
use super::prepared::PreparedProgram;
use super::{Client, Program, Publication, Version};
use crate::error::{Error, ErrorKind, Result, error};
use crate::wire::is_too_large_for_proxy;
use crate::wire::proto::v1::{self, RunState};

/// # Background runs
///
/// Such a run is known by its handle, which any client of its owner can use.
impl Client {
    /// Starts a run whose results become a name's next version, and returns its handle. With a store, the run outlives the
    /// coordinator. The version's tensors get the `result_names`, or if there are none `out0`, `out1` and so on.
    pub fn start(
        &self,
        program: &Program,
        arguments: impl IntoIterator<Item = Argument>,
        publication: &Publication,
        result_names: &[String],
    ) -> Result<String> {
        let program = self.own(program)?;
        let (arguments, _handles) = argument::bind(&program, arguments)?;
        let request = v1::StartRunRequest {
            execution: None,
            publication: Some(publication.message.clone()),
            result_names: result_names.into(),
        };
        let located = Arc::clone(&program);
        let started = self.call("start", |call| async move {
            match call.start(&program, &arguments, &request).await {
                // The call has now learnt the proxy's limit, and uploads more of the arguments.
                Err(error) if is_too_large_for_proxy(&error) => {
                    call.start(&program, &arguments, &request).await
                }
                outcome => outcome,
            }
        });
        started.map_err(|error| located.locate(error))
    }

    /// Waits until a run has finished, and returns the version that it has published. After a timeout the run goes on.
    pub fn wait(&self, run: &str) -> Result<Version> {
        let request = v1::WatchRunRequest { run: run.to_owned() };
        self.call_at_once("wait", |call| async move {
            let watch = async || {
                let mut updates = call.programs().watch_run(request.clone()).await?.into_inner();
                while let Some(run) = updates.message().await?.and_then(|update| update.run) {
                    if !matches!(run.state(), RunState::Queued | RunState::Running) {
                        return Ok(run);
                    }
                }
                Err(tonic::Status::unavailable("the coordinator stopped before the run had finished"))
            };
            let finished = call.retry_while_unavailable(|| call.repeat_while_cut_short(watch)).await?;
            match (finished.failure, finished.version) {
                (Some(failure), _) => Err(failure.into()),
                (None, Some(version)) => Version::decode(version),
                (None, None) => {
                    Err(error!(FailedPrecondition, "run {} has left buffers, and no version", finished.id))
                }
            }
        })
    }

    /// Asks a run to stop, and returns at once. One that has finished is left as it is.
    pub fn cancel(&self, run: &str) -> Result<()> {
        let request = v1::CancelRunRequest { run: run.to_owned() };
        self.call_at_once("cancel", |call| async move {
            call.retry_while_unavailable(async || Ok(call.programs().cancel_run(request.clone()).await?))
                .await
                .map(drop)
        })
    }
}

impl ClientCall {
    /// Uploads the large arguments only once, since a repeat with other buffers would start a second run.
    async fn start(
        &self,
        program: &PreparedProgram,
        arguments: &[RunOperand],
        request: &v1::StartRunRequest,
    ) -> Result<String> {
        let upload = || self.upload_large(program, arguments.to_vec());
        let (arguments, _temporary) = self.retry_while_crowded("the arguments", upload).await?;
        // The client's timeout is for this call, and not for the run.
        let execution = v1::ExecuteRequest {
            arguments: arguments.iter().map(encode).collect(),
            timeout: None,
            ..self.execute_request(RequestId::random())
        };
        let start = async |program: &PreparedProgram| {
            let execution = Some(v1::ExecuteRequest { source: Some(program.source()), ..execution.clone() });
            Ok::<_, Error>(
                self.programs()
                    .start_run(v1::StartRunRequest { execution, ..request.clone() })
                    .await?
                    .into_inner(),
            )
        };
        let answer = match self.retry_while_crowded("the run", || start(program)).await {
            // The program may have expired.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.compile(program).await?;
                self.retry_while_crowded("the run", || start(program)).await
            }
            answer => answer,
        };
        Ok(answer?.run.unwrap_or_default().id)
    }
}
