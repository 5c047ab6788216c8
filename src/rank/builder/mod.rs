//! The settings with which an embedded rank joins a group, from code or from the environment.
//!
//! `join` has the ways to meet the other ranks, and `thread` the thread on which that happens.

#[cfg(feature = "cluster")]
mod hosted;
mod join;
mod thread;

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use self::thread::start_rank;
pub(super) use self::thread::{RankThread, ThreadPlace};
use super::epoch::WORLD_SIZE_MAX;
use super::launcher::LauncherJob;
use super::membership::{RankPort, RankRuntime};
use super::rendezvous::{JoinRequest, SizeRange};
use super::{Communicator, Pending};
use crate::collective::transport::DataNode;
use crate::collective::transport::Transport;
use crate::error::{Result, error};
use crate::security::Credentials;
use crate::system::environment::variable;
use crate::system::net::Ports;
use crate::wire::duration::DURATION_MAX;
use crate::wire::endpoint::Endpoint;

/// The names of the environment variables that describe a rank.
pub(crate) mod variables {
    pub(crate) const SERVER: &str = "CROSSREP_SERVER";
    pub(crate) const GROUP: &str = "CROSSREP_GROUP";
    pub(crate) const WORLD_SIZE: &str = "CROSSREP_WORLD_SIZE";
    pub(crate) const RANK: &str = "CROSSREP_RANK";
    pub(crate) const TIMEOUT: &str = "CROSSREP_TIMEOUT";
    pub(crate) const TRANSPORT: &str = "CROSSREP_TRANSPORT";
    pub(crate) const HEARTBEAT_TIMEOUT: &str = "CROSSREP_HEARTBEAT_TIMEOUT";
    pub(crate) const BIND: &str = "CROSSREP_BIND";
    pub(crate) const ADVERTISE: &str = "CROSSREP_ADVERTISE";
    pub(crate) const DATA_PORTS: &str = "CROSSREP_DATA_PORTS";
}

/// Describes a group, and this process's place in it.
///
/// ```no_run
/// use std::time::Duration;
///
/// let group = crossrep::Communicator::builder("training", 4)
///     .server("http://coordinator:7420")
///     .rank(2)
///     .timeout(Duration::from_secs(60))
///     .join()?;
/// # Ok::<(), crossrep::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct CommunicatorBuilder {
    request: JoinRequest,
    /// Whether the environment names no group, so that the process is a world of one.
    is_alone: bool,
    /// The job of torchrun, mpirun or srun, if the group is one.
    job: Option<LauncherJob>,
    is_newcomer: bool,
    server: Option<String>,
    transport: Transport,
    bind: Option<IpAddr>,
    advertise: Option<String>,
    /// A range that is not valid is kept as an error, which joining reports.
    data_ports: Result<Ports>,
    /// If unset, the credentials come from the environment.
    credentials: Option<Credentials>,
    beside: Option<Neighbour>,
}

/// The thread and the data port of this process's rank in another group.
#[derive(Clone)]
struct Neighbour {
    thread: Arc<RankThread>,
    node: DataNode,
    endpoint: Endpoint,
}

impl fmt::Debug for Neighbour {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.endpoint.fmt(f)
    }
}

impl Communicator {
    /// Starts to describe the group to join.
    pub fn builder(group: impl Into<String>, world_size: usize) -> CommunicatorBuilder {
        CommunicatorBuilder::new(group.into(), world_size)
    }

    /// Starts to describe an elastic group. Every member joins it in the same way, whether it is the first or a replacement.
    ///
    /// If the group runs, the member enters at its next [`reform`](Self::reform). If not, it founds the group once
    /// `min_size` members wait. While the group has `max_size`, further members wait as spares, with no timeout.
    pub fn elastic(
        group: impl Into<String>,
        min_size: usize,
        max_size: Option<usize>,
    ) -> CommunicatorBuilder {
        let mut builder = Self::builder(group, 1);
        builder.request.sizes = Some(SizeRange { min: min_size, max: max_size.unwrap_or(WORLD_SIZE_MAX) });
        builder
    }

    /// Joins the group that [the environment](CommunicatorBuilder::from_env) describes, or else is a world of one.
    pub fn from_env() -> Result<Self> {
        CommunicatorBuilder::from_env()?.join()
    }
}

impl CommunicatorBuilder {
    fn new(group: String, world_size: usize) -> Self {
        let process =
            format!("pid {} on {}", std::process::id(), rustix::system::uname().nodename().to_string_lossy());
        Self {
            request: JoinRequest {
                group,
                world_size,
                rank: None,
                sizes: None,
                process,
                timeout: Duration::from_secs(600),
            },
            is_alone: false,
            job: None,
            is_newcomer: false,
            server: None,
            transport: Transport::Auto,
            bind: None,
            advertise: None,
            data_ports: Ok(Ports::default()),
            credentials: None,
            beside: None,
        }
    }

