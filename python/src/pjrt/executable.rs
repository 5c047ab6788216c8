//! The entries for an executable. PJRT has one handle for a loaded one and one for its description, and they share one object.

use std::ffi::c_int;
use std::sync::Arc;

use crossrep::client::devices::{DeviceArray, DeviceProgram, Launch};
use crossrep::{Result as CrossrepResult, Tensor};

use super::abi::{Destination, Elements, Failure, Header, Lent, LentSlice, Mut, Out, Ref, Slice, entries};
use super::buffer::{Buffer, BufferShape};
use super::device::{Device, MEMORY_KIND};
use super::event::Event;
use super::{Lease, host, until_ctrl_c};
use crate::errors::invalid;

/// A compiled program. JAX's *outputs* are its results, with a token put in for each ordered effect.
pub(super) struct Executable {
    pub(super) name: String,
    pub(super) fingerprint: String,
    pub(super) program: DeviceProgram,
    pub(super) replicas: usize,
    pub(super) partitions: usize,
    /// An encoded `HloModuleProtoWithConfig`, in which JAX looks for the shardings.
    pub(super) module: Vec<u8>,
    /// Its devices, in the order in which the program numbers them.
    pub(super) devices: Vec<&'static Device>,
    pub(super) device_numbers: Vec<usize>,
    /// The same as an encoded `DeviceAssignmentProto`.
    pub(super) assignment: Vec<u8>,
    /// The places of the tokens among JAX's arguments and outputs, in order. The program has none, since a device runs its
    /// programs in order anyway.
    pub(super) token_parameters: Vec<usize>,
    pub(super) token_results: Vec<usize>,
    /// The places of the arguments that a call deletes.
    pub(super) donated: Vec<usize>,
    pub(super) outputs: Vec<Arc<BufferShape>>,
    pub(super) output_lists: OutputLists,
    pub(super) lease: Arc<Lease>,
}

/// The outputs' shapes, in the lists that JAX asks for.
pub(super) struct OutputLists {
    types: Vec<c_int>,
    /// The dimensions of all, joined.
    dimensions: Vec<i64>,
    dimension_counts: Vec<usize>,
    memory_kinds: Vec<Lent<u8>>,
    memory_kind_lengths: Vec<usize>,
}

impl OutputLists {
    pub(super) fn new(outputs: &[Arc<BufferShape>]) -> Self {
        Self {
            types: outputs.iter().map(|shape| shape.type_number).collect(),
            dimensions: outputs.iter().flat_map(|shape| shape.dimensions.iter().copied()).collect(),
            dimension_counts: outputs.iter().map(|shape| shape.dimensions.len()).collect(),
            memory_kinds: outputs.iter().map(|_| Lent::new(MEMORY_KIND.as_bytes())).collect(),
            memory_kind_lengths: vec![MEMORY_KIND.len(); outputs.len()],
        }
    }
}

type Handle = Ref<Arc<Executable>>;

/// The start of `PJRT_ExecuteOptions`.
#[repr(C)]
struct Options {
    _header: Header,
    _send_and_receive_callbacks: [usize; 4],
    _launch_id: c_int,
    /// The places of the arguments that must not be deleted, even if they are donated.
    spared: Slice<i64>,
}

/// `PJRT_Program`, as the plugin fills one in.
#[repr(C)]
struct ModuleRequest {
    _header: Header,
    code: Destination,
    format: Out<LentSlice<u8>>,
}

impl Executable {
    /// `arguments` has a list for each device.
    fn launch(&self, arguments: &[&[Ref<Buffer>]], spared: &[i64]) -> CrossrepResult<Launch> {
        let places = (0..arguments[0].len()).filter(|place| !self.token_parameters.contains(place));
        let arrays = places.map(|place| arguments.iter().map(|list| list[place].array()).collect());
        let arrays = arrays.collect::<CrossrepResult<_>>()?;
        let devices = self.lease.devices()?;
        let mut launch = until_ctrl_c(|| devices.launch(&self.program, &self.device_numbers, arrays))?;
        for &place in self.donated.iter().filter(|&&place| !spared.contains(&(place as i64))) {
            for buffer in arguments.iter().filter_map(|list| list.get(place)) {
                *buffer.array.lock() = None;
            }
        }
        for &place in &self.token_results {
            let token = |&device| devices.put(device, Tensor::from_bytes(host::token_shape(), &[])?);
            let tokens = self.device_numbers.iter().map(token).collect::<CrossrepResult<_>>()?;
            launch.results.insert(place.min(launch.results.len()), tokens);
        }
        Ok(launch)
    }

