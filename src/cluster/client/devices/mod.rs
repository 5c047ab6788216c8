//! Leased devices that work as an accelerator's do: each holds arrays, and runs programs in the order of their launch.
//!
//! The JAX plugin is built on this. Unlike the rest of the client, it may change in any release.
//!
//! ```
//! use crossrep::client::{Client, Cluster};
//! use crossrep::graph::{Builder, Groups};
//! use crossrep::{ElementType, Reduction, Shape, Tensor};
//!
//! let builder = Builder::new("sum", 2);
//! let x = builder.parameter(Shape::new(ElementType::F32, &[])?);
//! let graph = builder.build(builder.all_reduce(x, Reduction::Sum, &Groups::all()))?;
//!
//! let devices = Client::connect(Cluster::local())?.lease_devices(Some(2))?;
//! let sum = devices.compile(&graph)?;
//! let one = Tensor::new(&[], &[1f32])?;
//! // For each parameter, an array on each device.
//! let mut state = vec![vec![devices.put(0, one.clone())?, devices.put(1, one)?]];
//! for _ in 0..10 {
//!     state = devices.launch(&sum, &[0, 1], state)?.results;
//! }
//! assert_eq!(devices.read(&state[0][1]).wait()?.as_slice::<f32>()?, [1024.0]);
//! # Ok::<(), crossrep::Error>(())
//! ```

mod array;
mod batch;
mod dispatcher;
mod lease;
mod program;
mod promise;
mod queue;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

pub use self::array::DeviceArray;
use self::array::Place;
use self::dispatcher::Dispatcher;
use self::lease::DeviceLease;
pub use self::program::DeviceProgram;
pub use self::promise::Promise;
use self::queue::Step;
use super::Client;
use crate::error::{Result, counted, error, require};
use crate::program::graph::{Builder, Graph};
use crate::tensor::{Shape, Tensor};

/// An array of up to this size stays in this process until a run takes it along, which is quicker than an upload.
const CARRIED_BYTES_MAX: usize = 256 << 10;
/// How long the end of a lease waits for the coordinator. If that is not enough, the lease ends by itself.
const RELEASE_WAIT_MAX: Duration = Duration::from_secs(2);
/// The most programs that are kept for copying arrays.
const COPIERS_MAX: usize = 256;

/// A lease of devices, from [`Client::lease_devices`]. All that it holds on the pool is freed when it is dropped, or soon
/// after this process has died.
///
/// No method waits for the pool, unless it is far behind. A failure shows in the promise of every array that depends on it.
pub struct Devices {
    dispatcher: Arc<Dispatcher>,
    /// For each shape, a program that gives its argument back. An array is copied by running that on another device.
    copiers: Mutex<HashMap<Shape, DeviceProgram>>,
    /// Fields drop in order. This comes last, since it has the runtime.
    client: Client,
}

/// A program that has been launched.
#[derive(Debug)]
#[non_exhaustive]
pub struct Launch {
    /// For each result, an array on each device.
    pub results: Vec<Vec<DeviceArray>>,
    /// Kept once the program has ended, and its callbacks have been handled.
    pub done: Promise<()>,
}

impl Client {
    /// Leases `count` devices, or by default one for each worker. They have this client's options, but not its timeout.
    pub fn lease_devices(&self, count: Option<usize>) -> Result<Devices> {
        require!(count != Some(0), "a lease needs at least one device");
        let lease = self.call("lease", |call| DeviceLease::begin(call, count))?;
        let dispatcher = Dispatcher::new(lease, self.state.runtime.handle().clone());
        Ok(Devices { dispatcher, copiers: Mutex::default(), client: self.clone() })
    }
}

impl Devices {
    /// The number of devices.
    pub fn count(&self) -> usize {
        self.dispatcher.lease.device_count()
    }

    /// Checks a graph that takes and gives each device's own arrays. The pool gets it when it is first launched.
    pub fn compile(&self, graph: &Graph) -> Result<DeviceProgram> {
        DeviceProgram::new(graph, self.client.options.callbacks.clone())
    }

