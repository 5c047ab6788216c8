//! A worker's part of a run: the checked form of the coordinator's `Start`.

use std::sync::{Arc, OnceLock};

use super::callbacks::CallbackQueue;
use super::fetching::ShardHolder;
use super::observation::Observation;
use super::run_programs::RunPrograms;
use crate::cluster::model::buffer::Holding;
use crate::cluster::model::id::BufferId;
use crate::cluster::model::ledger::Resources;
use crate::collective::link_speed::LinkSpeed;
use crate::collective::transport::Roster;
use crate::error::{Result, error, require};
use crate::program::graph::Tiling;
use crate::security::Owner;
use crate::tensor::Tensor;
use crate::wire::address::Address;
use crate::wire::endpoint::endpoint;
use crate::wire::heartbeats::HeartbeatTimeout;
use crate::wire::proto::pool::v1 as pool;

/// Where a device gets one argument.
pub(super) enum ArgumentSource {
    Inline(Tensor),
    /// A shard of a buffer. It is on this worker, unless there is a `holder` to fetch it from.
    Shard {
        buffer: BufferId,
        shard: usize,
        holder: Option<Box<ShardHolder>>,
    },
}

/// All that is needed to run this worker's devices.
pub(super) struct Assignment {
    pub(super) owner: Owner,
    pub(super) programs: Arc<RunPrograms>,
    /// The endpoint of every device of the run.
    pub(super) roster: Roster,
    /// The devices that run here.
    pub(super) devices: Vec<usize>,
    /// For each parameter, one source for all of `devices`, or one for each.
    pub(super) arguments: Vec<Vec<ArgumentSource>>,
    /// For each parameter, how its sources are tiled.
    pub(super) tilings: Vec<Option<Tiling>>,
    /// For each result, the buffer that keeps it, or `None` if it goes back in the report.
    pub(super) destinations: Vec<Option<Holding>>,
    /// What the run claims of this worker.
    pub(super) needed: Resources,
    /// The most that each device's timeline may take. If 0, none is recorded.
    pub(super) timeline_bytes: usize,
    pub(super) observation: Arc<Observation>,
    /// Set if the client reads the callbacks.
    pub(super) callbacks: Option<Arc<CallbackQueue>>,
}

impl Assignment {
    pub(super) fn new(
        start: pool::Start,
        programs: RunPrograms,
        coordinator: &Address,
        heartbeat_timeout: HeartbeatTimeout,
        callbacks: Option<Arc<CallbackQueue>>,
    ) -> Result<Self> {
        let endpoints = start.device_endpoints.iter().map(|&index| {
            let message = start.endpoints.get(index as usize);
            endpoint(
                message.ok_or_else(|| error!(InvalidArgument, "endpoint {index} is missing"))?,
                &coordinator.host,
            )
        });
        let roster = Roster {
            secret: start.secret.parse()?,
            epoch: 0,
            endpoints: endpoints.collect::<Result<_>>()?,
            speed: start.speed.map(LinkSpeed::from).map_or_else(OnceLock::new, OnceLock::from),
            heartbeat_timeout,
        };
        let devices: Vec<usize> = start.devices.iter().map(|&device| device as usize).collect();
        require!(devices.iter().all(|&device| device < roster.endpoints.len()), "a device has no endpoint");
        let tiling = |argument: &pool::Argument| argument.tiling.as_ref().map(Tiling::try_from).transpose();
        let tilings = start.arguments.iter().map(tiling).collect::<Result<_>>()?;
        let arguments = start.arguments.into_iter().map(|argument| {
            require!([1, devices.len()].contains(&argument.sources.len()), "an argument lacks sources");
            argument.sources.into_iter().map(|message| source(message, coordinator)).collect()
        });
        let destinations =
            start.destinations.into_iter().map(|to| to.holding.map(Holding::try_from).transpose());
        Ok(Self {
            owner: start.owner.parse()?,
            programs: Arc::new(programs),
            roster,
            tilings,
            arguments: arguments.collect::<Result<_>>()?,
            destinations: destinations.collect::<Result<_>>()?,
            needed: Resources { slots: devices.len(), bytes: start.memory_bytes },
            timeline_bytes: start.timeline_bytes as usize,
            observation: Arc::default(),
            callbacks,
            devices,
        })
    }
}

fn source(message: pool::Source, coordinator: &Address) -> Result<ArgumentSource> {
    match message.kind.ok_or_else(|| error!(InvalidArgument, "a source is empty"))? {
        pool::source::Kind::Tensor(tensor) => Ok(ArgumentSource::Inline(Tensor::try_from(&tensor)?)),
        pool::source::Kind::Shard(pool::ShardSource { buffer, shard, holder }) => Ok(ArgumentSource::Shard {
            buffer: buffer.parse()?,
            shard: shard as usize,
            holder: holder.map(|holder| ShardHolder::new(&holder, coordinator).map(Box::new)).transpose()?,
        }),
    }
}
