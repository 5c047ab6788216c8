//! One rank's part in a collective.
//!
//! A *span* is a run of elements in the rank's input or output. Spans move in *segments* of a fixed length,
//! so a schedule's size does not depend on the tensor's. A *round* sends some spans and then takes in others.
//! Every round runs once per segment, and a later round may use what an earlier one wrote in the same segment.

use super::Algorithm;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Buffer {
    Input,
    Output,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub buffer: Buffer,
    pub start: usize,
    pub len: usize,
}

impl Span {
    pub(crate) fn input(start: usize, len: usize) -> Self {
        Self { buffer: Buffer::Input, start, len }
    }

    pub(crate) fn output(start: usize, len: usize) -> Self {
        Self { buffer: Buffer::Output, start, len }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Transmit {
    pub to: usize,
    pub span: Span,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operand {
    /// The next message from this rank.
    Peer(usize),
    Own(Span),
}

/// A step that writes to the output.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Arrival {
    Move {
        from: Operand,
        into: Span,
    },
    /// The left fold of two or more operands.
    Fold {
        operands: Vec<Operand>,
        into: Span,
    },
}

impl Arrival {
    #[inline]
    pub(crate) fn target(&self) -> Span {
        let (Self::Move { into, .. } | Self::Fold { into, .. }) = *self;
        into
    }

    #[cfg(test)]
    pub(crate) fn operands(&self) -> &[Operand] {
        match self {
            Self::Move { from, .. } => std::slice::from_ref(from),
            Self::Fold { operands, .. } => operands,
        }
    }
}

/// Holds at most one message to each rank and one from each, so that links need room for only one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Round {
    /// The round's number in the whole group's algorithm. A rank lists only the rounds that it is part of.
    pub stage: usize,
    pub sends: Vec<Transmit>,
    pub arrivals: Vec<Arrival>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Schedule {
    pub algorithm: Algorithm,
    pub rounds: Vec<Round>,
    /// Elements per segment.
    pub segment_len: usize,
    /// Segments in the longest span.
    pub segment_count: usize,
    /// How many segments each stage runs behind the one before, which is what keeps a slow link full.
    pub lag: usize,
}

impl Schedule {
    pub(super) fn new(algorithm: Algorithm, rounds: Vec<Round>, segment_len: usize, lag: usize) -> Self {
        let spans = rounds.iter().flat_map(|round| {
            round.sends.iter().map(|send| send.span).chain(round.arrivals.iter().map(Arrival::target))
        });
        let segment_count = spans.map(|span| span.len.div_ceil(segment_len)).fold(1, usize::max);
        // With one segment the order of messages is the same at any lag.
        Self { algorithm, rounds, segment_len, segment_count, lag: if segment_count > 1 { lag } else { 0 } }
    }

    /// Even an empty span has a first segment, whose message shows that both ends made the same call.
    #[inline]
    pub(super) fn has_segment(&self, span: Span, index: usize) -> bool {
        index == 0 || index * self.segment_len < span.len
    }

    #[inline]
    pub(crate) fn segment(&self, span: Span, index: usize) -> Span {
        let skipped = index * self.segment_len;
        Span {
            buffer: span.buffer,
            start: span.start + skipped,
            len: self.segment_len.min(span.len - skipped),
        }
    }

    pub(crate) fn elements_sent(&self) -> usize {
        self.rounds.iter().flat_map(|round| &round.sends).map(|send| send.span.len).sum()
    }

    /// Replaces each position in the group by the member that has it, and returns those that are used.
    pub(crate) fn relabel(&mut self, members: &[usize]) -> Vec<usize> {
        let mut peers = Vec::new();
        let mut relabel = |rank: &mut usize| {
            *rank = members[*rank];
            peers.push(*rank);
        };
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
        peers.sort_unstable();
        peers.dedup();
        peers
    }
}
