//! Elastic groups. Their members all apply as newcomers, and found the group if none runs under its name.

use std::time::Instant;

use super::{DirectoryState, TicketGuard};
use crate::cluster::coordinator::groups::registry::Ticket;
use crate::cluster::coordinator::groups::succession::Successor;
use crate::cluster::coordinator::state::REGROUP_TIME;
use crate::error::{Result, counted, error};
use crate::rank::{JoinRequest, SizeRange};
use crate::system::id::Id;
use crate::wire::proto::pool::v1::{self as pool, JobState};
use crate::wire::version::Release;

/// A newcomer that may also found its group.
pub(super) struct ElasticApplicant {
    name: String,
    sizes: SizeRange,
    /// Whether it has waited for a job that was running. It must then not take the next group for a new job.
    has_seen_job: bool,
}

impl ElasticApplicant {
    /// `None` unless the request is for an elastic group.
    pub(super) fn new(join_request: &JoinRequest, was_spare: bool) -> Option<Self> {
        Some(Self { name: join_request.group.clone(), sizes: join_request.sizes?, has_seen_job: was_spare })
    }
}

impl TicketGuard {
    /// Looks at the wait of an elastic applicant, and founds its group if the time has come. Returns whether it is a spare.
    pub(in crate::cluster::coordinator::groups) fn review(&self, now: Instant) -> bool {
        self.groups.inner.lock().review(now, self.ticket)
    }

    /// Takes a newcomer out of the queue. Returns false if it has been given a place already.
    pub(in crate::cluster::coordinator::groups) fn withdraw(&self) -> bool {
        let mut inner = self.groups.inner.lock();
        inner.successions.leave(self.ticket);
        inner.waiting.remove(&self.ticket).is_some()
    }
}

impl DirectoryState {
    fn review(&mut self, now: Instant, ticket: Ticket) -> bool {
        let Some(applicant) = self.elastic.get(&ticket).filter(|_| self.waiting.contains_key(&ticket)) else {
            return false;
        };
        let (name, sizes, has_seen_job) = (applicant.name.clone(), applicant.sizes, applicant.has_seen_job);
        let (past, size) = (self.past_jobs.get(&name), self.registry.running_size(&name));
        if past.state == JobState::Finished && has_seen_job {
            self.dismiss(ticket);
            return false;
        }
        if size.is_some() || self.successions.first_survivors(&name).next().is_some() {
            if past.state == JobState::Running {
                self.elastic.entry(ticket).and_modify(|applicant| applicant.has_seen_job = true);
            }
            return past.state != JobState::Finished && size.is_some_and(|size| size >= sizes.max);
        }
        // Members that have only lost their connections come back within this time.
        if past.departure.is_none_or(|departure| now >= departure + REGROUP_TIME) {
            self.found(&name);
        }
        false
    }

    /// The waiting applicants that may found a group of this name, in the order in which they came.
    fn founders(&self, name: &str) -> impl Iterator<Item = (Ticket, &ElasticApplicant)> {
        let has_finished = self.past_jobs.get(name).state == JobState::Finished;
        let elastic = self.successions.newcomers(name).filter_map(|it| Some((it, self.elastic.get(&it)?)));
        elastic.filter(move |(_, applicant)| !(has_finished && applicant.has_seen_job))
    }

    /// Founds a group if enough applicants wait. The first of them decides its sizes and its release.
    fn found(&mut self, name: &str) {
        let release_of = |ticket| self.candidates.get(&ticket).map(|it| Release::of(&it.endpoint));
        let Some((first, &ElasticApplicant { sizes, .. })) = self.founders(name).next() else { return };
        let Some(release) = release_of(first) else { return };
        let can_link = |ticket| release_of(ticket).is_some_and(|other| other.can_link_with(&release));
        let founders = Vec::from_iter(self.founders(name).filter(|&(it, _)| can_link(it)).take(sizes.max));
        if founders.len() < sizes.min {
            return;
        }
        let has_seen_job = founders.iter().any(|(_, founder)| founder.has_seen_job);
        let tickets = Vec::from_iter(founders.into_iter().map(|(ticket, _)| ticket));
        for &ticket in &tickets {
            self.successions.leave(ticket);
        }
        let follows_lost_job = has_seen_job || self.past_jobs.get(name).state == JobState::Running;
        if !follows_lost_job {
            self.past_jobs.entry(name).state = JobState::Unspecified;
        }
        self.refuse_other_newcomers(name, &release);
        let history = pool::History { follows_lost_job, ..self.successions.found(Id::random()) };
        self.install(Some(Successor { name: name.to_owned(), tickets, history }));
    }

    /// Records what a member says of its job. If that has finished, those that waited for it are told.
    pub(super) fn note_job(&mut self, member: Ticket, state: JobState) {
        let Some(name) = self.registry.name_of(member).filter(|_| state != JobState::Unspecified) else {
            return;
        };
        let name = name.to_owned();
        let earlier = std::mem::replace(&mut self.past_jobs.entry(&name).state, state);
        if state == JobState::Finished && earlier != JobState::Finished {
            for ticket in Vec::from_iter(self.successions.newcomers(&name)) {
                self.dismiss(ticket);
            }
        }
    }

    fn dismiss(&mut self, ticket: Ticket) {
        self.successions.leave(ticket);
        if let Some(answer) = self.waiting.remove(&ticket) {
            drop(answer.send(Err(error!(Expelled, "its job finished while this member waited for a place"))));
        }
    }

    /// For an applicant whose time is up, fails if it waits for more founders.
    pub(super) fn check_founders(&mut self, ticket: Ticket) -> Result<()> {
        let Some(applicant) = self.elastic.get(&ticket).filter(|_| self.waiting.contains_key(&ticket)) else {
            return Ok(());
        };
        let (present, needed) = (self.founders(&applicant.name).count(), applicant.sizes.min);
        if self.registry.running_size(&applicant.name).is_some() || present >= needed {
            return Ok(());
        }
        self.successions.leave(ticket);
        Err(error!(Timeout, "timed out with {} present, and it needs {needed}", counted(present, "member")))
    }
}
