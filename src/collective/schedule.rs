//! A schedule: the messages, copies and folds that make up one rank's part in a collective.
//!
//! A *span* is a run of elements in one of the rank's buffers. Spans move in *segments* of a fixed length,
//! so a schedule's size does not depend on the tensor's. A *round* sends some spans and then takes in others,
//! once for each segment. Each step that takes something in is an *arrival*.
//!
//! If values are converted as they travel, "element" here means a unit (see [`super::reduce::Transit`]).

use std::collections::{BTreeMap, BTreeSet};

use super::stripe::Stripe;

/// The memory that a span lies in. The first three serve as indices, in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum BufferKind {
    Input,
    Output,
    Scratch,
    /// Scratch that holds only the last few segments of a span, on their way from one stage to a later one.
    /// `start` is the span's number, not an offset.
    Carry,
    /// Like a carry, but it holds only one segment, which is used within its own stage.
    Slot,
}

/// Consecutive elements in one buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Span {
    pub buffer: BufferKind,
    pub start: usize,
    pub len: usize,
}

impl Span {
    pub(crate) fn input(start: usize, len: usize) -> Self {
        Self { buffer: BufferKind::Input, start, len }
    }

    pub(crate) fn output(start: usize, len: usize) -> Self {
        Self { buffer: BufferKind::Output, start, len }
    }

    pub(super) fn scratch(start: usize, len: usize) -> Self {
        Self { buffer: BufferKind::Scratch, start, len }
    }

    pub(super) fn carry(number: usize, len: usize) -> Self {
        Self { buffer: BufferKind::Carry, start: number, len }
    }

    pub(super) fn slot(number: usize, len: usize) -> Self {
        Self { buffer: BufferKind::Slot, start: number, len }
    }

    pub(super) fn end(self) -> usize {
        self.start + self.len
    }
}

/// A step that sends a span to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Transmit {
    pub to: usize,
    pub span: Span,
    /// Whether it travels as partial results in `f32`, whatever the tensor's type.
    pub is_partial: bool,
}

/// What an arrival reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operand {
    /// The next message from this rank.
    Peer(usize),
    Own(Span),
}

/// A step that writes a span. Each of its [`Operand::Own`] either is that span, or does not overlap it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Arrival {
    Move {
        from: Operand,
        into: Span,
    },
    /// The left fold of two or more operands.
    Fold {
        operands: Box<[Operand]>,
        into: Span,
        /// Whether the result holds every rank's value, which is when a mean divides.
        is_total: bool,
    },
}

impl Arrival {
    #[inline]
    pub(crate) fn target(&self) -> Span {
        let (Self::Move { into, .. } | Self::Fold { into, .. }) = *self;
        into
    }

    pub(crate) fn operands(&self) -> &[Operand] {
        match self {
            Self::Move { from, .. } => std::slice::from_ref(from),
            Self::Fold { operands, .. } => operands,
        }
    }
}

/// Some sends, and then some arrivals. It has at most one message to each rank and one from each, so that a link needs
/// room for only one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Round {
    /// The round's stage in the pipeline. It never decreases from one round to the next.
    pub stage: usize,
    pub sends: Vec<Transmit>,
    pub arrivals: Vec<Arrival>,
}

/// How rounds follow each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pace {
    /// A round uses what earlier ones wrote in the same segment, and each stage runs a few segments (the *lag*)
    /// behind the one before, which keeps a slow link full. All ranks number the stages alike.
    Overlapped,
    /// Sends are pipelined across rounds, but a round's arrivals start only when those of all earlier rounds have finished.
    Streamed,
    /// A round may use anything that earlier ones wrote.
    InTurn,
}

/// Whether a sent span may be *lent*: left in shared memory for the peer to read, at any time until the call ends. That
/// saves a copy, but is safe only if the schedule does not overwrite the span meanwhile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lending {
    Never,
    /// Only if the input and the output are separate buffers.
    OutOfPlace,
    Always,
}

/// One rank's rounds, with the segment size and the scratch that they need.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Schedule {
    pub rounds: Vec<Round>,
    pub lending: Lending,
    /// Elements per segment.
    pub segment_len: usize,
    /// Elements of scratch.
    pub scratch_len: usize,
    /// The segments that a carry holds.
    carried_segments: usize,
    /// Elements of scratch for each carry, and for each slot.
    carry_room: usize,
    slot_room: usize,
    /// Where the slots start in the scratch.
    slots_start: usize,
    /// Segments in the longest span.
    pub(super) segment_count: usize,
    /// How many segments each stage runs behind the one before.
    pub(super) lag: usize,
    pub(super) pace: Pace,
    /// The segments of each span that this schedule handles. It numbers them from 0, without gaps.
    pub(super) stripe: Stripe,
}

