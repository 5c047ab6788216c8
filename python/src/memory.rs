//! The memory of an array that Python owns.

#![allow(unsafe_code)]

use std::ops::Range;

use crossrep::{ElementType, Result, Shape};
use numpy::npyffi::{NPY_ARRAY_WRITEABLE, NPY_ORDER, PY_ARRAY_API};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;

use crate::errors::invalid;

/// An array's dense, aligned elements. This holds a reference to their owner, so they stay where they are.
pub(crate) struct ArrayMemory {
    pub(crate) shape: Shape,
    address: usize,
    is_writable: bool,
    _owner: Py<PyAny>,
}

/// The element type of a NumPy dtype. Those of `ml_dtypes` are user-defined types, which are known by name.
fn element_type(dtype: &Bound<'_, PyArrayDescr>) -> Option<ElementType> {
    use ElementType::*;
    const FIRST_USER_TYPE: i32 = 256;
    if dtype.num() >= FIRST_USER_TYPE {
        return ElementType::from_numpy_name(dtype.typeobj().name().ok()?.to_str().ok()?);
    }
    let candidates: &[ElementType] = match dtype.kind() {
        b'b' => &[Pred],
        b'i' => &[S8, S16, S32, S64],
        b'u' => &[U8, U16, U32, U64],
        b'f' => &[F16, F32, F64],
        b'c' => &[C64, C128],
        _ => &[],
    };
    candidates.iter().copied().find(|candidate| candidate.size() == dtype.itemsize())
}

impl ArrayMemory {
    /// Takes a dense NumPy array, or a tuple of an owner, an address, the name of a type and a count.
    ///
    /// The PyTorch backend passes such tuples. The address cannot be checked, so it must be the owner's memory.
    pub(crate) fn of(value: &Bound<'_, PyAny>) -> Result<Self> {
        let (shape, address, is_writable) = if let Ok(array) = value.cast::<PyUntypedArray>() {
            let dtype = array.dtype();
            let known = element_type(&dtype)
                .ok_or_else(|| invalid(format_args!("arrays of {dtype} are not supported")))?;
            if !array.is_c_contiguous() || dtype.is_native_byteorder() == Some(false) {
                return Err(invalid("the array is not dense and in this machine's byte order"));
            }
            // SAFETY: the object is a NumPy array, and this thread holds the GIL.
            let raw = unsafe { &(*array.as_array_ptr()).fields };
            (Shape::new(known, array.shape())?, raw.data as usize, raw.flags & NPY_ARRAY_WRITEABLE != 0)
        } else {
            let (_, address, name, count): (Bound<'_, PyAny>, usize, String, usize) =
                value.extract().map_err(invalid)?;
            let known = ElementType::from_name(&name);
            let known = known.ok_or_else(|| invalid(format_args!("tensors of {name} are not supported")))?;
            (Shape::new(known, &[count])?, address, true)
        };
        let alignment = match shape.element_type() {
            ElementType::C64 | ElementType::C128 => shape.element_type().size() / 2,
            other => other.size(),
        };
        // An empty slice needs an aligned address too.
        let address = if shape.byte_count() == 0 { size_of::<u128>() } else { address };
        if address == 0 || !address.is_multiple_of(alignment) {
            return Err(invalid("the array has no memory, or is not aligned"));
        }
        Ok(Self { shape, address, is_writable, _owner: value.clone().unbind() })
    }

    /// Like [`of`](Self::of), for an output.
    pub(crate) fn writable(value: &Bound<'_, PyAny>) -> Result<Self> {
        let memory = Self::of(value)?;
        if memory.is_writable { Ok(memory) } else { Err(invalid("the output is read-only")) }
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        self.address..self.address + self.shape.byte_count()
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let (own, other) = (self.addresses(), other.addresses());
        own.start < other.end && other.start < own.end
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the owner keeps the memory alive. As with NumPy's own calls, the user must not write to it meanwhile.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.shape.byte_count()) }
    }

    /// It must come from [`writable`](Self::writable), and overlap no other array that is in use.
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        assert!(self.is_writable, "an output is checked when it is taken");
        // SAFETY: as in `bytes`, and the user must not read it meanwhile either.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.shape.byte_count()) }
    }
}

/// The output for a call that keeps its input's shape: `out`, or else a new array. None unless they are plain, dense
/// NumPy arrays that agree.
pub(crate) fn plain_output<'py>(
    input: &Bound<'py, PyAny>,
    out: Option<Bound<'py, PyAny>>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = input.py();
    let Ok(array) = input.cast_exact::<PyUntypedArray>() else { return Ok(None) };
    let Ok(read) = ArrayMemory::of(input) else { return Ok(None) };
    if let Some(out) = out {
        let fits = out.is_exact_instance_of::<PyUntypedArray>()
            && ArrayMemory::writable(&out).is_ok_and(|it| it.shape == read.shape);
        return Ok(fits.then_some(out));
    }
    // SAFETY: the prototype is an array, a null type means its own, and the result is a new reference or null.
    unsafe {
        let made = PY_ARRAY_API.PyArray_NewLikeArray(
            py,
            array.as_array_ptr(),
            NPY_ORDER::NPY_CORDER,
            std::ptr::null_mut(),
            0,
        );
        Bound::from_owned_ptr_or_err(py, made).map(Some)
    }
}
