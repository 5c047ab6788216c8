//! One owner's groups, with the channels to the ranks that wait for a place in one.

mod elastic;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::oneshot;
use tokio::time::Instant;
use tokio_stream::Stream;

use self::elastic::ElasticApplicant;
use super::lineages::EpochKey;
use super::past_jobs::PastJobs;
use super::probe::Probes;
use super::registry::{Applicant, RankedMembers, Registry, Ticket};
use super::repeats::{Answer, Repeats};
use super::succession::{Successions, Successor};
use crate::cluster::server::revocation::Revocation;
use crate::error::{Quoted, Result, error};
use crate::metrics::{PoolFault, count_faults};
use crate::rank::JoinRequest;
use crate::system::id::Id;
use crate::wire::duration;
use crate::wire::heartbeats::HeartbeatTimeout;
use crate::wire::proto::pool::v1 as pool;
use crate::wire::proto::v1;
use crate::wire::version::{Release, release_mismatch};

/// A status shows at most this many names that ranks wait for and that no group has.
const UNLISTED_MAX: usize = 100;
/// How often the credentials of a member whose stream has ended are looked at.
const REVOCATION_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Gives a rank its place in a group, or says why it gets none. If it closes without either, the rank must apply again.
pub(super) type FormationReceiver = oneshot::Receiver<Result<pool::Formation>>;
type FormationSender = oneshot::Sender<Result<pool::Formation>>;

/// One owner's groups. Clones share them.
#[derive(Clone)]
pub(crate) struct GroupDirectory {
    /// Until then, the groups of an earlier coordinator do not re-form. The members of a later epoch may still be on
    /// their way to tell this coordinator of it.
    pub(super) regroup_ends: Instant,
    inner: Arc<Mutex<DirectoryState>>,
}

/// All that is under the directory's lock.
struct DirectoryState {
    heartbeat_timeout: Duration,
    registry: Registry,
    successions: Successions,
    /// The survivors and newcomers that wait for a later epoch. They enter the registry when it forms.
    candidates: HashMap<Ticket, Applicant>,
    /// Those of the newcomers that may also found their group.
    elastic: HashMap<Ticket, ElasticApplicant>,
    past_jobs: PastJobs,
    /// The ranks that have not been answered yet.
    waiting: HashMap<Ticket, FormationSender>,
    probes: Probes,
    repeats: Repeats,
    first_failure: Option<v1::Failure>,
    /// Whether any rank has come back after losing a coordinator, which suggests that there was an earlier one.
    has_had_returns: bool,
}

/// A rank's ticket. Dropping this takes the rank out of its group, or out of the wait for one.
pub(super) struct TicketGuard {
    groups: GroupDirectory,
    ticket: Ticket,
}

impl GroupDirectory {
    pub(super) fn new(heartbeat_timeout: Duration, regroup_ends: Instant) -> Self {
        let inner = DirectoryState {
            heartbeat_timeout,
            registry: Registry::default(),
            successions: Successions::new(Id::random()),
            candidates: HashMap::new(),
            elastic: HashMap::new(),
            past_jobs: PastJobs::default(),
            waiting: HashMap::new(),
            probes: Probes::default(),
            repeats: Repeats::new(2 * HeartbeatTimeout(heartbeat_timeout).silence_max()),
            first_failure: None,
            has_had_returns: false,
        };
        Self { regroup_ends, inner: Arc::new(inner.into()) }
    }

    /// The first reason that any member has given for a broken group. It outlasts the group.
    #[cfg(feature = "cli")]
    pub(crate) fn first_failure(&self) -> Option<v1::Failure> {
        self.inner.lock().first_failure.clone()
    }

    /// All groups, by name. A name that only survivors or newcomers wait for shows as a group that is forming.
    pub(crate) fn describe(&self) -> Vec<v1::Group> {
        let inner = self.inner.lock();
        let mut groups = inner.registry.describe();
        let waiting = inner.successions.waiting();
        let listed = HashSet::<&str>::from_iter(groups.iter().map(|group| group.name.as_str()));
        let unlisted = waiting.keys().filter(|name| !listed.contains(*name)).take(UNLISTED_MAX);
        let forming = |name: &&str| v1::Group {
            name: (*name).to_owned(),
            state: v1::GroupState::Forming.into(),
            ..Default::default()
        };
        groups.extend(Vec::from_iter(unlisted.map(forming)));
        groups.sort_by(|a, b| a.name.cmp(&b.name));
        for group in &mut groups {
            (group.survivors, group.newcomers) = waiting.get(&*group.name).copied().unwrap_or_default();
        }
        groups
    }

