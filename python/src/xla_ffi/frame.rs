//! The handler that XLA calls, and a safe view of what XLA passes to it.

#![allow(unsafe_code, reason = "it follows XLA's pointers and calls XLA's functions")]

use std::ffi::{CString, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{NonNull, null_mut};

use crossrep::{Error, ErrorKind, Result};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::abi::{self, Header};
use super::arrays::{Arrays, XlaMemory, slice_at};
use super::float_mode::FloatMode;
use crate::errors::invalid;

pub(super) fn handler_capsule(py: Python<'_>) -> PyResult<Bound<'_, PyCapsule>> {
    let address = NonNull::new(handle as *mut c_void).expect("a function's address is not null");
    // SAFETY: a function lives as long as its library, which Python never unloads.
    unsafe { PyCapsule::new_with_pointer(py, address, c"xla._CUSTOM_CALL_TARGET") }
}

/// An `XLA_FFI_Handler`.
///
/// # Safety
///
/// Only XLA may call it, with a valid frame.
unsafe extern "C" fn handle(raw: *mut abi::CallFrame) -> abi::ErrorPointer {
    // SAFETY: XLA lends the frame to this call alone. An extension starts with its kind, which gives its whole type.
    let raw = unsafe {
        let extension = (*raw).header.extension;
        // When the handler is registered, XLA asks for its version with a frame that has nothing else.
        if extension.as_ref().is_some_and(|extension| extension.kind == abi::METADATA_EXTENSION) {
            let metadata = &mut *(*extension.cast::<abi::MetadataExtension>()).metadata;
            let header = Header::of::<abi::Version>();
            metadata.version = abi::Version { header, major: abi::MAJOR_VERSION, minor: abi::MINOR_VERSION };
            metadata.traits = 0;
            return null_mut();
        }
        &mut *raw
    };
    // SAFETY: the table of functions is a static of jaxlib's.
    let api = unsafe { &*raw.api };
    let mut frame = Frame { raw, api, xla_mode: FloatMode::current() };
    let outcome = catch_unwind(AssertUnwindSafe(|| FloatMode::STANDARD.apply(|| super::execute(&mut frame))));
    match outcome.unwrap_or_else(|_| Err(Error::new(ErrorKind::Internal, "a collective panicked"))) {
        Ok(()) => null_mut(),
        Err(cause) => xla_error(api, &cause),
    }
}

/// Makes an error of XLA's, whose message JAX raises.
fn xla_error(api: &abi::Api, cause: &Error) -> abi::ErrorPointer {
    // These are gRPC's codes: cancelled, deadline exceeded, resource exhausted, aborted, internal and failed precondition.
    let code = match cause.kind() {
        ErrorKind::Cancelled => 1,
        ErrorKind::Timeout => 4,
        ErrorKind::ResourceExhausted => 8,
        ErrorKind::PeerLost => 10,
        ErrorKind::Internal => 13,
        _ => 9,
    };
    let message = CString::new(format!("crossrep: {cause}").replace('\0', " ")).unwrap_or_default();
    let header = Header::of::<abi::CreateError>();
    // SAFETY: the arguments are valid, and XLA copies the message.
    unsafe { (api.create_error)(&mut abi::CreateError { header, message: message.as_ptr(), code }) }
}

/// One custom call on one device: its attributes, operands and results.
pub(super) struct Frame<'a> {
    raw: &'a mut abi::CallFrame,
    api: &'static abi::Api,
    /// The settings of the thread on which XLA made the call.
    xla_mode: FloatMode,
}

impl<'a> Frame<'a> {
    /// The attribute with this name, if it is of `kind`.
    ///
    /// # Safety
    ///
    /// `T` must be the struct of that kind.
    unsafe fn attribute<T>(&self, name: &str, kind: c_int) -> Result<&'a T> {
        let abi::Attributes { count, kinds, names, values, .. } = self.raw.attributes;
        // SAFETY: each of the three lists has `count` entries, which stay valid during the call.
        let found = (0..count as usize).find_map(|index| unsafe {
            let own_name = &**names.add(index);
            let is_wanted =
                *kinds.add(index) == kind && slice_at(own_name.start, own_name.len) == name.as_bytes();
            is_wanted.then(|| &*(*values.add(index)).cast::<T>())
        });
        found.ok_or_else(|| bad_attribute(name))
    }

    pub(super) fn text(&self, name: &str) -> Result<&'a str> {
        // SAFETY: a string is a span, whose bytes stay valid during the call.
        let bytes = unsafe {
            let span: &abi::ByteSpan = self.attribute(name, abi::STRING_ATTRIBUTE)?;
            slice_at(span.start, span.len)
        };
        str::from_utf8(bytes).map_err(|_| bad_attribute(name))
    }

    pub(super) fn integer(&self, name: &str) -> Result<i64> {
        // SAFETY: a scalar points to a value of the type that it names.
        let value = unsafe {
            let scalar: &abi::Scalar = self.attribute(name, abi::SCALAR_ATTRIBUTE)?;
            (scalar.data_type == abi::S64).then(|| *scalar.value.cast::<i64>())
        };
        value.ok_or_else(|| bad_attribute(name))
    }

    pub(super) fn integers(&self, name: &str) -> Result<&'a [i64]> {
        // SAFETY: an array points to `len` values of the type that it names, which stay valid during the call.
        let values = unsafe {
            let array: &abi::Array = self.attribute(name, abi::ARRAY_ATTRIBUTE)?;
            (array.data_type == abi::S64).then(|| slice_at(array.data.cast::<i64>(), array.len))
        };
        values.ok_or_else(|| bad_attribute(name))
    }

    /// The `id` of the JAX device that makes the call.
    pub(super) fn device_id(&self) -> Result<i64> {
        let header = Header::of::<abi::GetDeviceOrdinal>();
        let mut arguments = abi::GetDeviceOrdinal { header, context: self.raw.context, ordinal: -1 };
        // SAFETY: the context is that of the running call.
        check(unsafe { (self.api.get_device_ordinal)(&mut arguments) }, "name the device")?;
        Ok(arguments.ordinal.into())
    }

    /// The operands and the results, without the last of each. Those two only make XLA keep the order of calls.
    ///
    /// # Safety
    ///
    /// The memory must be dropped before XLA is told that the call has ended, and before this is called again.
    unsafe fn memory(&self) -> Result<XlaMemory> {
        // SAFETY: XLA lends the buffers until the call has ended.
        unsafe { XlaMemory::new(&self.raw.operands, &self.raw.results) }
    }

    /// Runs `work` on the operands and the results.
    pub(super) fn with_arrays(&mut self, work: impl FnOnce(&mut Arrays<'_>) -> Result<()>) -> Result<()> {
        self.check_not_deferred()?;
        // SAFETY: the memory is dropped within this method, which borrows the frame exclusively.
        unsafe { self.memory() }?.with_arrays(work)
    }

    /// Tells XLA that the call goes on after the handler has returned. The handler must then return no error.
    pub(super) fn defer(&mut self) -> Result<DeferredCall> {
        self.check_not_deferred()?;
        // SAFETY: the deferred call drops the memory before it ends, and this frame lends it to nobody else.
        let memory = Some(unsafe { self.memory() }?);
        let header = Header::of::<abi::FutureArguments>();
        let mut arguments = abi::FutureArguments { header, future: null_mut() };
        // SAFETY: the arguments are valid.
        check(unsafe { (self.api.create_future)(&mut arguments) }, "make a future")?;
        self.raw.future = arguments.future;
        let outcome = Err(Error::new(ErrorKind::Internal, "a collective was dropped before it had run"));
        Ok(DeferredCall { memory, outcome, future: arguments.future, api: self.api, xla_mode: self.xla_mode })
    }

    fn check_not_deferred(&self) -> Result<()> {
        if self.raw.future.is_null() {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Internal, "a call's arrays were lent twice"))
    }
}

