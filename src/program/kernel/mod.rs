//! The loops that compute a program's local steps.
//!
//! A kernel works on flat, aligned bytes. It trusts its arguments, because the compiler has checked every shape. Its
//! bits depend on the shapes and the values alone: not on the number of threads, nor on the width of the CPU's vectors.

pub(crate) mod accumulate;
mod blocks;
pub(crate) mod elementwise;
pub(crate) mod fourier;
pub(crate) mod fusion;
pub(crate) mod indexing;
pub(crate) mod linalg;
pub(crate) mod matmul;
pub(crate) mod movement;
pub(crate) mod product;
pub(crate) mod random;
pub(crate) mod reduction;
pub(crate) mod registers;
pub(crate) mod sort;
mod team;
mod tiles;
mod transpose;
mod view;

pub(crate) use team::{ClaimMemory, Cores, MemoryClaim, Team};
pub(crate) use view::{Axis, View};
