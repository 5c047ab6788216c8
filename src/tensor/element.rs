//! The Rust types that stand for element types, and their bytes.

use bytemuck::{CheckedBitPattern, NoUninit, Zeroable};
use half::{bf16, f16};
use num_complex::{Complex32, Complex64};

use super::ElementType::{self, *};

const _: () = assert!(cfg!(target_endian = "little"), "tensors are little-endian in memory and on the wire");

/// Keeps other crates from implementing [`Element`], and hides the `bytemuck` traits from the public interface.
mod sealed {
    pub trait SealedElement: super::NoUninit + super::CheckedBitPattern + super::Zeroable {}
}

/// A Rust type that tensors and collectives can hold.
pub trait Element: sealed::SealedElement + Copy + Send + Sync + 'static {
    /// The matching element type.
    const TYPE: ElementType;
}

macro_rules! elements {
    ($($rust:ty => $element_type:ident),*) => {$(
        impl sealed::SealedElement for $rust {}
        impl Element for $rust {
            const TYPE: ElementType = $element_type;
        }
    )*};
}

elements!(
    bool => Pred, i8 => S8, i16 => S16, i32 => S32, i64 => S64, u8 => U8, u16 => U16, u32 => U32, u64 => U64,
    f16 => F16, bf16 => Bf16, f32 => F32, f64 => F64, Complex32 => C64, Complex64 => C128
);

/// The bytes of some elements.
pub(crate) fn bytes_of<T: Element>(values: &[T]) -> &[u8] {
    bytemuck::cast_slice(values)
}

/// The elements in some bytes. Panics unless they are aligned and valid, as a tensor's are.
pub(super) fn values_of<T: Element>(bytes: &[u8]) -> &[T] {
    bytemuck::checked::cast_slice(bytes)
}

/// Makes every boolean 0 or 1, and clears the unused bits of a type of under 8. Any bits are a valid value of the other
/// types.
pub(super) fn normalize(element_type: ElementType, bytes: &mut [u8]) {
    if element_type == Pred {
        for byte in bytes {
            *byte = u8::from(*byte != 0);
        }
    } else if element_type.bits() < 8 {
        for byte in bytes {
            *byte &= (1 << element_type.bits()) - 1;
        }
    }
}

/// The bytes of some elements. Anything may be written to them, because dropping this makes every boolean valid again.
struct RawBytes<'a>(ElementType, &'a mut [u8]);

impl<'a> RawBytes<'a> {
    /// The caller must not leak the result, since safety depends on its drop.
    #[allow(unsafe_code)]
    #[inline]
    fn of<T: Element>(values: &'a mut [T]) -> Self {
        // SAFETY: elements have no padding, and only `bool` has invalid bit patterns. Dropping repairs those
        // before the borrow of `values` ends, even on a panic.
        Self(T::TYPE, unsafe {
            std::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), size_of_val(values))
        })
    }
}

impl Drop for RawBytes<'_> {
    #[inline]
    fn drop(&mut self) {
        normalize(self.0, self.1);
    }
}

/// Lets `write` put any bytes into `values`, such as those from a peer. Afterwards every boolean is made 0 or 1.
#[inline]
pub(crate) fn with_bytes_mut<T: Element, R>(values: &mut [T], write: impl FnOnce(&mut [u8]) -> R) -> R {
    write(RawBytes::of(values).1)
}

/// Like [`with_bytes_mut`], for several slices at once.
pub(crate) fn with_all_bytes_mut<T: Element, R>(
    slices: &mut [impl AsMut<[T]>],
    write: impl FnOnce(Vec<&mut [u8]>) -> R,
) -> R {
    let mut raw = Vec::from_iter(slices.iter_mut().map(|values| RawBytes::of(values.as_mut())));
    write(raw.iter_mut().map(|raw| &mut *raw.1).collect())
}
