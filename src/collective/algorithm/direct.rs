//! Every block goes straight to the rank that needs it, which moves the fewest bytes. Each element is folded on
//! one rank, in one step, over all ranks in order.

use super::{FAN_OUT_MAX, Group, copy, fold, receive, round, send, slices};
use crate::collective::schedule::{Arrival, Buffer, Operand, Round, Span};

/// Fills the block of rank `from`: from its message, or from `own` if that is this rank.
fn fill(group: Group, from: usize, own: Span, blocks: &[Span]) -> Arrival {
    if from == group.rank { copy(own, blocks[from]) } else { receive(from, blocks[from]) }
}

fn fold_all(group: Group, own: Span, into: Span) -> Arrival {
    let operand = |rank| if rank == group.rank { Operand::Own(own) } else { Operand::Peer(rank) };
    fold((0..group.size).map(operand), into, true)
}

pub(super) fn all_to_all(group: Group, outgoing: &[Span], incoming: &[Span]) -> Vec<Round> {
    let send = |to: usize| send(to, outgoing[to]);
    let fill = |from| fill(group, from, outgoing[group.rank], incoming);
    if group.size <= FAN_OUT_MAX + 1 {
        return vec![round(group.targets().map(send), group.sources().map(fill))];
    }
    // Two ranks meet at the turn that is their sum, so in place a block is sent before it is overwritten.
    let partners: Vec<usize> =
        (0..group.size).map(|turn| (turn + group.size - group.rank) % group.size).collect();
    let window = |partners: &[usize]| {
        let partners = || partners.iter().copied();
        round(partners().filter(|&to| to != group.rank).map(send), partners().map(fill))
    };
    partners.chunks(FAN_OUT_MAX).map(window).collect()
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
    round(group.targets().map(|to| send(to, own)), [fold_all(group, own, Span::output(0, count))])
}

/// One round, in which each rank sends (n-1)/n of the tensor.
pub(super) fn reduce_scatter(group: Group, slices: &[Span], into: Span) -> Round {
    round(group.targets().map(|to| send(to, slices[to])), [fold_all(group, slices[group.rank], into)])
}

/// Two rounds, in which each rank sends 2(n-1)/n of the tensor, as in a ring.
pub(super) fn fold_slices(group: Group, count: usize) -> Vec<Round> {
    let results = slices(count, group.size, Span::output);
    let own = results[group.rank];
    let share = round(
        group.targets().map(|to| send(to, own)),
        group.sources().skip(1).map(|from| receive(from, results[from])),
    );
    vec![reduce_scatter(group, &slices(count, group.size, Span::input), own), Round { stage: 1, ..share }]
}

/// One round, in which the root takes in every other rank's tensor.
pub(super) fn reduce(group: Group, count: usize, root: usize) -> Round {
    let own = Span::input(0, count);
    match group.rank == root {
        true => round([], [fold_all(group, own, Span::output(0, count))]),
        false => round([send(root, own)], []),
    }
}

/// Two rounds, in which the root takes in less than twice the tensor.
pub(super) fn reduce_by_slices(group: Group, count: usize, root: usize) -> Vec<Round> {
    let results = slices(count, group.size, Span::output);
    let (own, hand_over) = match results[group.rank] {
        own if group.rank == root => {
            (own, round([], group.sources().skip(1).map(|from| receive(from, results[from]))))
        }
        Span { len, .. } => {
            let carried = Span { buffer: Buffer::Carry, start: 0, len };
            (carried, round([send(root, carried)], []))
        }
    };
    vec![reduce_scatter(group, &slices(count, group.size, Span::input), own), Round { stage: 1, ..hand_over }]
}
