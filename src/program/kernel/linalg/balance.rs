//! Balancing: a change of basis without rounding that makes a matrix's eigenvalues less sensitive to rounding.

use faer::Mat;

use super::matrix::{Operand, Scalar, norm};

/// Balancing a matrix that is nearly triangular could go on for long, and gains little.
const SWEEPS_MAX: usize = 30;
/// No scale is further from 1 than this factor, so that eigenvectors cannot overflow when they are scaled back.
const SCALE_MAX: f64 = 1e100;

/// A balanced matrix. Its row `i` is row `order[i]` of the original, divided by `scales[i]`. Its columns are multiplied.
pub(super) struct Balanced<W> {
    pub(super) matrix: Mat<W>,
    pub(super) order: Vec<usize>,
    pub(super) scales: Vec<f64>,
}

/// An order of the indices in which as much of the matrix as can be is upper triangular, and the places of the rest. The
/// eigenvalues outside those are on the diagonal, exactly.
fn triangular_order<T: Scalar>(matrix: Operand<'_, T>) -> (Vec<usize>, std::ops::Range<usize>) {
    let links = |row: usize, column: usize| usize::from(row != column && !matrix.get(row, column).is_zero());
    let mut rest = Vec::from_iter(0..matrix.rows);
    // For each index, the elements that its row and its column have among the rest, besides the diagonal.
    let mut counts = vec![(0, 0); matrix.rows];
    for (column, row) in rest.iter().flat_map(|&column| rest.iter().map(move |&row| (column, row))) {
        counts[row].0 += links(row, column);
        counts[column].1 += links(row, column);
    }
    let (mut front, mut back) = (Vec::new(), Vec::new());
    loop {
        let index = if let Some(place) = rest.iter().rposition(|&index| counts[index].0 == 0) {
            *back.push_mut(rest.remove(place))
        } else if let Some(place) = rest.iter().position(|&index| counts[index].1 == 0) {
            *front.push_mut(rest.remove(place))
        } else {
            back.reverse();
            return ([&front[..], &rest, &back].concat(), front.len()..front.len() + rest.len());
        };
        for &other in &rest {
            counts[other].0 -= links(other, index);
            counts[other].1 -= links(index, other);
        }
    }
}

/// Reorders the matrix, divides it by `scale`, and then scales each row and its column by a power of two until they are
/// about equally long.
pub(super) fn balance<T: Scalar, W: Scalar>(matrix: Operand<'_, T>, scale: f64) -> Balanced<W> {
    let (order, rest) = triangular_order(matrix);
    let size = matrix.rows;
    let mut matrix = Mat::from_fn(size, size, |row, column| {
        W::narrow(matrix.get(order[row], order[column]).widen().unscale(scale))
    });
    let mut scales = vec![1.0; size];
    for _ in 0..SWEEPS_MAX {
        let mut has_changed = false;
        for index in rest.clone() {
            let column = norm(&matrix.col_as_slice(index)[rest.clone()]);
            let row = norm(&Vec::from_iter(rest.clone().map(|other| matrix[(index, other)])));
            let factor = libm::exp2((libm::log2(row / column) / 2.0).round());
            if column * factor + row / factor < 0.95 * (column + row)
                && (SCALE_MAX.recip()..SCALE_MAX).contains(&(scales[index] * factor))
            {
                scales[index] *= factor;
                for other in (0..size).filter(|&other| other != index) {
                    matrix[(other, index)] = matrix[(other, index)] * W::of(factor);
                    matrix[(index, other)] = matrix[(index, other)] * W::of(factor.recip());
                }
                has_changed = true;
            }
        }
        if !has_changed {
            break;
        }
    }
    Balanced { matrix, order, scales }
}
