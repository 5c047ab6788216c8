//! Stable sorts of the rows of dense arrays. They do not move elements, but give the offsets at which a gather finds
//! them in sorted order.

use super::Team;
use super::fusion::{BLOCK_LEN, Fusion};
use super::indexing::pick;
use super::registers::Workspace;
use crate::error::Result;

/// A key with its offset, which breaks ties and so makes the sort stable. No two are equal, so any way to sort them gives
/// the same order.
type Entry = (i64, i64);

/// The most entries that are sorted with no check for cancellation.
const PART_LEN_MAX: usize = 1 << 20;
/// Threads share out whole rows while all their entries take no more than this.
const SHARED_ROW_BYTES_MAX: usize = 4 << 20;

/// The most that [`by_keys`] allocates for keys `[rows, row_len]`.
pub(crate) fn scratch_bytes(rows: usize, row_len: usize) -> usize {
    rows_at_once(rows, row_len) * row_len * size_of::<Entry>()
}

fn rows_at_once(rows: usize, row_len: usize) -> usize {
    (SHARED_ROW_BYTES_MAX / size_of::<Entry>() / row_len.max(1)).min(rows).max(1)
}

/// About how long it takes to sort this many entries.
fn nanos(count: usize, row_len: usize) -> usize {
    2 * count * row_len.ilog2() as usize
}

/// Sorts each row by its keys, in rising order. A row of `offsets` may be shorter than `row_len`, and then gets only
/// the least keys, as for a top-k.
pub(crate) fn by_keys(keys: &[i64], row_len: usize, offsets: &mut [i64], team: &mut Team<'_>) -> Result<()> {
    let row_count = keys.len() / row_len;
    let kept = offsets.len() / row_count;
    let threads = team.threads_for(nanos(keys.len(), row_len)).min(rows_at_once(row_count, row_len));
    let rows_per_piece = super::team::units_per_piece(row_count, threads);
    team.each(threads, offsets.chunks_mut(rows_per_piece * kept).enumerate(), |(piece, offsets), team| {
        let mut entries: Vec<Entry> = Vec::with_capacity(row_len);
        for (row, offsets) in (piece * rows_per_piece..).zip(offsets.chunks_mut(kept)) {
            entries.clear();
            entries.extend(keys[row * row_len..][..row_len].iter().copied().zip((row * row_len) as i64..));
            if kept < row_len {
                entries.select_nth_unstable(kept);
            }
            sort(&mut entries[..kept], team)?;
            for (offset, &(_, entry_offset)) in offsets.iter_mut().zip(&entries) {
                *offset = entry_offset;
            }
        }
        Ok(())
    })
}

/// Splits the entries at their medians until the threads have parts to share, and then sorts each part.
fn sort(entries: &mut [Entry], team: &mut Team<'_>) -> Result<()> {
    let threads = team.threads_for(nanos(entries.len(), entries.len()) / 4);
    let mut part_len = entries.len().next_power_of_two();
    let part_len_max = if threads == 1 { PART_LEN_MAX } else { (entries.len() / threads).min(PART_LEN_MAX) };
    while part_len > part_len_max {
        let parts = entries.chunks_mut(part_len).filter(|part| part.len() > part_len / 2);
        team.each(threads, parts, |part, _| {
            part.select_nth_unstable(part_len / 2);
            Ok(())
        })?;
        part_len /= 2;
    }
    team.each(threads, entries.chunks_mut(part_len), |part, _| {
        part.sort_unstable();
        Ok(())
    })
}

/// Sorts each row with any comparator. `precedes` takes two elements of each array in turn, and each array comes with
/// the size of its elements.
///
/// This is a bitonic sorting network. Its comparisons are known beforehand, so they run a block at a time. It gives a
/// permutation even if the comparator contradicts itself.
pub(crate) fn by_comparator(
    precedes: &Fusion,
    arrays: &[(&[u8], usize)],
    row_len: usize,
    offsets: &mut [i64],
    team: &mut Team<'_>,
) -> Result<()> {
    team.each_run(8 * nanos(offsets.len(), row_len), offsets, row_len, |first_row, offsets, team| {
        for (offset, place) in offsets.iter_mut().zip((first_row * row_len) as i64..) {
            *offset = place;
        }
        run_network(precedes, arrays, row_len, offsets, team)
    })
}

fn run_network(
    precedes: &Fusion,
    arrays: &[(&[u8], usize)],
    row_len: usize,
    offsets: &mut [i64],
    team: &mut Team<'_>,
) -> Result<()> {
    let count = offsets.len();
    let levels = row_len.next_power_of_two().ilog2();
    // In each pass, element `i` is compared with element `i ^ mask`. Each merge starts by mirroring its halves. So
    // every comparison points the same way, and those past the end of a row can be left out.
    let masks = (0..levels)
        .flat_map(|level| [(2 << level) - 1].into_iter().chain((0..level).rev().map(|bit| 1 << bit)));
    let mut batch = Vec::with_capacity(BLOCK_LEN);
    for mask in masks {
        let in_a_row =
            (0..row_len).map(|low| [low, low ^ mask]).filter(|&[low, high]| low < high && high < row_len);
        let mut pairs = (0..count)
            .step_by(row_len)
            .flat_map(|row| in_a_row.clone().map(move |pair| pair.map(|it| row + it)));
        loop {
            team.signal.check()?;
            batch.clear();
            batch.extend(pairs.by_ref().take(BLOCK_LEN));
            if batch.is_empty() {
                break;
            }
            order_pairs(precedes, arrays, &batch, offsets, &mut team.workspace);
        }
    }
    Ok(())
}

/// Compares the elements at each pair of places, and swaps their offsets if they are out of order. Elements of which
/// neither precedes the other keep their original order.
fn order_pairs(
    precedes: &Fusion,
    arrays: &[(&[u8], usize)],
    pairs: &[[usize; 2]],
    offsets: &mut [i64],
    workspace: &mut Workspace,
) {
    let len = pairs.len();
    let mut inputs = Vec::new();
    for (index, register) in workspace.loads.first(2 * arrays.len()).iter_mut().enumerate() {
        let (array, size) = arrays[index / 2];
        let values = register.resized(len * size);
        pick(array, size, pairs.iter().map(|pair| offsets[pair[index % 2]] as usize), values);
        inputs.push(&*values);
    }
    let [mut in_order, mut reversed] = [[0; BLOCK_LEN]; 2];
    precedes.apply(&inputs, len, &mut workspace.terms, &mut [&mut in_order[..len]]);
    // Asks again with the two elements of each pair exchanged, to tell a tie from an inversion.
    inputs.chunks_mut(2).for_each(<[_]>::reverse);
    precedes.apply(&inputs, len, &mut workspace.terms, &mut [&mut reversed[..len]]);
    for (index, &[low, high]) in pairs.iter().enumerate() {
        let (first, second) = (offsets[low], offsets[high]);
        let swaps = if in_order[index] == reversed[index] { first > second } else { reversed[index] == 1 };
        (offsets[low], offsets[high]) = if swaps { (second, first) } else { (first, second) };
    }
}
