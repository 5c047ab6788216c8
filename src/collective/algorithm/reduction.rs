//! Reductions. Each element is folded on one rank, in one step, over all ranks in order, so every algorithm
//! here gives the same bits.

use super::{Group, blocks};
use crate::collective::schedule::{Arrival, Operand, Round, Span, Transmit};

fn fold(group: Group, own: Span, into: Span) -> Arrival {
    if group.size == 1 {
        return Arrival::Move { from: Operand::Own(own), into };
    }
    let operand = |rank| if rank == group.rank { Operand::Own(own) } else { Operand::Peer(rank) };
    Arrival::Fold { operands: (0..group.size).map(operand).collect(), into }
}

/// One round, in which each rank sends the whole tensor to each other. Best for small tensors, and for two ranks.
pub(super) fn gather_and_fold(group: Group, count: usize) -> Round {
    let span = Span::input(0, count);
    let sends = group.targets().map(|to| Transmit { to, span }).collect();
    Round { stage: 0, sends, arrivals: vec![fold(group, span, Span::output(0, count))] }
}

/// Two rounds, in which each rank sends 2(n-1)/n of the tensor, as in a ring.
pub(super) fn fold_slices(group: Group, count: usize) -> Vec<Round> {
    let lens = || (0..group.size).map(|rank| count / group.size + usize::from(rank < count % group.size));
    let results = blocks(lens(), Span::output);
    let span = results[group.rank];
    let receive = |from| Arrival::Move { from: Operand::Peer(from), into: results[from] };
    let share = Round {
        stage: 1,
        sends: group.targets().map(|to| Transmit { to, span }).collect(),
        arrivals: group.sources().skip(1).map(receive).collect(),
    };
    vec![reduce_scatter(group, &blocks(lens(), Span::input), span), share]
}

/// One round, in which each rank sends (n-1)/n of the tensor.
pub(super) fn reduce_scatter(group: Group, slices: &[Span], into: Span) -> Round {
    let sends = group.targets().map(|to| Transmit { to, span: slices[to] }).collect();
    Round { stage: 0, sends, arrivals: vec![fold(group, slices[group.rank], into)] }
}

/// One round, in which the root takes in every other rank's tensor.
pub(super) fn reduce(group: Group, count: usize, root: usize) -> Round {
    let span = Span::input(0, count);
    if group.rank == root {
        Round { stage: 0, sends: vec![], arrivals: vec![fold(group, span, Span::output(0, count))] }
    } else {
        Round { stage: 0, sends: vec![Transmit { to: root, span }], arrivals: vec![] }
    }
}
