//! Element types, shapes, and the arrays that hold data.

mod display;
mod element;
mod element_type;
pub(crate) mod number;
#[cfg(test)]
pub(crate) mod random;
mod shape;
mod shared;
pub(crate) mod small;
mod spare;
mod storage;

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

pub use element::Element;
pub(crate) use element::{bytes_of, with_all_bytes_mut, with_bytes_mut};
pub use element_type::ElementType;
pub(crate) use element_type::{Encoding, number_type, with_number};
pub(crate) use number::{Exact, Number};
pub use shape::Shape;
pub use shared::SharedBuffer;
#[cfg(feature = "cluster")]
pub(crate) use spare::{allow_spare_bytes, make_way};
#[cfg(feature = "program")]
pub(crate) use spare::{current_domain, in_domain};
pub(crate) use storage::Storage;

use crate::error::{Result, require};

/// An immutable row-major array. Clones share their data.
#[derive(Clone)]
pub struct Tensor {
    shape: Shape,
    storage: Arc<Storage>,
    /// The part of the storage that is this tensor's. A row of another tensor shares that one's storage.
    range: Range<usize>,
}

impl Tensor {
    /// Copies `values`, given in row-major order, into a tensor with these dimensions.
    pub fn new<T: Element>(dimensions: &[usize], values: &[T]) -> Result<Self> {
        let shape = Shape::new(T::TYPE, dimensions)?;
        let expected = shape.element_count();
        require!(
            values.len() == expected,
            "{shape} takes {expected} values, but {} were given",
            values.len()
        );
        Self::from_bytes(shape, bytes_of(values))
    }

    /// Copies little-endian elements, in row-major order. Any nonzero byte is a true boolean.
    pub fn from_bytes(shape: Shape, bytes: &[u8]) -> Result<Self> {
        let expected = shape.byte_count();
        require!(bytes.len() == expected, "{shape} takes {expected} bytes, but {} were given", bytes.len());
        let mut storage = Storage::to_overwrite(expected)?;
        storage.copy_from_slice(bytes);
        Ok(Self::from_foreign_storage(shape, storage))
    }

    /// The element type and the dimensions.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The elements as little-endian bytes, in row-major order.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.storage[self.range.clone()]
    }

    /// The elements in row-major order. Fails if `T` is not the tensor's element type.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        require!(T::TYPE == self.shape.element_type(), "a tensor of {} was read as {}", self.shape, T::TYPE);
        Ok(element::values_of(self.as_bytes()))
    }

    /// Allocates a tensor of zeros, and lets `fill` change its bytes.
    pub(crate) fn build(shape: Shape, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Self> {
        let mut storage = Storage::new(shape.byte_count())?;
        fill(&mut storage)?;
        Ok(Self::from_storage(shape, storage))
    }

    /// Allocates a tensor without zeroing it. `fill` must write every byte, since the memory may hold another tensor's
    /// data.
    #[cfg(feature = "program")]
    pub(crate) fn overwrite(shape: Shape, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Self> {
        let mut storage = Storage::to_overwrite(shape.byte_count())?;
        fill(&mut storage)?;
        Ok(Self::from_storage(shape, storage))
    }

    #[cfg(feature = "program")]
    pub(crate) fn zeros(shape: Shape) -> Result<Self> {
        Self::build(shape, |_| Ok(()))
    }

    /// Wraps bytes that are valid for the shape. Panics if their length is wrong.
    pub(crate) fn from_storage(shape: Shape, storage: Storage) -> Self {
        assert_eq!(shape.byte_count(), storage.len(), "the storage is sized for its shape");
        Self { shape, range: 0..storage.len(), storage: Arc::new(storage) }
    }

    /// Wraps bytes from a user or a peer, in which any nonzero byte is a true boolean.
    pub(crate) fn from_foreign_storage(shape: Shape, mut storage: Storage) -> Self {
        element::normalize(shape.element_type(), &mut storage);
        Self::from_storage(shape, storage)
    }

    /// The slice at `index` of the leading dimension, without a copy.
    #[cfg(feature = "program")]
    pub(crate) fn row(&self, index: usize) -> Self {
        assert!(index < self.shape.dimensions()[0], "the row exists");
        let shape = self.shape.without_leading();
        let start = self.range.start + index * shape.byte_count();
        Self { range: start..start + shape.byte_count(), shape, storage: Arc::clone(&self.storage) }
    }

    /// The same bytes under another shape of the same size, without a copy. They must be aligned for its element type.
    #[cfg(feature = "program")]
    pub(crate) fn with_shape(self, shape: Shape) -> Self {
        assert_eq!(shape.byte_count(), self.range.len(), "the shapes have one size");
        Self { shape, ..self }
    }

    /// The bytes, for writing. They are copied first if another tensor shares them.
    #[cfg(feature = "program")]
    pub(crate) fn make_mut(&mut self) -> Result<&mut [u8]> {
        if Arc::get_mut(&mut self.storage).is_none() {
            *self = Self::from_bytes(self.shape.clone(), self.as_bytes())?;
        }
        Ok(&mut Arc::get_mut(&mut self.storage).expect("a copy is not shared")[self.range.clone()])
    }

    /// The bytes, for writing, if they are all of an allocation that nothing else shares.
    #[cfg(feature = "program")]
    #[inline]
    pub(crate) fn unshared_bytes(&mut self) -> Option<&mut [u8]> {
        Arc::get_mut(&mut self.storage)
            .map(|storage| &mut **storage)
            .filter(|it| it.len() == self.range.len())
    }

    /// The bytes as `Bytes`, without a copy, so that they can go into a protobuf message.
    pub(crate) fn to_shared_bytes(&self) -> Bytes {
        struct Owner(Tensor);
        impl AsRef<[u8]> for Owner {
            fn as_ref(&self) -> &[u8] {
                self.0.as_bytes()
            }
        }
        Bytes::from_owner(Owner(self.clone()))
    }

    /// Each element, whatever its type. This is slow, so it is for printing and for protobuf's typed lists, not for
    /// arithmetic.
    pub(crate) fn exact_values(&self) -> impl Iterator<Item = Exact> {
        let element_type = self.shape.element_type();
        self.as_bytes().chunks_exact(element_type.size()).map(move |bytes| Exact::read(element_type, bytes))
    }
}

/// Tensors are equal when their shapes and their bits are.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.shape == other.shape && self.as_bytes() == other.as_bytes()
    }
}

impl Eq for Tensor {}
