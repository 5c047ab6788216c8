//! Who is in which group, as a state machine with no I/O, clock or randomness.
//!
//! A name has at most one group that is forming, and any number of complete ones whose members are leaving.
//! So a job that starts again can reuse its name, each rank as soon as its earlier self has left.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;

use crate::error::{Error, Result, counted, error, named};
use crate::rank::JoinRequest;
use crate::system::id::Id;
use crate::wire::proto::pool::v1 as pool;
use crate::wire::proto::v1::{self, GroupState};
use crate::wire::version::{Release, release_mismatch};

pub(super) const MEMBERS_MAX: usize = 1 << 16;
/// A status leaves members out once it is this large, so that a stock client can still read it.
const DESCRIPTION_BYTES_MAX: usize = 1 << 20;

/// Identifies one application. Later ones are greater.
pub(super) type Ticket = u64;

/// A group's name, and a ticket that tells it from the earlier and later groups of that name.
type GroupKey = (String, Ticket);

/// One rank of a complete group.
pub(super) struct Place {
    group: GroupKey,
    pub(super) rank: usize,
}

/// A process that asks for a place in a group.
#[derive(Default)]
pub(super) struct Applicant {
    /// A description for people, such as its host and its process id.
    pub(super) process: String,
    pub(super) endpoint: pool::Endpoint,
}

/// A member of a group that is forming or complete.
struct MemberRecord {
    /// `None` for a member that takes any rank, until the group is complete.
    rank: Option<usize>,
    process: String,
    endpoint: pool::Endpoint,
    /// What it last reported.
    activity: pool::Activity,
}

/// One epoch of a group. All its members have the same link version.
#[derive(Default)]
struct GroupRecord {
    world_size: usize,
    members: BTreeMap<Ticket, MemberRecord>,
    /// The member that holds each rank.
    holders: BTreeMap<usize, Ticket>,
    /// Whether all members have come. It stays set as they leave.
    is_complete: bool,
    /// The number and the id of a complete group's epoch.
    epoch: Option<(u64, Id)>,
    /// The ranks that stopped waiting for it to form.
    withdrawn: BTreeSet<usize>,
    /// The release of the last rank that was refused for its link version while the group was forming.
    refused_release: Option<Release>,
    /// Why it is broken, if a member has said so.
    failure: Option<v1::Failure>,
    /// Whether a later epoch has formed under its name.
    has_successor: bool,
}

/// The members of a group that has just become complete, in the order of their ranks.
pub(super) type RankedMembers = Vec<(Ticket, pool::Endpoint)>;

/// All groups that have a member.
#[derive(Default)]
pub(super) struct Registry {
    groups: BTreeMap<GroupKey, GroupRecord>,
    /// The group of each member.
    places: BTreeMap<Ticket, GroupKey>,
    /// The latest ticket.
    tickets: Ticket,
}

impl GroupRecord {
    /// The ranks that nobody holds.
    fn missing(&self) -> impl Iterator<Item = usize> {
        (0..self.world_size).filter(|rank| !self.holders.contains_key(rank))
    }

    fn release(&self) -> Option<Release> {
        self.members.values().next().map(|member| Release::of(&member.endpoint))
    }

    /// Whether it is broken, and its members have been left out or were late. Those may hang for ever.
    fn is_over(&self) -> bool {
        let Some(failure) = &self.failure else { return false };
        let is_blamed = |&rank: &usize| failure.ranks.contains(&(rank as u32));
        self.has_successor || failure.kind() == v1::FailureKind::Timeout && self.holders.keys().all(is_blamed)
    }

