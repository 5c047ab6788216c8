//! Runs programs: on a cluster or inside this process, as one [`Cluster`] value says.
//!
//! Four replicas each bring a vector, and each gets the sum of all:
//!
//! ```
//! use crossrep::client::{Client, Cluster};
//! use crossrep::graph::{Builder, Groups};
//! use crossrep::{ElementType, Reduction, Shape, Tensor};
//!
//! let builder = Builder::new("sum", 4);
//! let x = builder.parameter(Shape::new(ElementType::F32, &[2])?);
//! let graph = builder.build(builder.all_reduce(x, Reduction::Sum, &Groups::all()))?;
//!
//! // Or `Cluster::remote("http://127.0.0.1:7420")?`. Nothing else changes.
//! let client = Client::connect(Cluster::local())?;
//! let vectors = (0..4).map(|replica| Tensor::new(&[2], &[replica as f32, 1.0]));
//! let vectors = vectors.collect::<Result<Vec<_>, _>>()?;
//! let results = client.run(&graph, [vectors.clone().into()])?;
//! assert_eq!(results[0].tensors()[3].as_slice::<f32>()?, [6.0, 4.0]);
//!
//! // Compile once, and feed each run's result to the next without a download.
//! let program = client.compile(&graph)?;
//! let mut state = client.upload(vectors)?;
//! for _ in 0..3 {
//!     state = client.execute_resident(&program, [state.into()])?.remove(0);
//! }
//! assert_eq!(client.download(&state)?.tensors()[0].as_slice::<f32>()?, [96.0, 64.0]);
//! # Ok::<(), crossrep::Error>(())
//! ```

mod argument;
mod background;
mod call;
mod callback_log;
mod callbacks;
mod cluster;
pub mod devices;
mod execution;
pub(crate) mod files;
mod handles;
pub(crate) mod inputs;
mod leases;
mod names;
mod prepared;
pub(crate) mod progress;
mod routes;
mod runtime;
pub(crate) mod tensor_file;
mod transfer;
mod value;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::Instrument;

pub use self::argument::Argument;
use self::call::{ClientCall, ClusterConnection, RunOptions};
use self::callbacks::CallbackHandler;
pub use self::callbacks::CallbackValues;
pub use self::cluster::Cluster;
pub use self::handles::{Buffer, Program};
use self::leases::BufferLease;
pub use self::names::{NamedTensor, Publication, Subscription, Version};
use self::prepared::PreparedProgram;
use self::progress::TransferProgress;
use self::runtime::ClientRuntime;
use self::value::Shards;
pub use self::value::Value;
use crate::cluster::services::spans;
use crate::error::{ErrorKind, Result, error, require};
use crate::program::graph::Graph;

/// How long past its deadline a call waits for the cluster to say what was late.
const ANSWER_GRACE: Duration = Duration::from_millis(500);

/// What a client, its clones and its handles share. No task on the runtime holds it, so it is never dropped there.
struct ClientState {
    connection: Arc<ClusterConnection>,
    runtime: ClientRuntime,
}

impl ClientState {
    /// Blocks until the cluster has released what dropped handles held, or has not answered in time.
    fn release_dropped(&self) {
        if self.connection.leases.is_settled() {
            return;
        }
        let leases = Arc::clone(&self.connection.leases);
        let release = async move {
            leases.release_dropped().await;
            Ok(())
        };
        drop(self.runtime.wait(release, &|| false));
    }
}

impl Drop for ClientState {
    fn drop(&mut self) {
        self.release_dropped();
    }
}

/// A connection to a cluster. Clones share it, and any number of threads may call at once.
///
/// If the coordinator goes away, calls wait up to a minute for it, and then carry on.
///
/// Calls block while the client's own threads do the work. They are safe inside any async runtime, but hold up
/// the calling thread as any blocking call does.
#[derive(Clone)]
pub struct Client {
    state: Arc<ClientState>,
    timeout: Option<Duration>,
    options: RunOptions,
    is_interrupted: Arc<dyn Fn() -> bool + Send + Sync>,
    pub(crate) progress: Arc<TransferProgress>,
}

impl Client {
    /// Connects to the cluster, or starts it if it is local. It does not wait for a cluster to come up.
    pub fn connect(cluster: Cluster) -> Result<Self> {
        let runtime = ClientRuntime::start()?;
        let connection = Arc::new(runtime.wait(ClusterConnection::open(cluster), &|| false)?);
        let state = Arc::new(ClientState { connection, runtime });
        Ok(Self {
            state,
            timeout: None,
            options: RunOptions::default(),
            is_interrupted: Arc::new(|| false),
            progress: Arc::default(),
        })
    }

