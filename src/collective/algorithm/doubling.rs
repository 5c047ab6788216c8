//! Bruck's algorithms: log2(n) exchanges, at distances that double, for any n. They only move data, so the
//! reductions built on them still fold each element in one step.

use super::{Group, blocks, copy, depth, fold, receive, round, send, slices};
use crate::collective::schedule::{Operand, Round, Span};

fn distances(group: Group) -> impl Iterator<Item = usize> {
    (0..depth(group.size)).map(|step| 1 << step)
}

/// Empty messages, after which every rank has heard, at some remove, from every other.
pub(super) fn barrier(group: Group) -> Vec<Round> {
    let nothing = Span::output(0, 0);
    let exchange =
        |distance| round([send(group.ahead(distance), nothing)], [receive(group.behind(distance), nothing)]);
    distances(group).map(exchange).collect()
}

/// Leaves every rank's block in scratch, from this rank's onwards and round to the one before it.
fn gather(group: Group, own: Span, len_of: impl Fn(usize) -> usize) -> Vec<Round> {
    let held = blocks((0..group.size).map(|distance| len_of(group.ahead(distance))), Span::scratch);
    let run = |first: usize, count: usize| {
        Span::scratch(held[first].start, held[first + count - 1].end() - held[first].start)
    };
    let exchange = |distance: usize| {
        let count = distance.min(group.size - distance);
        round(
            [send(group.behind(distance), run(0, count))],
            [receive(group.ahead(distance), run(distance, count))],
        )
    };
    std::iter::once(round([], [copy(own, held[0])])).chain(distances(group).map(exchange)).collect()
}

pub(super) fn all_gather(group: Group, own: Span, blocks: &[Span]) -> Vec<Round> {
    let mut rounds = gather(group, own, |rank| blocks[rank].len);
    let before = blocks[group.rank].start;
    let after = blocks[group.size - 1].end() - before;
    let unrotate = [
        copy(Span::scratch(0, after), Span::output(before, after)),
        copy(Span::scratch(after, before), Span::output(0, before)),
    ];
    rounds.push(round([], unrotate));
    rounds
}

pub(super) fn gather_and_fold(group: Group, count: usize) -> Vec<Round> {
    let mut rounds = gather(group, Span::input(0, count), |_| count);
    let place = |rank: usize| (rank + group.size - group.rank) % group.size;
    let operands = (0..group.size).map(|rank| Operand::Own(Span::scratch(place(rank) * count, count)));
    rounds.push(round([], [fold(operands, Span::output(0, count), true)]));
    rounds
}

/// Takes each rank's slice to it, and returns where in scratch the slice from each rank ends up.
///
/// The slice that has `d` ranks to go lies at place `d`, and travels in the exchanges that are the bits of `d`.
fn transpose(group: Group, slices: &[Span]) -> (Vec<Round>, impl Fn(usize) -> Span + use<>) {
    let (size, room, len) = (group.size, slices[0].len, slices[group.rank].len);
    let places = |first: usize, count: usize| Span::scratch(first * room, count * room);
    let rotate = |distance: usize| {
        let slice = slices[group.ahead(distance)];
        copy(slice, Span::scratch(distance * room, slice.len))
    };
    let mut rounds = vec![round([], (0..size).map(rotate))];
    for distance in distances(group) {
        let (mut packing, mut unpacking, mut packed) = (Vec::new(), Vec::new(), 0);
        for first in (distance..size).step_by(2 * distance) {
            let count = distance.min(size - first);
            packing.push(copy(places(first, count), places(size + packed, count)));
            unpacking.push(copy(places(size + packed, count), places(first, count)));
            packed += count;
        }
        let parcel = places(size, packed);
        let exchange =
            round([send(group.ahead(distance), parcel)], [receive(group.behind(distance), parcel)]);
        rounds.extend([round([], packing), exchange, round([], unpacking)]);
    }
    (rounds, move |from| Span::scratch(group.behind(from) * room, len))
}

pub(super) fn all_to_all(group: Group, count: usize) -> Vec<Round> {
    let (mut rounds, slice_from) = transpose(group, &slices(count * group.size, group.size, Span::input));
    rounds.push(round(
        [],
        (0..group.size).map(|from| copy(slice_from(from), Span::output(from * count, count))),
    ));
    rounds
}

pub(super) fn reduce_scatter(group: Group, slices: &[Span], into: Span) -> Vec<Round> {
    let (mut rounds, slice_from) = transpose(group, slices);
    rounds.push(round([], [fold((0..group.size).map(|from| Operand::Own(slice_from(from))), into, true)]));
    rounds
}

pub(super) fn fold_slices(group: Group, count: usize) -> Vec<Round> {
    let results = slices(count, group.size, Span::output);
    let mut rounds = reduce_scatter(group, &slices(count, group.size, Span::input), results[group.rank]);
    rounds.extend(all_gather(group, results[group.rank], &results));
    rounds
}
