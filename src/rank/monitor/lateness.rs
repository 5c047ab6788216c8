//! Reports what a rank waits for, and finds out who is to blame when it has waited too long.
//!
//! The rank that a call waits for may itself be waiting. So a rank that times out holds an *inquiry*: it asks all
//! members how far they have come.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{EXPLANATION_WAIT_MAX, Monitor, MonitorEffect, Notice};
use crate::error::{error, named};
use crate::rank::journal::{Journal, JournalScope, WORLD};
use crate::wire::proto::pool::v1::{Activity, notice};
use crate::wire::proto::v1::group::Wait;
use crate::wire::{duration, printable};

/// How often a report is sent in which only the counts and times are new.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
const WAITS_REPORTED_MAX: usize = 8;
const RANKS_REPORTED_MAX: usize = 32;

/// The questions that a rank has asked after one of its calls timed out.
pub(super) struct Inquiry {
    /// When to stop waiting for answers.
    pub due: Instant,
    journal: Arc<Journal>,
    /// The ranks that the call was waiting for.
    awaited: Vec<usize>,
    /// How long it had waited.
    timeout: Duration,
    /// Every rank that was asked, with its answer once that has come.
    answers: BTreeMap<usize, Option<notice::Answer>>,
}

impl Monitor {
    /// The calls and closes that are blocked on other ranks, and have been since before `begun_before`.
    fn waits(&self, now: Instant, begun_before: Instant) -> Vec<Wait> {
        let calls = self.shared.journals().into_iter().filter_map(|journal| {
            let position = journal.position();
            let ranks = journal.signal.waiting_for();
            let seen = self.seen.get(&journal.channel).filter(|seen| seen.calls == position.begun);
            let since = seen.map_or(now, |seen| seen.since);
            (position.is_in_call && !ranks.is_empty()).then(|| (journal.to_string(), ranks, since))
        });
        let waits = calls.chain(self.waits_to_close()).filter(|&(.., since)| since < begun_before);
        let wait = |(call, ranks, since): (String, Vec<usize>, Instant)| Wait {
            call,
            ranks: ranks.into_iter().take(RANKS_REPORTED_MAX).map(|rank| rank as u32).collect(),
            duration: Some(duration::encode(now - since)),
        };
        waits.take(WAITS_REPORTED_MAX).map(wait).collect()
    }

    /// Reports the rank's activity to the coordinator, if it has changed enough.
    pub(super) fn report(&mut self, now: Instant) {
        let calls =
            self.shared.journal(WORLD).map_or(self.reported.calls, |journal| journal.position().begun);
        let waited = Some(self.shared.waited.elapsed()).filter(|time| !time.is_zero()).map(duration::encode);
        let activity = Activity { calls, waits: self.waits(now, now), waited, ..Activity::default() };
        let last = &self.reported;
        let is_news = !activity.waits.iter().map(subject).eq(last.waits.iter().map(subject));
        let is_due = activity != *last && now >= self.reported_at + REPORT_INTERVAL;
        if self.failure.is_none() && (is_news || is_due) {
            self.reported = activity.clone();
            self.reported_at = now;
            self.effects.push_back(MonitorEffect::Report(activity));
        }
    }

    /// Starts an inquiry for a call that has timed out waiting for `awaited`.
    pub(super) fn inquire(
        &mut self,
        now: Instant,
        journal: &Arc<Journal>,
        awaited: Vec<usize>,
        timeout: Duration,
    ) {
        if self.inquiry.is_some() {
            return;
        }
        let asked: Vec<usize> = match &journal.scope {
            // The peer that asked first is about to break the group. In a large group, all asking all would take long.
            _ if self.questioned.is_some_and(|when| now < when + EXPLANATION_WAIT_MAX) => {
                let timed_out = self.timed_out(journal, timeout);
                let error = error!(Timeout, "{timed_out}: it waited for {}", named("rank", &awaited));
                return self.fail_unless_explained(now + 2 * EXPLANATION_WAIT_MAX, error.blaming(awaited));
            }
            JournalScope::Members(members) => {
                members.iter().copied().filter(|&rank| rank != self.settings.rank).collect()
            }
            JournalScope::Messages => awaited.clone(),
        };
        for &peer in &asked {
            self.send(now, peer, Notice::Question(journal.channel));
        }
        let answers = asked.into_iter().map(|peer| (peer, None)).collect();
        let due = now + EXPLANATION_WAIT_MAX;
        self.inquiry = Some(Inquiry { due, journal: Arc::clone(journal), awaited, timeout, answers });
    }