    /// The release with which a rank must be able to link if it joins this group now. `None` if it would be the first.
    pub(in crate::cluster::coordinator) fn release_to_match(
        &self,
        name: &str,
        is_newcomer: bool,
    ) -> Option<Release> {
        let inner = self.inner.lock();
        if is_newcomer {
            inner.releases_in_use(name).into_iter().next()
        } else {
            inner.registry.forming_release(name)
        }
    }

    /// Answers a member's regular question about its group.
    pub(super) fn news(&self, request: &pool::CountNewcomersRequest) -> Result<pool::CountNewcomersResponse> {
        let (inner, name) = (&mut *self.inner.lock(), &request.group);
        // Only the name of a group that is listed is kept, so that what is kept is bounded.
        let is_outrun = match request.place.as_ref().filter(|_| inner.registry.latest_size(name).is_some()) {
            Some(place) => inner.successions.compare_progress(Instant::now().into_std(), name, place)?,
            None => false,
        };
        Ok(pool::CountNewcomersResponse {
            count: inner.successions.newcomers(name).count() as u32,
            is_outrun,
        })
    }

    /// Whether an earlier coordinator may have formed an epoch of this lineage.
    pub(super) fn may_be_inherited(&self, lineage: Id) -> bool {
        let inner = self.inner.lock();
        inner.has_had_returns || !inner.successions.knows(lineage)
    }

    /// Waits until the coordinator has current news of the members for whose sake a founder would be refused.
    pub(super) async fn probe_obstacles(&self, join_request: &JoinRequest, release: &Release) {
        let answers = {
            let inner = self.inner.lock();
            inner.probes.ask(&inner.registry.obstacles(join_request, release))
        };
        drop(tokio::time::timeout(join_request.timeout, answers).await);
    }

    /// Whether an earlier try of this application is known.
    pub(super) fn is_repeat(&self, message: &pool::Application) -> bool {
        let repeats = &self.inner.lock().repeats;
        let is_known =
            |request| repeats.waiting_ticket(request).is_some() || repeats.answer(request).is_some();
        message.request_id.parse().is_ok_and(is_known)
    }

    /// Takes an application of any kind. `join_request` is the checked part of `message`.
    pub(super) fn apply(
        &self,
        message: &pool::Application,
        join_request: JoinRequest,
    ) -> Result<(TicketGuard, FormationReceiver)> {
        let endpoint = message.endpoint.clone().unwrap_or_default();
        let (answer, formation) = oneshot::channel();
        let mut inner = self.inner.lock();
        let request = message.request_id.parse().ok();
        if let Some(earlier) = request.and_then(|request| inner.repeats.waiting_ticket(request)) {
            inner.remove(earlier);
        }
        let missed = request.and_then(|request| inner.repeats.answer(request)).cloned();
        let ticket = match &message.claim {
            _ if let Some(Answer { formation, world_size, epoch }) = missed => {
                let join_request =
                    JoinRequest { world_size, rank: Some(formation.rank as usize), ..join_request };
                drop(answer.send(Ok(formation)));
                inner.registry.readmit(join_request, endpoint, epoch)?
            }
            Some(claim) if message.is_returning => {
                let ticket = inner.readmit(join_request, endpoint, claim, message.has_claimed)?;
                // The rank has its place already, so the answer only acknowledges it.
                drop(answer.send(Ok(pool::Formation::default())));
                ticket
            }
            Some(claim) => {
                inner.add_candidate(join_request, endpoint, Some(claim.clone()), (request, answer))?
            }
            None if message.is_newcomer => {
                let elastic = ElasticApplicant::new(&join_request, message.was_spare);
                let ticket = inner.add_candidate(join_request, endpoint, None, (request, answer))?;
                inner.elastic.extend(elastic.map(|elastic| (ticket, elastic)));
                ticket
            }
            None => inner.add_founder(join_request, endpoint, (request, answer))?,
        };
        inner.probes.add(ticket);
        Ok((TicketGuard { groups: self.clone(), ticket }, formation))
    }
}

