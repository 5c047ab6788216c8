//! Op graphs: programs that every device runs on its own data.
//!
//! Make a [`Graph`] with a [`Builder`], with [`Graph::load`] or from HLO, and run it with a
//! [`Client`](crate::client::Client).

// This module is only data, and uses no other part of `program`. Methods of these types that need more are defined
// where that is: `Builder::build` in `compile`, `Graph::load` in `file`, and `Graph::from_hlo_text` in `import`.

mod attributes;
mod builder;
mod elementwise;
mod linalg;
mod sharded_shape;
mod source_text;
mod syntax;
mod tiling;

pub(crate) use attributes::{Callback, RaggedDot, Scan, SliceDimension};
pub use attributes::{Convolution, Dot, Indexing, Padding, RandomAlgorithm, WindowDimension};
pub use builder::{Builder, Function, Groups, Node};
pub use elementwise::Comparison;
pub(crate) use elementwise::{Binary, Unary};
pub use linalg::{Factorization, FftKind, Transposition, TriangularSolve};
pub(crate) use sharded_shape::ShardedShape;
pub(crate) use source_text::SourceText;
pub(crate) use syntax::{CollectiveOp, Computation, Instruction, Op, Reducer};
pub use syntax::{Graph, ValueShape};
pub use tiling::Tiling;

pub use crate::collective::groups::GroupMode;
