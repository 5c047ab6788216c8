//! Closing a channel. A rank may go once its neighbours have finished the same calls as it has.
//!
//! So a rank whose calls only sent data learns whether they matched, and no rank has to wait for another to close too.
//! The rank sends a `Closing` notice with its count of calls, and each neighbour answers `Settled` once it has caught
//! up.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Monitor, MonitorEffect, Notice, TICK};
use crate::error::{counted, error, named};
use crate::rank::journal::{Journal, JournalScope};
use crate::wire::proto::pool::v1::notice;

/// A peer may close a sub-group that this rank is still creating. This bounds how many such channels are remembered.
const UNKNOWN_CHANNELS_MAX: usize = 1 << 16;

/// The closing of one channel, by this rank or by its peers.
#[derive(Default)]
pub(super) struct Closing {
    /// The peers that have closed and wait for this rank to catch up, each with its position and when it closed.
    waiting: BTreeMap<usize, (notice::Position, Instant)>,
    /// The peers that have been told that this rank has caught up.
    settled: BTreeSet<usize>,
    /// The fewest calls that any peer made before it closed, and that peer.
    earliest: Option<(u64, usize)>,
    /// The peers' counts of messages that have not been compared with the journal's yet.
    message_counts: BTreeMap<usize, notice::Mail>,
    /// Set once this rank has closed the channel.
    own: Option<OwnClose>,
}

/// This rank's wait to close a channel.
struct OwnClose {
    journal: Arc<Journal>,
    /// The peers that have not caught up yet.
    awaited: BTreeSet<usize>,
    since: Instant,
}

impl Monitor {
    /// Starts to close a channel. [`MonitorEffect::Closed`] or [`MonitorEffect::Broken`] follows.
    pub(super) fn close(&mut self, now: Instant, journal: Arc<Journal>) {
        self.review_closings(now);
        let channel = journal.channel;
        let position = journal.position();
        let awaited = self.partners(&journal);
        for peer in journal.message_counts.peers() {
            if self.has_departed(peer) {
                self.check_departed(now, peer, &journal);
            } else {
                self.check_messages(now, peer, &journal, true);
            }
        }
        for &peer in &awaited {
            self.send_tallies(now, peer, &journal, true);
            self.send(
                now,
                peer,
                Notice::Closing(notice::Position { channel, calls: position.begun, digest: position.digest }),
            );
        }
        self.closings.entry(channel).or_default().own = Some(OwnClose { journal, awaited, since: now });
        // With no peer to wait for, this ends the close at once.
        self.handle_settled(self.settings.rank, channel);
    }

    /// Tells the peers that this rank has sent its last message, and will close once its receives have ended. Peers
    /// that do the same must not wait for it.
    pub(super) fn stop_sending(&mut self, now: Instant, journal: &Journal, are_receives_final: bool) {
        for peer in self.partners(journal) {
            self.send_tallies(now, peer, journal, are_receives_final);
        }
    }

    /// The peers that a close must wait for: the neighbours and those that exchanged messages with this rank, unless
    /// they have closed or left.
    fn partners(&self, journal: &Journal) -> BTreeSet<usize> {
        let JournalScope::Members(members) = &journal.scope else { return BTreeSet::new() };
        let settled = self.closings.get(&journal.channel).map(|closing| &closing.settled);
        let is_open = |peer: &usize| !self.has_departed(*peer) && settled.is_none_or(|it| !it.contains(peer));
        self.neighbours(members).into_iter().chain(journal.message_counts.peers()).filter(is_open).collect()
    }

    /// The state of a channel's closing, which is made on first use. `None` if too many channels are unknown.
    fn closing(&mut self, channel: u64) -> Option<&mut Closing> {
        let has_room = self.closings.len() < UNKNOWN_CHANNELS_MAX || self.shared.journal(channel).is_some();
        has_room.then(|| self.closings.entry(channel).or_default())
    }

    /// Takes a peer's counts of the messages between it and this rank.
    pub(super) fn handle_message_counts(&mut self, now: Instant, peer: usize, counts: notice::Mail) {
        if let Some(closing) = self.closing(counts.channel) {
            closing.message_counts.insert(peer, counts);
            // If a closing may follow, it is compared first: calls that differ are the better reason. Otherwise the next
            // timeout reviews the counts.
            if counts.received.is_none() {
                self.review(now, counts.channel);
            }
        }
    }

    pub(super) fn handle_closing(&mut self, now: Instant, peer: usize, position: notice::Position) {
        if let Some(closing) = self.closing(position.channel) {
            closing.waiting.insert(peer, (position, now));
            let closed = (position.calls, peer);
            closing.earliest = Some(closing.earliest.map_or(closed, |earliest| earliest.min(closed)));
            self.review(now, position.channel);
            self.reply_if_behind(now, peer, position);
        }
    }

