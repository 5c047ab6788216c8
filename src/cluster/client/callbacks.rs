//! Reads what a run's callbacks pass to the client, while the run goes on.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::call::ClientCall;
use super::callback_log::CallbackLog;
use crate::error::{Error, ErrorKind, Result, error};
use crate::tensor::Tensor;
use crate::wire::printable;
use crate::wire::proto::v1;

/// The pause after a read that a proxy or a reset has cut short.
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// What one device passed to one callback.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CallbackValues {
    /// The device.
    pub device: usize,
    /// The callback's label. For one from JAX, that is the file and the line which made it.
    pub label: String,
    /// The callback's tag. For one from JAX, that is its index among the module's host callbacks.
    pub tag: usize,
    /// Its arrays, with tuples flattened.
    pub tensors: Vec<Tensor>,
}

/// Such as `device 0: loss: f32[] 0.25`.
impl fmt::Display for CallbackValues {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "device {}: {}:", self.device, printable(&self.label))?;
        self.tensors.iter().try_for_each(|tensor| write!(f, " {tensor}"))
    }
}

impl TryFrom<v1::CallbackValues> for CallbackValues {
    type Error = Error;

    fn try_from(v1::CallbackValues { device, label, tag, tensors, .. }: v1::CallbackValues) -> Result<Self> {
        let tensors = tensors.iter().map(Tensor::try_from).collect::<Result<_>>()?;
        Ok(Self { device: device as usize, label, tag: tag as usize, tensors })
    }
}

/// What a client does with each callback. It returns the answer, which only some await. An error ends the run.
#[derive(Clone)]
pub(super) struct CallbackHandler(
    pub(super) Arc<dyn Fn(CallbackValues) -> Result<Vec<Tensor>> + Send + Sync>,
);

impl Default for CallbackHandler {
    fn default() -> Self {
        use std::io::Write;
        // A closed standard error is no reason to end a run.
        Self(Arc::new(|values| {
            drop(writeln!(std::io::stderr(), "{values}"));
            Ok(Vec::new())
        }))
    }
}

impl fmt::Debug for CallbackHandler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CallbackHandler").finish_non_exhaustive()
    }
}

impl ClientCall {
    /// Awaits a run, and meanwhile hands the callbacks of its request to the handler.
    pub(super) async fn with_callbacks<T>(
        &self,
        request_id: String,
        run: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        // If the call is interrupted, the handler gets no more.
        let stop = CancellationToken::new().drop_guard();
        let mut handling = JoinSet::new();
        let outcome = tokio::select! {
            biased;
            outcome = run => outcome,
            error = self.read_callbacks(request_id, &mut handling, stop.token()) => Err(error),
        };
        // A run that was stopped has not waited for the batch that is here already.
        handling.join_next().await;
        outcome
    }

    /// Returns only if it or the handler fails. `handling` has the task that handles the latest batch.
    async fn read_callbacks(
        &self,
        request_id: String,
        handling: &mut JoinSet<Result<Vec<v1::CallbackAnswer>>>,
        stop: &CancellationToken,
    ) -> Error {
        let mut request = v1::ReadCallbacksRequest { request_id, ..Default::default() };
        let log = Arc::new(Mutex::new(CallbackLog::default()));
        loop {
            let batch = match self.programs().read_callbacks(request.clone()).await.map_err(Error::from) {
                Ok(response) => response.into_inner(),
                // Whether the coordinator is gone for good is for the run's own call to find out.
                Err(error)
                    if error.is_retryable()
                        || matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Timeout) =>
                {
                    tokio::time::sleep(RETRY_DELAY).await;
                    continue;
                }
                Err(error) => return error.context("while reading the callbacks"),
            };
            let CallbackHandler(handle) = self.options.callbacks.clone();
            let (stop, log) = (stop.clone(), Arc::clone(&log));
            handling.spawn_blocking(move || {
                let mut answers = Vec::new();
                for values in batch.callbacks.into_iter().take_while(|_| !stop.is_cancelled()) {
                    answers.extend(log.lock().handle_once(values, |values| handle(values.try_into()?))?);
                }
                Ok(answers)
            });
            match handling.join_next().await.expect("a task was just added") {
                Ok(Ok(answers)) => (request.token, request.answers) = (batch.token, answers),
                Ok(Err(error)) => return error,
                Err(cause) => return error!(Internal, "a callback's handler failed: {cause}"),
            }
        }
    }
}
