//! Expands replica groups into lists of ids, from any of the forms in which XLA gives them.

use crate::collective::groups::{DEVICES_MAX, ReplicaGroup};
use crate::error::{Result, error, listed, require};
use crate::program::import::hlo::instruction::{AXES_MAX, naturals, permutation};
use crate::program::import::hlo::xla;
use crate::program::kernel::{Axis, View};

/// The groups of a collective. XLA has moved them between fields over time, so this looks in each.
pub(in crate::program::import::hlo) fn of(fields: &xla::HloInstructionProto) -> Result<Vec<ReplicaGroup>> {
    let list = fields.collective_device_list.as_ref();
    let older_iota = list
        .and_then(|list| list.iota_replica_group_list.as_ref())
        .filter(|_| fields.replica_groups.is_empty());
    if let Some(iota) = fields.iota_collective_device_list.as_ref().or(older_iota) {
        let ids = iota_ids(&iota.iota_reshape_dims, &iota.iota_transpose_perm)?;
        let count = iota.num_replica_groups;
        let size = iota.num_devices_per_group;
        require!(
            size > 0 && count.checked_mul(size) == Some(ids.len() as i64),
            "{count} groups of {size} do not hold {} ids",
            ids.len()
        );
        return Ok(ids.chunks(size as usize).map(|ids| ReplicaGroup::new(ids.iter().copied())).collect());
    }
    if let Some(xla::MeshAxesReplicaGroupListProto { mesh, axes }) = &fields.mesh_axes_replica_group_list {
        return along_axes(&mesh.clone().unwrap_or_default(), axes);
    }
    let groups = list
        .filter(|_| fields.replica_groups.is_empty())
        .map_or(&fields.replica_groups, |it| &it.replica_groups);
    groups.iter().map(|group| naturals(&group.replica_ids).map(ReplicaGroup::new)).collect()
}

/// A row-major array of devices with these sizes. Fails if it has too many axes or devices.
fn grid(sizes: &[i64]) -> Result<View> {
    let count = sizes.iter().fold(1i64, |count, &size| count.saturating_mul(size.max(0)));
    require!(
        sizes.len() <= AXES_MAX && (1..=DEVICES_MAX as i64).contains(&count),
        "the groups lay out [{}] devices, but may have from 1 to {DEVICES_MAX} in at most {AXES_MAX} axes",
        listed(sizes)
    );
    Ok(View::dense(&naturals(sizes)?))
}

/// The ids in iota form: 0, 1, 2 and so on fill an array of these sizes, which is transposed by `order` and read in
/// row-major order.
fn iota_ids(sizes: &[i64], order: &[i64]) -> Result<Vec<usize>> {
    let mut view = grid(sizes)?;
    if !order.is_empty() {
        let misfit = || {
            error!(InvalidArgument, "T({}) must list each axis of [{}] once", listed(order), listed(sizes))
        };
        view = view.picked(permutation(order, sizes.len()).ok_or_else(misfit)?);
    }
    Ok((0..view.count()).map(|index| view.position(index) as usize).collect())
}

/// The groups whose members differ only along the `chosen` axes of a mesh, or parts of axes.
fn along_axes(mesh: &xla::MeshProto, chosen: &[xla::AxisRefProto]) -> Result<Vec<ReplicaGroup>> {
    let whole = grid(&Vec::from_iter(mesh.axes.iter().map(|axis| axis.size)))?;
    let ids = match (&mesh.iota_transform, &*mesh.device_ids) {
        (None, []) => (0..whole.count()).collect(),
        (None, ids) => naturals(ids)?,
        (Some(iota), []) => iota_ids(&iota.reshape_dims, &iota.transpose_perm)?,
        _ => return Err(error!(InvalidArgument, "the mesh has its device ids both listed and as a formula")),
    };
    require!(
        ids.len() == whole.count(),
        "the mesh has {} devices, but {} device ids",
        whole.count(),
        ids.len()
    );
    let overlap = || error!(InvalidArgument, "the chosen axes of the mesh overlap");
    // Where a group's members lie in the mesh, counted from its first member.
    let mut within = View::default();
    for xla::AxisRefProto { mesh_axis_index: index, sub_axis_info } in chosen {
        let axis = usize::try_from(*index).ok().and_then(|index| whole.axes.get(index));
        let axis = axis.ok_or_else(|| error!(InvalidArgument, "the mesh has no axis {index}"))?;
        // A part `(before)len` views the axis as `[before, len, rest]`, and takes the middle.
        let (before, len) = sub_axis_info.map_or((1, axis.len as i64), |part| (part.pre_size, part.size));
        let span = before.saturating_mul(len) as usize;
        require!(
            before > 0 && len > 0 && axis.len.is_multiple_of(span),
            "({before}){len} is no part of an axis of {}",
            axis.len
        );
        within.axes.extend((len > 1).then(|| axis.stepping(len as usize, axis.len / span)));
        if within.count() > ids.len() {
            return Err(overlap());
        }
    }
    // A group's first member has the coordinate 0 on every chosen axis.
    let is_first = |place: &usize| {
        within.axes.iter().all(|&Axis { len, stride }| (place / stride as usize).is_multiple_of(len))
    };
    let firsts: Vec<usize> = (0..ids.len()).filter(is_first).collect();
    let group = |first: &usize| {
        (0..within.count()).map(|rank| ids.get(first + within.position(rank) as usize).copied()).collect()
    };
    if firsts.len() * within.count() != ids.len() {
        return Err(overlap());
    }
    let groups: Option<Vec<Vec<usize>>> = firsts.iter().map(group).collect();
    Ok(groups.ok_or_else(overlap)?.into_iter().map(ReplicaGroup::new).collect())
}
