//! Reads what a run's callbacks pass to the client, while the run goes on.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::call::ClientCall;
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

    fn try_from(v1::CallbackValues { device, label, tag, tensors }: v1::CallbackValues) -> Result<Self> {
        let tensors = tensors.iter().map(Tensor::try_from).collect::<Result<_>>()?;
        Ok(Self { device: device as usize, label, tag: tag as usize, tensors })
    }
}

/// What a client does with each callback. An error ends the run.
#[derive(Clone)]
pub(super) struct CallbackHandler(pub(super) Arc<dyn Fn(CallbackValues) -> Result<()> + Send + Sync>);

impl Default for CallbackHandler {
    fn default() -> Self {
        use std::io::Write;
        // A closed standard error is no reason to end a run.
        Self(Arc::new(|values| writeln!(std::io::stderr(), "{values}").or(Ok(()))))
    }
}

impl fmt::Debug for CallbackHandler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CallbackHandler").finish_non_exhaustive()
    }
}

impl ClientCall {
    /// Hands the callbacks of a request's runs to the handler, until that fails. A run succeeds only once all its
    /// callbacks have been handled, so this can be dropped when the run has ended.
    pub(super) async fn read_callbacks(&self, request_id: String) -> Error {
        let mut request = v1::ReadCallbacksRequest { request_id, token: String::new() };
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
            let handle_all =
                move || batch.callbacks.into_iter().try_for_each(|values| handle(values.try_into()?));
            match tokio::task::spawn_blocking(handle_all).await {
                Ok(Ok(())) => request.token = batch.token,
                Ok(Err(error)) => return error,
                Err(cause) => return error!(Internal, "a callback's handler failed: {cause}"),
            }
        }
    }
}
