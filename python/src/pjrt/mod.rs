//! A PJRT plugin, which shows leased devices to JAX as its own.
//!
//! `crossrep/jax/_platform.py` registers it, and does what needs JAX itself: it connects, and turns StableHLO into a graph.
//! All that a step of a running script needs is here, and takes no GIL.

mod abi;
mod buffer;
mod client;
mod compile;
mod device;
mod event;
mod executable;
mod gil;
mod host;
mod protos;
mod table;

use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use crossrep::client::devices::Devices;
use crossrep::{Error, ErrorKind, Result, fork_generation};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use self::abi::NamedValue;
use self::gil::with_gil;
use crate::client::PyClient;
use crate::process::blocking;
use crate::sigint;

/// What the plugin gets from Python.
struct Hooks {
    /// Returns the `LeasedDevices` of a new PJRT client.
    lease: Py<PyAny>,
    /// Takes a module and its options, and returns what `compile::Converted` describes.
    convert: Py<PyAny>,
    attributes: [NamedValue; 1],
}

static HOOKS: OnceLock<Hooks> = OnceLock::new();

fn hooks() -> &'static Hooks {
    HOOKS.get().expect("JAX gets the table only after the hooks are set")
}

/// Returns the capsule that JAX registers. `stablehlo_version` is the newest that `convert` reads.
#[pyfunction]
#[allow(unsafe_code, reason = "a capsule holds a raw pointer")]
pub(crate) fn pjrt_plugin(
    py: Python<'_>,
    lease: Py<PyAny>,
    convert: Py<PyAny>,
    stablehlo_version: Vec<i64>,
) -> PyResult<Bound<'_, PyCapsule>> {
    HOOKS.get_or_init(|| {
        let version = NamedValue::integers("stablehlo_current_version", stablehlo_version.leak());
        Hooks { lease, convert, attributes: [version] }
    });
    // SAFETY: the table is static, and JAX only reads it.
    unsafe { PyCapsule::new_with_pointer(py, NonNull::from(&table::TABLE).cast(), c"pjrt_c_api") }
}

/// Calls into Python from an entry. An exception becomes an error with its text.
fn with_python<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    let failure = |py: Python<'_>, exception: PyErr| {
        if exception.is_instance_of::<pyo3::exceptions::PyKeyboardInterrupt>(py) {
            // It is raised again once JAX has returned to Python.
            sigint::put_back();
            return Error::new(ErrorKind::Cancelled, "interrupted");
        }
        let value = exception.value(py);
        let is_own = value.get_type().module().is_ok_and(|module| module.to_string().starts_with("crossrep"));
        Error::new(ErrorKind::InvalidArgument, if is_own { value.to_string() } else { exception.to_string() })
    };
    let stopping = || Err(Error::new(ErrorKind::Cancelled, "Python is shutting down"));
    with_gil(|py| call(py).map_err(|exception| failure(py, exception))).unwrap_or_else(stopping)
}

/// A lease of devices, which a forked child can neither use nor end.
struct Lease {
    /// `None` only during the drop.
    devices: Option<Devices>,
    generation: u64,
}

impl Lease {
    fn devices(&self) -> Result<&Devices> {
        self.devices.as_ref().filter(|_| self.generation == fork_generation()).ok_or_else(|| {
            Error::new(
                ErrorKind::FailedPrecondition,
                "JAX's devices belong to the process that forked this one",
            )
        })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.generation != fork_generation() {
            std::mem::forget(self.devices.take());
        }
    }
}

#[pyclass(frozen)]
pub(crate) struct LeasedDevices(Arc<Lease>);

#[pymethods]
impl LeasedDevices {
    #[new]
    fn new(py: Python<'_>, client: &PyClient, count: Option<usize>) -> PyResult<Self> {
        let client = client.get()?;
        let devices = blocking(py, None, || client.lease_devices(count))?;
        Ok(Self(Arc::new(Lease { devices: Some(devices), generation: fork_generation() })))
    }

    /// Stops their work, and frees all that they hold.
    fn release(&self, py: Python<'_>) {
        py.detach(|| self.0.devices().map(Devices::release).unwrap_or_default());
    }
}

/// Runs a call that waits while the pool is far behind. Ctrl-C ends the wait, and Python handles it after the call.
fn until_ctrl_c<T>(call: impl FnOnce() -> T) -> T {
    let is_pending = || {
        let peek = |py: Python<'_>| sigint::take(py).then(sigint::put_back).is_some();
        rustix::thread::gettid() == rustix::process::getpid() && with_gil(peek).unwrap_or(true)
    };
    crossrep::with_interrupt_check(is_pending, call)
}
