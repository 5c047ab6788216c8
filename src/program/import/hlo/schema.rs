//! Checks that a module's messages have no field that could change its meaning and that the importer would skip.
//!
//! `proto/xla/` declares the fields that the importer reads, and reserves the numbers of those that are only hints.

use std::sync::LazyLock;

use prost_reflect::DescriptorPool;

use crate::error::Result;
use crate::program::unknown_fields::{self, UnsupportedField};
use crate::system::heap;

static MESSAGES: LazyLock<DescriptorPool> = LazyLock::new(|| {
    let descriptors: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/xla_descriptors.binpb"));
    heap::uncounted(|| DescriptorPool::decode(descriptors)).expect("the build wrote valid descriptors")
});

macro_rules! unsupported_fields {
    ($($message:literal { $($number:literal $name:ident),* })*) => {
        &[$($(UnsupportedField { message: $message, number: $number, name: stringify!($name) },)*)*]
    };
}

/// XLA's other fields, as of jaxlib 0.12.2. Each could change a result, so it is refused by name.
const UNSUPPORTED: &[UnsupportedField] = unsupported_fields! {
    "xla.HloModuleProto" { 9 dynamic_parameter_binding }
    "xla.HloInstructionProto" {
        22 outfeed_config, 23 distribution, 24 epsilon, 25 feature_index, 27 infeed_config, 29 outfeed_shape,
        66 delta, 75 padding_type, 98 sparsity_config, 101 block_scaling_config, 103 shuffle_mode
    }
    "xla.LayoutProto" {
        9 dim_level_types, 10 physical_shape, 11 index_primitive_type,
        12 pointer_primitive_type, 13 dim_unique, 14 dim_ordered, 15 dynamic_shape_metadata_prefix_bytes,
        17 split_configs
    }
    "xla.LiteralProto" { 14 sparse_indices, 34 dynamic_sizes }
};

/// Checks the fields of an encoded message, and of the messages within it except those that `proto/xla/` declares as
/// bytes.
///
/// `message` is a full name, such as `xla.ShapeProto`. prost must have decoded `bytes` as that message already.
pub(super) fn check_fields(message: &str, bytes: &[u8]) -> Result<()> {
    let descriptor = MESSAGES.get_message_by_name(message).expect("proto/xla declares the message");
    unknown_fields::check(&descriptor, bytes, UNSUPPORTED)
}
