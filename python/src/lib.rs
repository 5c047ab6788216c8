//! `crossrep._native`, on which the Python package is built. `crossrep/_native.pyi` describes it.

mod call;
mod client;
mod credentials;
mod digest;
mod dlpack;
mod errors;
mod memory;
mod names;
mod pjrt;
mod process;
mod rank;
mod rounding;
mod sigint;
mod task;
mod telemetry;
mod xla_ffi;

/// The `crossrep` command needs it, to limit what a program takes to compile.
#[global_allocator]
static ALLOCATOR: crossrep::cli::CountingAllocator = crossrep::cli::CountingAllocator;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::client::numpy_name;
    #[pymodule_export]
    use crate::client::{PyBuffer, PyClient, PyGraph, PyProgram};
    #[pymodule_export]
    use crate::digest::digest;
    #[pymodule_export]
    use crate::dlpack::relabel;
    #[pymodule_export]
    use crate::names::{PyNamedTensor, PyNames, PySubscription};
    #[pymodule_export]
    use crate::pjrt::{LeasedDevices, pjrt_plugin};
    #[pymodule_export]
    use crate::rank::{PyBuilder, PyRank, PySharedMemory, replace_own_timeout};
    #[pymodule_export]
    use crate::rounding::round_to_wire;
    #[pymodule_export]
    use crate::task::{Queue, Readiness, Task};
    #[pymodule_export]
    use crate::telemetry::SpanExporter;
    #[pymodule_export]
    use crate::xla_ffi::{XlaJob, xla_groups, xla_handler};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// The addresses at which other hosts could reach a network interface, with those of IPv4 first.
    #[pyfunction]
    fn addresses_of_interface(name: &str) -> std::io::Result<Vec<String>> {
        let own = if_addrs::get_if_addrs()?.into_iter().filter(|it| it.name == name);
        let mut addresses = Vec::from_iter(own.map(|it| it.ip()));
        addresses.sort();
        Ok(addresses.iter().map(ToString::to_string).collect())
    }

    /// Runs the `crossrep` command, and returns its exit status.
    #[pyfunction]
    fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| crossrep::cli::main(arguments))
    }
}
