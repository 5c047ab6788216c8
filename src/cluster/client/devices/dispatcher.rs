//! Starts each batch, upload and download on the client's runtime once it can go, and keeps their promises.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::array::{DeviceArray, Place};
use super::batch;
use super::lease::DeviceLease;
use super::program::refuse_in_callback;
use super::promise::Promise;
use super::queue::{Step, StepQueue};
use crate::error::{Error, ErrorKind, Result, error};
use crate::system::interrupt;
use crate::tensor::Tensor;

/// Another upload waits while those under way hold this much of the process's memory.
const UPLOADING_BYTES_MAX: usize = 256 << 20;
const TRANSFERS_AT_ONCE_MAX: usize = 8;

/// All that is under the dispatcher's lock.
struct Backlog {
    steps: StepQueue,
    uploading_bytes: usize,
}

pub(super) struct Dispatcher {
    pub(super) lease: Arc<DeviceLease>,
    runtime: Handle,
    backlog: Mutex<Backlog>,
    /// Wakes the threads that wait for the backlog to shrink.
    has_shrunk: Condvar,
    transfers: Semaphore,
    closed: CancellationToken,
}

fn released() -> Error {
    error!(Cancelled, "the devices have been released")
}

/// Whether some steps of a batch that failed in this way may succeed alone. Otherwise the pool is in trouble, and each
/// would wait as long again.
fn may_be_due_to_one_step(error: &Error) -> bool {
    !matches!(
        error.kind(),
        ErrorKind::Unavailable | ErrorKind::Timeout | ErrorKind::Cancelled | ErrorKind::PeerLost
    )
}

impl Dispatcher {
    pub(super) fn new(lease: Arc<DeviceLease>, runtime: Handle) -> Arc<Self> {
        Arc::new(Self {
            backlog: Mutex::new(Backlog { steps: StepQueue::new(lease.device_count()), uploading_bytes: 0 }),
            lease,
            runtime,
            has_shrunk: Condvar::new(),
            transfers: Semaphore::new(TRANSFERS_AT_ONCE_MAX),
            closed: CancellationToken::new(),
        })
    }

