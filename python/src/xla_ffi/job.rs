//! The ranks of a JAX job, one for each device, and the sub-groups on which this process's devices make their calls.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crossrep::untyped::UntypedGroup;
use crossrep::{Collective, Communicator, Error, Result};
use parking_lot::Mutex;

use crate::errors::invalid;
use crate::process::{CtrlCWatch, Interruption};

/// The most ranks whose processes an error names.
const RANKS_NAMED_MAX: usize = 8;

/// What tells sub-groups apart. See [`Job::group`].
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct GroupKey {
    mesh: i64,
    device_ids: Vec<i64>,
}

/// One of this process's devices.
pub(super) struct LocalDevice {
    /// JAX's `Device.id`.
    pub(super) id: i64,
    /// The sub-groups so far. Fields drop in order, and these must go before `world`.
    groups: Mutex<BTreeMap<GroupKey, Arc<UntypedGroup>>>,
    interruption: Arc<Interruption>,
    /// The device as a rank of the whole job. It makes no calls there.
    world: Arc<Communicator>,
}

impl LocalDevice {
    pub(super) fn watch_for_ctrl_c(&self) -> CtrlCWatch {
        CtrlCWatch::from_now(&self.interruption)
    }
}

/// A JAX job, as one of its processes sees it.
pub(super) struct Job {
    /// The id and the process of each rank's device.
    devices: Vec<(i64, usize)>,
    local_devices: Vec<Arc<LocalDevice>>,
    has_failed: AtomicBool,
}

impl Job {
    /// `worlds` are the ranks of this process.
    pub(super) fn new(devices: Vec<(i64, usize)>, worlds: Vec<Arc<Communicator>>) -> Result<Self> {
        let local_device = |world: Arc<Communicator>| {
            let &(id, _) = devices.get(world.rank()).ok_or_else(|| invalid("a rank has no device"))?;
            let interruption = Interruption::new(UntypedGroup::of(&world).breaker());
            Ok(Arc::new(LocalDevice { id, groups: Mutex::default(), interruption, world }))
        };
        let local_devices = worlds.into_iter().map(local_device).collect::<Result<_>>()?;
        Ok(Self { devices, local_devices, has_failed: AtomicBool::new(false) })
    }

    pub(super) fn local_device_count(&self) -> usize {
        self.local_devices.len()
    }

    pub(super) fn local_device(&self, id: i64) -> Result<Arc<LocalDevice>> {
        let found = self.local_devices.iter().find(|device| device.id == id).cloned();
        found.ok_or_else(|| {
            invalid(format_args!("device {id} is not one of this process's devices in the job"))
        })
    }

    /// The sub-group of the devices with these ids, which is opened on first use.
    ///
    /// `mesh` stands for the set of all the program's devices. XLA runs programs on one set in the order of their
    /// dispatch, but may reorder programs on different sets. So those must not share a sub-group, where their data could cross.
    pub(super) fn group(&self, device: &LocalDevice, ids: &[i64], mesh: i64) -> Result<Arc<UntypedGroup>> {
        let key = GroupKey { mesh, device_ids: ids.to_vec() };
        let mut groups = device.groups.lock();
        if let Some(group) = groups.get(&key) {
            return Ok(Arc::clone(group));
        }
        let rank_of = |&id: &i64| {
            let rank = self.devices.iter().position(|&(known, _)| known == id);
            rank.ok_or_else(|| {
                invalid(format_args!("the program was compiled for device {id}, which the job lacks"))
            })
        };
        let ranks = ids.iter().map(rank_of).collect::<Result<Vec<_>>>()?;
        let group = Arc::new(UntypedGroup::of(&device.world).sub_group_among(&ranks, mesh as u64)?);
        groups.insert(key, Arc::clone(&group));
        Ok(group)
    }

    /// Breaks the job for a device's failed call, since its peers may be waiting for it. Returns the error for JAX,
    /// which says whose devices the ranks at fault are.
    #[cold]
    pub(super) fn fail(&self, device: &LocalDevice, cause: Error) -> Error {
        self.has_failed.store(true, Relaxed);
        device.interruption.breaker.give_up(cause.clone());
        let mut message = cause.to_string();
        for &rank in cause.ranks().iter().take(RANKS_NAMED_MAX) {
            if let Some((id, process)) = self.devices.get(rank) {
                _ = write!(message, ". Rank {rank} is device {id} of JAX process {process}");
            }
        }
        Error::new(cause.kind(), message)
    }

    pub(super) fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }

    /// What breaks the job from a signal handler. Any rank's will do.
    pub(super) fn interruption(&self) -> Option<&Arc<Interruption>> {
        self.local_devices.first().map(|device| &device.interruption)
    }

    /// Closes every sub-group, which waits until the peers have finished its calls. Returns the first failure.
    pub(super) fn close(&self) -> Result<()> {
        let mut outcome = Ok(());
        for device in &self.local_devices {
            let groups = std::mem::take(&mut *device.groups.lock());
            for group in groups.into_values() {
                outcome = outcome.and(group.close().map_err(|cause| self.fail(device, cause)));
            }
        }
        outcome
    }
}
