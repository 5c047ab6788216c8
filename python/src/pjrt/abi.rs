//! The calling convention of PJRT's C API, behind types that make its entries safe to write.
//!
//! Each entry takes a pointer to a struct of its arguments and results, and returns a pointer to an error or null. The types
//! here are those of that struct's fields. None can be made from a raw pointer, so all rest on one promise: that JAX calls
//! each entry as `pjrt_c_api.h` says.

#![allow(unsafe_code, reason = "JAX passes raw pointers")]

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;

use crossrep::{Error, ErrorKind};

/// An entry of the table, whatever its arguments. JAX ignores the result of those that have none.
pub(super) type Entry = unsafe extern "C" fn(*mut c_void) -> Option<Box<Failure>>;

/// `PJRT_Error`: one of Abseil's status codes, and a message.
pub(super) struct Failure {
    pub(super) code: c_int,
    pub(super) message: String,
}

impl Failure {
    pub(super) fn unimplemented(what: &str) -> Self {
        Self { code: 12, message: format!("crossrep's devices do not support {what}") }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Cancelled => 1,
            ErrorKind::InvalidArgument => 3,
            ErrorKind::Timeout => 4,
            ErrorKind::NotFound => 5,
            ErrorKind::PermissionDenied => 7,
            ErrorKind::ResourceExhausted => 8,
            ErrorKind::FailedPrecondition | ErrorKind::Mismatch => 9,
            ErrorKind::PeerLost => 10,
            ErrorKind::Unavailable => 14,
            ErrorKind::Unauthenticated => 16,
            _ => 13,
        };
        Self { code, message: format!("crossrep: {error}") }
    }
}

/// What every struct of the API starts with.
#[repr(C)]
#[derive(Default)]
pub(super) struct Header {
    pub(super) size: usize,
    /// The address of a list of extensions. This plugin has none, and reads none.
    pub(super) extensions: usize,
}

/// Runs the body of an entry on its struct of arguments.
///
/// # Safety
///
/// `arguments` must point to a valid `A`, which nothing else uses meanwhile.
pub(super) unsafe fn call<A>(
    arguments: *mut c_void,
    body: fn(&mut A) -> Result<(), Failure>,
) -> Option<Box<Failure>> {
    // SAFETY: the caller promises this.
    let arguments = unsafe { &mut *arguments.cast::<A>() };
    let panicked = |_| Err(Error::new(ErrorKind::Internal, "the JAX plugin has panicked").into());
    super::gil::enter(|| catch_unwind(AssertUnwindSafe(|| body(arguments))))
        .unwrap_or_else(panicked)
        .err()
        .map(Box::new)
}

/// Defines entries. Each parameter is the next field of the entry's struct, and the body has a mutable reference to it.
/// Fields after the last that is used may be left out.
macro_rules! entries {
    ($($(#[$attribute:meta])* fn $name:ident($($field:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        $(#[$attribute])*
        #[allow(unsafe_code, reason = "it is called from C")]
        pub(super) unsafe extern "C" fn $name(
            arguments: *mut std::ffi::c_void,
        ) -> Option<Box<$crate::pjrt::abi::Failure>> {
            #[repr(C)]
            struct Arguments {
                _header: $crate::pjrt::abi::Header,
                $($field: $type),*
            }
            fn body(Arguments { $($field,)* .. }: &mut Arguments) -> Result<(), $crate::pjrt::abi::Failure> {
                $body;
                Ok(())
            }
            // SAFETY: JAX passes the struct of the entry at this one's place in the table, which starts as `Arguments` does.
            unsafe { $crate::pjrt::abi::call(arguments, body) }
        }
    )*};
}
pub(super) use entries;

/// A pointer from JAX to something that outlives the call.
#[repr(transparent)]
pub(super) struct Ref<T>(NonNull<T>);

impl<T> Deref for Ref<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: JAX passes only pointers to things that it has not destroyed.
        unsafe { self.0.as_ref() }
    }
}

/// The same, to a struct that the entry fills in.
#[repr(transparent)]
pub(super) struct Mut<T>(NonNull<T>);

impl<T> Mut<T> {
    pub(super) fn get(&mut self) -> &mut T {
        // SAFETY: JAX has made the struct for this call alone.
        unsafe { self.0.as_mut() }
    }
}

/// A field that the entry must write, and may not read.
#[repr(transparent)]
pub(super) struct Out<T>(MaybeUninit<T>);

