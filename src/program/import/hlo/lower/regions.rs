//! Lowers custom calls. The chief ones mark where a `shard_map` region starts and ends, and become splits and joins.
//! Their shardings are in the notation of Shardy, XLA's partitioner.

use std::collections::HashMap;

use super::{InstructionLowering, OpWithInputs};
use crate::error::{Quoted, Result, counted, error, require};
use crate::program::graph::{Op, Tiling, Unary, ValueShape};
use crate::program::import::hlo::cursor::TextCursor;
use crate::program::import::hlo::instruction::{AXES_MAX, HloInstruction, natural};
use crate::program::import::hlo::xla;

/// A mesh of devices: the name and the size of each axis.
#[derive(Clone, Default)]
struct Mesh(Vec<(String, usize)>);

/// The meshes that a module declares.
pub(super) struct Meshes {
    named: HashMap<String, Mesh>,
    /// The number of devices in the largest mesh, including those that are written inside a sharding.
    device_count: usize,
}

impl Meshes {
    /// Reads the module's attribute, such as `{mesh = #sdy.mesh<["data"=2, "model"=4]>}`.
    pub(super) fn new(attributes: &xla::FrontendAttributes) -> Result<Self> {
        const NAME: &str = "xla.sdy.meshes";
        let mut meshes = Self { named: HashMap::new(), device_count: 0 };
        let Some(text) = attributes.map.get(NAME) else { return Ok(meshes) };
        let read = TextCursor::new(text).each("{}", |cursor| {
            let name = cursor.name()?;
            cursor.expect_all(&["=", "#sdy."])?;
            meshes.read(cursor).map(|mesh| _ = meshes.named.insert(name, mesh))
        });
        read.map(|()| meshes).map_err(|error| error.context(NAME))
    }

    pub(super) fn device_count(&self) -> usize {
        self.device_count
    }

    /// Reads such as `mesh<["data"=2, "model"=4]>`.
    fn read(&mut self, cursor: &mut TextCursor<'_>) -> Result<Mesh> {
        cursor.expect_all(&["mesh", "<"])?;
        let axes = cursor.list("[]", |cursor| {
            let name = cursor.string()?;
            cursor.expect("=")?;
            Ok((name, natural(cursor.integer()?)?))
        })?;
        require!(axes.len() <= AXES_MAX, "a mesh may have at most {AXES_MAX} axes");
        if cursor.eat(",") {
            cursor.expect_all(&["device_ids", "="])?;
            require!(
                cursor.integers("[]")?.is_sorted(),
                "a mesh with its devices out of order is not supported"
            );
        }
        self.device_count =
            self.device_count.max(axes.iter().map(|axis| axis.1).fold(1, usize::saturating_mul));
        cursor.expect(">").map(|()| Mesh(axes))
    }

    /// Reads a sharding, such as `<@mesh, [{"data"}, {}]>`. Only the region's `manual` axes cut the array. The others
    /// are left to the partitioner, so the array is whole along them.
    fn tiling(&mut self, cursor: &mut TextCursor<'_>, manual: &[String]) -> Result<Tiling> {
        cursor.expect("<")?;
        let Mesh(axes) = if cursor.eat("@") {
            let name = cursor.name()?;
            self.named
                .get(&name)
                .cloned()
                .ok_or_else(|| error!(InvalidArgument, "the module has no mesh {}", Quoted(&name)))?
        } else {
            self.read(cursor)?
        };
        cursor.expect(",")?;
        let dimensions = cursor.list("[]", |cursor| {
            let names = cursor
                .list("{}", |cursor| if cursor.eat("?") { Ok(None) } else { cursor.string().map(Some) })?;
            let place = |name: String| {
                let unknown = || error!(InvalidArgument, "the mesh has no axis {}", Quoted(&name));
                axes.iter().position(|axis| axis.0 == name).ok_or_else(unknown)
            };
            names.into_iter().flatten().filter(|name| manual.contains(name)).map(place).collect()
        })?;
        while cursor.eat(",") {
            require!(
                !cursor.is_at("unreduced"),
                "an unreduced array needs XLA's partitioner; export the module after jax.jit(f).lower(...).compile()"
            );
            cursor.expect_all(&["replicated", "="])?;
            cursor.raw()?;
        }
        cursor.expect(">")?;
        Tiling::new(&Vec::from_iter(axes.iter().map(|axis| axis.1)), &dimensions)
    }
}