fn bad_attribute(name: &str) -> Error {
    invalid(format_args!("the custom call has no valid attribute {name:?}; compile the program again"))
}

/// Fails if one of XLA's functions has.
fn check(error: abi::ErrorPointer, task: &str) -> Result<()> {
    if error.is_null() {
        return Ok(());
    }
    Err(Error::new(ErrorKind::Internal, format_args!("XLA could not {task}")))
}

/// A call whose handler has returned. XLA keeps its buffers, and waits for it, until this is dropped.
pub(super) struct DeferredCall {
    /// `None` only while this is dropped.
    memory: Option<XlaMemory>,
    /// What XLA is told.
    outcome: Result<()>,
    future: *mut c_void,
    api: &'static abi::Api,
    xla_mode: FloatMode,
}

// SAFETY: any thread may use a call's buffers and complete its future.
unsafe impl Send for DeferredCall {}

impl DeferredCall {
    /// Runs `work` on the operands and the results.
    pub(super) fn with_arrays(&mut self, work: impl FnOnce(&mut Arrays<'_>) -> Result<()>) -> Result<()> {
        self.memory.as_mut().map_or(Ok(()), |memory| memory.with_arrays(work))
    }

    /// Ends the call.
    pub(super) fn finish(mut self, outcome: Result<()>) {
        self.outcome = outcome;
    }
}

impl Drop for DeferredCall {
    fn drop(&mut self) {
        self.memory = None;
        let Self { future, api, .. } = *self;
        // XLA may go on with its program on this thread, so that needs XLA's own settings.
        // SAFETY: XLA keeps a future until it is completed, which happens only here. XLA takes over the error.
        self.xla_mode.apply(|| unsafe {
            match &self.outcome {
                Ok(()) => {
                    let header = Header::of::<abi::FutureArguments>();
                    (api.set_future_available)(&mut abi::FutureArguments { header, future })
                }
                Err(cause) => {
                    let (header, error) = (Header::of::<abi::SetFutureError>(), xla_error(api, cause));
                    (api.set_future_error)(&mut abi::SetFutureError { header, future, error })
                }
            }
        });
    }
}