    /// Fails if this group stands in the way of an application under its name. A broken group never does.
    fn admit(&self, join_request: &JoinRequest, release: &Release) -> Result<()> {
        if self.failure.is_some() {
            return Ok(());
        }
        // Only a group that is forming would have the applicant as a member.
        if !self.is_complete
            && let Some(members) = self.release().filter(|members| !members.can_link_with(release))
        {
            return Err(release_mismatch("this rank", release, "the group", &members));
        }
        let size = self.world_size;
        let is_winding_down = self.is_complete && self.members.len() < size;
        if size != join_request.world_size && !is_winding_down {
            return Err(error!(
                FailedPrecondition,
                "the group has a world size of {size}, not {}", join_request.world_size
            ));
        }
        if let Some(rank) = join_request.rank
            && let Some(holder) = self.holders.get(&rank)
        {
            let holder = &self.members[holder].process;
            return Err(error!(FailedPrecondition, "rank {rank} is taken by {holder}").blaming([rank]));
        }
        if self.members.len() == size {
            return Err(error!(FailedPrecondition, "all {} are taken", counted(size, "rank")));
        }
        Ok(())
    }

    /// Marks the group as complete. The members that take any rank get the free ones, in the order in which
    /// they came.
    fn complete(&mut self) -> RankedMembers {
        let free: Vec<usize> = self.missing().collect();
        let unranked = self.members.iter_mut().filter(|(_, member)| member.rank.is_none());
        for ((&ticket, member), rank) in unranked.zip(free) {
            member.rank = Some(rank);
            self.holders.insert(rank, ticket);
        }
        self.is_complete = true;
        self.holders.values().map(|&ticket| (ticket, self.members[&ticket].endpoint.clone())).collect()
    }
}

impl Registry {
    /// The groups of one name, oldest first.
    fn named(&self, name: &str) -> impl DoubleEndedIterator<Item = &GroupRecord> {
        self.groups.range((name.to_owned(), 0)..=(name.to_owned(), Ticket::MAX)).map(|(_, group)| group)
    }

    /// The release of the group that is forming under this name, if there is one.
    pub(super) fn forming_release(&self, name: &str) -> Option<Release> {
        self.named(name).find(|group| !group.is_complete)?.release()
    }

    /// The release of the latest group of this name, if there is one.
    pub(super) fn latest_release(&self, name: &str) -> Option<Release> {
        self.named(name).next_back()?.release()
    }

    /// The size of the latest group of this name, if there is one.
    pub(super) fn latest_size(&self, name: &str) -> Option<usize> {
        Some(self.named(name).next_back()?.world_size)
    }

    /// The same, of the groups that may still go on.
    pub(super) fn running_size(&self, name: &str) -> Option<usize> {
        Some(self.named(name).rfind(|group| !group.is_over())?.world_size)
    }

    /// The name of a member's group.
    pub(super) fn name_of(&self, ticket: Ticket) -> Option<&str> {
        self.places.get(&ticket).map(|(name, _)| name.as_str())
    }

    /// A member's place, if its group is complete.
    pub(super) fn place_of(&self, ticket: Ticket) -> Option<Place> {
        let key = self.places.get(&ticket)?;
        let group = self.groups.get(key).filter(|group| group.is_complete)?;
        Some(Place { group: key.clone(), rank: group.members.get(&ticket)?.rank? })
    }

    /// The members of a place's group. `None` if the group is gone, or if a member holds that place.
    pub(super) fn members_beside_empty(&self, place: &Place) -> Option<impl Iterator<Item = Ticket>> {
        let group = self.groups.get(&place.group).filter(|group| !group.holders.contains_key(&place.rank))?;
        Some(group.members.keys().copied())
    }

    /// Fails if there are too many ranks. `waiting` is the number that have tickets but are in no group yet.
    pub(super) fn issue_ticket(&mut self, waiting: usize) -> Result<Ticket> {
        if self.places.len() + waiting >= MEMBERS_MAX {
            return Err(error!(ResourceExhausted, "the owner has reached its limit of {MEMBERS_MAX} ranks"));
        }
        self.tickets += 1;
        Ok(self.tickets)
    }