impl InstructionLowering<'_> {
    /// Returns `None` if the call's target is not supported.
    pub(super) fn custom_call(&mut self, shape: Option<&ValueShape>) -> Result<Option<OpWithInputs>> {
        Ok(Some(match self.instruction.fields.custom_call_target.as_str() {
            "xla.sdy.GlobalToLocalShape" => self.border("xla.sdy.in_shardings", Op::Split, shape)?,
            "xla.sdy.LocalToGlobalShape" => self.border("xla.sdy.out_shardings", Op::Join, shape)?,
            "Sharding" | "xla.sdy.FuncResultSharding" | "LayoutConstraint" | "annotate_device_placement" => {
                self.applied(Op::Identity)
            }
            "cpu_lgamma_ffi" => self.applied(Op::Unary(Unary::Lgamma)),
            "cpu_digamma_ffi" => self.applied(Op::Unary(Unary::Digamma)),
            "TopK" => {
                let values =
                    if let Some(ValueShape::Tuple(elements)) = shape { elements.first() } else { None };
                let k = self.array(values)?.dimensions().last().copied().unwrap_or(0);
                self.applied(Op::TopK { k, largest: true })
            }
            "xla_ffi_python_cpu_callback" | "xla_ffi_partitioned_python_cpu_callback" => {
                return self.callback(shape);
            }
            target => {
                let routine = target.strip_prefix("lapack_").and_then(|rest| rest.strip_suffix("_ffi"));
                return routine.map_or(Ok(None), |routine| self.lapack(routine, shape));
            }
        }))
    }

    /// Lowers the start or the end of a region. Each operand gets `op`, a split or a join, with its sharding in
    /// `attribute`.
    fn border(
        &mut self,
        attribute: &str,
        op: fn(Tiling) -> Op,
        shape: Option<&ValueShape>,
    ) -> Result<OpWithInputs> {
        let it = self.instruction;
        let manual = parsed_attribute(it, "xla.sdy.manual_axes", "#sdy<manual_axes", |cursor| {
            cursor.list("{}", TextCursor::string)
        })?;
        require!(manual.len() <= AXES_MAX, "a mesh may have at most {AXES_MAX} axes");
        let tilings = parsed_attribute(it, attribute, "#sdy.sharding_per_value<", |cursor| {
            cursor.list("[]", |cursor| self.module.meshes.tiling(cursor, &manual))
        })?;
        let count = it.operands.len();
        let given = tilings.len();
        require!(count == given, "it has {}, but shardings for {given}", counted(count, "operand"));
        let mut nodes = tilings
            .into_iter()
            .zip(&it.operands)
            .map(|(tiling, operand)| (op(tiling), vec![operand.clone()]));
        match (shape, count) {
            (Some(ValueShape::Array(_)) | None, 1) => Ok(nodes.next().expect("there is one operand")),
            _ => Ok((Op::Tuple, nodes.map(|node| self.part(node, None)).collect::<Result<_>>()?)),
        }
    }
}

/// Parses the frontend attribute `name`, whose value must begin with `start`.
fn parsed_attribute<T>(
    it: &HloInstruction,
    name: &str,
    start: &str,
    read: impl FnOnce(&mut TextCursor<'_>) -> Result<T>,
) -> Result<T> {
    let text = it.frontend_attribute(name).ok_or_else(|| error!(InvalidArgument, "it has no {name}"))?;
    let mut cursor = TextCursor::new(text);
    cursor.expect(start).and_then(|()| read(&mut cursor)).map_err(|error| error.context(name))
}
