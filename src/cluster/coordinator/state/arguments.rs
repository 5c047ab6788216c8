//! The arguments of a run: their check against its parameters, and where each device finds them.

use std::collections::BTreeSet;

use super::buffer::BufferRecord;
use super::{PoolState, Submission};
use crate::cluster::model::buffer::BufferSpec;
use crate::cluster::model::id::{BufferId, RunId, WorkerId};
use crate::error::{Result, counted, error, require};
use crate::program::graph::ShardedShape;
use crate::security::Caller;
use crate::tensor::Tensor;
use crate::wire::proto::pool::v1 as pool;
use crate::wire::proto::pool::v1::source::Kind;

/// One argument of a run. Inline tensors have been checked against the parameter's shape.
#[derive(PartialEq)]
pub(crate) enum RunArgument {
    /// The same tensor for every device.
    Replicated(Tensor),
    PerDevice(Vec<Tensor>),
    Buffer(BufferId),
    /// One choice for each device.
    Chosen(Vec<Choice>),
    /// A resident result of another run. It becomes a `Buffer` once that has succeeded.
    Awaited {
        run: RunId,
        index: usize,
    },
}

/// What one device gets for an argument.
#[derive(PartialEq)]
pub(crate) enum Choice {
    Tensor(Tensor),
    Shard { buffer: BufferId, shard: usize },
}

impl Choice {
    pub(super) fn shard(&self) -> Option<(BufferId, usize)> {
        if let &Self::Shard { buffer, shard } = self { Some((buffer, shard)) } else { None }
    }
}

impl RunArgument {
    /// The buffers that it reads. One may come several times.
    pub(super) fn buffers(&self) -> impl Iterator<Item = BufferId> {
        let whole = if let &Self::Buffer(id) = self { Some(id) } else { None };
        let choices = if let Self::Chosen(choices) = self { &choices[..] } else { &[] };
        whole.into_iter().chain(choices.iter().filter_map(|choice| Some(choice.shard()?.0)))
    }
}

/// Fails unless a parameter of this shape, in a program for so many devices, can take the whole buffer.
fn check_whole(
    spec: &BufferSpec,
    wanted: &ShardedShape,
    devices: usize,
    name: impl Fn() -> String,
) -> Result<()> {
    require!(
        wanted.accepts(&spec.sharded),
        "it takes {}, but {} holds {}",
        wanted.whole,
        name(),
        spec.sharded
    );
    require!(
        spec.is_replicated() || spec.device_count == devices,
        "the program has {}, but {} has shards for {}",
        counted(devices, "device"),
        name(),
        spec.device_count
    );
    Ok(())
}

impl PoolState {
    /// Checks that each buffer or result among the arguments exists, and suits its parameter.
    pub(super) fn check_arguments(&self, submission: &Submission) -> Result<()> {
        let signature = submission.program.signature();
        for (parameter, argument) in signature.parameters.iter().zip(&submission.arguments) {
            self.check_argument(submission.caller, argument, &parameter.sharded, signature.device_count())
                .map_err(|error| parameter.blame(error))?;
        }
        Ok(())
    }

    fn check_argument(
        &self,
        caller: Caller,
        argument: &RunArgument,
        wanted: &ShardedShape,
        devices: usize,
    ) -> Result<()> {
        match *argument {
            RunArgument::Replicated(_) | RunArgument::PerDevice(_) => Ok(()),
            RunArgument::Buffer(id) => {
                check_whole(&self.buffers.get(caller, id)?.spec, wanted, devices, || format!("buffer {id}"))
            }
            RunArgument::Awaited { run, index } => {
                let spec = self.runs.active[&run].submission.kept().nth(index);
                let spec =
                    spec.ok_or_else(|| error!(InvalidArgument, "run {run} keeps no result {index}"))?;
                check_whole(spec, wanted, devices, || format!("result {index} of run {run}"))
            }
            RunArgument::Chosen(ref choices) => {
                choices.iter().filter_map(Choice::shard).try_for_each(|(id, shard)| {
                    let spec = &self.buffers.get(caller, id)?.spec;
                    let (count, shape) = (spec.shard_count(), &spec.sharded.shape);
                    require!(
                        shard < count,
                        "buffer {id} has {}, so it has no shard {shard}",
                        counted(count, "shard")
                    );
                    require!(
                        *shape == wanted.shape,
                        "it takes {}, but the shards of buffer {id} are {shape}",
                        wanted.shape
                    );
                    Ok(())
                })
            }
        }
    }

    /// Says where the `devices` on `worker` get an argument. The workers that they fetch from are added to
    /// `holders`.
    pub(super) fn sources(
        &self,
        argument: &RunArgument,
        wanted: &ShardedShape,
        worker: WorkerId,
        devices: &[usize],
        holders: &mut BTreeSet<WorkerId>,
    ) -> pool::Argument {
        let mut source = |buffer: &BufferRecord, shard: usize| {
            let is_here = buffer.holders[shard].contains(&worker);
            let holder = (!is_here).then(|| buffer.source_of(shard, &self.workers));
            holders.extend(holder);
            let holder = holder.map(|holder| self.workers[&holder].as_holder());
            Kind::Shard(pool::ShardSource { buffer: buffer.spec.id.to_string(), shard: shard as u32, holder })
        };
        let mut given = wanted;
        let kinds: Vec<Kind> = match argument {
            RunArgument::Replicated(tensor) => vec![Kind::Tensor(tensor.into())],
            RunArgument::PerDevice(tensors) => {
                devices.iter().map(|&device| Kind::Tensor((&tensors[device]).into())).collect()
            }
            RunArgument::Buffer(id) => {
                let buffer = &self.buffers.by_id[id];
                given = &buffer.spec.sharded;
                let shards = if buffer.spec.is_replicated() { &[0] } else { devices };
                shards.iter().map(|&shard| source(buffer, shard)).collect()
            }
            RunArgument::Chosen(choices) => {
                Vec::from_iter(devices.iter().map(|&device| match &choices[device] {
                    Choice::Tensor(tensor) => Kind::Tensor(tensor.into()),
                    Choice::Shard { buffer, shard } => source(&self.buffers.by_id[buffer], *shard),
                }))
            }
            RunArgument::Awaited { .. } => unreachable!("a run is placed only once it has its arguments"),
        };
        pool::Argument {
            sources: kinds.into_iter().map(|kind| pool::Source { kind: Some(kind) }).collect(),
            tiling: given.cuts().map(Into::into),
        }
    }
}