    /// Blocks until `is_full` no longer holds, and returns the locked backlog. An interrupt ends the wait too, but is no error:
    /// the work is taken, so that whoever handles the interrupt finds all arrays whole.
    fn wait_for_room(&self, is_full: impl Fn(&Backlog) -> bool) -> Result<MutexGuard<'_, Backlog>> {
        let try_for = |limit| {
            let mut backlog = self.backlog.lock();
            let must_wait = |backlog: &mut Backlog| is_full(backlog) && !self.closed.is_cancelled();
            let has_timed_out = self.has_shrunk.wait_while_for(&mut backlog, must_wait, limit).timed_out();
            (!has_timed_out).then_some(backlog)
        };
        let backlog = interrupt::wait(|| Ok(()), try_for).unwrap_or_else(|_| self.backlog.lock());
        if self.closed.is_cancelled() { Err(released()) } else { Ok(backlog) }
    }

    /// Gives the outcome of `work`, or an error as soon as the dispatcher is closed.
    async fn unless_closed<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.closed.run_until_cancelled(work).await.ok_or_else(released)?
    }

    pub(super) fn launch(self: &Arc<Self>, step: Step) -> Result<()> {
        refuse_in_callback("compute on the pool's devices")?;
        let mut backlog = self.wait_for_room(|backlog| backlog.steps.is_full())?;
        if backlog.steps.push(step) {
            self.start_batches(&mut backlog);
        }
        Ok(())
    }

    fn start_batches(self: &Arc<Self>, backlog: &mut Backlog) {
        while let Some(steps) = backlog.steps.take_batch() {
            self.runtime.spawn(Arc::clone(self).run_batch(steps));
        }
        self.has_shrunk.notify_all();
    }

    async fn run_batch(self: Arc<Self>, steps: Vec<Step>) {
        let devices = steps[0].devices.clone();
        let has_doomed_step = steps.iter().any(|step| step.failed_argument().is_some());
        let outcome = self.unless_closed(batch::run(&self.lease, &steps, true)).await;
        let overhead: Option<Duration> = outcome.as_ref().ok().copied();
        let lacks_memory = |error: &Error| error.kind() == ErrorKind::ResourceExhausted;
        let mut endings = Vec::new();
        match outcome {
            // Alone, each step needs less memory, and only those that depend on a faulty one fail with it.
            Err(error)
                if has_doomed_step
                    || steps.len() > 1 && may_be_due_to_one_step(&error)
                    || lacks_memory(&error) =>
            {
                for step in steps {
                    let alone = batch::run(&self.lease, std::slice::from_ref(&step), false);
                    let outcome = self.unless_closed(alone).await;
                    let (done, outcome) = end_step(step, outcome.map(drop));
                    done.settle(outcome);
                }
            }
            outcome => {
                endings.extend(steps.into_iter().map(|step| end_step(step, outcome.clone().map(drop))))
            }
        }
        // The next batch starts first, since listeners take time.
        let mut backlog = self.backlog.lock();
        backlog.steps.end_batch(&devices, overhead);
        self.start_batches(&mut backlog);
        drop(backlog);
        for (done, outcome) in endings {
            done.settle(outcome);
        }
    }

    pub(super) fn upload(self: &Arc<Self>, device: usize, tensor: Tensor) -> Result<DeviceArray> {
        let bytes = tensor.as_bytes().len();
        let is_full = |backlog: &Backlog| backlog.uploading_bytes >= UPLOADING_BYTES_MAX;
        self.wait_for_room(is_full)?.uploading_bytes += bytes;
        let array = DeviceArray::coming(tensor.shape().clone(), device, Promise::open());
        let (this, uploaded) = (Arc::clone(self), array.clone());
        self.runtime.spawn(async move {
            let outcome = this.transfer(this.lease.upload(device, tensor)).await;
            uploaded.set_place(outcome.clone().map_or_else(Place::Failed, Place::Pool));
            let ready = uploaded.ready().clone();
            drop(uploaded);
            let mut backlog = this.backlog.lock();
            backlog.uploading_bytes -= bytes;
            this.start_batches(&mut backlog);
            drop(backlog);
            ready.settle(outcome.map(drop));
        });
        Ok(array)
    }

    pub(super) fn read(self: &Arc<Self>, array: &DeviceArray) -> Promise<Tensor> {
        let tensor = Promise::open();
        if matches!(array.place(), Place::Coming)
            && let Err(error) = refuse_in_callback("read an array that is not ready")
        {
            tensor.settle(Err(error));
            return tensor;
        }
        // The clone makes the array's batch keep it.
        let (this, read, promise) = (Arc::clone(self), array.clone(), tensor.clone());
        array.ready().on_outcome(move |_| match read.place() {
            Place::Client(tensor) => promise.settle(Ok(tensor)),
            Place::Failed(error) => promise.settle(Err(error)),
            Place::Pool(_) if this.closed.is_cancelled() => promise.settle(Err(released())),
            Place::Pool(resident) => drop(this.runtime.clone().spawn(async move {
                promise.settle(this.transfer(this.lease.download(&resident)).await);
            })),
            Place::Coming => promise.settle(Err(error!(Internal, "an array is ready, but has no place"))),
        });
        tensor
    }

    /// Makes a transfer when its turn comes.
    async fn transfer<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.unless_closed(async {
            let _turn = self.transfers.acquire().await;
            work.await
        })
        .await
    }

    /// Fails all that has not ended, and takes no more. Returns false if it was closed already.
    pub(super) fn close(&self) -> bool {
        let mut backlog = self.backlog.lock();
        let was_open = !self.closed.is_cancelled();
        self.closed.cancel();
        let steps = backlog.steps.clear();
        drop(backlog);
        self.has_shrunk.notify_all();
        for (done, outcome) in steps.into_iter().map(|step| end_step(step, Err(released()))) {
            done.settle(outcome);
        }
        was_open
    }
}

/// Lets go of a step's arrays, and returns its promise with the outcome to settle it with.
fn end_step(step: Step, outcome: Result<()>) -> (Promise<()>, Result<()>) {
    if let Err(error) = &outcome {
        step.fail_results(error);
    }
    (step.done, outcome)
}
