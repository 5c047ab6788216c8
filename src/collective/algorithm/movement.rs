//! Collectives that only move data.

use super::Group;
use crate::collective::schedule::{Arrival, Operand, Round, Span, Transmit};

fn receive(from: usize, into: Span) -> Arrival {
    Arrival::Move { from: Operand::Peer(from), into }
}

fn copy(from: Span, into: Span) -> Arrival {
    Arrival::Move { from: Operand::Own(from), into }
}

/// Fills a block for each rank: this rank's from `own`, the others from their messages.
fn collect(group: Group, own: Span, blocks: &[Span]) -> Vec<Arrival> {
    let arrival =
        |from| if from == group.rank { copy(own, blocks[from]) } else { receive(from, blocks[from]) };
    group.sources().map(arrival).collect()
}

pub(super) fn all_to_all(group: Group, outgoing: &[Span], incoming: &[Span]) -> Round {
    let sends = group.targets().map(|to| Transmit { to, span: outgoing[to] }).collect();
    Round { stage: 0, sends, arrivals: collect(group, outgoing[group.rank], incoming) }
}

pub(super) fn all_gather(group: Group, blocks: &[Span]) -> Round {
    all_to_all(group, &vec![Span::input(0, blocks[group.rank].len); group.size], blocks)
}

pub(super) fn gather(group: Group, blocks: &[Span], root: usize) -> Round {
    let span = Span::input(0, blocks[group.rank].len);
    if group.rank == root {
        Round { stage: 0, sends: vec![], arrivals: collect(group, span, blocks) }
    } else {
        Round { stage: 0, sends: vec![Transmit { to: root, span }], arrivals: vec![] }
    }
}

pub(super) fn scatter(group: Group, blocks: &[Span], root: usize) -> Round {
    let into = Span::output(0, blocks[group.rank].len);
    if group.rank == root {
        let sends = group.targets().map(|to| Transmit { to, span: blocks[to] }).collect();
        Round { stage: 0, sends, arrivals: vec![copy(blocks[root], into)] }
    } else {
        Round { stage: 0, sends: vec![], arrivals: vec![receive(root, into)] }
    }
}

pub(super) fn permute(group: Group, count: usize, target: Option<usize>, source: Option<usize>) -> Round {
    let (span, into) = (Span::input(0, count), Span::output(0, count));
    let send = target.filter(|&to| to != group.rank).map(|to| Transmit { to, span });
    let arrival = source.map(|from| if from == group.rank { copy(span, into) } else { receive(from, into) });
    Round { stage: 0, sends: send.into_iter().collect(), arrivals: arrival.into_iter().collect() }
}

/// A rank's part in a broadcast. It gets the tensor from `parent` in one stage, unless it is the root, and
/// passes it to `children` in the next.
fn relay(
    count: usize,
    parent: Option<usize>,
    depth: usize,
    children: impl Iterator<Item = usize>,
) -> Vec<Round> {
    let (input, output) = (Span::input(0, count), Span::output(0, count));
    let span = if parent.is_some() { output } else { input };
    let sends = children.map(|to| Transmit { to, span }).collect();
    match parent {
        None => vec![Round { stage: 0, sends, arrivals: vec![copy(input, output)] }],
        Some(parent) => vec![
            Round { stage: depth - 1, sends: vec![], arrivals: vec![receive(parent, output)] },
            Round { stage: depth, sends, arrivals: vec![] },
        ],
    }
}

/// At most log2(n) hops, and the root sends the tensor as many times.
pub(super) fn binomial_tree(group: Group, count: usize, root: usize) -> Vec<Round> {
    let offset = group.behind(root);
    let top_bit = offset.checked_ilog2();
    let steps = (top_bit.map_or(0, |bit| bit as usize + 1)..group.depth()).map(|bit| 1 << bit);
    let children = steps.filter(|step| offset + step < group.size).map(|step| group.ahead(step));
    relay(count, top_bit.map(|bit| group.behind(1 << bit)), offset.count_ones() as usize, children)
}

/// n-1 hops, but no rank sends the tensor more than once.
pub(super) fn chain(group: Group, count: usize, root: usize) -> Vec<Round> {
    let offset = group.behind(root);
    let next = (offset + 1 < group.size).then(|| group.ahead(1));
    relay(count, (offset > 0).then(|| group.behind(1)), offset, next.into_iter())
}

/// log2(n) rounds of empty messages, after which every rank has heard, at some remove, from every other.
pub(super) fn barrier(group: Group) -> Vec<Round> {
    let round = |stage| Round {
        stage,
        sends: vec![Transmit { to: group.ahead(1 << stage), span: Span::input(0, 0) }],
        arrivals: vec![receive(group.behind(1 << stage), Span::output(0, 0))],
    };
    (0..group.depth()).map(round).collect()
}
