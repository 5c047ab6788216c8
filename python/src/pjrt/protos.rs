//! The few fields of XLA's messages that the plugin reads or writes. Reading passes over all others.

use prost::Message;

/// The number of `TOKEN` in XLA's `PrimitiveType`, and that of `TUPLE`.
const TOKEN: i32 = 17;
const TUPLE: i32 = 13;

/// `HloModuleProto`.
#[derive(Message)]
pub(super) struct Module {
    /// An encoded [`ProgramShape`].
    #[prost(bytes, tag = "4")]
    pub(super) host_program_shape: Vec<u8>,
    #[prost(message, tag = "8")]
    input_output_alias: Option<Aliases>,
    #[prost(message, tag = "18")]
    buffer_donor: Option<Donors>,
}

impl Module {
    /// The numbers of the parameters that a call may consume.
    pub(super) fn donated(&self) -> Vec<usize> {
        let aliased =
            self.input_output_alias.iter().flat_map(|all| &all.entries).map(|it| it.parameter_number);
        let donors = self.buffer_donor.iter().flat_map(|all| &all.entries).map(|it| it.parameter_number);
        aliased.chain(donors).map(|number| number as usize).collect()
    }
}

#[derive(Message)]
struct Aliases {
    #[prost(message, repeated, tag = "1")]
    entries: Vec<Alias>,
}

#[derive(Message)]
struct Alias {
    #[prost(uint64, tag = "2")]
    parameter_number: u64,
}

#[derive(Message)]
struct Donors {
    #[prost(message, repeated, tag = "1")]
    entries: Vec<Donor>,
}

#[derive(Message)]
struct Donor {
    #[prost(uint64, tag = "1")]
    parameter_number: u64,
}

/// `ProgramShapeProto`.
#[derive(Message)]
pub(super) struct ProgramShape {
    #[prost(message, repeated, tag = "1")]
    parameters: Vec<Shape>,
    #[prost(message, tag = "2")]
    result: Option<Shape>,
}

#[derive(Message)]
struct Shape {
    #[prost(int32, tag = "2")]
    element_type: i32,
    #[prost(message, repeated, tag = "4")]
    tuple_shapes: Vec<Shape>,
}

impl ProgramShape {
    /// The places of the tokens among the parameters, and among the results.
    pub(super) fn tokens(&self) -> [Vec<usize>; 2] {
        let results = match &self.result {
            Some(result) if result.element_type == TUPLE => &result.tuple_shapes,
            single => single.as_slice(),
        };
        [&self.parameters, results]
            .map(|shapes| (0..shapes.len()).filter(|&it| shapes[it].element_type == TOKEN).collect())
    }
}

/// `DeviceAssignmentProto`.
#[derive(Message)]
pub(super) struct Assignment {
    /// One for each partition.
    #[prost(message, repeated, tag = "3")]
    pub(super) computation_devices: Vec<PartitionDevices>,
}

#[derive(Message)]
pub(super) struct PartitionDevices {
    #[prost(int64, repeated, tag = "1")]
    replica_device_ids: Vec<i64>,
}

impl Assignment {
    /// The id of each device, in the order in which a program numbers them: by replica, and then by partition.
    pub(super) fn device_ids(&self) -> impl Iterator<Item = i64> {
        let partitions = &self.computation_devices;
        let replicas = 0..partitions.first().map_or(0, |first| first.replica_device_ids.len());
        replicas.flat_map(move |replica| {
            partitions.iter().filter_map(move |it| it.replica_device_ids.get(replica).copied())
        })
    }
}

/// `HloModuleProtoWithConfig`.
#[derive(Message)]
pub(super) struct ModuleWithConfig {
    #[prost(bytes, tag = "1")]
    pub(super) hlo_module: Vec<u8>,
    #[prost(message, tag = "2")]
    pub(super) config: Option<ModuleConfig>,
}

/// `HloModuleConfigProto`.
#[derive(Message)]
pub(super) struct ModuleConfig {
    /// An encoded [`ProgramShape`].
    #[prost(bytes, tag = "1")]
    pub(super) entry_computation_layout: Vec<u8>,
    #[prost(uint64, tag = "4")]
    pub(super) replica_count: u64,
    #[prost(uint64, tag = "5")]
    pub(super) num_partitions: u64,
}