impl DirectoryState {
    /// Lists a member again that had lost its coordinator.
    fn readmit(
        &mut self,
        join_request: JoinRequest,
        endpoint: pool::Endpoint,
        claim: &pool::Claim,
        has_claimed: bool,
    ) -> Result<Ticket> {
        let EpochKey { number, id, .. } = claim.try_into()?;
        self.has_had_returns = true;
        self.refuse_other_newcomers(&join_request.group, &Release::of(&endpoint));
        let successor = self.successions.note_return(claim, has_claimed)?;
        self.install(successor);
        let join_request = JoinRequest {
            world_size: claim.world_size as usize,
            rank: Some(claim.rank as usize),
            ..join_request
        };
        self.registry.readmit(join_request, endpoint, (number, id))
    }

    /// Adds a rank that waits for a group's next epoch: a survivor with its `claim`, or else a newcomer.
    fn add_candidate(
        &mut self,
        join_request: JoinRequest,
        endpoint: pool::Endpoint,
        claim: Option<pool::Claim>,
        (request, answer): (Option<Id>, FormationSender),
    ) -> Result<Ticket> {
        let name = &join_request.group;
        let release = Release::of(&endpoint);
        let ticket = self.registry.issue_ticket(self.candidates.len())?;
        // Between them, these two checks keep every waiting newcomer to the link version of every waiting survivor. So
        // whichever of them form an epoch can link.
        let successor = if let Some(claim) = claim {
            if self.successions.compare_progress(Instant::now().into_std(), name, &claim)? {
                return Err(error!(Expelled, "it went on without this rank; join as a newcomer"));
            }
            self.refuse_other_newcomers(name, &release);
            self.successions.claim(ticket, name, claim)?
        } else {
            if let Some(members) = self.releases_in_use(name).iter().find(|it| !it.can_link_with(&release)) {
                return Err(release_mismatch("this rank", &release, "the group", members));
            }
            self.successions.add_newcomer(ticket, name)
        };
        self.candidates.insert(ticket, Applicant { process: join_request.process, endpoint });
        self.waiting.insert(ticket, answer);
        self.repeats.add(ticket, request);
        self.install(successor);
        Ok(ticket)
    }

    /// Adds a member of a group's first epoch, and answers them all if it is the last.
    fn add_founder(
        &mut self,
        join_request: JoinRequest,
        endpoint: pool::Endpoint,
        (request, answer): (Option<Id>, FormationSender),
    ) -> Result<Ticket> {
        let name = join_request.group.clone();
        let release = Release::of(&endpoint);
        let (ticket, members) = self.registry.join(join_request, endpoint)?;
        self.waiting.insert(ticket, answer);
        self.repeats.add(ticket, request);
        if let Some(members) = members {
            self.refuse_other_newcomers(&name, &release);
            let history = self.successions.found(Id::random());
            self.announce(&name, members, history);
        }
        Ok(ticket)
    }

    /// The releases of the ranks that a newcomer to this name would join: the survivors that wait, or if there are none,
    /// the members of the latest group.
    fn releases_in_use(&self, name: &str) -> Vec<Release> {
        let survivors =
            self.successions.first_survivors(name).filter_map(|ticket| self.candidates.get(&ticket));
        let mut releases = Vec::from_iter(survivors.map(|survivor| Release::of(&survivor.endpoint)));
        if releases.is_empty() {
            releases.extend(self.registry.latest_release(name));
        }
        releases
    }

    /// Refuses the waiting newcomers that cannot link with `members`. They came before the group was known here.
    fn refuse_other_newcomers(&mut self, name: &str, members: &Release) {
        for ticket in Vec::from_iter(self.successions.newcomers(name)) {
            let Some(newcomer) = self.candidates.get(&ticket) else { continue };
            let release = Release::of(&newcomer.endpoint);
            if release.can_link_with(members) {
                continue;
            }
            self.successions.leave(ticket);
            if let Some(answer) = self.waiting.remove(&ticket) {
                drop(answer.send(Err(release_mismatch("this rank", &release, "the group", members))));
            }
        }
    }

    /// Acts on the outcome of a call to [`Successions`]: it drops the claims that are outdated, and starts the new epoch
    /// if there is one.
    fn install(&mut self, successor: Option<Successor>) {
        for ticket in self.successions.outdated.drain(..) {
            self.waiting.remove(&ticket);
        }
        let Some(Successor { name, tickets, history }) = successor else { return };
        let ranks =
            tickets.into_iter().map(|ticket| (ticket, self.candidates.remove(&ticket).unwrap_or_default()));
        let members = self.registry.install(name.clone(), ranks.collect());
        self.announce(&name, members, history);
    }

