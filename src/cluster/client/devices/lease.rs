//! Holds a lease of devices, and makes the calls that depend on it.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tonic::Streaming;

use super::array::ResidentShard;
use super::program::{DeviceProgram, ProgramState};
use crate::cluster::client::call::ClientCall;
use crate::cluster::client::leases::ProgramLease;
use crate::cluster::client::value::{Shards, ValueLayout};
use crate::cluster::model::id::LeaseId;
use crate::cluster::services::device_service_client::DeviceServiceClient;
use crate::error::{Error, ErrorKind, Result, error};
use crate::tensor::Tensor;
use crate::wire::GrpcChannel;
use crate::wire::proto::v1;

/// The pause before another call holds the lease.
const RECALL_DELAY: Duration = Duration::from_millis(100);
/// The pool keeps at most so many of a lease's programs, since all of an owner's clients share a limit. One that has been
/// released is sent again when it is next needed.
const HANDLES_MAX: usize = 512;
/// How often a call is repeated after the coordinator has not known the lease or a program.
const REMINDERS_MAX: usize = 3;

/// A lease, for as long as this process lives or until it is ended.
pub(super) struct DeviceLease {
    id: LeaseId,
    call: ClientCall,
    /// For each device, the name of the worker that it was last seen on.
    workers: Mutex<Vec<Arc<str>>>,
    /// The programs that the pool has been given, oldest first.
    compiled: Mutex<VecDeque<Weak<ProgramState>>>,
    ended: CancellationToken,
}

/// Leased arrays do not expire, so one that the pool does not know has ended with its lease.
fn explain_loss(error: Error) -> Error {
    if error.kind() != ErrorKind::NotFound {
        return error;
    }
    error!(
        NotFound,
        "{error}; the pool frees the arrays of a process that is suspended or cut off for over a minute"
    )
}

impl DeviceLease {
    /// Leases the devices, and starts the task that holds them.
    pub(super) async fn begin(call: ClientCall, count: Option<usize>) -> Result<Arc<Self>> {
        let lease = Arc::new(Self {
            id: LeaseId::random(),
            call: ClientCall { deadline: None, ..call },
            workers: Mutex::default(),
            compiled: Mutex::default(),
            ended: CancellationToken::new(),
        });
        let count = count.map_or(0, |count| count.try_into().unwrap_or(u32::MAX));
        let answers = lease.call.retry_while_unavailable(|| lease.hold(count)).await?;
        tokio::spawn(lease.ended.clone().run_until_cancelled_owned(Arc::clone(&lease).keep_holding(answers)));
        Ok(lease)
    }

    fn service(&self) -> DeviceServiceClient<GrpcChannel> {
        DeviceServiceClient::new(self.call.connection.coordinator.clone())
    }

    /// Opens a call that holds the lease, and reads its first answer.
    async fn hold(&self, device_count: u32) -> Result<Streaming<v1::LeaseDevicesResponse>> {
        let request = v1::LeaseDevicesRequest {
            lease: self.id.to_string(),
            device_count,
            selector: self.call.options.selector.clone(),
            homes: self.workers.lock().iter().map(|name| name.to_string()).collect(),
        };
        let mut answers = match self.service().lease_devices(request).await {
            Err(status) if status.code() == tonic::Code::Unimplemented => {
                return Err(error!(
                    FailedPrecondition,
                    "this coordinator leases no devices; it needs release 0.2.0"
                ));
            }
            answers => answers?.into_inner(),
        };
        let homes = answers.message().await?.map(|answer| answer.homes).filter(|homes| !homes.is_empty());
        let homes = homes.ok_or_else(|| error!(Unavailable, "the coordinator named no devices"))?;
        let mut workers = self.workers.lock();
        if workers.is_empty() {
            *workers = homes.into_iter().map(Arc::from).collect();
        }
        Ok(answers)
    }

