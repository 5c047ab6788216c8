//! The settings of the ops that have many. `local.proto` says what each means.

use crate::tensor::ElementType;

/// The indices that a slice keeps of one dimension: from `start` up to but without `limit`, `stride` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SliceDimension {
    pub(crate) start: usize,
    pub(crate) limit: usize,
    pub(crate) stride: usize,
}

/// What [`Builder::pad`](super::Builder::pad) adds to one dimension.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Padding {
    pub(crate) low: i64,
    pub(crate) high: i64,
    pub(crate) interior: usize,
}

impl Padding {
    /// Elements before the first and after the last. A negative count removes elements.
    pub fn new(low: i64, high: i64) -> Self {
        Self { low, high, interior: 0 }
    }

    /// Sets the elements between neighbours, which are added before any are removed.
    #[must_use]
    pub fn with_interior(self, interior: usize) -> Self {
        Self { interior, ..self }
    }
}

/// How a window slides along one dimension.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowDimension {
    pub(crate) size: usize,
    pub(crate) stride: usize,
    pub(crate) padding_low: i64,
    pub(crate) padding_high: i64,
    pub(crate) window_dilation: usize,
    pub(crate) base_dilation: usize,
    pub(crate) reversed: bool,
}

impl WindowDimension {
    /// A window of this many neighbours that moves one element at a time, without padding.
    pub fn new(size: usize) -> Self {
        Self {
            size,
            stride: 1,
            padding_low: 0,
            padding_high: 0,
            window_dilation: 1,
            base_dilation: 1,
            reversed: false,
        }
    }

    /// Sets the step between windows.
    #[must_use]
    pub fn with_stride(self, stride: usize) -> Self {
        Self { stride, ..self }
    }

    /// Sets the padding before and after the input. A negative count removes elements.
    #[must_use]
    pub fn with_padding(self, low: i64, high: i64) -> Self {
        Self { padding_low: low, padding_high: high, ..self }
    }

    /// Sets the step between the window's elements.
    #[must_use]
    pub fn with_window_dilation(self, window_dilation: usize) -> Self {
        Self { window_dilation, ..self }
    }

    /// Sets the step at which the input's elements are spread out, with padding between them.
    #[must_use]
    pub fn with_base_dilation(self, base_dilation: usize) -> Self {
        Self { base_dilation, ..self }
    }

    /// Makes a convolution reverse its kernel in this dimension.
    #[must_use]
    pub fn reversed(self) -> Self {
        Self { reversed: true, ..self }
    }
}

/// How an array of integers names slices of an operand, for a gather or a scatter. The slices lie in one array,
/// whose other dimensions are those of the indices, in order. Start from the default and set fields.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Indexing {
    /// The dimensions of the array of slices that run within a slice, in rising order.
    pub window_dimensions: Vec<usize>,
    /// The dimensions of the operand in which a slice has size 1, and which the array of slices leaves out.
    pub collapsed_dimensions: Vec<usize>,
    /// For each entry of an index vector, the dimension of the operand in which it is the start.
    pub indexed_dimensions: Vec<usize>,
    /// The dimension of the indices that holds the index vectors. One past the last means vectors of one entry.
    pub index_vector_dimension: usize,
    /// Dimensions of the operand that are collapsed too, and whose start is the position in the indices.
    pub operand_batch_dimensions: Vec<usize>,
    /// For each of those, the dimension of the indices that gives the position.
    pub indices_batch_dimensions: Vec<usize>,
}

/// Which dimensions a dot pairs up. The result has the batch dimensions, then the left array's other dimensions,
/// then the right's. Start from the default, which is the outer product, and set fields.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dot {
    /// The dimensions of the left array that are summed over.
    pub left_contracting_dimensions: Vec<usize>,
    /// Their partners in the right array.
    pub right_contracting_dimensions: Vec<usize>,
    /// The dimensions of the left array for each index of which there is a separate product.
    pub left_batch_dimensions: Vec<usize>,
    /// Their partners in the right array.
    pub right_batch_dimensions: Vec<usize>,
    /// The type of the result. By default that of the inputs, which must then agree.
    pub element_type: Option<ElementType>,
}

/// The settings of a convolution. An empty list of dimensions means 0, 1, 2...
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Convolution {
    /// One for each spatial dimension. The sizes are the kernel's.
    pub window: Vec<WindowDimension>,
    /// The input's batch dimension, its feature dimension, and then its spatial ones.
    pub input_dimensions: Vec<usize>,
    /// The kernel's output feature dimension, its input feature dimension, and then its spatial ones.
    pub kernel_dimensions: Vec<usize>,
    /// The result's batch dimension, its feature dimension, and then its spatial ones.
    pub output_dimensions: Vec<usize>,
    /// Cuts the input's features and the output's into this many separate groups.
    pub feature_group_count: usize,
    /// Cuts the input's batch and the output's features into this many separate groups.
    pub batch_group_count: usize,
    /// The type of the result. By default that of the inputs, which must then agree.
    pub element_type: Option<ElementType>,
}

impl Convolution {
    /// A convolution in one group, with every list of dimensions empty.
    pub fn new(window: impl IntoIterator<Item = WindowDimension>) -> Self {
        Self {
            window: window.into_iter().collect(),
            input_dimensions: Vec::new(),
            kernel_dimensions: Vec::new(),
            output_dimensions: Vec::new(),
            feature_group_count: 1,
            batch_group_count: 1,
            element_type: None,
        }
    }
}

/// A dot in which one dimension of the left array is cut into groups.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RaggedDot {
    pub(crate) dot: Dot,
    pub(crate) ragged_dimension: usize,
    /// The dimension of the right array that has an index for each group.
    pub(crate) group_dimension: Option<usize>,
}

/// A generator of random bits. Each gives the bits that XLA does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RandomAlgorithm {
    /// Philox 4x32, whose state is `u64[2]` or `u64[3]`.
    Philox,
    /// Threefry 2x32, whose state is `u64[2]`.
    ThreeFry,
}

/// A loop over the indices of one dimension.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Scan {
    pub(crate) dimension: usize,
    /// How many of the inputs, from the last, pass from each iteration to the next.
    pub(crate) carry_count: usize,
    pub(crate) reverse: bool,
    pub(crate) computation: String,
}

/// A node that passes values to the client.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Callback {
    pub(crate) label: String,
    /// A number by which the client knows it.
    pub(crate) tag: usize,
    /// If not set, only device 0 passes its values.
    pub(crate) from_every_device: bool,
    /// Whether it waits for the client's answer, which has the node's shape.
    pub(crate) has_answer: bool,
}
