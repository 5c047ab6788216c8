//! The C structs of XLA's foreign function interface, from `xla/ffi/api/c_api.h` in jaxlib.
//!
//! Each is declared only as far as the last field that is used. XLA adds fields at the end, within one major version.

use std::ffi::{c_char, c_int, c_void};

/// The version of the interface that these structs follow. It is that of jaxlib 0.10.2.
pub(super) const MAJOR_VERSION: c_int = 0;
pub(super) const MINOR_VERSION: c_int = 3;

/// `XLA_FFI_Extension_Metadata`.
pub(super) const METADATA_EXTENSION: c_int = 1;
/// `XLA_FFI_ArgType_BUFFER` and `XLA_FFI_RetType_BUFFER`.
pub(super) const BUFFER: c_int = 1;
/// Values of `XLA_FFI_AttrType`.
pub(super) const ARRAY_ATTRIBUTE: c_int = 1;
pub(super) const SCALAR_ATTRIBUTE: c_int = 3;
pub(super) const STRING_ATTRIBUTE: c_int = 4;
/// `XLA_FFI_DataType_S64`.
pub(super) const S64: c_int = 5;

/// `XLA_FFI_Error`, which only XLA looks into. Null stands for success.
pub(super) type ErrorPointer = *mut c_void;

/// The two fields with which most structs start.
#[repr(C)]
pub(super) struct Header {
    pub(super) struct_size: usize,
    pub(super) extension: *mut Extension,
}

impl Header {
    /// The header of a `T` that has no extensions.
    pub(super) fn of<T>() -> Self {
        Self { struct_size: size_of::<T>(), extension: std::ptr::null_mut() }
    }
}

#[repr(C)]
pub(super) struct Extension {
    struct_size: usize,
    pub(super) kind: c_int,
    next: *mut Extension,
}

#[repr(C)]
pub(super) struct MetadataExtension {
    base: Extension,
    pub(super) metadata: *mut Metadata,
}

#[repr(C)]
pub(super) struct Metadata {
    struct_size: usize,
    pub(super) version: Version,
    pub(super) traits: u32,
}

#[repr(C)]
pub(super) struct Version {
    pub(super) header: Header,
    pub(super) major: c_int,
    pub(super) minor: c_int,
}

#[repr(C)]
pub(super) struct CallFrame {
    pub(super) header: Header,
    pub(super) api: *const Api,
    pub(super) context: *mut c_void,
    stage: c_int,
    pub(super) operands: Buffers,
    pub(super) results: Buffers,
    pub(super) attributes: Attributes,
    /// A handler that finishes later puts its `XLA_FFI_Future` here.
    pub(super) future: *mut c_void,
}

/// `XLA_FFI_Args` or `XLA_FFI_Rets`.
#[repr(C)]
pub(super) struct Buffers {
    header: Header,
    pub(super) count: i64,
    pub(super) kinds: *const c_int,
    pub(super) buffers: *const *const Buffer,
}

#[repr(C)]
pub(super) struct Buffer {
    header: Header,
    pub(super) data_type: c_int,
    pub(super) data: *mut u8,
    pub(super) dimension_count: i64,
    pub(super) dimensions: *const i64,
}

#[repr(C)]
pub(super) struct Attributes {
    header: Header,
    pub(super) count: i64,
    pub(super) kinds: *const c_int,
    pub(super) names: *const *const ByteSpan,
    pub(super) values: *const *const c_void,
}

#[repr(C)]
pub(super) struct ByteSpan {
    pub(super) start: *const u8,
    pub(super) len: usize,
}

#[repr(C)]
pub(super) struct Scalar {
    pub(super) data_type: c_int,
    pub(super) value: *const c_void,
}

#[repr(C)]
pub(super) struct Array {
    pub(super) data_type: c_int,
    pub(super) len: usize,
    pub(super) data: *const c_void,
}

/// XLA's table of functions.
#[repr(C)]
pub(super) struct Api {
    header: Header,
    version: Version,
    internal_api: *const c_void,
    pub(super) create_error: unsafe extern "C" fn(*mut CreateError) -> ErrorPointer,
    /// From `XLA_FFI_Error_GetMessage` to `XLA_FFI_ThreadPool_NumThreads`.
    unused: [*const c_void; 12],
    pub(super) create_future: unsafe extern "C" fn(*mut FutureArguments) -> ErrorPointer,
    pub(super) set_future_available: unsafe extern "C" fn(*mut FutureArguments) -> ErrorPointer,
    pub(super) set_future_error: unsafe extern "C" fn(*mut SetFutureError) -> ErrorPointer,
    get_run_id: *const c_void,
    pub(super) get_device_ordinal: unsafe extern "C" fn(*mut GetDeviceOrdinal) -> ErrorPointer,
}

#[repr(C)]
pub(super) struct CreateError {
    pub(super) header: Header,
    pub(super) message: *const c_char,
    /// A status code, as in gRPC.
    pub(super) code: c_int,
}

/// `XLA_FFI_Future_Create_Args` or `XLA_FFI_Future_SetAvailable_Args`.
#[repr(C)]
pub(super) struct FutureArguments {
    pub(super) header: Header,
    pub(super) future: *mut c_void,
}

#[repr(C)]
pub(super) struct SetFutureError {
    pub(super) header: Header,
    pub(super) future: *mut c_void,
    pub(super) error: ErrorPointer,
}

#[repr(C)]
pub(super) struct GetDeviceOrdinal {
    pub(super) header: Header,
    pub(super) context: *mut c_void,
    pub(super) ordinal: i32,
}