impl Schedule {
    pub(super) fn new(
        rounds: Vec<Round>,
        pace: Pace,
        lending: Lending,
        segment_len: usize,
        lag: usize,
    ) -> Self {
        Self::of_stripe(Stripe::WHOLE, rounds, pace, lending, segment_len, lag)
    }

    /// Cuts the schedule into at most `count_max` that need nothing from each other, so that each can run on a thread and
    /// on links of its own. They take turns at `run` segments of every span. It returns none if it cannot make two.
    ///
    /// The first segment of every span is in the first stripe. So that stripe shows whether two ranks made the same call.
    pub(crate) fn stripes(&self, count_max: usize, run: usize) -> Vec<Self> {
        let count = count_max.min(self.segment_count.div_ceil(run));
        if count < 2 || self.pace == Pace::InTurn {
            return Vec::new();
        }
        let stripe = |index| {
            let stripe = Stripe { index, count: count_max, run };
            let is_in_stripe = |span: Span| index == 0 || stripe.elements(span.len, self.segment_len) > 0;
            let mut rounds = self.rounds.clone();
            for round in &mut rounds {
                round.sends.retain(|send| is_in_stripe(send.span));
                round.arrivals.retain(|arrival| is_in_stripe(arrival.target()));
            }
            // The stripes fill a link together.
            let lag = self.lag.div_ceil(count);
            Self::of_stripe(stripe, rounds, self.pace, self.lending, self.segment_len, lag)
        };
        (0..count).map(stripe).collect()
    }

    fn of_stripe(
        stripe: Stripe,
        mut rounds: Vec<Round>,
        pace: Pace,
        lending: Lending,
        segment_len: usize,
        lag: usize,
    ) -> Self {
        let own_len = |span: Span| stripe.elements(span.len, segment_len);
        let spans = || {
            rounds.iter().flat_map(|round| {
                round.sends.iter().map(|send| send.span).chain(round.arrivals.iter().map(Arrival::target))
            })
        };
        let segment_count = spans().map(own_len).fold(1, usize::max).div_ceil(segment_len);
        let lag = match pace {
            // With one segment the order of messages is the same at any lag.
            _ if segment_count == 1 => 0,
            Pace::Overlapped => lag,
            Pace::Streamed | Pace::InTurn => segment_count,
        };
        let of_kind = |kind| spans().filter(move |span| span.buffer == kind);
        let longest = |kind| of_kind(kind).map(|span| span.len).fold(0, usize::max);
        let count = |kind| of_kind(kind).map(|span| span.start + 1).fold(0, usize::max);
        let carried_segments = carried_stages(&rounds) * lag + 1;
        let carry_room = longest(BufferKind::Carry).min(carried_segments * segment_len);
        let slot_room = longest(BufferKind::Slot).min(segment_len);
        let slots_start = of_kind(BufferKind::Scratch)
            .map(|span| span.start + own_len(span))
            .fold(count(BufferKind::Carry) * carry_room, usize::max);
        let scratch_len = slots_start + count(BufferKind::Slot) * slot_room;
        if pace != Pace::Overlapped {
            for (stage, round) in rounds.iter_mut().enumerate() {
                round.stage = stage;
            }
        }
        Self {
            rounds,
            lending,
            segment_len,
            scratch_len,
            carried_segments,
            carry_room,
            slot_room,
            slots_start,
            segment_count,
            lag,
            pace,
            stripe,
        }
    }

    /// Even an empty span has a first segment, whose message shows that both ends made the same call.
    #[inline]
    pub(super) fn has_segment(&self, span: Span, index: usize) -> bool {
        index == 0 || self.stripe.place_in_span(index) * self.segment_len < span.len
    }

    /// Where a segment of a span lies. That of a carry or a slot is given as a place in the scratch.
    #[inline]
    pub(crate) fn segment(&self, span: Span, index: usize) -> Span {
        let skipped = self.stripe.place_in_span(index) * self.segment_len;
        let len = self.segment_len.min(span.len - skipped);
        match span.buffer {
            BufferKind::Carry => Span::scratch(
                span.start * self.carry_room + index % self.carried_segments * self.segment_len,
                len,
            ),
            BufferKind::Slot => Span::scratch(self.slots_start + span.start * self.slot_room, len),
            // Each stripe has scratch of its own, which needs no room for the other stripes' segments.
            BufferKind::Scratch => Span::scratch(span.start + index * self.segment_len, len),
            BufferKind::Input | BufferKind::Output => Span { start: span.start + skipped, len, ..span },
        }
    }

