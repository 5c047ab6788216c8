//! Every block goes straight to the rank that needs it, which moves the fewest bytes. Each element is folded on
//! one rank, in one step, over all ranks in order.

use super::{FAN_OUT_MAX, Group, copy, fold, receive, round, send, slices};
use crate::collective::schedule::{Arrival, Operand, Round, Span, Transmit};

/// Fills the block of rank `from`: from its message, or from `own` if that is this rank.
fn fill(group: Group, from: usize, own: Span, blocks: &[Span]) -> Arrival {
    if from == group.rank { copy(own, blocks[from]) } else { receive(from, blocks[from]) }
}

/// `other` gives the operand of each other rank.
fn fold_all(group: Group, own: Span, other: impl Fn(usize) -> Operand, into: Span) -> Arrival {
    let operand = |rank| if rank == group.rank { Operand::Own(own) } else { other(rank) };
    fold((0..group.size).map(operand), into, true)
}

/// A message to each other rank and an arrival for each rank that has one, in a round for each window of peers.
fn exchange(
    group: Group,
    send: impl Fn(usize) -> Transmit,
    arrival: impl Fn(usize) -> Option<Arrival>,
) -> Vec<Round> {
    if !group.needs_windows {
        return vec![round(group.targets().map(send), group.sources().filter_map(arrival))];
    }
    // Two ranks meet at the turn that is their sum, so in place a block is sent before it is overwritten.
    let partners: Vec<usize> =
        (0..group.size).map(|turn| (turn + group.size - group.rank) % group.size).collect();
    let window = |partners: &[usize]| {
        let partners = || partners.iter().copied();
        round(partners().filter(|&to| to != group.rank).map(&send), partners().filter_map(&arrival))
    };
    partners.chunks(FAN_OUT_MAX).map(window).collect()
}

pub(super) fn all_to_all(group: Group, outgoing: &[Span], incoming: &[Span]) -> Vec<Round> {
    exchange(
        group,
        |to| send(to, outgoing[to]),
        |from| Some(fill(group, from, outgoing[group.rank], incoming)),
    )
}

pub(super) fn gather(group: Group, blocks: &[Span], root: usize) -> Round {
    let own = Span::input(0, blocks[group.rank].len);
    match group.rank == root {
        true => round([], group.sources().map(|from| fill(group, from, own, blocks))),
        false => round([send(root, own)], []),
    }
}

pub(super) fn scatter(group: Group, blocks: &[Span], root: usize) -> Round {
    let into = Span::output(0, blocks[group.rank].len);
    match group.rank == root {
        true => round(group.targets().map(|to| send(to, blocks[to])), [copy(blocks[root], into)]),
        false => round([], [receive(root, into)]),
    }
}

pub(super) fn permute(group: Group, count: usize, target: Option<usize>, source: Option<usize>) -> Round {
    let (span, into) = (Span::input(0, count), Span::output(0, count));
    round(
        target.filter(|&to| to != group.rank).map(|to| send(to, span)),
        source.map(|from| if from == group.rank { copy(span, into) } else { receive(from, into) }),
    )
}

/// One round, in which each rank sends the whole tensor to each other.
pub(super) fn gather_and_fold(group: Group, count: usize) -> Round {
    let own = Span::input(0, count);
    round(
        group.targets().map(|to| send(to, own)),
        [fold_all(group, own, Operand::Peer, Span::output(0, count))],
    )
}

/// One stage, in which each rank sends (n-1)/n of the tensor.
pub(super) fn reduce_scatter(group: Group, slices: &[Span], into: Span) -> Vec<Round> {
    let (own, send) = (slices[group.rank], |to: usize| send(to, slices[to]));
    if !group.needs_windows {
        return vec![round(group.targets().map(send), [fold_all(group, own, Operand::Peer, into)])];
    }
    // Windows bring the operands out of order, so each waits in a slot.
    let slot = |from| Span::slot(from, own.len);
    let mut rounds = exchange(group, send, |from| (from != group.rank).then(|| receive(from, slot(from))));
    rounds.push(round([], [fold_all(group, own, |from| Operand::Own(slot(from)), into)]));
    rounds
}

/// Two stages, in which each rank sends 2(n-1)/n of the tensor, as in a ring.
pub(super) fn fold_slices(group: Group, count: usize) -> Vec<Round> {
    let results = slices(count, group.size, Span::output);
    let own = results[group.rank];
    let mut rounds = reduce_scatter(group, &slices(count, group.size, Span::input), own);
    let share = exchange(
        group,
        |to| send(to, own),
        |from| (from != group.rank).then(|| receive(from, results[from])),
    );
    rounds.extend(share.into_iter().map(|round| Round { stage: 1, ..round }));
    rounds
}

/// One round, in which the root takes in every other rank's tensor.
pub(super) fn reduce(group: Group, count: usize, root: usize) -> Round {
    let own = Span::input(0, count);
    match group.rank == root {
        true => round([], [fold_all(group, own, Operand::Peer, Span::output(0, count))]),
        false => round([send(root, own)], []),
    }
}

/// Two stages, in which the root takes in less than twice the tensor.
pub(super) fn reduce_by_slices(group: Group, count: usize, root: usize) -> Vec<Round> {
    let results = slices(count, group.size, Span::output);
    let (own, hand_over) = match results[group.rank] {
        own if group.rank == root => {
            (own, round([], group.sources().skip(1).map(|from| receive(from, results[from]))))
        }
        Span { len, .. } => {
            let carried = Span::carry(0, len);
            (carried, round([send(root, carried)], []))
        }
    };
    let mut rounds = reduce_scatter(group, &slices(count, group.size, Span::input), own);
    rounds.push(Round { stage: 1, ..hand_over });
    rounds
}
