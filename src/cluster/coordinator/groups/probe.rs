//! Asking members whether they still need their places, before an applicant is refused for their sake.
//!
//! The news that a member has exited, or that its group is broken, reaches the coordinator a moment after the
//! member's own user knows. A job that starts again at once can be quicker. A member's answer to a *probe*
//! comes on the same stream as that news, and so after it.
//!
//! A probe also names the ranks of the member's group whose credentials have been revoked.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream::{self, Stream};
use tokio::sync::watch;

use super::registry::Ticket;
use crate::wire::proto::pool::v1 as pool;

/// Bounds the wait for a member that is frozen, and never answers.
const ANSWER_WAIT_MAX: Duration = Duration::from_secs(5);
/// How long a member that cannot be asked, such as one whose group is forming, gets to leave.
const LEAVE_WAIT_MAX: Duration = Duration::from_millis(300);
/// The latest probe is sent again this often, and is answered again. nginx ends a stream that is idle for a minute.
const REPEAT_INTERVAL: Duration = Duration::from_secs(20);
/// Any member can tell that its group is broken, and can break it. So a few are enough.
const ASKED_MAX: usize = 16;

/// The latest probe that a member was sent, and the number of the latest that it answered.
#[derive(Default)]
struct ProbeCounts {
    asked: watch::Sender<pool::JoinResponse>,
    answered: watch::Sender<u64>,
    /// Unset while its group is forming, and for a release that knows no probes.
    can_answer: bool,
}

/// The probes of all members.
#[derive(Default)]
pub(super) struct Probes(HashMap<Ticket, ProbeCounts>);

impl Probes {
    pub(super) fn add(&mut self, ticket: Ticket) {
        self.0.insert(ticket, ProbeCounts::default());
    }

    pub(super) fn remove(&mut self, ticket: Ticket) {
        self.0.remove(&ticket);
    }

    /// The probes to send to a member. They end when it is removed.
    pub(super) fn subscribe(
        &mut self,
        ticket: Ticket,
        can_answer: bool,
    ) -> impl Stream<Item = pool::JoinResponse> + use<> {
        let member = self.0.entry(ticket).or_default();
        member.can_answer = can_answer;
        let mut asked = member.asked.subscribe();
        if !asked.borrow().revoked_ranks.is_empty() {
            asked.mark_changed();
        }
        stream::unfold(asked, |mut asked| async {
            tokio::time::timeout(REPEAT_INTERVAL, asked.changed()).await.unwrap_or(Ok(())).ok()?;
            let probe = asked.borrow_and_update().clone();
            Some((probe, asked))
        })
    }

    pub(super) fn note_answer(&self, ticket: Ticket, number: u64) {
        if let Some(member) = self.0.get(&ticket) {
            member.answered.send_replace(number);
        }
    }

    /// Tells members that the credentials of a rank of their group have been revoked.
    pub(super) fn report_revoked(&self, tickets: impl Iterator<Item = Ticket>, rank: u32) {
        for member in tickets.take(ASKED_MAX).filter_map(|ticket| self.0.get(&ticket)) {
            member.asked.send_if_modified(|asked| {
                let is_news = !asked.revoked_ranks.contains(&rank);
                asked.revoked_ranks.extend(is_news.then_some(rank));
                is_news
            });
        }
    }

    /// Sends probes. The future ends once each member has answered, has left, or has had its time.
    pub(super) fn ask(&self, tickets: &[Ticket]) -> impl Future<Output = ()> + use<> {
        let mut answers = Vec::new();
        for member in tickets.iter().take(ASKED_MAX).filter_map(|ticket| self.0.get(ticket)) {
            let number = member.asked.borrow().probe + 1;
            let limit = if member.can_answer {
                member.asked.send_modify(|asked| asked.probe = number);
                ANSWER_WAIT_MAX
            } else {
                LEAVE_WAIT_MAX
            };
            let mut answered = member.answered.subscribe();
            answers.push(tokio::time::timeout(limit, async move {
                drop(answered.wait_for(|&answered| answered >= number).await);
            }));
        }
        async { drop(join_all(answers).await) }
    }
}
