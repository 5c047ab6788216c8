//! Copying a matrix into its transpose, in squares, so that both sides use whole cache lines.

use bytemuck::Pod;

use super::Axis;

/// The side of a square that is transposed in registers.
const SIDE: usize = 8;
/// How many rows of the output are written together. They stay in the first-level cache until their lines are full.
const BAND_ROWS: usize = 32;

/// Writes `source[start + column * columns.stride + row]` to `output[row * rows.stride + column]`.
pub(super) fn transpose_into<T: Pod>(
    source: &[T],
    start: isize,
    columns: Axis,
    output: &mut [T],
    rows: Axis,
) {
    if rows.len < SIDE || columns.len < SIDE {
        for row in 0..rows.len as isize {
            for column in 0..columns.len as isize {
                output[(row * rows.stride + column) as usize] =
                    source[(start + column * columns.stride + row) as usize];
            }
        }
        return;
    }
    #[cfg(target_arch = "x86_64")]
    if let (4, Some(avx2)) = (size_of::<T>(), pulp::x86::V3::try_new()) {
        let (source, output) = (bytemuck::cast_slice(source), bytemuck::cast_slice_mut(output));
        return crate::collective::reduce::dispatch::with_avx2(
            avx2,
            #[inline(always)]
            || {
                in_squares(
                    source,
                    start,
                    columns,
                    output,
                    rows,
                    #[inline(always)]
                    |square| shuffled(avx2, square),
                )
            },
        );
    }
    let transposed = |square: Square<T>| std::array::from_fn(|row| square.map(|line| line[row]));
    in_squares(source, start, columns, output, rows, transposed);
}

type Square<T> = [[T; SIDE]; SIDE];

#[inline(always)]
fn in_squares<T: Pod>(
    source: &[T],
    start: isize,
    columns: Axis,
    output: &mut [T],
    rows: Axis,
    transposed: impl Fn(Square<T>) -> Square<T>,
) {
    for band in (0..rows.len).step_by(BAND_ROWS) {
        for column in (0..columns.len).step_by(SIDE) {
            for row in (band..rows.len.min(band + BAND_ROWS)).step_by(SIDE) {
                // The last squares overlap those before them, so that all are whole.
                let (row, column) =
                    (row.min(rows.len - SIDE) as isize, column.min(columns.len - SIDE) as isize);
                let mut square = [[T::zeroed(); SIDE]; SIDE];
                for (index, line) in (0..).zip(&mut square) {
                    line.copy_from_slice(
                        &source[(start + (column + index) * columns.stride + row) as usize..][..SIDE],
                    );
                }
                for (index, line) in (0..).zip(&transposed(square)) {
                    output[((row + index) * rows.stride + column) as usize..][..SIDE].copy_from_slice(line);
                }
            }
        }
    }
}

/// The transpose of a square of 4-byte elements. It interleaves single elements, then pairs, and then fours.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn shuffled(avx2: pulp::x86::V3, square: Square<u32>) -> Square<u32> {
    let avx = avx2.avx;
    let lines: [std::arch::x86_64::__m256; SIDE] = bytemuck::cast(square);
    let (mut pairs, mut fours, mut result) = (lines, lines, lines);
    for line in [0, 2, 4, 6] {
        pairs[line] = avx._mm256_unpacklo_ps(lines[line], lines[line + 1]);
        pairs[line + 1] = avx._mm256_unpackhi_ps(lines[line], lines[line + 1]);
    }
    for (line, from) in [(0, 0), (2, 1), (4, 4), (6, 5)] {
        fours[line] = avx._mm256_shuffle_ps::<0b01_00_01_00>(pairs[from], pairs[from + 2]);
        fours[line + 1] = avx._mm256_shuffle_ps::<0b11_10_11_10>(pairs[from], pairs[from + 2]);
    }
    for line in 0..4 {
        result[line] = avx._mm256_permute2f128_ps::<0x20>(fours[line], fours[line + 4]);
        result[line + 4] = avx._mm256_permute2f128_ps::<0x31>(fours[line], fours[line + 4]);
    }
    bytemuck::cast(result)
}