impl<T> Out<T> {
    pub(super) fn set(&mut self, value: T) {
        self.0.write(value);
    }
}

/// A pointer to elements whose number another field gives. It may be null if there are none.
#[repr(transparent)]
pub(super) struct Elements<T>(*mut T);

impl<T> Elements<T> {
    pub(super) fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// `count` must be the number that the API gives for this pointer.
    pub(super) fn take(&self, count: usize) -> &[T] {
        if self.0.is_null() {
            return &[];
        }
        // SAFETY: JAX has so many elements there, which do not change during the call.
        unsafe { std::slice::from_raw_parts(self.0, count) }
    }
}

impl<T> Elements<Out<T>> {
    /// Writes the values, which must be no more than the API says that there is room for.
    pub(super) fn fill(&self, values: impl IntoIterator<Item = T>) {
        for (index, value) in values.into_iter().enumerate().filter(|_| !self.0.is_null()) {
            // SAFETY: JAX has made room for the values, and does not look at it during the call.
            unsafe { self.0.add(index).write(Out(MaybeUninit::new(value))) }
        }
    }
}

impl Elements<u8> {
    /// The `length` bytes at an offset, which must be within the array that the pointer is in.
    pub(super) fn at(&self, offset: isize, length: usize) -> &[u8] {
        if length == 0 {
            return &[];
        }
        // SAFETY: the offset comes from the dimensions and the strides that JAX has passed with the pointer.
        unsafe { std::slice::from_raw_parts(self.0.offset(offset), length) }
    }
}

/// A pointer and a count from JAX.
#[repr(C)]
pub(super) struct Slice<T>(Elements<T>, usize);

impl<T> Deref for Slice<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.0.take(self.1)
    }
}

/// A pointer for JAX. The elements must live as long as the object that they were asked of.
#[repr(transparent)]
pub(super) struct Lent<T>(usize, std::marker::PhantomData<fn() -> T>);

impl<T> Lent<T> {
    pub(super) fn new(elements: &[T]) -> Self {
        Self(elements.as_ptr().expose_provenance(), std::marker::PhantomData)
    }
}

/// The same with a count.
#[repr(C)]
pub(super) struct LentSlice<T>(Lent<T>, usize);

impl<T> From<&[T]> for LentSlice<T> {
    fn from(elements: &[T]) -> Self {
        Self(Lent::new(elements), elements.len())
    }
}

impl From<&str> for LentSlice<u8> {
    fn from(text: &str) -> Self {
        text.as_bytes().into()
    }
}

/// Memory of JAX's for the plugin to fill, with its size. It stays until the call's event is ready.
#[repr(C)]
pub(super) struct Destination {
    /// Null if JAX only asks for the size.
    address: usize,
    pub(super) size: usize,
}

impl Destination {
    /// Takes the memory out of the call's arguments. `None` if JAX only asks for the size.
    pub(super) fn take(&self) -> Option<Self> {
        (self.address != 0).then_some(Self { address: self.address, size: self.size })
    }

    /// Copies as many of the bytes as fit.
    pub(super) fn write(self, bytes: &[u8]) {
        let target = std::ptr::with_exposed_provenance_mut::<u8>(self.address);
        // SAFETY: JAX has `size` bytes there, and does not use them until it is told that they are written.
        unsafe { target.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len().min(self.size)) }
    }
}

/// A function of JAX's that takes an event's outcome, with its own argument. Any thread may call it, once.
#[repr(C)]
pub(super) struct Listener(extern "C" fn(Option<Box<Failure>>, usize), usize);

impl Listener {
    pub(super) fn take(&self) -> impl FnOnce(Option<Box<Failure>>) + Send + use<> {
        let Self(function, argument) = *self;
        move |outcome| function(outcome, argument)
    }
}

/// `PJRT_NamedValue`. Its value is an integer, or the address of a list of them.
#[repr(C)]
pub(super) struct NamedValue {
    header: Header,
    name: LentSlice<u8>,
    kind: c_int,
    value: usize,
    count: usize,
}

impl NamedValue {
    fn new(name: &'static str, kind: c_int, value: usize, count: usize) -> Self {
        Self {
            header: Header { size: size_of::<Self>(), extensions: 0 },
            name: name.into(),
            kind,
            value,
            count,
        }
    }

    pub(super) fn integers(name: &'static str, values: &'static [i64]) -> Self {
        Self::new(name, 2, Lent::new(values).0, values.len())
    }
}
