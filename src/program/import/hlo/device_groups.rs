//! Works out which devices one of XLA's collectives joins, for a program that XLA itself runs.

use prost::Message;

use super::lower::{collectives, groups};
use super::xla;
use crate::collective::groups::{Coverage, DeviceGroups, Grid};
use crate::collective::ids::{Device, Rank};
use crate::error::{Result, error};

/// The groups of the collective in an encoded `HloInstructionProto`, each in rank order. A device has the number
/// `replica * partitions + partition`.
///
/// A collective-permute lists no groups. It gets those in which the ids of its pairs are ranks.
pub fn groups_of_hlo_collective(
    instruction: &[u8],
    replicas: usize,
    partitions: usize,
) -> Result<Vec<Vec<usize>>> {
    let mut fields = xla::HloInstructionProto::decode(instruction)
        .map_err(|cause| error!(InvalidArgument, "not a valid HloInstructionProto: {cause}"))?;
    fields.channel_id = fields.channel_id.filter(|&id| id > 0);
    let coverage = match &*fields.opcode {
        "collective-broadcast" => Coverage::Partial,
        "all-reduce" => Coverage::Complete,
        _ => Coverage::Equal,
    };
    let grid = Grid::new(replicas, partitions)?;
    let mode = collectives::group_mode(&fields.opcode, &fields)?;
    let checked = DeviceGroups::new(&groups::of(&fields)?, mode, grid, coverage)?;
    let leaders =
        (0..grid.device_count()).map(Device).filter(|&device| checked.rank(device) == Some(Rank(0)));
    Ok(leaders.map(|leader| checked.group_of(leader).into_iter().map(|device| device.0).collect()).collect())
}