    /// The peer has finished the same calls as this rank. The close ends with the last such peer.
    pub(super) fn handle_settled(&mut self, peer: usize, channel: u64) {
        let Some(own) = self.closings.get_mut(&channel).and_then(|closing| closing.own.as_mut()) else {
            return;
        };
        own.awaited.remove(&peer);
        if own.awaited.is_empty() && self.fallback.is_none() && self.failure.is_none() {
            self.closings.remove(&channel);
            self.effects.push_back(MonitorEffect::Closed { channel });
        }
    }

    /// Makes this rank's closes go on without a peer that has departed.
    pub(super) fn stop_awaiting(&mut self, now: Instant, peer: usize) {
        self.review_closings(now);
        let own_closes = self.closings.values().filter_map(|closing| closing.own.as_ref());
        let awaiting =
            own_closes.filter(|own| own.awaited.contains(&peer)).map(|own| Arc::clone(&own.journal));
        for journal in awaiting.collect::<Vec<_>>() {
            self.check_departed(now, peer, &journal);
            self.handle_settled(peer, journal.channel);
        }
    }

    pub(super) fn review_closings(&mut self, now: Instant) {
        for channel in self.closings.keys().copied().collect::<Vec<_>>() {
            self.review(now, channel);
        }
    }

    /// When to look again at whether this rank has caught up with a peer that waits. Calls do not wake the monitor, so
    /// it polls: often at first, and then less so.
    pub(super) fn next_review(&self, now: Instant) -> Option<Instant> {
        let waiting = self.closings.values().flat_map(|closing| closing.waiting.values());
        let since = waiting.map(|&(_, since)| since).max()?;
        Some(now + ((now - since) / 4).clamp(Duration::from_millis(1), TICK))
    }

    /// Times out this rank's own close of `channel` if that is due, and answers the peers that it has caught up with.
    fn review(&mut self, now: Instant, channel: u64) {
        let (Some(journal), Some(closing)) = (self.shared.journal(channel), self.closings.get(&channel))
        else {
            return;
        };
        if let Some(own) = closing.own.as_ref().filter(|own| now - own.since >= self.shared.timeout()) {
            let late = Vec::from_iter(own.awaited.iter().copied());
            let error = error!(
                Timeout,
                "{}: {} did not finish {journal}",
                self.timed_out("close", self.shared.timeout()),
                named("rank", &late)
            );
            return self.fail(now, error.blaming(late));
        }
        let mut caught_up = Vec::new();
        for (peer, (theirs, _)) in closing.waiting.clone() {
            // In this order, a further call is either seen here or stopped as it begins.
            journal.limit_calls(theirs.calls);
            let position = journal.position();
            if !self.compare(now, peer, theirs) {
                continue;
            }
            if position.begun > theirs.calls {
                return self.explain_past_closing(now, &journal);
            }
            if position.finished() == theirs.calls {
                caught_up.push(peer);
            }
        }
        if self.fallback.is_none() {
            for (peer, counts) in
                std::mem::take(&mut self.closings.entry(channel).or_default().message_counts)
            {
                self.take_tallies(now, peer, &journal, counts);
            }
        }
        for peer in caught_up {
            self.send(now, peer, Notice::Settled(channel));
            let closing = self.closings.entry(channel).or_default();
            closing.waiting.remove(&peer);
            closing.settled.insert(peer);
        }
    }

    /// Breaks the group, because this rank has made a call that a peer closed the channel without.
    pub(super) fn explain_past_closing(&mut self, now: Instant, journal: &Journal) {
        let earliest = self.closings.get(&journal.channel).and_then(|closing| closing.earliest);
        let (calls, peer) = earliest.unwrap_or((0, self.settings.rank));
        let call = journal.call(calls).map_or(String::new(), |(_, call)| format!(", {call}"));
        let error = error!(
            PeerLost,
            "rank {peer} closed the group after {}, but rank {} made {}{call}",
            counted(calls as usize, "call"),
            self.settings.rank,
            journal.name_call(calls)
        );
        self.fail(now, error.blaming([peer]));
    }

    /// The peers that this rank's closes wait for.
    pub(super) fn awaited_to_close(&self) -> Vec<usize> {
        let own_closes = self.closings.values().filter_map(|closing| closing.own.as_ref());
        own_closes.flat_map(|own| own.awaited.iter().copied()).collect()
    }

    /// Each of this rank's closes in words, with the ranks that it waits for and since when.
    pub(super) fn waits_to_close(&self) -> impl Iterator<Item = (String, Vec<usize>, Instant)> {
        let own_closes = self.closings.values().filter_map(|closing| closing.own.as_ref());
        own_closes.map(|own| {
            (format!("close, after {}", own.journal), own.awaited.iter().copied().collect(), own.since)
        })
    }
}
