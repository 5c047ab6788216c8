//! XLA's ragged all-to-all, in which each rank writes slices of rows into the others' results.

use std::ops::Range;

use crossrep::Result;
use crossrep::untyped::{Call, UntypedGroup};

use super::arrays::{Input, Output};
use super::collective::exchange_bytes;
use crate::errors::invalid;

const WORD_BYTES: usize = size_of::<u64>();

/// Makes the op on its six operands and one result. The first dimension of the data must be its slowest in memory.
///
/// XLA leaves the result undefined if a slice is out of range, or if two ranks disagree on its size. Here that fails.
pub(super) fn all_to_all(
    group: &UntypedGroup,
    label: &str,
    inputs: &[Input<'_>],
    outputs: &mut [Output<'_>],
) -> Result<()> {
    let misfit = || invalid(format_args!("the operands do not suit the ragged all-to-all in {label}"));
    let ([data, initial, input_offsets, send_sizes, output_offsets, receive_sizes], [result]) =
        (inputs, outputs)
    else {
        return Err(misfit());
    };
    let input_offsets = input_offsets.indices("ragged all-to-all's input offset")?;
    let send_sizes = send_sizes.indices("ragged all-to-all's send size")?;
    let output_offsets = output_offsets.indices("ragged all-to-all's output offset")?;
    let receive_sizes = receive_sizes.indices("ragged all-to-all's receive size")?;
    let slice_count = input_offsets.len();
    let (Some((&data_rows, row)), Some((&result_rows, result_row))) =
        (data.shape.dimensions().split_first(), result.shape.dimensions().split_first())
    else {
        return Err(misfit());
    };
    let fits = [&send_sizes, &output_offsets, &receive_sizes].iter().all(|list| list.len() == slice_count)
        && slice_count.is_multiple_of(group.size())
        && (row, data.shape.element_type()) == (result_row, result.shape.element_type())
        && initial.shape == result.shape;
    if !fits {
        return Err(misfit());
    }
    result.bytes.copy_from_slice(initial.bytes);
    if slice_count == 0 {
        return Ok(());
    }

    // A sender says where its slices go, so the receiver has to learn that first.
    let announced = swap_places(group, label, &output_offsets, &send_sizes)?;
    for (index, (&(_, sent), &expected)) in announced.iter().zip(&receive_sizes).enumerate() {
        if sent != expected {
            return Err(invalid(format_args!(
                "entry {index} of the receive sizes of a ragged all-to-all is {expected}, but its sender has {sent}"
            )));
        }
    }
    let row_bytes =
        row.iter().fold(data.shape.element_type().size(), |bytes, &len| bytes.saturating_mul(len));
    let read = byte_ranges(input_offsets.into_iter().zip(send_sizes), data_rows, row_bytes, "input")?;
    let written = byte_ranges(announced.into_iter(), result_rows, row_bytes, "output")?;

    let bytes_for_each_rank = |ranges: &[Range<usize>]| -> Vec<usize> {
        ranges.chunks(slice_count / group.size()).map(|own| own.iter().map(Range::len).sum()).collect()
    };
    let (send_counts, receive_counts) = (bytes_for_each_rank(&read), bytes_for_each_rank(&written));
    let sent = Vec::from_iter(read.into_iter().map(|range| &data.bytes[range])).concat();
    let mut received = vec![0; receive_counts.iter().sum()];
    exchange_bytes(
        group,
        &Call::AllToAllRagged { send_counts, receive_counts },
        label,
        &sent,
        &mut received,
    )?;
    let mut start = 0;
    for range in written {
        let end = start + range.len();
        result.bytes[range].copy_from_slice(&received[start..end]);
        start = end;
    }
    Ok(())
}

/// Sends each rank the offsets and sizes of the slices that are for it, and returns those of the slices for this rank.
fn swap_places(
    group: &UntypedGroup,
    label: &str,
    offsets: &[usize],
    sizes: &[usize],
) -> Result<Vec<(usize, usize)>> {
    let words = offsets.iter().zip(sizes).flat_map(|(&offset, &size)| [offset as u64, size as u64]);
    let sent = Vec::from_iter(words.flat_map(u64::to_le_bytes));
    let mut received = vec![0; sent.len()];
    exchange_bytes(group, &Call::AllToAll, label, &sent, &mut received)?;
    let words = Vec::from_iter(
        received.as_chunks::<WORD_BYTES>().0.iter().map(|&it| u64::from_le_bytes(it) as usize),
    );
    Ok(words.chunks_exact(2).map(|pair| (pair[0], pair[1])).collect())
}

/// The bytes of slices, each given by its first row and its number of rows, in an array of `rows` rows.
fn byte_ranges(
    slices: impl Iterator<Item = (usize, usize)>,
    rows: usize,
    row_bytes: usize,
    array: &str,
) -> Result<Vec<Range<usize>>> {
    let range = |(offset, size): (usize, usize)| match offset.checked_add(size) {
        _ if size == 0 => Ok(0..0),
        Some(end) if end <= rows => Ok(offset * row_bytes..end * row_bytes),
        _ => Err(invalid(format_args!(
            "a ragged all-to-all has a slice of {size} rows at row {offset}, but its {array} has {rows} rows"
        ))),
    };
    slices.map(range).collect()
}