    /// Every span that a step reads or writes. One that several steps use comes several times.
    pub(crate) fn spans(&self) -> impl Iterator<Item = Span> {
        let own = self.operands().filter_map(|operand| match *operand {
            Operand::Own(span) => Some(span),
            Operand::Peer(_) => None,
        });
        let targets = self.rounds.iter().flat_map(|round| &round.arrivals).map(Arrival::target);
        self.sends().map(|send| send.span).chain(own).chain(targets)
    }

    /// The segments of a span that are in this schedule's stripe.
    pub(crate) fn segments(&self, span: Span) -> impl Iterator<Item = Span> {
        let indices = (0..).take_while(move |&index| self.has_segment(span, index));
        indices.map(move |index| self.segment(span, index))
    }

    fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.rounds.iter().flat_map(|round| &round.arrivals).flat_map(Arrival::operands)
    }

    /// The ranks that the schedule exchanges messages with, in order, each with the elements that go to it or come
    /// from it, whichever are more.
    pub(crate) fn traffic(&self) -> Vec<(usize, usize)> {
        let own_len = |span: Span| self.stripe.elements(span.len, self.segment_len);
        let mut by_peer = BTreeMap::<usize, [usize; 2]>::new();
        for send in self.sends() {
            by_peer.entry(send.to).or_default()[0] += own_len(send.span);
        }
        for arrival in self.rounds.iter().flat_map(|round| &round.arrivals) {
            for operand in arrival.operands() {
                if let Operand::Peer(peer) = *operand {
                    by_peer.entry(peer).or_default()[1] += own_len(arrival.target());
                }
            }
        }
        by_peer.into_iter().map(|(peer, [sent, received])| (peer, sent.max(received))).collect()
    }

    pub(crate) fn sends(&self) -> impl Iterator<Item = &Transmit> {
        self.rounds.iter().flat_map(|round| &round.sends)
    }

    /// The ranks that each round with sends gives at least so many elements, in about equal parts. It is empty unless they
    /// are several, and the same in all those rounds.
    pub(crate) fn fan_out(&self, len_min: usize) -> Vec<usize> {
        let targets = |round: &Round| BTreeSet::from_iter(round.sends.iter().map(|send| send.to));
        let is_even = |round: &Round| {
            let lens = || round.sends.iter().map(|send| send.span.len);
            let longest = lens().fold(len_min, usize::max);
            lens().all(|len| len >= len_min && longest - len <= longest / 100)
        };
        let mut rounds = self.rounds.iter().filter(|round| !round.sends.is_empty());
        let peers = rounds.clone().next().map(targets).unwrap_or_default();
        let is_fan_out = peers.len() > 1 && rounds.all(|round| is_even(round) && targets(round) == peers);
        if is_fan_out { peers.into_iter().collect() } else { Vec::new() }
    }

    /// Replaces each rank of the group by its world rank in `members`.
    pub(crate) fn relabel(&mut self, members: &[usize]) {
        let relabel = |rank: &mut usize| *rank = members[*rank];
        for round in &mut self.rounds {
            round.sends.iter_mut().for_each(|send| relabel(&mut send.to));
            let operands = round.arrivals.iter_mut().flat_map(|arrival| match arrival {
                Arrival::Move { from, .. } => std::slice::from_mut(from),
                Arrival::Fold { operands, .. } => operands,
            });
            for operand in operands {
                if let Operand::Peer(rank) = operand {
                    relabel(rank);
                }
            }
        }
    }
}

/// The most stages that a segment waits in a carry, from the arrival that writes it to its last send.
fn carried_stages(rounds: &[Round]) -> usize {
    let mut written_in = BTreeMap::new();
    let mut longest = 1;
    for round in rounds {
        for send in round.sends.iter().filter(|send| send.span.buffer == BufferKind::Carry) {
            longest = longest.max(written_in.get(&send.span.start).map_or(0, |stage| round.stage - stage));
        }
        for target in
            round.arrivals.iter().map(Arrival::target).filter(|span| span.buffer == BufferKind::Carry)
        {
            written_in.insert(target.start, round.stage);
        }
    }
    longest
}
