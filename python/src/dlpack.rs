//! NumPy imports every DLPack type that crossrep has, except for `bfloat16`.

#![allow(unsafe_code)]

use pyo3::prelude::*;
use pyo3::types::PyCapsule;

const UNSIGNED: u8 = 1;
const BFLOAT: u8 = 4;
/// Of the type's code in a `DLTensor`, after a pointer, a device and a rank.
const CODE_OFFSET: usize = size_of::<usize>() + 12;
/// Of the `DLTensor` in a `DLManagedTensorVersioned`, after a version, two pointers and flags.
const VERSIONED_OFFSET: usize = 16 + 2 * size_of::<usize>();

/// Marks an unconsumed capsule of `bfloat16` as one of `uint16`, and returns whether it was such.
#[pyfunction]
pub(crate) fn relabel_bfloat16(capsule: &Bound<'_, PyCapsule>) -> PyResult<bool> {
    let (start, offset) = match capsule.pointer_checked(Some(c"dltensor_versioned")) {
        Ok(versioned) => (versioned, VERSIONED_OFFSET),
        Err(_) => (capsule.pointer_checked(Some(c"dltensor"))?, 0),
    };
    // SAFETY: a capsule of that name holds that struct, which was made for this one consumer.
    let code = unsafe { start.cast::<u8>().add(offset + CODE_OFFSET).as_mut() };
    let is_bfloat = *code == BFLOAT;
    if is_bfloat {
        *code = UNSIGNED;
    }
    Ok(is_bfloat)
}
