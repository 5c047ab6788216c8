//! The entries for a buffer, which is one array on one device.

use std::ffi::c_int;
use std::sync::Arc;

use crossrep::client::devices::{DeviceArray, Promise};
use crossrep::{Result as CrossrepResult, Shape};
use parking_lot::Mutex;

use super::abi::{Destination, Elements, Failure, Header, LentSlice, Out, Ref, Slice, entries};
use super::client::Client;
use super::device::Device;
use super::event::Event;
use super::{Lease, host, until_ctrl_c};
use crate::errors::invalid;

/// A shape in the forms that JAX asks for. All buffers of one output of a program share it.
pub(super) struct BufferShape {
    pub(super) type_number: c_int,
    pub(super) dimensions: Vec<i64>,
    byte_count: usize,
}

impl BufferShape {
    pub(super) fn new(shape: &Shape) -> Arc<Self> {
        Arc::new(Self {
            type_number: host::type_number(shape.element_type()),
            dimensions: shape.dimensions().iter().map(|&size| size as i64).collect(),
            byte_count: shape.byte_count(),
        })
    }
}

/// `PJRT_Buffer`.
pub(super) struct Buffer {
    pub(super) shape: Arc<BufferShape>,
    pub(super) device: &'static Device,
    /// `None` once it has been deleted or donated.
    pub(super) array: Mutex<Option<DeviceArray>>,
    /// That of the array, unless that stands for a token.
    pub(super) ready: Event,
    pub(super) lease: Arc<Lease>,
}

impl Buffer {
    fn new(lease: &Arc<Lease>, device: &'static Device, array: DeviceArray) -> Box<Self> {
        let (shape, ready) = (BufferShape::new(array.shape()), array.ready().clone());
        Box::new(Self { shape, device, array: Some(array).into(), ready, lease: Arc::clone(lease) })
    }

    pub(super) fn array(&self) -> CrossrepResult<DeviceArray> {
        self.array.lock().clone().ok_or_else(|| invalid("the array has been deleted or donated"))
    }
}

/// The start of `PJRT_Buffer_MemoryLayout`, in the form that JAX gives it.
#[repr(C)]
struct Layout {
    _headers: [Header; 2],
    minor_to_major: Slice<i64>,
}

impl Layout {
    fn check(layout: Option<&Ref<Self>>) -> Result<(), Failure> {
        let is_row_major =
            layout.is_none_or(|it| it.minor_to_major.is_sorted_by(|minor, major| minor > major));
        if is_row_major { Ok(()) } else { Err(Failure::unimplemented("layouts other than row-major")) }
    }
}

entries! {
    fn from_host(
        client: Ref<Client>,
        data: Elements<u8>,
        type_number: c_int,
        dimensions: Slice<i64>,
        strides: Slice<i64>,
        _semantics: c_int,
        device: Option<&'static Device>,
        memory: Option<&'static Device>,
        layout: Option<Ref<Layout>>,
        done_with_data: Out<Box<Event>>,
        buffer: Out<Box<Buffer>>,
    ) {
        Layout::check(layout.as_ref())?;
        let device = memory.or(*device).ok_or_else(|| invalid("the array has no device"))?;
        let tensor = host::gather(host::shape(*type_number, dimensions)?, data, strides)?;
        let array = until_ctrl_c(|| client.lease.devices()?.put(device.number, tensor))?;
        done_with_data.set(Box::new(Promise::settled(Ok(()))));
        buffer.set(Buffer::new(&client.lease, device, array))
    }

    fn to_host(buffer: Ref<Buffer>, layout: Option<Ref<Layout>>, destination: Destination, event: Out<Option<Box<Event>>>) {
        Layout::check(layout.as_ref())?;
        let byte_count = buffer.shape.byte_count;
        match destination.take() {
            None => {
                destination.size = byte_count;
                event.set(Some(Box::new(Promise::settled(Ok(())))));
            }
            Some(memory) if memory.size < byte_count => Err(invalid("the memory for the array is too small"))?,
            Some(memory) => {
                let tensor = buffer.lease.devices()?.read(&buffer.array()?);
                event.set(Some(Box::new(tensor.map(|tensor| memory.write(tensor.as_bytes())))));
            }
        }
    }

    fn copy(buffer: Ref<Buffer>, device: &'static Device, copy: Out<Box<Buffer>>) {
        let array = until_ctrl_c(|| buffer.lease.devices()?.copy(&buffer.array()?, device.number))?;
        copy.set(Buffer::new(&buffer.lease, device, array))
    }

    fn destroy(buffer: Option<Box<Buffer>>) {
        *buffer = None
    }

    fn delete(buffer: Ref<Buffer>) {
        *buffer.array.lock() = None
    }

    fn is_deleted(buffer: Ref<Buffer>, is_deleted: Out<bool>) {
        is_deleted.set(buffer.array.lock().is_none())
    }

    fn ready_event(buffer: Ref<Buffer>, event: Out<Box<Event>>) {
        let usable = buffer.lease.devices().and_then(|_| buffer.array());
        event.set(Box::new(usable.map_or_else(|error| Promise::settled(Err(error)), |_| buffer.ready.clone())))
    }

    fn element_type(buffer: Ref<Buffer>, type_number: Out<c_int>) {
        type_number.set(buffer.shape.type_number)
    }

    fn dimensions(buffer: Ref<Buffer>, dimensions: Out<LentSlice<i64>>) {
        dimensions.set(buffer.shape.dimensions[..].into())
    }

    fn dynamic_dimensions(_buffer: Ref<Buffer>, indices: Out<LentSlice<usize>>) {
        indices.set([][..].into())
    }

    fn byte_count(buffer: Ref<Buffer>, count: Out<usize>) {
        count.set(buffer.shape.byte_count)
    }

    /// Also its memory.
    fn device(buffer: Ref<Buffer>, device: Out<&'static Device>) {
        device.set(buffer.device)
    }

    fn is_on_cpu(_buffer: Ref<Buffer>, is_on_cpu: Out<bool>) {
        is_on_cpu.set(false)
    }

    fn address() {
        Err(Failure::unimplemented("sharing an array's memory, which is on a worker; copy it with numpy.asarray"))?
    }
}
