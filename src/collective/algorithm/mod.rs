//! Picks an algorithm for an op. The pick depends only on what all ranks share, so they reach the same one.

mod movement;
mod reduction;

use std::fmt;

use super::schedule::{Round, Span};
use super::{Op, Schedule};
use crate::tensor::ElementType;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Algorithm {
    /// Every block goes straight to the rank that needs it.
    Direct,
    GatherAndFold,
    FoldSlices,
    BinomialTree,
    Chain,
    Dissemination,
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Direct => "direct exchange",
            Self::GatherAndFold => "gather and fold",
            Self::FoldSlices => "fold a slice per rank",
            Self::BinomialTree => "binomial tree",
            Self::Chain => "pipelined chain",
            Self::Dissemination => "dissemination",
        })
    }
}

/// What suits a kind of link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tuning {
    pub segment_bytes: usize,
    /// See [`Schedule::lag`].
    pub lag: usize,
    /// The bytes that a link moves in the time that one more message costs.
    pub latency_bytes: usize,
}

impl Tuning {
    pub(crate) const ONE_HOST: Self = Self { segment_bytes: 32 << 10, lag: 2, latency_bytes: 8 << 10 };
    pub(crate) const NETWORK: Self = Self { segment_bytes: 256 << 10, lag: 4, latency_bytes: 64 << 10 };
}

/// The part of `rank` in `op`, for a group of `size`. Takes time and memory in proportion to `size`.
pub(crate) fn schedule(
    op: &Op,
    element_type: ElementType,
    rank: usize,
    size: usize,
    tuning: &Tuning,
) -> Schedule {
    let group = Group { rank, size };
    let bytes = |count: usize| count * element_type.size();
    let even = |count: usize| std::iter::repeat_n(count, size);
    let direct = |round: Round| (Algorithm::Direct, vec![round]);
    let (algorithm, rounds) = match *op {
        Op::Barrier => (Algorithm::Dissemination, movement::barrier(group)),
        // Slices save each link (size - 2) / size of the tensor, and cost it one more message.
        Op::AllReduce { count, .. }
            if bytes(count) * size.saturating_sub(2) / size <= tuning.latency_bytes =>
        {
            (Algorithm::GatherAndFold, vec![reduction::gather_and_fold(group, count)])
        }
        Op::AllReduce { count, .. } => (Algorithm::FoldSlices, reduction::fold_slices(group, count)),
        Op::Reduce { count, root, .. } => direct(reduction::reduce(group, count, root)),
        Op::ReduceScatter { count, .. } => direct(reduction::reduce_scatter(
            group,
            &blocks(even(count), Span::input),
            Span::output(0, count),
        )),
        // The tree sends the whole tensor `depth` times in a row; the chain once, after filling its pipeline.
        Op::Broadcast { count, root }
            if bytes(count) * (group.depth().max(1) - 1) > tuning.segment_bytes * size =>
        {
            (Algorithm::Chain, movement::chain(group, count, root))
        }
        Op::Broadcast { count, root } => {
            (Algorithm::BinomialTree, movement::binomial_tree(group, count, root))
        }
        Op::AllGather { count } => direct(movement::all_gather(group, &blocks(even(count), Span::output))),
        Op::RaggedAllGather { ref counts } => {
            direct(movement::all_gather(group, &blocks(counts.iter().copied(), Span::output)))
        }
        Op::Gather { ref counts, root } => {
            direct(movement::gather(group, &blocks(counts.iter().copied(), Span::output), root))
        }
        Op::Scatter { count, root } => {
            direct(movement::scatter(group, &blocks(even(count), Span::input), root))
        }
        Op::AllToAll { count } => direct(movement::all_to_all(
            group,
            &blocks(even(count), Span::input),
            &blocks(even(count), Span::output),
        )),
        Op::RaggedAllToAll { ref send_counts, ref receive_counts } => direct(movement::all_to_all(
            group,
            &blocks(send_counts.iter().copied(), Span::input),
            &blocks(receive_counts.iter().copied(), Span::output),
        )),
        Op::Permute { count, target, source } => direct(movement::permute(group, count, target, source)),
    };
    Schedule::new(algorithm, rounds, (tuning.segment_bytes / element_type.size()).max(1), tuning.lag)
}

/// A group, as one of its ranks sees it.
#[derive(Clone, Copy)]
struct Group {
    rank: usize,
    size: usize,
}

impl Group {
    fn ahead(self, distance: usize) -> usize {
        (self.rank + distance) % self.size
    }

    fn behind(self, distance: usize) -> usize {
        (self.rank + self.size - distance) % self.size
    }

    /// The other ranks, starting from the next, so that they do not all turn to the same one first.
    fn targets(self) -> impl Iterator<Item = usize> {
        (1..self.size).map(move |distance| self.ahead(distance))
    }

    /// Every rank, in the order in which their messages are likely to come: this one first.
    fn sources(self) -> impl Iterator<Item = usize> {
        (0..self.size).map(move |distance| self.behind(distance))
    }

    /// The doublings that it takes to reach everyone.
    fn depth(self) -> usize {
        self.size.next_power_of_two().ilog2() as usize
    }
}

/// Consecutive spans of these lengths.
fn blocks(lens: impl Iterator<Item = usize>, span: fn(usize, usize) -> Span) -> Vec<Span> {
    let next = |start: &mut usize, len| Some(span(std::mem::replace(start, *start + len), len));
    lens.scan(0, next).collect()
}