    /// Answers a peer's inquiry about `channel`.
    pub(super) fn answer(&mut self, now: Instant, peer: usize, channel: u64) {
        self.questioned = Some(now);
        let position = self.shared.journal(channel).map(|journal| journal.position()).unwrap_or_default();
        let wait = self
            .waits(now, now + REPORT_INTERVAL)
            .first()
            .map(|wait| format!("{} in {}", named("rank", &wait.ranks), wait.call));
        let answer = notice::Answer {
            channel,
            calls: position.begun,
            is_in_call: position.is_in_call,
            wait: wait.unwrap_or_default(),
        };
        // If the calls differ, that is the better reason, and it must come first.
        self.send(
            now,
            peer,
            Notice::Position(notice::Position { channel, calls: position.begun, digest: position.digest }),
        );
        self.send(now, peer, Notice::Answer(answer));
    }

    pub(super) fn handle_answer(&mut self, now: Instant, peer: usize, answer: notice::Answer) {
        let Some(inquiry) = self.inquiry.as_mut().filter(|inquiry| inquiry.journal.channel == answer.channel)
        else {
            return;
        };
        if let Some(slot) = inquiry.answers.get_mut(&peer) {
            *slot = Some(answer);
        }
        if inquiry.answers.values().all(Option::is_some) && self.fallback.is_none() {
            inquiry.due = now;
            self.conclude_inquiry(now);
        }
    }

    /// If the inquiry is due, breaks the group, and blames the ranks that have not made the call or did not answer.
    pub(super) fn conclude_inquiry(&mut self, now: Instant) {
        let Some(Inquiry { journal, awaited, timeout, answers, .. }) =
            self.inquiry.take_if(|inquiry| inquiry.due <= now)
        else {
            return;
        };
        let begun = journal.position().begun;
        let is_collective = matches!(journal.scope, JournalScope::Members(_));
        // The ranks that did not answer, those that have not made the call, and what the latter wait for instead.
        let mut silent = Vec::new();
        let mut absent = Vec::new();
        let mut elsewhere = Vec::new();
        for (rank, answer) in answers {
            match answer {
                None if self.has_departed(rank) => {}
                None => silent.push(rank),
                Some(answer) if is_collective && (answer.is_in_call || answer.calls >= begun) => {}
                Some(answer) => {
                    absent.push(rank);
                    if !answer.wait.is_empty() {
                        elsewhere.push(format!("rank {rank} waits for {}", printable(&answer.wait)));
                    }
                }
            }
        }
        let mut findings = Vec::new();
        for (ranks, finding) in [(&absent, "did not make the call"), (&silent, "did not answer")] {
            if !ranks.is_empty() {
                findings.push(format!("{} {finding}", named("rank", ranks)));
            }
        }
        let mut late = [absent, silent].concat();
        if late.is_empty() {
            findings.push(format!("it waited for {}", named("rank", &awaited)));
            late = awaited;
        }
        late.sort_unstable();
        findings.extend(elsewhere.into_iter().take(2));
        let error = error!(Timeout, "{}: {}", self.timed_out(&journal, timeout), findings.join("; "));
        self.fail(now, error.blaming(late));
    }

    /// The start of the message for a timeout in `call`.
    pub(super) fn timed_out(&self, call: impl std::fmt::Display, timeout: Duration) -> String {
        let timeout = humantime::format_duration(timeout);
        format!("rank {} timed out after {timeout} in {call}", self.settings.rank)
    }
}

/// What a wait is for, without its duration.
fn subject(wait: &Wait) -> (&str, &[u32]) {
    (&wait.call, &wait.ranks)
}