    /// Adds a later epoch of a group, whose members are given in the order of their ranks.
    pub(super) fn install(&mut self, name: String, ranks: Vec<(Ticket, Applicant)>) -> RankedMembers {
        self.tickets += 1;
        let key = (name.clone(), self.tickets);
        self.groups.range_mut((name, 0)..key.clone()).for_each(|(_, earlier)| earlier.has_successor = true);
        let mut group = GroupRecord { world_size: ranks.len(), ..GroupRecord::default() };
        for (rank, (ticket, Applicant { process, endpoint })) in ranks.into_iter().enumerate() {
            let activity = pool::Activity::default();
            group.members.insert(ticket, MemberRecord { rank: Some(rank), process, endpoint, activity });
            group.holders.insert(rank, ticket);
            self.places.insert(ticket, key.clone());
        }
        self.groups.entry(key).or_insert(group).complete()
    }

    /// Records the number and the id of the epoch that this member's group has just become.
    pub(super) fn set_epoch(&mut self, ticket: Ticket, epoch: (u64, Id)) {
        if let Some(group) = self.group_of(ticket) {
            group.epoch = Some(epoch);
        }
    }

    /// Lists a member of a complete group again, after it had lost the coordinator.
    pub(super) fn readmit(
        &mut self,
        join_request: JoinRequest,
        endpoint: pool::Endpoint,
        epoch: (u64, Id),
    ) -> Result<Ticket> {
        let JoinRequest { group: name, world_size, rank, process, .. } = join_request;
        let ticket = self.issue_ticket(0)?;
        let new_key = (name.clone(), ticket);
        let known =
            self.groups.range((name, 0)..new_key.clone()).find(|(_, group)| group.epoch == Some(epoch));
        let key = known.map_or(new_key, |(key, _)| key.clone());
        let new =
            || GroupRecord { world_size, is_complete: true, epoch: Some(epoch), ..GroupRecord::default() };
        let group = self.groups.entry(key.clone()).or_insert_with(new);
        group
            .members
            .insert(ticket, MemberRecord { rank, process, endpoint, activity: pool::Activity::default() });
        // The coordinator may not have noticed yet that the rank's earlier connection has ended.
        if let Some(earlier) = rank.and_then(|rank| group.holders.insert(rank, ticket)) {
            group.members.remove(&earlier);
            self.places.remove(&earlier);
        }
        self.places.insert(ticket, key);
        Ok(ticket)
    }

    /// Adds a founder to the group that is forming under its name, or to a new one. If it is the last, all
    /// members are returned. The application must have been checked.
    pub(super) fn join(
        &mut self,
        join_request: JoinRequest,
        endpoint: pool::Endpoint,
    ) -> Result<(Ticket, Option<RankedMembers>)> {
        let ticket = self.issue_ticket(0)?;
        let name = &join_request.group;
        let release = Release::of(&endpoint);
        let mut key = (name.clone(), ticket);
        for (other, group) in self.groups.range_mut((name.clone(), 0)..key.clone()) {
            if !group.is_complete {
                key = other.clone();
                if group.release().is_some_and(|members| !members.can_link_with(&release)) {
                    group.refused_release = Some(release.clone());
                }
            }
            group.admit(&join_request, &release)?;
        }
        let JoinRequest { world_size, rank, process, .. } = join_request;
        let group = self
            .groups
            .entry(key.clone())
            .or_insert_with(|| GroupRecord { world_size, ..GroupRecord::default() });
        group
            .members
            .insert(ticket, MemberRecord { rank, process, endpoint, activity: pool::Activity::default() });
        group.holders.extend(rank.map(|rank| (rank, ticket)));
        self.places.insert(ticket, key);
        Ok((ticket, (group.members.len() == world_size).then(|| group.complete())))
    }

    /// The members for whose sake an application would be refused: the holder of its rank, or else all of the group.
    pub(super) fn obstacles(&self, join_request: &JoinRequest, release: &Release) -> Vec<Ticket> {
        let Some(group) =
            self.named(&join_request.group).find(|group| group.admit(join_request, release).is_err())
        else {
            return Vec::new();
        };
        match join_request.rank.and_then(|rank| group.holders.get(&rank)) {
            Some(&holder) => vec![holder],
            None => group.members.keys().copied().collect(),
        }
    }

    fn group_of(&mut self, ticket: Ticket) -> Option<&mut GroupRecord> {
        self.groups.get_mut(self.places.get(&ticket)?)
    }