    fn output(
        &self,
        shape: &Arc<BufferShape>,
        device: usize,
        array: &DeviceArray,
        done: &Event,
    ) -> Box<Buffer> {
        Box::new(Buffer {
            shape: Arc::clone(shape),
            device: self.devices[device],
            array: Some(array.clone()).into(),
            ready: done.clone(),
            lease: Arc::clone(&self.lease),
        })
    }
}

extern "C" fn keep(_owner: usize) {}

entries! {
    fn execute(
        executable: Handle,
        options: Ref<Options>,
        argument_lists: Elements<Elements<Ref<Buffer>>>,
        device_count: usize,
        argument_count: usize,
        output_lists: Elements<Elements<Out<Box<Buffer>>>>,
        events: Elements<Out<Box<Event>>>,
        only_device: Option<&'static Device>,
    ) {
        let count = executable.devices.len();
        if only_device.is_some_and(|device| [device.number] != executable.device_numbers[..]) {
            Err(Failure::unimplemented("running a program on other devices than it was compiled for"))?
        }
        if *device_count != count {
            Err(invalid(format_args!("the program runs on {count} devices, but got arguments for {device_count}")))?
        }
        let mut arguments = Vec::from_iter(argument_lists.take(count).iter().map(|list| list.take(*argument_count)));
        arguments.resize(count, &[]);
        let Launch { results, done, .. } = executable.launch(&arguments, &options.spared)?;
        for (device, outputs) in output_lists.take(count).iter().enumerate() {
            let arrays = results.iter().map(|arrays| &arrays[device]);
            outputs.fill(executable.outputs.iter().zip(arrays).map(|(shape, array)| executable.output(shape, device, array, &done)));
        }
        if !events.is_null() {
            events.fill((0..count).map(|_| Box::new(done.clone())));
        }
    }

    fn destroy(executable: Option<Box<Arc<Executable>>>) {
        *executable = None
    }

    fn share(executable: Handle, shared: Out<Box<Arc<Executable>>>) {
        shared.set(Box::new(Arc::clone(executable)))
    }

    fn name(executable: Handle, name: Out<LentSlice<u8>>) {
        name.set(executable.name.as_str().into())
    }

    fn fingerprint(executable: Handle, fingerprint: Out<LentSlice<u8>>) {
        fingerprint.set(executable.fingerprint.as_str().into())
    }

    fn replicas(executable: Handle, count: Out<usize>) {
        count.set(executable.replicas)
    }

    fn partitions(executable: Handle, count: Out<usize>) {
        count.set(executable.partitions)
    }

    fn code_bytes(executable: Handle, count: Out<i64>) {
        count.set(executable.module.len() as i64)
    }

    fn devices(executable: Handle, devices: Out<LentSlice<&'static Device>>) {
        devices.set(executable.devices[..].into())
    }

    /// The bytes are the executable's, so there is nothing for JAX to free.
    fn assignment(executable: Handle, bytes: Out<LentSlice<u8>>, owner: Out<usize>, free: Out<extern "C" fn(usize)>) {
        bytes.set(executable.assignment[..].into());
        owner.set(0);
        free.set(keep)
    }

    /// JAX calls it twice: for the size, and then for the bytes.
    fn module(executable: Handle, request: Mut<ModuleRequest>) {
        let ModuleRequest { code, format, .. } = request.get();
        format.set("hlo_with_config".into());
        match code.take() {
            Some(memory) => memory.write(&executable.module),
            None => code.size = executable.module.len(),
        }
    }

    fn output_count(executable: Handle, count: Out<usize>) {
        count.set(executable.outputs.len())
    }

    fn output_types(executable: Handle, types: Out<LentSlice<c_int>>) {
        types.set(executable.output_lists.types[..].into())
    }

    fn output_dimensions(executable: Handle, count: Out<usize>, dimensions: Out<Lent<i64>>, counts: Out<Lent<usize>>) {
        count.set(executable.outputs.len());
        dimensions.set(Lent::new(&executable.output_lists.dimensions));
        counts.set(Lent::new(&executable.output_lists.dimension_counts))
    }

    fn output_memory_kinds(executable: Handle, count: Out<usize>, kinds: Out<Lent<Lent<u8>>>, lengths: Out<Lent<usize>>) {
        count.set(executable.outputs.len());
        kinds.set(Lent::new(&executable.output_lists.memory_kinds));
        lengths.set(Lent::new(&executable.output_lists.memory_kind_lengths))
    }
}