    /// Reads `CROSSREP_GROUP` and `CROSSREP_WORLD_SIZE`, and the optional `CROSSREP_RANK`, `CROSSREP_SERVER`,
    /// `CROSSREP_TIMEOUT` (such as `90s`), `CROSSREP_TRANSPORT`, `CROSSREP_BIND`, `CROSSREP_ADVERTISE` and
    /// `CROSSREP_DATA_PORTS` (such as `7430-7439`).
    ///
    /// Without `CROSSREP_WORLD_SIZE`, the rank and the size are those that torchrun, mpirun or srun has set, and the
    /// group's name ends in that launcher's job id. Under torchrun the ranks need no coordinator.
    ///
    /// A process that is started alone, or has only `CROSSREP_WORLD_SIZE=1`, is a world of one rank, with no thread or
    /// socket.
    pub fn from_env() -> Result<Self> {
        use variables::*;
        let group = variable::<String>(GROUP)?;
        let world_size = variable(WORLD_SIZE)?;
        let rank = variable(RANK)?;
        let job = if world_size.is_none() && rank.is_none() { LauncherJob::from_env()? } else { None };
        let builder = match (group, world_size, job) {
            (Some(group), Some(world_size), _) => {
                let mut builder = Self::new(group, world_size);
                builder.request.rank = rank;
                builder
            }
            (group, _, Some(job)) => Self::in_job(group, job),
            (None, None | Some(1), None) if rank.is_none() => {
                Self { is_alone: true, ..Self::new(String::new(), 1) }
            }
            _ => return Err(error!(InvalidArgument, "a rank needs both {GROUP} and {WORLD_SIZE} to be set")),
        };
        builder.with_settings_from_env()
    }

    /// A builder for a rank of another launcher's job.
    fn in_job(group: Option<String>, job: LauncherJob) -> Self {
        let mut name = group.unwrap_or_else(|| job.launcher.to_owned());
        if !job.id.is_empty() {
            name = format!("{name}-{}", job.id);
        }
        let builder = Self::new(name, job.world_size).rank(job.rank);
        Self { is_alone: job.world_size == 1 && job.rank == 0, job: Some(job), ..builder }
    }

    /// For language bindings: takes every setting from the environment except the group, its size and the rank.
    #[doc(hidden)]
    pub fn with_settings_from_env(mut self) -> Result<Self> {
        use variables::*;
        if let Some(timeout) = variable::<humantime::Duration>(TIMEOUT)? {
            self = self.timeout(timeout.into());
        }
        Ok(Self {
            server: variable(SERVER)?.or(self.server),
            transport: variable(TRANSPORT)?.unwrap_or_default(),
            bind: variable(BIND)?,
            advertise: variable(ADVERTISE)?,
            data_ports: Ok(variable(DATA_PORTS)?.unwrap_or_default()),
            ..self
        })
    }

    /// The rank to be. By default the coordinator assigns one that nobody asks for.
    pub fn rank(mut self, rank: usize) -> Self {
        self.request.rank = Some(rank);
        self
    }

    /// Whether to wait for the next [`reform`](Communicator::reform) of a group that is running. The world size and the
    /// rank are then not used.
    pub fn newcomer(self, is_newcomer: bool) -> Self {
        Self { is_newcomer, ..self }
    }

    /// The coordinator's address. The default is `http://127.0.0.1:7420`.
    pub fn server(self, address: impl Into<String>) -> Self {
        Self { server: Some(address.into()), ..self }
    }

    /// How long to wait for the group to form, and how long any call may wait with nothing moving.
    /// The default is ten minutes.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.request.timeout = timeout.min(DURATION_MAX);
        self
    }

    /// The kinds of link to use. By default, the fastest that reaches each peer.
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }

    /// The address to listen on. By default the one that routes to the coordinator, or all if
    /// [`advertise`](Self::advertise) is set.
    pub fn bind(self, address: IpAddr) -> Self {
        Self { bind: Some(address), ..self }
    }

    /// The host name or IP address at which peers reach this rank. By default the address that it listens on.
    pub fn advertise(self, host: impl Into<String>) -> Self {
        Self { advertise: Some(host.into()), ..self }
    }

    /// The ports of which the rank listens on the first that is free, for a firewall's sake. By default, any.
    pub fn data_ports(self, ports: RangeInclusive<u16>) -> Self {
        Self { data_ports: Ports::new(*ports.start(), *ports.end()), ..self }
    }

    /// The certificates and the token, in place of [those in the environment](Credentials::from_env). A rank that
    /// reaches the coordinator by TLS uses it with its peers too, and so needs a certificate of its own.
    pub fn credentials(self, credentials: Credentials) -> Self {
        Self { credentials: Some(credentials), ..self }
    }

    /// For language bindings: shares the thread and the data port of a rank in another group, with its settings for links. The
    /// groups still fail apart. Such a group cannot tell by a probe whether a member has closed, so it should not re-form.
    #[doc(hidden)]
    pub fn beside(self, other: &Communicator) -> Self {
        let beside = other.channel().and_then(|channel| {
            let RankRuntime { port: RankPort { node, endpoint, .. }, host, .. } =
                &*channel.membership.runtime;
            Some(Neighbour { thread: host.thread()?, node: node.clone(), endpoint: endpoint.clone() })
        });
        Self { beside, ..self }
    }

    fn shared_thread(&self) -> Option<Arc<RankThread>> {
        self.beside.as_ref().map(|neighbour| Arc::clone(&neighbour.thread))
    }

    /// Blocks until every rank has joined. If the coordinator is not up yet, it keeps trying until the timeout.
    ///
    /// It fails if the rank is taken or the group has another size. A timeout lists who is missing.
    pub fn join(self) -> Result<Communicator> {
        let joining = self.start();
        // If the thread is interrupted, `joining` is dropped, which withdraws.
        joining.wait_while(|| Ok(()))?;
        joining.wait()
    }

    /// Starts to [`join`](Self::join) in the background, for async code to await. Dropping the result withdraws.
    pub fn start(self) -> Pending<Communicator> {
        if self.is_alone {
            return Pending::ready(Ok(Communicator::alone()));
        }
        start_rank(self.shared_thread(), self.find_group())
    }
}
