//! The entries for a device. PJRT has a handle each for a device, its description and its memory, and one object is all three.

use std::ffi::c_int;
use std::sync::OnceLock;

use super::abi::{Lent, LentSlice, NamedValue, Out, Ref, entries};

/// The kind of every device's only memory.
pub(super) const MEMORY_KIND: &str = "device";

/// It is never freed, since JAX may keep its handle for longer than its client.
pub(super) struct Device {
    /// Its number in the lease.
    pub(super) number: usize,
    name: String,
    short_name: String,
    itself: OnceLock<[&'static Self; 1]>,
}

impl Device {
    pub(super) fn new(number: usize) -> &'static Self {
        let (name, short_name) = (format!("CrossrepDevice(id={number})"), format!("crossrep:{number}"));
        let device = &*Box::leak(Box::new(Self { number, name, short_name, itself: OnceLock::new() }));
        device.itself.get_or_init(|| [device])[0]
    }
}

entries! {
    /// For the index of the only process, and for the id of the only kind of memory.
    fn zero(_subject: Ref<()>, number: Out<c_int>) {
        number.set(0)
    }

    fn id(device: &'static Device, id: Out<c_int>) {
        id.set(device.number as c_int)
    }

    fn attributes(_device: &'static Device, count: Out<usize>, attributes: Out<Lent<NamedValue>>) {
        count.set(0);
        attributes.set(Lent::new(&[]))
    }

    fn name(device: &'static Device, name: Out<LentSlice<u8>>) {
        name.set(device.name.as_str().into())
    }

    fn short_name(device: &'static Device, name: Out<LentSlice<u8>>) {
        name.set(device.short_name.as_str().into())
    }

    fn itself(device: &'static Device, same: Out<&'static Device>) {
        same.set(device)
    }

    fn itself_in_a_list(device: &'static Device, list: Out<LentSlice<&'static Device>>) {
        list.set(device.itself.get().map_or(&[][..], |itself| itself).into())
    }

    fn is_addressable(_device: &'static Device, is_addressable: Out<bool>) {
        is_addressable.set(true)
    }

    fn memory_kind(_memory: &'static Device, kind: Out<LentSlice<u8>>) {
        kind.set(MEMORY_KIND.into())
    }
}