    async fn keep_holding(self: Arc<Self>, mut answers: Streaming<v1::LeaseDevicesResponse>) {
        loop {
            while let Ok(Some(_)) = answers.message().await {}
            answers = loop {
                tokio::time::sleep(RECALL_DELAY).await;
                match self.hold(0).await {
                    Ok(answers) => break answers,
                    Err(error) => tracing::debug!("cannot hold the lease of devices: {error}"),
                }
            };
        }
    }

    /// Stops holding it, and asks the coordinator to free all that it has.
    pub(super) async fn end(&self) {
        self.ended.cancel();
        drop(self.service().release_devices(v1::ReleaseDevicesRequest { lease: self.id.to_string() }).await);
    }

    pub(super) fn device_count(&self) -> usize {
        self.workers.lock().len()
    }

    /// The name of the worker that a device was last seen on.
    pub(super) fn worker_of(&self, device: usize) -> Arc<str> {
        Arc::clone(&self.workers.lock()[device])
    }

    pub(super) fn note_worker(&self, device: usize, name: &str) {
        let known = &mut self.workers.lock()[device];
        if **known != *name {
            *known = name.into();
        }
    }

    /// A call whose runs and buffers go on these devices.
    pub(super) fn call_on(&self, devices: &[usize]) -> ClientCall {
        let mut call = self.call.clone();
        let devices = devices.iter().map(|&device| device as u32).collect();
        call.options.leased_devices = Some(v1::LeasedDevices { lease: self.id.to_string(), devices });
        call
    }

    /// Repeats `attempt` for as long as waiting can help.
    ///
    /// A restarted coordinator may not know the lease yet, and the memory that it lacks may be that of dropped arrays.
    pub(super) async fn persist<T, F: Future<Output = Result<T>>>(
        &self,
        subject: &str,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        let (mut reminders, mut has_released) = (0, false);
        loop {
            match self.call.retry_while_crowded(subject, &attempt).await {
                Err(error) if error.kind() == ErrorKind::NotFound && reminders < REMINDERS_MAX => {
                    reminders += 1;
                    self.call.retry_while_unavailable(|| self.hold(0)).await?;
                }
                Err(error) if error.kind() == ErrorKind::ResourceExhausted && !has_released => {
                    has_released = true;
                    self.call.connection.leases.release_dropped().await;
                }
                outcome => return outcome.map_err(explain_loss),
            }
        }
    }

    /// The pool's copy of a program. It is sent if the pool has none.
    pub(super) async fn handle_of(&self, program: &DeviceProgram) -> Result<Arc<ProgramLease>> {
        let mut handle = program.state.handle.lock().await;
        if let Some(handle) = &*handle {
            return Ok(Arc::clone(handle));
        }
        let compiled = Arc::new(self.call.send_program(&program.state.prepared, self.id.to_string()).await?);
        *handle = Some(Arc::clone(&compiled));
        let mut all = self.compiled.lock();
        all.retain(|program| program.strong_count() > 0);
        all.push_back(Arc::downgrade(&program.state));
        if all.len() > HANDLES_MAX
            && let Some(oldest) = all.pop_front().and_then(|oldest| oldest.upgrade())
            && let Ok(mut handle) = oldest.handle.try_lock()
        {
            *handle = None;
        }
        Ok(compiled)
    }

    pub(super) async fn upload(&self, device: usize, tensor: Tensor) -> Result<ResidentShard> {
        let call = self.call_on(&[device]);
        let layout = ValueLayout { sharded: tensor.shape().clone().into(), device_count: Some(1) };
        let shards = [Shards { layout, tensors: vec![tensor] }];
        let buffer = self.persist("the array", || call.upload(&shards, None, None)).await?.remove(0);
        Ok(ResidentShard { buffer, shard: 0, worker: self.worker_of(device) })
    }

    pub(super) async fn download(&self, resident: &ResidentShard) -> Result<Tensor> {
        self.call.download_shard(&resident.buffer, resident.shard).await.map_err(explain_loss)
    }
}
