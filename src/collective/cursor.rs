//! The order in which a schedule's steps run. The engine and the checker both follow it.
//!
//! At each *tick*, every round handles the segment `tick - stage * lag`. Ticks and rounds give one order that
//! all ranks share, so both ends of a link agree on the order of its messages. Arrivals keep strictly to that
//! order. Sends may run ahead of it as far as their data is ready and their links have room.

use super::schedule::{Arrival, Pace, Round, Schedule, Span, Transmit};

/// How far the sends, or the arrivals, have got.
#[derive(Clone, Copy, Debug)]
struct StepPosition {
    tick: usize,
    round: usize,
    /// The index among the round's sends or arrivals.
    step: usize,
    /// The first round that still has segments to handle.
    first_round: usize,
}

/// The tick of a position after the last step.
const END: usize = usize::MAX;

impl StepPosition {
    #[inline]
    fn segment(self, schedule: &Schedule) -> usize {
        self.tick - schedule.rounds[self.round].stage * schedule.lag
    }

    /// Moves forward to the next position that has a step, or stays if this one has. `span` gives the span of a round's
    /// step, or `None` past the round's last.
    #[inline(always)]
    fn settle(&mut self, schedule: &Schedule, span: impl Fn(&Round, usize) -> Option<Span>) {
        let start = |round: &Round| round.stage * schedule.lag;
        loop {
            while let Some(round) = schedule.rounds.get(self.round).filter(|round| start(round) <= self.tick)
            {
                while let Some(span) = span(round, self.step) {
                    if schedule.has_segment(span, self.tick - start(round)) {
                        return;
                    }
                    self.step += 1;
                }
                self.round += 1;
                self.step = 0;
            }
            self.tick += 1;
            let is_running = |round: &Round| self.tick < start(round) + schedule.segment_count;
            let Some(finished) = schedule.rounds[self.first_round..].iter().position(is_running) else {
                self.tick = END;
                return;
            };
            self.first_round += finished;
            self.round = self.first_round;
            self.tick = self.tick.max(start(&schedule.rounds[self.round]));
        }
    }
}

/// Walks through a schedule, and says which send and which arrival may come next.
#[derive(Clone, Debug)]
pub(crate) struct Cursor<'a> {
    schedule: &'a Schedule,
    send: StepPosition,
    arrival: StepPosition,
}

impl<'a> Cursor<'a> {
    #[inline]
    pub(crate) fn new(schedule: &'a Schedule) -> Self {
        let tick = schedule.rounds.first().map_or(0, |first| first.stage * schedule.lag);
        let start = StepPosition { tick, round: 0, step: 0, first_round: 0 };
        let mut cursor = Self { schedule, send: start, arrival: start };
        cursor.skip_sends(0);
        cursor.skip_arrivals(0);
        cursor
    }

    #[inline]
    pub(crate) fn is_done(&self) -> bool {
        self.send.tick == END && self.arrival.tick == END
    }

    /// The next send and its segment, once the earlier rounds have written it.
    #[inline]
    pub(crate) fn next_send(&self) -> Option<(&'a Transmit, usize)> {
        if self.send.tick == END {
            return None;
        }
        let Schedule { rounds, lag, pace, segment_count, .. } = self.schedule;
        let segment = self.send.segment(self.schedule);
        // The last segment that the round before must have taken in.
        let needed = if *pace == Pace::InTurn { segment_count - 1 } else { segment };
        let ready = self.send.round.checked_sub(1).is_none_or(|previous| {
            (self.arrival.tick, self.arrival.round) > (needed + rounds[previous].stage * lag, previous)
        });
        ready.then(|| (&rounds[self.send.round].sends[self.send.step], segment))
    }

    /// The next arrival and its segment, once the sends before it have read what it may overwrite.
    #[inline]
    pub(crate) fn next_arrival(&self) -> Option<(&'a Arrival, usize)> {
        let StepPosition { tick, round, step, .. } = self.arrival;
        let ready = tick != END && (self.send.tick, self.send.round) > (tick, round);
        ready.then(|| (&self.schedule.rounds[round].arrivals[step], self.arrival.segment(self.schedule)))
    }

    /// The ticks by which sends are ahead of arrivals.
    #[inline]
    pub(crate) fn lead(&self) -> usize {
        self.send.tick.saturating_sub(self.arrival.tick)
    }

    /// Whether no later round sends anything, so that the next arrival's result is not needed again.
    #[inline]
    pub(crate) fn is_arrival_final(&self) -> bool {
        self.schedule.rounds[self.arrival.round + 1..].iter().all(|round| round.sends.is_empty())
    }

    #[inline]
    pub(crate) fn finish_send(&mut self) {
        self.skip_sends(1);
    }

    #[inline]
    pub(crate) fn finish_arrival(&mut self) {
        self.skip_arrivals(1);
    }

    #[inline]
    fn skip_sends(&mut self, steps: usize) {
        self.send.step += steps;
        self.send.settle(self.schedule, |round, step| Some(round.sends.get(step)?.span));
    }

    #[inline]
    fn skip_arrivals(&mut self, steps: usize) {
        self.arrival.step += steps;
        self.arrival.settle(self.schedule, |round, step| Some(round.arrivals.get(step)?.target()));
    }
}
