//! [`Compute`]: a step in which a device runs a kernel on its own arrays.

use crate::program::graph::RandomAlgorithm;
use crate::program::kernel::accumulate::Cumulation;
use crate::program::kernel::fourier::Fourier;
use crate::program::kernel::fusion::Fusion;
use crate::program::kernel::indexing::Scatter;
use crate::program::kernel::linalg::Routine;
use crate::program::kernel::product::Product;
use crate::program::kernel::reduction::AxisReduction;
use crate::program::kernel::{View, sort};
use crate::tensor::Shape;

/// A kernel with its settings.
///
/// Unless a variant says that it takes views, its inputs are whole buffers in row-major order. Offsets are arrays of
/// `s64`, and count elements.
#[derive(Debug)]
pub(crate) enum Compute {
    /// Gives 0, 1, 2 and so on.
    Iota,
    /// A chain of element-wise ops on views.
    Fused(Fusion),
    /// Reduces the result of a fusion with a builtin op. Takes the initial value, and then the views that the fusion
    /// takes.
    Reduce(Box<AxisReduction>, Fusion),
    /// Reduces with any reducer, strictly in order. Takes the initial totals, and then views whose rows it folds into
    /// them one by one.
    FoldInOrder(Fusion),
    /// A cumulative reduction with a builtin op.
    Cumulate(Cumulation),
    /// Copies each input, which is a view, to the matching view of the output. Later inputs overwrite earlier ones.
    Assemble(Vec<View>),
    /// Takes the view of one window, and offsets. Gives a copy of the window as moved by each offset.
    Gather,
    /// Takes the targets, the offsets and the views of the updates.
    Scatter(Box<Scatter>),
    /// A batch of matrix products. Takes two views.
    Product(Box<Product>),
    /// Takes `s64` keys, and gives the offsets of each row's least keys, in rising order.
    OrderByKeys,
    /// Takes the arrays to sort, and gives the offsets of each row's elements in the comparator's order.
    OrderByComparator(Fusion),
    /// A Fourier transform of each row.
    Fourier(Box<Fourier>),
    /// A factorisation or a solve of each matrix.
    LinearAlgebra(Routine),
    /// Takes a generator's state, and gives the next state and random `u32`.
    RandomBits(RandomAlgorithm),
}

impl Compute {
    /// Its name in timelines.
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Iota => "iota",
            Self::Fused(_) => "elementwise",
            Self::Reduce(..) | Self::FoldInOrder(_) | Self::Cumulate(_) => "reduce",
            Self::Assemble(_) => "copy",
            Self::Gather => "gather",
            Self::Scatter(_) => "scatter",
            Self::Product(_) => "product",
            Self::OrderByKeys | Self::OrderByComparator(_) => "sort",
            Self::Fourier(_) => "fft",
            Self::LinearAlgebra(_) => "linear_algebra",
            Self::RandomBits(_) => "random_bits",
        }
    }

    /// Whether its first inputs become its results. Each is changed in place, unless something else needs it.
    pub(crate) fn works_in_place(&self) -> bool {
        matches!(self, Self::Scatter(_) | Self::FoldInOrder(_) | Self::Cumulate(_))
    }

    /// The most that it allocates besides its results and its threads' registers.
    pub(crate) fn scratch_bytes(&self, inputs: &[&Shape], outputs: &[&Shape]) -> u128 {
        match self {
            Self::Reduce(reduction, _) => reduction.scratch_bytes(outputs[0].element_count()) as u128,
            Self::Product(product) => product.scratch_bytes() as u128,
            Self::OrderByKeys => {
                let (&row_len, rows) = inputs[0].dimensions().split_last().expect("keys come in rows");
                sort::scratch_bytes(rows.iter().product(), row_len) as u128
            }
            Self::Fourier(fourier) => fourier.scratch_bytes(inputs[0]),
            Self::LinearAlgebra(routine) => routine.scratch_bytes(inputs, outputs),
            Self::Iota
            | Self::Fused(_)
            | Self::FoldInOrder(_)
            | Self::Cumulate(_)
            | Self::Assemble(_)
            | Self::Gather
            | Self::Scatter(_)
            | Self::OrderByComparator(_)
            | Self::RandomBits(_) => 0,
        }
    }
}
