//! How a whole array is spread over the devices.

use std::fmt;

use crate::collective::groups::{DEVICES_MAX, ReplicaGroup};
use crate::error::{Result, counted, error, listed, require};
use crate::tensor::Shape;

/// How an array is cut into equal tiles, one for each device. In the default, every device holds all of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tiling {
    /// The size of each axis of the mesh of devices. It is empty if nothing is cut.
    pub(crate) mesh: Vec<usize>,
    /// For each dimension of the array, the axes that cut it. Axes of size 1 and uncut dimensions at the end are left
    /// out, so that they make no difference to equality.
    pub(crate) dimensions: Vec<Vec<usize>>,
}

impl Tiling {
    /// The devices form a `mesh` of these sizes, in row-major order. For each dimension of the array, `dimensions`
    /// has the axes of the mesh that cut it, most significant first. Along other axes, devices hold the same tile.
    pub fn new(mesh: &[usize], dimensions: &[Vec<usize>]) -> Result<Self> {
        const RANK_MAX: usize = 32;
        require!(
            mesh.len().max(dimensions.len()) <= RANK_MAX,
            "a tiling may have at most {RANK_MAX} axes and as many dimensions"
        );
        let devices = mesh.iter().fold(1usize, |count, &size| count.saturating_mul(size));
        require!(
            (1..=DEVICES_MAX).contains(&devices),
            "the mesh [{}] must have from 1 to {DEVICES_MAX} devices",
            listed(mesh)
        );
        let mut is_used = vec![false; mesh.len()];
        for &axis in dimensions.iter().flatten() {
            require!(axis < mesh.len(), "the mesh [{}] has no axis {axis}", listed(mesh));
            require!(!std::mem::replace(&mut is_used[axis], true), "mesh axis {axis} cuts the array twice");
        }
        let cutting = |axes: &Vec<usize>| axes.iter().copied().filter(|&axis| mesh[axis] > 1).collect();
        let mut dimensions: Vec<Vec<usize>> = dimensions.iter().map(cutting).collect();
        dimensions.truncate(dimensions.iter().rposition(|axes| !axes.is_empty()).map_or(0, |last| last + 1));
        Ok(Self { mesh: if dimensions.is_empty() { Vec::new() } else { mesh.to_vec() }, dimensions })
    }

    /// The size of each axis of the mesh, and for each dimension the axes that cut it. Both are empty if nothing is cut.
    pub fn axes(&self) -> (&[usize], &[Vec<usize>]) {
        (&self.mesh, &self.dimensions)
    }

    /// Whether every device holds the whole array.
    pub(crate) fn is_replicated(&self) -> bool {
        self.dimensions.is_empty()
    }

    /// Fails unless the tiling fits this number of devices.
    pub(crate) fn check_devices(&self, count: usize) -> Result<()> {
        let devices: usize = self.mesh.iter().product();
        require!(
            self.is_replicated() || devices == count,
            "the tiling is for {}, not {count}",
            counted(devices, "device")
        );
        Ok(())
    }

    /// The number of tiles along each listed dimension.
    fn counts(&self) -> impl Iterator<Item = usize> {
        self.dimensions.iter().map(|axes| axes.iter().map(|&axis| self.mesh[axis]).product())
    }

    /// The number of different tiles.
    pub(crate) fn tile_count(&self) -> usize {
        self.counts().product()
    }

    /// Changes each listed dimension of `shape` to what `resize` makes of its size and its number of tiles.
    fn resized(&self, shape: &Shape, resize: impl Fn(usize, usize) -> Option<usize>) -> Result<Shape> {
        let mut dimensions = shape.dimensions().to_vec();
        require!(self.dimensions.len() <= dimensions.len(), "{shape} has too few dimensions for {self}");
        for (size, count) in dimensions.iter_mut().zip(self.counts()) {
            *size = resize(*size, count)
                .ok_or_else(|| error!(InvalidArgument, "{shape} cannot be cut into {self}"))?;
        }
        Shape::new(shape.element_type(), &dimensions)
    }

    /// The shape of a tile. Fails unless the whole array divides evenly.
    pub(crate) fn tile_shape(&self, whole: &Shape) -> Result<Shape> {
        self.resized(whole, |size, count| size.is_multiple_of(count).then_some(size / count))
    }

    /// The shape of the array whose tiles have this shape.
    pub(crate) fn whole_shape(&self, tile: &Shape) -> Result<Shape> {
        self.resized(tile, usize::checked_mul)
    }

    /// The device's position along these axes of the mesh, in row-major order.
    fn position<'a>(&self, device: usize, axes: impl IntoIterator<Item = &'a usize>) -> usize {
        let coordinate =
            |axis: usize| device / self.mesh[axis + 1..].iter().product::<usize>() % self.mesh[axis];
        axes.into_iter().fold(0, |position, &axis| position * self.mesh[axis] + coordinate(axis))
    }

    /// The number of the tile that a device holds. Tiles are numbered in row-major order.
    pub(crate) fn tile_of(&self, device: usize) -> usize {
        self.position(device, self.dimensions.iter().flatten())
    }

    /// Sets of devices that each hold every tile once, in the order of the tiles. An all-gather within them gives the
    /// whole array. The first set has the lowest devices.
    pub(crate) fn groups(&self) -> Vec<ReplicaGroup> {
        let devices: usize = self.mesh.iter().product();
        let tiles = self.tile_count();
        // Along an axis that cuts nothing, devices hold the same tile, and so belong to different groups.
        let is_spare = |axis: &usize| !self.dimensions.iter().flatten().any(|used| used == axis);
        let spare: Vec<usize> = (0..self.mesh.len()).filter(is_spare).collect();
        let mut groups = vec![ReplicaGroup::new(0..tiles); devices / tiles];
        for device in 0..devices {
            groups[self.position(device, &spare)].replica_ids[self.tile_of(device)] = device;
        }
        groups
    }

    /// For each tile, the lowest device that holds it.
    #[cfg_attr(not(feature = "cluster"), allow(dead_code, reason = "only the cluster uses it"))]
    pub(crate) fn holders(&self) -> Vec<usize> {
        self.groups().swap_remove(0).replica_ids
    }

    /// The index in the whole array of a tile's first element. `shape` is that of a tile.
    pub(crate) fn origin(&self, shape: &Shape, mut tile: usize) -> Vec<usize> {
        let mut origin = vec![0; shape.dimensions().len()];
        for (dimension, count) in self.counts().collect::<Vec<_>>().into_iter().enumerate().rev() {
            origin[dimension] = tile % count * shape.dimensions()[dimension];
            tile /= count;
        }
        origin
    }
}

/// Such as `2x1x4 tiles`.
impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts: Vec<String> = self.counts().map(|count| count.to_string()).collect();
        if counts.is_empty() { f.write_str("1 tile") } else { write!(f, "{} tiles", counts.join("x")) }
    }
}