    /// Puts a tensor on a device.
    pub fn put(&self, device: usize, tensor: Tensor) -> Result<DeviceArray> {
        self.check_device(device)?;
        if tensor.as_bytes().len() <= CARRIED_BYTES_MAX {
            return Ok(DeviceArray::carried(device, tensor));
        }
        self.dispatcher.upload(device, tensor)
    }

    /// Copies an array to a device, from worker to worker.
    pub fn copy(&self, array: &DeviceArray, device: usize) -> Result<DeviceArray> {
        self.check_device(device)?;
        if let Place::Client(tensor) = array.place() {
            return Ok(DeviceArray::carried(device, tensor));
        }
        let copier = self.copier(array.shape())?;
        Ok(self.enqueue(&copier, &[device], vec![vec![array.clone()]])?.results.remove(0).remove(0))
    }

    /// Runs a program on these devices, after all that has been launched on them. `arguments` has, for each parameter, an
    /// array on each of them.
    pub fn launch(
        &self,
        program: &DeviceProgram,
        devices: &[usize],
        arguments: Vec<Vec<DeviceArray>>,
    ) -> Result<Launch> {
        let signature = program.signature();
        let (count, given) = (signature.device_count(), devices.len());
        require!(count == given, "the program runs on {}, but got {given}", counted(count, "device"));
        devices.iter().try_for_each(|&device| self.check_device(device))?;
        let (count, given) = (signature.parameters.len(), arguments.len());
        require!(count == given, "the program takes {}, but got {given}", counted(count, "argument"));
        for (parameter, arrays) in signature.parameters.iter().zip(&arguments) {
            let shape = &parameter.sharded.shape;
            if !arrays.iter().map(DeviceArray::device).eq(devices.iter().copied()) {
                let found = Vec::from_iter(arrays.iter().map(DeviceArray::device));
                let error = error!(InvalidArgument, "it must be on devices {devices:?}, but is on {found:?}");
                return Err(parameter.blame(error));
            }
            if let Some(other) = arrays.iter().map(DeviceArray::shape).find(|&other| other != shape) {
                return Err(parameter.blame(error!(InvalidArgument, "it takes {shape}, but got {other}")));
            }
        }
        self.enqueue(program, devices, arguments)
    }

    /// Brings an array into this process, once it is ready.
    pub fn read(&self, array: &DeviceArray) -> Promise<Tensor> {
        self.dispatcher.read(array)
    }

    /// Stops all that has been launched, and frees all that the devices hold. Every promise is then kept or broken.
    pub fn release(&self) {
        if self.dispatcher.close() {
            let lease = Arc::clone(&self.dispatcher.lease);
            let release = async move { Ok(tokio::time::timeout(RELEASE_WAIT_MAX, lease.end()).await) };
            drop(self.client.state.runtime.wait(release, &|| false));
        }
    }

    fn check_device(&self, device: usize) -> Result<()> {
        let count = self.count();
        require!(device < count, "the lease has {}, so it has no device {device}", counted(count, "device"));
        Ok(())
    }

    fn copier(&self, shape: &Shape) -> Result<DeviceProgram> {
        let mut copiers = self.copiers.lock();
        if !copiers.contains_key(shape) {
            if copiers.len() == COPIERS_MAX {
                copiers.clear();
            }
            let builder = Builder::new("copy", 1);
            copiers.insert(shape.clone(), self.compile(&builder.build(builder.parameter(shape.clone()))?)?);
        }
        Ok(copiers[shape].clone())
    }

    fn enqueue(
        &self,
        program: &DeviceProgram,
        devices: &[usize],
        arguments: Vec<Vec<DeviceArray>>,
    ) -> Result<Launch> {
        let step = Step::new(program.clone(), devices, arguments);
        let launch = Launch { results: step.results.clone(), done: step.done.clone() };
        self.dispatcher.launch(step).map(|()| launch)
    }
}

impl Drop for Devices {
    fn drop(&mut self) {
        self.release();
    }
}

impl fmt::Debug for Devices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Devices").field("count", &self.count()).finish_non_exhaustive()
    }
}
