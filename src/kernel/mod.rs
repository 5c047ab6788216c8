//! Local arithmetic on flat, aligned bytes.

pub(crate) mod accumulate;
mod arithmetic;
mod copy;
pub(crate) mod elementwise;
mod fold;
pub(crate) mod formula;
pub(crate) mod indexing;
mod matmul;
#[cfg(test)]
pub(crate) mod model;
pub(crate) mod movement;
pub(crate) mod product;
mod reduction;
pub(crate) mod sort;
pub(crate) mod stream;
mod view;

pub(crate) use copy::copy;
pub use elementwise::Comparison;
pub(crate) use fold::{Fold, Operands};
pub(crate) use reduction::Grouping;
pub use reduction::Reduction;
pub(crate) use view::{Axis, View};

/// A kernel that may run for long calls this now and then, and stops if it fails.
pub(crate) type Interrupt<'a> = &'a dyn Fn() -> crate::error::Result<()>;

/// Runs `work`, which must be inlined, compiled for the widest vectors that this CPU has.
#[inline(always)]
fn vectorized(work: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = pulp::x86::V3::try_new() {
        return avx2.vectorize(work);
    }
    work();
}
