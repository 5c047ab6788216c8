//! The identity and the settings of a hosted rank, and what its worker reports of it.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::id::SeatId;
use super::ledger::Unplanned;
use crate::error::{Error, Quoted, Result, counted, error, require};
use crate::rank::{JoinRequest, SizeRange};
use crate::security::Owner;
use crate::wire::duration;
use crate::wire::proto::pool::v1::{self as pool, SeatPhase};
use crate::wire::proto::v1;

const DEFAULT_LEASE: Duration = Duration::from_secs(60);
const LEASES: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(24 * 3600);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
const KEY_BYTES_MAX: usize = 256;

/// A group's name. Each owner has names of its own.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct GroupName {
    pub(crate) owner: Owner,
    pub(crate) text: String,
}

impl fmt::Display for GroupName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "group {}", Quoted(&self.text))
    }
}

/// The name by which requests find a hosted rank.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct MemberName {
    pub(crate) group: GroupName,
    who: Who,
}

/// What tells a member from the others of its group.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Who {
    Rank(usize),
    /// A member that takes any rank goes by its key.
    Key(String),
}

impl MemberName {
    /// The rank that was asked for.
    pub(crate) fn rank(&self) -> Option<usize> {
        if let Who::Rank(rank) = self.who { Some(rank) } else { None }
    }

    /// The error for a request to a rank that does not exist.
    pub(crate) fn unknown(&self) -> Error {
        error!(
            NotFound,
            "{self} is not hosted here: it has left, its lease has ended, it was lost before the coordinator restarted, or it never joined"
        )
    }
}

/// Never shows the key.
impl fmt::Display for MemberName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.who {
            Who::Rank(rank) => write!(f, "rank {rank} of {}", self.group),
            Who::Key(_) => write!(f, "this member of {}", self.group),
        }
    }
}

/// A checked `v1::Member`: a client's description of the rank that a worker is to be for it.
#[derive(Clone)]
pub(crate) struct HostedMember {
    pub(crate) name: MemberName,
    /// A secret of the client's, which keeps other clients from using the rank. It may be empty.
    pub(crate) key: String,
    /// How many ranks of the group are hosted. The coordinator keeps slots for them all.
    pub(crate) hosted_ranks: usize,
    /// Whether it joins a running group at its next epoch.
    pub(crate) is_newcomer: bool,
    /// Set if the group is elastic. The member is then a newcomer, which may also found the group.
    pub(crate) sizes: Option<SizeRange>,
    world_size: usize,
    /// How long the rank is kept with no request or session open.
    pub(crate) lease: Duration,
    /// How long it waits for its peers, when it joins and in each call.
    timeout: Duration,
}

impl HostedMember {
    /// The request with which its worker joins the group. `process` describes the rank in the cluster's
    /// status.
    pub(crate) fn join_request(&self, process: String) -> JoinRequest {
        let Self { name, world_size, timeout, .. } = self;
        JoinRequest {
            group: name.group.text.clone(),
            world_size: *world_size,
            rank: name.rank(),
            sizes: self.sizes,
            process,
            timeout: *timeout,
        }
    }

    /// Checks that a request under this member's name is from this member.
    pub(crate) fn recognize(&self, other: &Self) -> Result<()> {
        self.check_world_size(other)?;
        if self.key != other.key { Err(self.taken("a client with another key")) } else { Ok(()) }
    }

    /// Checks that two members of one group agree on its size. A newcomer names none.
    pub(crate) fn check_world_size(&self, other: &Self) -> Result<()> {
        if self.is_newcomer || other.is_newcomer || self.world_size == other.world_size {
            return Ok(());
        }
        Err(error!(
            FailedPrecondition,
            "the group has a world size of {}, not {}", self.world_size, other.world_size
        ))
    }

    /// The error for a request that wants this rank while `by` has it.
    pub(crate) fn taken(&self, by: &str) -> Error {
        error!(FailedPrecondition, "{} is taken by {by}", self.name).blaming(self.name.rank())
    }

    /// Whether the rank's lease ends with the connection that makes this call, if that closes before the answer.
    ///
    /// A job that starts again also begins with call 0, and without a key it looks like the last one. It could then
    /// complete that job's call, or get its result.
    pub(crate) fn depends_on_connection(&self, sequence: u64) -> bool {
        self.key.is_empty() && sequence == 0
    }

    /// The error for a request that comes after the lease has ended.
    pub(crate) fn expired(&self) -> Error {
        let (name, lease) = (&self.name, humantime::format_duration(self.lease));
        let early = if self.key.is_empty() { " or as its connection closed during call 0" } else { "" };
        error!(
            NotFound,
            "{name} has expired, after a lease of {lease}{early}; to join again, leave first or use a new key"
        )
        .blaming(name.rank())
    }
}