    /// Sends each member of a new epoch its rank and the roster.
    fn announce(&mut self, name: &str, members: RankedMembers, history: pool::History) {
        tracing::info!(
            world_size = members.len(),
            epoch = history.epoch,
            "group {} has formed",
            Quoted(name)
        );
        let (tickets, endpoints): (Vec<_>, _) = members.into_iter().unzip();
        let (world_size, epoch) =
            (tickets.len(), (history.epoch, history.epoch_id.parse().unwrap_or(Id::LEAST)));
        if let Some(&first) = tickets.first() {
            self.registry.set_epoch(first, epoch);
        }
        let roster = pool::Roster {
            secret: Id::random().to_string(),
            endpoints,
            heartbeat_timeout: Some(duration::encode(self.heartbeat_timeout)),
            history: Some(history),
        };
        // It is encoded once, since it grows with the group.
        let roster = Bytes::from(roster.encode_to_vec());
        for (rank, ticket) in (0..).zip(tickets) {
            let formation = pool::Formation { rank, roster: roster.clone() };
            let answer = Answer { formation: formation.clone(), world_size, epoch };
            self.repeats.note_answer(Instant::now().into_std(), ticket, answer);
            if let Some(answer) = self.waiting.remove(&ticket) {
                drop(answer.send(Ok(formation)));
            }
        }
    }

    /// Takes a rank out of its group, or out of the wait for one.
    fn remove(&mut self, ticket: Ticket) {
        self.waiting.remove(&ticket);
        self.candidates.remove(&ticket);
        self.elastic.remove(&ticket);
        self.successions.leave(ticket);
        if let Some(name) = self.registry.name_of(ticket) {
            self.past_jobs.entry(name).departure = Some(Instant::now().into_std());
        }
        self.registry.leave(ticket);
        self.probes.remove(ticket);
        self.repeats.remove(ticket);
    }
}

impl TicketGuard {
    /// Takes what a waiting survivor has found out about the members that have not come.
    pub(super) fn report_absences(&self, absences: pool::Absences) {
        let mut inner = self.groups.inner.lock();
        let successor = inner.successions.report(self.ticket, absences);
        inner.install(successor);
    }

    /// Ends the rank's wait. It fails unless the rank has been answered, or can be now.
    pub(super) fn time_out(&self) -> Result<()> {
        let mut inner = self.groups.inner.lock();
        inner.check_founders(self.ticket)?;
        let successor = inner.successions.time_out(self.ticket).transpose()?;
        inner.install(successor);
        if let Some(timeout) = inner.registry.time_out(self.ticket) {
            return Err(timeout);
        }
        // A claim that a later one has replaced gets no answer.
        inner.waiting.remove(&self.ticket);
        Ok(())
    }

    /// The probes to send to the rank. They end when this guard is dropped.
    pub(super) fn probes(&self, can_answer: bool) -> impl Stream<Item = pool::JoinResponse> + use<> {
        self.groups.inner.lock().probes.subscribe(self.ticket, can_answer)
    }

    /// Takes a member's report of what it is doing.
    pub(super) fn report_activity(&self, activity: pool::Activity) {
        let mut inner = self.groups.inner.lock();
        inner.probes.note_answer(self.ticket, activity.probe);
        if inner.first_failure.is_none() {
            inner.first_failure.clone_from(&activity.failure);
        }
        inner.note_job(self.ticket, activity.job());
        let has_broken = inner.registry.report(self.ticket, activity);
        count_faults(PoolFault::GroupBroken, has_broken.into());
    }

    /// Gives up the ticket of a member whose stream has ended, and tells its peers if its credentials are revoked.
    ///
    /// A member needs no stream to go on with its peers. So this lasts until it is back, or its group is gone.
    pub(super) async fn leave_and_watch(self, revocation: Revocation) {
        let groups = self.groups.clone();
        let Some(place) = groups.inner.lock().registry.place_of(self.ticket) else { return };
        drop(self);
        let check = || {
            let inner = groups.inner.lock();
            let peers = inner.registry.members_beside_empty(&place)?;
            if revocation.cause().is_some() {
                inner.probes.report_revoked(peers, place.rank as u32);
            }
            Some(())
        };
        while check().is_some() {
            tokio::time::sleep(REVOCATION_CHECK_INTERVAL).await;
        }
    }
}

impl Drop for TicketGuard {
    fn drop(&mut self) {
        self.groups.inner.lock().remove(self.ticket);
    }
}
