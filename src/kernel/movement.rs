//! Rearranging bytes.

/// Reads `input` as a matrix of `rows` by `columns` equal blocks, and writes its transpose.
pub(crate) fn transpose_blocks(input: &[u8], rows: usize, columns: usize, output: &mut [u8]) {
    if input.is_empty() {
        return;
    }
    // A copy of a size that is known here is one instruction, and any other is a call.
    match input.len() / (rows * columns) {
        1 => transpose(input, rows, columns, 1, output),
        2 => transpose(input, rows, columns, 2, output),
        4 => transpose(input, rows, columns, 4, output),
        8 => transpose(input, rows, columns, 8, output),
        block_bytes => transpose(input, rows, columns, block_bytes, output),
    }
}

#[inline(always)]
fn transpose(input: &[u8], rows: usize, columns: usize, block_bytes: usize, output: &mut [u8]) {
    for (column, line) in output.chunks_exact_mut(rows * block_bytes).enumerate() {
        for (row, block) in line.chunks_exact_mut(block_bytes).enumerate() {
            block.copy_from_slice(&input[(row * columns + column) * block_bytes..][..block_bytes]);
        }
    }
}