impl HostedMember {
    pub(crate) fn owner(&self) -> Owner {
        self.name.group.owner
    }

    /// Checks a member that belongs to `owner`.
    pub(crate) fn new(owner: Owner, message: Option<&v1::Member>) -> Result<Self> {
        let v1::Member {
            group,
            world_size,
            rank,
            key,
            lease,
            timeout,
            hosted_ranks,
            newcomer,
            min_size,
            max_size,
        } = message.ok_or_else(|| error!(InvalidArgument, "member is not set"))?;
        require!(key.len() <= KEY_BYTES_MAX, "the key has {} bytes; the limit is {KEY_BYTES_MAX}", key.len());
        let sizes = SizeRange::decode(*min_size, *max_size);
        require!(sizes.is_some() || *max_size == 0, "max_size needs min_size");
        let is_newcomer = *newcomer || sizes.is_some();
        require!(
            !is_newcomer || rank.is_none() && !key.is_empty(),
            "{} needs a key, and cannot choose its rank",
            if *newcomer { "a newcomer" } else { "a member with min_size" }
        );
        let (world_size, hosted_ranks) = if is_newcomer { (1, 1) } else { (*world_size, *hosted_ranks) };
        require!(rank.is_some() || !key.is_empty(), "set rank, or else set key to be assigned one");
        let member = Self {
            name: MemberName {
                group: GroupName { owner, text: group.clone() },
                who: rank.map_or_else(|| Who::Key(key.clone()), |rank| Who::Rank(rank as usize)),
            },
            key: key.clone(),
            hosted_ranks: if hosted_ranks == 0 { world_size } else { hosted_ranks } as usize,
            is_newcomer,
            sizes,
            world_size: world_size as usize,
            lease: duration::decode("lease", *lease)?.unwrap_or(DEFAULT_LEASE),
            timeout: duration::decode("timeout", *timeout)?.unwrap_or(DEFAULT_TIMEOUT),
        };
        member.join_request(String::new()).check()?;
        require!(LEASES.contains(&member.lease), "lease must be from 0.1 seconds to a day");
        require!(
            hosted_ranks <= world_size,
            "hosted_ranks is {hosted_ranks}, but the group has {}",
            counted(member.world_size, "rank")
        );
        Ok(member)
    }
}

impl From<&HostedMember> for v1::Member {
    fn from(member: &HostedMember) -> Self {
        let (min_size, max_size) = SizeRange::encode(member.sizes);
        Self {
            min_size,
            max_size,
            group: member.name.group.text.clone(),
            world_size: member.world_size as u32,
            rank: member.name.rank().map(|rank| rank as u32),
            key: member.key.clone(),
            lease: Some(duration::encode(member.lease)),
            timeout: Some(duration::encode(member.timeout)),
            hosted_ranks: member.hosted_ranks as u32,
            newcomer: member.is_newcomer,
        }
    }
}

/// What a worker tells the coordinator of its hosted ranks.
#[derive(Default)]
pub(crate) struct HostingUpdate {
    /// The ranks whose phase has changed, or in a worker's first message all that it has.
    pub(crate) seats: Vec<(SeatId, HostedMember, SeatPhase)>,
    /// The error of each rank whose request to leave has failed.
    pub(crate) failed_leaves: BTreeMap<SeatId, Error>,
    /// All the memory that the worker has granted by itself.
    pub(crate) unplanned: Vec<(Owner, Unplanned, u64)>,
}

impl TryFrom<pool::Hosted> for HostingUpdate {
    type Error = Error;

    fn try_from(message: pool::Hosted) -> Result<Self> {
        let seat = |seat: &pool::Seat| {
            Ok((
                seat.seat.parse()?,
                HostedMember::new(seat.owner.parse()?, seat.member.as_ref())?,
                seat.phase(),
            ))
        };
        let mut unplanned = Vec::new();
        for memory in &message.unplanned {
            let owner = memory.owner.parse()?;
            unplanned.extend([
                (owner, Unplanned::HostedRanks, memory.hosted_rank_bytes),
                (owner, Unplanned::QueuedSends, memory.queued_send_bytes),
                (owner, Unplanned::Calls, memory.call_bytes),
            ]);
        }
        if unplanned.is_empty() {
            // A worker of release 0.1.0 gives only this sum.
            unplanned.push((Owner::DEFAULT, Unplanned::HostedRanks, message.memory_bytes));
        }
        let failed_leave =
            |seat: &pool::Seat| Some((seat.seat.parse().ok()?, seat.failed_leave.clone()?.into()));
        Ok(Self {
            failed_leaves: message.seats.iter().filter_map(failed_leave).collect(),
            seats: message.seats.iter().map(seat).collect::<Result<_>>()?,
            unplanned,
        })
    }
}
