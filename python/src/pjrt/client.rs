//! The entries for the plugin itself, and for a client, which has one lease.

use std::ffi::c_int;
use std::sync::Arc;

use crossrep::Result as CrossrepResult;
use pyo3::prelude::*;

use super::abi::{Elements, LentSlice, NamedValue, Out, Ref, entries};
use super::device::Device;
use super::{Lease, LeasedDevices, hooks, with_python};
use crate::errors::invalid;

/// `PJRT_Client`.
pub(super) struct Client {
    pub(super) lease: Arc<Lease>,
    devices: Vec<&'static Device>,
}

impl Client {
    pub(super) fn device(&self, id: i64) -> CrossrepResult<&'static Device> {
        let found = usize::try_from(id).ok().and_then(|number| self.devices.get(number));
        found
            .copied()
            .ok_or_else(|| invalid(format_args!("there is no device {id} among {}", self.devices.len())))
    }
}

entries! {
    fn initialize() {}

    fn plugin_attributes(attributes: Out<LentSlice<NamedValue>>) {
        attributes.set(hooks().attributes[..].into())
    }

    fn create(_options: [usize; 2], _key_value_store: [usize; 4], client: Out<Box<Client>>) {
        let lease = with_python(|py| {
            let leased = hooks().lease.bind(py).call0()?;
            Ok(Arc::clone(&leased.cast::<LeasedDevices>()?.get().0))
        })?;
        let devices = (0..lease.devices()?.count()).map(Device::new).collect();
        client.set(Box::new(Client { lease, devices }))
    }

    fn destroy(client: Option<Box<Client>>) {
        *client = None
    }

    /// Also the kind of each device.
    fn platform_name(_subject: Ref<()>, name: Out<LentSlice<u8>>) {
        name.set("crossrep".into())
    }

    fn platform_version(_client: Ref<Client>, version: Out<LentSlice<u8>>) {
        version.set(concat!("crossrep ", env!("CARGO_PKG_VERSION")).into())
    }

    /// Also its memories.
    fn devices(client: Ref<Client>, devices: Out<LentSlice<&'static Device>>) {
        devices.set(client.devices[..].into())
    }

    fn find_device(client: Ref<Client>, id: c_int, device: Out<&'static Device>) {
        device.set(client.device((*id).into())?)
    }

    fn default_assignment(_client: Ref<Client>, _counts: [c_int; 2], size: usize, devices: Elements<Out<c_int>>) {
        devices.fill((0..*size).map(|device| device as c_int))
    }
}