    /// A clone whose calls each fail with [`Timeout`](crate::ErrorKind::Timeout) after this long, transfers and
    /// time in the queue included. By default there is no limit.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self.clone() }
    }

    /// A clone whose runs are placed again so often after a worker's failure. The default is 3.
    #[must_use]
    pub fn with_retries(&self, retries: u32) -> Self {
        self.with_options(|options| options.retries = Some(retries))
    }

    /// A clone whose uploads and resident results are kept on so many workers, as far as the pool allows. The
    /// default is 1, and the most is 8.
    #[must_use]
    pub fn with_copies(&self, copies: u32) -> Self {
        self.with_options(|options| options.copies = copies)
    }

    /// A clone whose runs and buffers go only to workers that have all these labels.
    #[must_use]
    pub fn with_selector(
        &self,
        labels: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        self.with_options(|options| {
            options.selector = labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect()
        })
    }

    /// A clone whose runs wait for more workers if the pool is too small for them. By default they are refused.
    #[must_use]
    pub fn with_wait_for_pool(&self, waits: bool) -> Self {
        self.with_options(|options| options.waits_for_pool = waits)
    }

    /// A clone whose runs start before the queued runs of the same owner that have a lower priority. The default is 0.
    #[must_use]
    pub fn with_priority(&self, priority: i32) -> Self {
        self.with_options(|options| options.priority = priority)
    }

    /// A clone whose runs fail with [`Timeout`](crate::ErrorKind::Timeout) once all their devices have waited this long,
    /// with nothing moving. The default is ten minutes.
    #[must_use]
    pub fn with_stall_timeout(&self, timeout: Duration) -> Self {
        self.with_options(|options| options.stall_timeout = Some(timeout))
    }

    /// A client that gives `handle` the values of each [callback](crate::graph::Builder::callback), on another thread and
    /// one at a time. A run returns only once they have all been handled, and an error ends it. By default they are
    /// printed to standard error.
    #[must_use]
    pub fn with_callbacks(
        &self,
        handle: impl Fn(CallbackValues) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let handler = CallbackHandler(Arc::new(move |values| handle(values).map(|()| Vec::new())));
        self.with_options(|options| options.callbacks = handler)
    }

    /// A clone that records the timelines of its first run.
    #[cfg(feature = "cli")]
    pub(crate) fn recording(&self, into: call::Recording) -> Self {
        self.with_options(|options| options.recording = Some(into))
    }

    /// A clone with changed options.
    fn with_options(&self, change: impl FnOnce(&mut RunOptions)) -> Self {
        let mut client = self.clone();
        change(&mut client.options);
        client
    }

    /// A clone whose calls ask `is_interrupted` on the calling thread, about 20 times a second. Once it says yes,
    /// the call stops its run and fails with [`Cancelled`](crate::ErrorKind::Cancelled).
    #[must_use]
    pub fn with_interrupt(&self, is_interrupted: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { is_interrupted: Arc::new(is_interrupted), ..self.clone() }
    }

    /// Runs a graph with an argument for each parameter, and returns its results with tuples flattened. Tensors
    /// may be of any size, and large ones are let go of before the results are downloaded.
    pub fn run(&self, graph: &Graph, arguments: impl IntoIterator<Item = Argument>) -> Result<Vec<Value>> {
        self.execute_prepared(PreparedProgram::new(graph)?, arguments)
    }

    /// Hands a graph to the cluster once, to be executed many times.
    pub fn compile(&self, graph: &Graph) -> Result<Program> {
        let prepared = PreparedProgram::new(graph)?;
        let prepared = self.call("compile", |call| async move {
            call.retry_while_crowded("the program", || call.compile(&prepared)).await.map(|()| prepared)
        })?;
        Ok(Program { prepared, state: Arc::clone(&self.state) })
    }

    /// Like [`run`](Self::run), for a program that this client or a clone of it compiled.
    pub fn execute(
        &self,
        program: &Program,
        arguments: impl IntoIterator<Item = Argument>,
    ) -> Result<Vec<Value>> {
        self.execute_prepared(self.own(program)?, arguments)
    }

    /// Like [`execute`](Self::execute), but leaves the results on the workers.
    pub fn execute_resident(
        &self,
        program: &Program,
        arguments: impl IntoIterator<Item = Argument>,
    ) -> Result<Vec<Buffer>> {
        let program = self.own(program)?;
        let (arguments, _handles) = argument::bind(&program, arguments)?;
        let leases =
            self.call("execute", |call| async move { call.execute_resident(&program, arguments).await })?;
        Ok(leases.into_iter().map(|lease| self.buffer(lease)).collect())
    }

    /// Puts a tensor for all devices, or a `Vec` with a tensor for each, on the least loaded workers.
    pub fn upload(&self, value: impl Into<Value>) -> Result<Buffer> {
        self.upload_shards(Shards::of(&value.into())?, None)
    }

    /// Like [`upload`](Self::upload), but puts each device's tensor on the worker that has its part of `other`.
    /// A run that reads both then need not move either.
    pub fn upload_beside(&self, value: impl Into<Value>, other: &Buffer) -> Result<Buffer> {
        self.upload_shards(Shards::of(&value.into())?, Some(Arc::clone(&other.lease)))
    }

    /// Like [`upload`](Self::upload), but for the parameter with this number. If the program cuts that into tiles,
    /// each worker receives only its own.
    pub fn upload_for(&self, program: &Program, parameter: usize, value: impl Into<Value>) -> Result<Buffer> {
        self.upload_shards(self.own(program)?.shards(parameter, &value.into())?, None)
    }

    /// Copies a buffer's tensors into this process. Tiles come back as their whole array.
    pub fn download(&self, buffer: &Buffer) -> Result<Value> {
        let lease = Arc::clone(&buffer.lease);
        Ok(self.call_at_once("download", |call| async move { call.download(&[lease]).await })?.remove(0))
    }

    fn execute_prepared(
        &self,
        program: Arc<PreparedProgram>,
        arguments: impl IntoIterator<Item = Argument>,
    ) -> Result<Vec<Value>> {
        let (arguments, _handles) = argument::bind(&program, arguments)?;
        self.call("execute", |call| async move { call.execute(&program, arguments).await })
    }

    fn upload_shards(&self, shards: Shards, beside: Option<Arc<BufferLease>>) -> Result<Buffer> {
        // Waiting for earlier releases would cost a long round trip. They were sent first, so they seldom come too late.
        let may_overtake =
            self.state.connection.routes.is_coordinator_far() && !self.state.connection.leases.is_settled();
        if !may_overtake {
            self.state.release_dropped();
        }
        let mut leases = self.call_at_once("upload", |call| async move {
            let attempt = || call.upload(std::slice::from_ref(&shards), beside.clone(), None);
            match call.retry_while_unavailable(attempt).await {
                Err(error) if may_overtake && error.kind() == ErrorKind::ResourceExhausted => {
                    call.connection.leases.release_dropped().await;
                    call.retry_while_unavailable(attempt).await
                }
                outcome => outcome,
            }
        })?;
        Ok(self.buffer(leases.remove(0)))
    }

    /// The program behind a handle. Fails if another client compiled it.
    fn own(&self, program: &Program) -> Result<Arc<PreparedProgram>> {
        require!(Arc::ptr_eq(&program.state, &self.state), "another client compiled this program");
        Ok(Arc::clone(&program.prepared))
    }

    fn buffer(&self, lease: Arc<BufferLease>) -> Buffer {
        Buffer { lease, _state: Arc::clone(&self.state) }
    }

    /// Runs one call on the client's runtime, under its timeout, and blocks until it ends. `name` is for the trace.
    ///
    /// Handles that were dropped before a call are released before it starts, so that it can have their memory. Its own
    /// temporary buffers are released before it returns.
    fn call<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        name: &str,
        work: impl FnOnce(ClientCall) -> F,
    ) -> Result<T> {
        self.state.release_dropped();
        self.call_at_once(name, work)
    }

    /// Like [`call`](Self::call), but it starts while earlier releases may still be on their way.
    fn call_at_once<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        name: &str,
        work: impl FnOnce(ClientCall) -> F,
    ) -> Result<T> {
        let deadline = self.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let connection = Arc::clone(&self.state.connection);
        let progress = Arc::clone(&self.progress);
        let work = work(ClientCall { connection, deadline, options: self.options.clone(), progress });
        let limit = self.timeout.unwrap_or(Duration::MAX);
        let bounded = async move {
            let late = |_| error!(Timeout, "the timeout of {} passed", humantime::format_duration(limit));
            tokio::time::timeout(limit.saturating_add(ANSWER_GRACE), work).await.map_err(late)?
        };
        let span = tracing::debug_span!("client", otel.name = name, otel.kind = "client");
        let outcome = self.state.runtime.wait(bounded.instrument(span.clone()), &*self.is_interrupted);
        if let Err(error) = &outcome {
            spans::mark_failed(&span, error);
        }
        self.state.release_dropped();
        outcome
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}
