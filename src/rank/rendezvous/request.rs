//! What a process asks for when it joins a group.

use std::time::Duration;

use crate::error::{Error, Quoted, Result, check_name, require};
use crate::rank::epoch::WORLD_SIZE_MAX;

/// The fewest and the most ranks of an elastic group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SizeRange {
    pub min: usize,
    pub max: usize,
}

impl SizeRange {
    /// Reads the fields of a message. A `min_size` of 0 stands for a group of a fixed size, and a `max_size` of 0 for no limit.
    #[cfg(feature = "cluster")]
    pub(crate) fn decode(min_size: u32, max_size: u32) -> Option<Self> {
        let max = if max_size == 0 { WORLD_SIZE_MAX } else { max_size as usize };
        (min_size > 0).then_some(Self { min: min_size as usize, max })
    }

    /// The fields that [`decode`](Self::decode) reads.
    pub(crate) fn encode(sizes: Option<Self>) -> (u32, u32) {
        sizes.map_or((0, 0), |sizes| (sizes.min as u32, sizes.max as u32))
    }
}

/// A request to be a rank of a group.
#[derive(Clone, Debug)]
pub(crate) struct JoinRequest {
    /// The group's name.
    pub group: String,
    pub world_size: usize,
    /// If unset, the coordinator assigns a rank that nobody asks for.
    pub rank: Option<usize>,
    /// Set if the group is elastic. The size and the rank above then mean nothing.
    pub sizes: Option<SizeRange>,
    /// The process that asks, in words, for the cluster's status.
    pub process: String,
    /// How long to wait for the group to form, and then how long each call may wait with nothing moving.
    pub timeout: Duration,
}

impl JoinRequest {
    /// Fails if no group could grant the request.
    pub(crate) fn check(&self) -> Result<()> {
        let size = self.world_size;
        require!(!self.group.is_empty(), "the group's name is empty");
        check_name("the group's name", &self.group)?;
        require!(
            (1..=WORLD_SIZE_MAX).contains(&size),
            "the world size is {size}, but must be from 1 to {WORLD_SIZE_MAX}"
        );
        if let Some(SizeRange { min, max }) = self.sizes {
            require!(
                (1..=WORLD_SIZE_MAX).contains(&min),
                "min_size is {min}, but must be from 1 to {WORLD_SIZE_MAX}"
            );
            require!(
                (min..=WORLD_SIZE_MAX).contains(&max),
                "max_size is {max}, but must be from min_size, which is {min}, to {WORLD_SIZE_MAX}"
            );
            require!(self.rank.is_none(), "a member of an elastic group cannot choose its rank");
        }
        require!(!self.timeout.is_zero(), "the timeout must be more than zero");
        if let Some(rank) = self.rank {
            require!(rank < size, "a world of {size} has no rank {rank}; ranks count from 0");
        }
        Ok(())
    }

    /// Puts "cannot join" and the group's name in front of `cause`.
    pub(in crate::rank) fn cannot_join(&self, cause: Error) -> Error {
        cause.context(format_args!("cannot join group {}", Quoted(&self.group)))
    }
}
