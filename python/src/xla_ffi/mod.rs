//! Runs the collectives of programs that XLA's CPU backend has compiled, through XLA's foreign function interface (FFI).
//!
//! `crossrep/jax/_collectives` turns each collective of a program into a custom call. XLA passes that to the handler in
//! [`frame`], which calls [`execute`]. Each of JAX's devices is a rank, and [`job`] has those of this process.

mod abi;
mod arrays;
mod collective;
mod float_mode;
mod frame;
mod job;
mod ragged;

use std::sync::Arc;

use crossrep::untyped::UntypedGroup;
use crossrep::{Error, ErrorKind, Result};
use parking_lot::RwLock;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use self::collective::Collective;
use self::float_mode::FloatMode;
use self::frame::Frame;
use self::job::{Job, LocalDevice};
use crate::errors::exception;
use crate::process::blocking;
use crate::rank::PyRank;
use crate::sigint;

/// The job whose ranks make the calls. It is global, because XLA gives a handler no state from Python.
static JOB: RwLock<Option<Arc<Job>>> = RwLock::new(None);

/// Makes the custom call that a frame describes.
fn execute(frame: &mut Frame<'_>) -> Result<()> {
    // A fence only makes XLA keep an order.
    if frame.text("op")? == "fence" {
        return Ok(());
    }
    let ended = || Error::new(ErrorKind::FailedPrecondition, "this process has left its JAX job");
    let job = JOB.read().clone().ok_or_else(ended)?;
    let device = job.local_device(frame.device_id()?)?;
    start(frame, &job, &device).map_err(|cause| job.fail(&device, cause))
}

/// Makes a device's part of a collective, either at once or in the background.
fn start(frame: &mut Frame<'_>, job: &Arc<Job>, device: &Arc<LocalDevice>) -> Result<()> {
    let collective = Collective::read(frame)?;
    let groups = frame.integers("groups")?;
    // A program on one device lists no groups.
    let alone = [device.id];
    let groups = if groups.is_empty() { &alone } else { groups };
    let Some(ids) = groups.split(|&id| id < 0).find(|ids| ids.contains(&device.id)) else {
        // Only a broadcast may leave a device out, which then gets zeros.
        return frame.with_arrays(|arrays| {
            arrays.outputs.iter_mut().for_each(|output| output.bytes.fill(0));
            Ok(())
        });
    };
    let group = job.group(device, ids, frame.integer("mesh")?)?;
    let watch = device.watch_for_ctrl_c();
    if job.local_device_count() == 1 {
        // Only other processes can keep this call waiting, so it may block XLA's thread. That saves two wake-ups.
        return frame.with_arrays(|arrays| watch.run(|| collective.run(&group, arrays)));
    }
    // This call may wait for another device of this process, which needs XLA's threads to get to its own call.
    let mut deferred = frame.defer()?;
    let (job, device) = (Arc::clone(job), Arc::clone(device));
    // XLA gets the outcome through `deferred`, even if the closure is dropped or panics.
    drop(group.start(move |group: &UntypedGroup| {
        let run = || deferred.with_arrays(|arrays| watch.run(|| collective.run(group, arrays)));
        let outcome = FloatMode::STANDARD.apply(run);
        deferred.finish(outcome.map_err(|cause| job.fail(&device, cause)));
        Ok(())
    }));
    Ok(())
}

/// The handler of crossrep's custom call, for `jax.ffi.register_ffi_target`.
#[pyfunction]
pub(crate) fn xla_handler(py: Python<'_>) -> PyResult<Bound<'_, PyCapsule>> {
    frame::handler_capsule(py)
}

/// See [`crossrep::groups_of_hlo_collective`].
#[pyfunction]
pub(crate) fn xla_groups(
    instruction: &[u8],
    replicas: usize,
    partitions: usize,
) -> PyResult<Vec<Vec<usize>>> {
    crossrep::groups_of_hlo_collective(instruction, replicas, partitions).map_err(exception)
}

/// This process's part in a JAX job. From when it is made until it is closed, its ranks make XLA's collectives.
#[pyclass(frozen)]
pub(crate) struct XlaJob(Arc<Job>);

#[pymethods]
impl XlaJob {
    /// `devices` has the id and the process of each rank's device. `ranks` are the ranks of this process.
    #[new]
    fn new(py: Python<'_>, devices: Vec<(i64, usize)>, ranks: Vec<PyRef<'_, PyRank>>) -> PyResult<Self> {
        let worlds = ranks.iter().map(|rank| rank.group()).collect::<PyResult<_>>()?;
        let job = Arc::new(Job::new(devices, worlds).map_err(exception)?);
        sigint::start_counting(py);
        *JOB.write() = Some(Arc::clone(&job));
        Ok(Self(job))
    }

    /// Lets Ctrl-C end a blocked collective again, which each `signal.signal` for SIGINT undoes.
    fn watch_for_ctrl_c(&self, py: Python<'_>) {
        sigint::start_counting(py);
    }

    /// Whether one of its collectives has failed, which has broken the job.
    fn has_failed(&self) -> bool {
        self.0.has_failed()
    }

    /// Refuses later collectives, and closes the sub-groups. The caller closes the ranks themselves.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        JOB.write().take_if(|job| Arc::ptr_eq(job, &self.0));
        blocking(py, self.0.interruption(), || self.0.close())
    }
}
