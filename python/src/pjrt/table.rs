//! The table of entries by which JAX finds the plugin.

use std::ffi::c_int;

use super::abi::{Entry, Failure, Header, entries};
use super::{buffer, client, compile, device, event, executable};

/// The version of the C API that the plugin is written for. JAX calls an entry of a later one only if a plugin has it.
const VERSION: [c_int; 2] = [0, 81];
/// The number of entries in that version.
const ENTRY_COUNT: usize = 118;
/// The table has room for more, so that a call of a later entry is an error and not a crash.
const ROOM: usize = 512;

/// Each entry that the plugin has, with its place in `PJRT_Api` and its name there.
const ENTRIES: &[(usize, Entry)] = &[
    (0, event::destroy_failure),           // Error_Destroy
    (1, event::failure_message),           // Error_Message
    (2, event::failure_code),              // Error_GetCode
    (3, client::initialize),               // Plugin_Initialize
    (4, client::plugin_attributes),        // Plugin_Attributes
    (5, event::destroy),                   // Event_Destroy
    (6, event::is_ready),                  // Event_IsReady
    (7, event::wait),                      // Event_Error
    (8, event::wait),                      // Event_Await
    (9, event::on_ready),                  // Event_OnReady
    (10, client::create),                  // Client_Create
    (11, client::destroy),                 // Client_Destroy
    (12, client::platform_name),           // Client_PlatformName
    (13, device::zero),                    // Client_ProcessIndex
    (14, client::platform_version),        // Client_PlatformVersion
    (15, client::devices),                 // Client_Devices
    (16, client::devices),                 // Client_AddressableDevices
    (17, client::find_device),             // Client_LookupDevice
    (18, client::find_device),             // Client_LookupAddressableDevice
    (19, client::devices),                 // Client_AddressableMemories
    (20, compile::compile),                // Client_Compile
    (21, client::default_assignment),      // Client_DefaultDeviceAssignment
    (22, buffer::from_host),               // Client_BufferFromHostBuffer
    (23, device::id),                      // DeviceDescription_Id
    (24, device::zero),                    // DeviceDescription_ProcessIndex
    (25, device::attributes),              // DeviceDescription_Attributes
    (26, client::platform_name),           // DeviceDescription_Kind
    (27, device::short_name),              // DeviceDescription_DebugString
    (28, device::name),                    // DeviceDescription_ToString
    (29, device::itself),                  // Device_GetDescription
    (30, device::is_addressable),          // Device_IsAddressable
    (31, device::id),                      // Device_LocalHardwareId
    (32, device::itself_in_a_list),        // Device_AddressableMemories
    (33, device::itself),                  // Device_DefaultMemory
    (35, device::id),                      // Memory_Id
    (36, device::memory_kind),             // Memory_Kind
    (37, device::short_name),              // Memory_DebugString
    (38, device::short_name),              // Memory_ToString
    (39, device::itself_in_a_list),        // Memory_AddressableByDevices
    (40, executable::destroy),             // Executable_Destroy
    (41, executable::name),                // Executable_Name
    (42, executable::replicas),            // Executable_NumReplicas
    (43, executable::partitions),          // Executable_NumPartitions
    (44, executable::output_count),        // Executable_NumOutputs
    (45, executable::code_bytes),          // Executable_SizeOfGeneratedCodeInBytes
    (47, executable::output_memory_kinds), // Executable_OutputMemoryKinds
    (48, executable::module),              // Executable_OptimizedProgram
    (50, executable::destroy),             // LoadedExecutable_Destroy
    (51, executable::share),               // LoadedExecutable_GetExecutable
    (52, executable::devices),             // LoadedExecutable_AddressableDevices
    (55, executable::execute),             // LoadedExecutable_Execute
    (57, executable::fingerprint),         // LoadedExecutable_Fingerprint
    (58, buffer::destroy),                 // Buffer_Destroy
    (59, buffer::element_type),            // Buffer_ElementType
    (60, buffer::dimensions),              // Buffer_Dimensions
    (61, buffer::dimensions),              // Buffer_UnpaddedDimensions
    (62, buffer::dynamic_dimensions),      // Buffer_DynamicDimensionIndices
    (64, buffer::byte_count),              // Buffer_OnDeviceSizeInBytes
    (65, buffer::device),                  // Buffer_Device
    (66, buffer::device),                  // Buffer_Memory
    (67, buffer::delete),                  // Buffer_Delete
    (68, buffer::is_deleted),              // Buffer_IsDeleted
    (69, buffer::copy),                    // Buffer_CopyToDevice
    (70, buffer::to_host),                 // Buffer_ToHostBuffer
    (71, buffer::is_on_cpu),               // Buffer_IsOnCpu
    (72, buffer::ready_event),             // Buffer_ReadyEvent
    (73, buffer::address),                 // Buffer_UnsafePointer
    (74, buffer::address),                 // Buffer_IncreaseExternalReferenceCount
    (76, buffer::address),                 // Buffer_OpaqueDeviceMemoryDataPointer
    (90, executable::output_types),        // Executable_OutputElementTypes
    (91, executable::output_dimensions),   // Executable_OutputDimensions
    (92, buffer::copy),                    // Buffer_CopyToMemory
    (94, executable::fingerprint),         // Executable_Fingerprint
    (97, device::zero),                    // Memory_Kind_Id
    (117, executable::assignment),         // LoadedExecutable_GetDeviceAssignment
];

entries! {
    fn unimplemented() {
        Err(Failure::unimplemented("this call of PJRT"))?
    }
}

/// `PJRT_Api`.
#[repr(C)]
pub(super) struct Table {
    header: Header,
    version: Version,
    entries: [Entry; ROOM],
}

#[repr(C)]
struct Version {
    header: Header,
    numbers: [c_int; 2],
}

pub(super) static TABLE: Table = {
    let mut entries = [unimplemented as Entry; ROOM];
    let mut index = 0;
    while index < ENTRIES.len() {
        entries[ENTRIES[index].0] = ENTRIES[index].1;
        index += 1;
    }
    let size = size_of::<Table>() - (ROOM - ENTRY_COUNT) * size_of::<Entry>();
    let version = Version { header: Header { size: size_of::<Version>(), extensions: 0 }, numbers: VERSION };
    Table { header: Header { size, extensions: 0 }, version, entries }
};