    /// Records a member's activity. Returns whether this is the first news that its group is broken.
    pub(super) fn report(&mut self, ticket: Ticket, mut activity: pool::Activity) -> bool {
        let Some(group) = self.group_of(ticket).filter(|group| group.is_complete) else { return false };
        let breaks = group.failure.is_none() && activity.failure.is_some();
        group.failure = group.failure.take().or(activity.failure.take());
        group.members.entry(ticket).and_modify(|member| member.activity = activity);
        breaks
    }

    /// Withdraws a founder that has waited too long, and returns an error that says who is missing. Returns
    /// `None` if its group is complete.
    pub(super) fn time_out(&mut self, ticket: Ticket) -> Option<Error> {
        let group = self.group_of(ticket).filter(|group| !group.is_complete)?;
        let (left, absent): (Vec<usize>, Vec<usize>) =
            group.missing().partition(|rank| group.withdrawn.contains(rank));
        let mut findings = vec![format!(
            "timed out with {} of {} present",
            group.members.len(),
            counted(group.world_size, "rank")
        )];
        match group.members.len() - group.holders.len() {
            0 if absent.is_empty() => {}
            0 => findings.push(format!("{} never joined", named("rank", &absent))),
            unranked => findings.push(format!(
                "{} would take any of {}",
                counted(unranked, "member"),
                named("rank", &group.missing().collect::<Vec<_>>())
            )),
        }
        if !left.is_empty() {
            findings.push(format!("{} stopped waiting", named("rank", &left)));
        }
        if let (Some(refused), Some(own)) = (&group.refused_release, group.release()) {
            findings.push(format!("a rank that runs {refused} was refused, since the group runs {own}"));
        }
        self.leave(ticket);
        let blamed = if absent.is_empty() { left } else { absent };
        Some(error!(Timeout, "{}", findings.join("; ")).blaming(blamed))
    }

    /// Removes a member, and its group with the last one.
    pub(super) fn leave(&mut self, ticket: Ticket) {
        let Some(key) = self.places.remove(&ticket) else { return };
        let Some(group) = self.groups.get_mut(&key) else { return };
        if let Some(rank) = group.members.remove(&ticket).and_then(|member| member.rank) {
            group.holders.remove(&rank);
            group.withdrawn.insert(rank);
        }
        if group.members.is_empty() {
            self.groups.remove(&key);
        }
    }

    /// Describes as many groups as fit in a status, and then as many of their members.
    pub(super) fn describe(&self) -> Vec<v1::Group> {
        let mut bytes = 0;
        let mut fits = |more: usize| {
            bytes += more;
            bytes <= DESCRIPTION_BYTES_MAX
        };
        let mut groups: Vec<v1::Group> = (self.groups.iter())
            .map(|((name, _), group)| {
                let state = match group {
                    GroupRecord { failure: Some(_), .. } => GroupState::Broken,
                    GroupRecord { is_complete: true, .. } => GroupState::Active,
                    _ => GroupState::Forming,
                };
                v1::Group {
                    name: name.clone(),
                    world_size: group.world_size as u32,
                    state: state.into(),
                    members: Vec::new(),
                    missing_ranks: group.missing().map(|rank| rank as u32).collect(),
                    failure: group.failure.clone(),
                    newcomers: 0,
                    survivors: 0,
                    epoch: group.epoch.map_or(0, |(number, _)| number),
                    owner: String::new(),
                }
            })
            .take_while(|group| fits(group.encoded_len()))
            .collect();
        for (description, group) in groups.iter_mut().zip(self.groups.values()) {
            let members = group.members.values().map(|member| v1::group::Member {
                rank: member.rank.map(|rank| rank as u32),
                process: member.process.clone(),
                host: member.endpoint.host.clone(),
                data_port: member.endpoint.port,
                calls: member.activity.calls,
                waits: member.activity.waits.clone(),
                waited: member.activity.waited,
            });
            description.members = members.take_while(|member| fits(member.encoded_len())).collect();
            description.members.sort_by_key(|member| member.rank.unwrap_or(u32::MAX));
        }
        groups
    }
}
