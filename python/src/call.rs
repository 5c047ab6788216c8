//! A collective call from Python, with the memory of its arrays. Once it is made up, it needs no GIL.

use std::ops::Range;

use crossrep::untyped::{Buffers, Call, CallArguments, UntypedGroup};
use crossrep::{Collective, Reduction, Result, Shape, Tensor, WireFormat};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::errors::invalid;
use crate::memory::ArrayMemory;

const REDUCTIONS: [(&str, Reduction); 11] = [
    ("sum", Reduction::Sum),
    ("mean", Reduction::Mean),
    ("product", Reduction::Product),
    ("min", Reduction::Min),
    ("max", Reduction::Max),
    ("and", Reduction::And),
    ("or", Reduction::Or),
    ("xor", Reduction::Xor),
    ("sum_any_order", Reduction::SumAnyOrder),
    ("mean_any_order", Reduction::MeanAnyOrder),
    ("product_any_order", Reduction::ProductAnyOrder),
];

/// Reads an *action*: a tuple of a call's name and its arguments, such as `("reduce", "sum", 0)`. A
/// reduction with a wire format is a pair, such as `("sum", "int8")`.
pub(crate) fn parse_action(action: &Bound<'_, PyAny>) -> Result<Call> {
    let mut items = ActionItems { action, next: 0 };
    let name = items.take()?;
    Call::from_name(name.extract().map_err(bad_setting)?, &mut items)
}

pub(crate) fn reduction_named(name: &str) -> Option<Reduction> {
    REDUCTIONS.iter().find(|(known, _)| name == *known).map(|&(_, reduction)| reduction)
}

fn parse_op(op: &Bound<'_, PyAny>) -> Result<Reduction> {
    match op.extract::<&str>().ok().and_then(reduction_named) {
        Some(reduction) => Ok(reduction),
        None => {
            let known = REDUCTIONS.map(|(known, _)| known).join(", ");
            Err(invalid(format_args!("op is {op:?}, but must be one of {known}")))
        }
    }
}

pub(crate) fn parse_wire(wire: &Bound<'_, PyAny>) -> Result<WireFormat> {
    let not_a_name =
        |_| invalid(format_args!("wire is {wire:?}, but must be a format's name, such as 'int8'"));
    wire.extract::<&str>().map_err(not_a_name)?.parse()
}

fn bad_setting(cause: PyErr) -> crossrep::Error {
    invalid(format_args!("a setting is not valid: {cause}"))
}

/// The items of an action, in order.
struct ActionItems<'a, 'py> {
    action: &'a Bound<'py, PyAny>,
    next: usize,
}

impl<'py> ActionItems<'_, 'py> {
    fn take(&mut self) -> Result<Bound<'py, PyAny>> {
        let item = self.action.get_item(self.next).map_err(bad_setting)?;
        self.next += 1;
        Ok(item)
    }
}

impl CallArguments for ActionItems<'_, '_> {
    fn reduction(&mut self) -> Result<Reduction> {
        let item = self.take()?;
        if !item.is_exact_instance_of::<PyTuple>() {
            return parse_op(&item);
        }
        let (op, wire) = item.extract().map_err(bad_setting)?;
        parse_op(&op)?.with_wire(parse_wire(&wire)?)
    }

    fn rank(&mut self) -> Result<usize> {
        self.take()?.extract().map_err(bad_setting)
    }

    fn counts(&mut self) -> Result<Vec<usize>> {
        self.take()?.extract().map_err(bad_setting)
    }

    fn pairs(&mut self) -> Result<Vec<(usize, usize)>> {
        self.take()?.extract().map_err(bad_setting)
    }
}

/// Where a call finds one array's input.
enum InputPlace {
    /// The rank only receives.
    Absent,
    Apart(ArrayMemory),
    /// The call runs in place.
    InOutput,
    /// The input overlaps the output in a way that the call cannot work with, so this is a copy of it.
    Copied(Tensor),
}

impl InputPlace {
    /// Finds how an input lies relative to its output.
    fn beside(input: ArrayMemory, output: &ArrayMemory, call: &Call, group: &UntypedGroup) -> Result<Self> {
        let (from, to) = (input.shape.element_type(), output.shape.element_type());
        if from != to {
            return Err(invalid(format_args!("the input is of {from}, but the output is of {to}")));
        }
        if !input.overlaps(output) {
            Ok(Self::Apart(input))
        } else if call.is_in_place(&input.addresses(), &output.addresses(), group.rank(), group.size()) {
            Ok(Self::InOutput)
        } else {
            Tensor::from_bytes(input.shape.clone(), input.bytes()).map(Self::Copied)
        }
    }
}

/// One input and its output.
struct ArrayPair {
    /// The shape that all ranks must agree on.
    shape: Shape,
    input: InputPlace,
    output: Option<ArrayMemory>,
}

impl ArrayPair {
    fn new(
        call: &Call,
        group: &UntypedGroup,
        input: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
    ) -> Result<Self> {
        let input = if input.is_none() { None } else { Some(ArrayMemory::of(input)?) };
        let output = if output.is_none() { None } else { Some(ArrayMemory::writable(output)?) };
        let compared = if call.compares_result_shape() {
            output.as_ref().or(input.as_ref())
        } else {
            input.as_ref().or(output.as_ref())
        };
        let shape = compared.ok_or_else(|| invalid("there is no array"))?.shape.clone();
        let input = match (input, &output) {
            (None, _) => InputPlace::Absent,
            (Some(input), None) => InputPlace::Apart(input),
            (Some(input), Some(output)) => InputPlace::beside(input, output, call, group)?,
        };
        Ok(Self { shape, input, output })
    }

    fn shape_and_buffers(&mut self) -> (&Shape, Buffers<'_>) {
        let output = self.output.as_mut().map_or(&mut [][..], ArrayMemory::bytes_mut);
        let buffers = match &self.input {
            InputPlace::Absent => Buffers::separate(&[], output),
            InputPlace::Apart(memory) => Buffers::separate(memory.bytes(), output),
            InputPlace::InOutput => Buffers::in_place(output),
            InputPlace::Copied(tensor) => Buffers::separate(tensor.as_bytes(), output),
        };
        (&self.shape, buffers)
    }
}

/// A call with its arrays, which it keeps alive.
pub(crate) struct ArrayCall {
    call: Call,
    pairs: Vec<ArrayPair>,
    /// Set for a fused call. It describes the nesting and the shapes of the arrays, which ranks compare.
    layout: Option<String>,
}

impl ArrayCall {
    /// With a layout, `input` and `output` are lists of one length. Any array may be `None` if it is unused.
    pub(crate) fn new(
        group: &UntypedGroup,
        action: &Bound<'_, PyAny>,
        input: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        layout: Option<String>,
    ) -> Result<Self> {
        let call = parse_action(action)?;
        if layout.is_none() {
            let pairs = vec![ArrayPair::new(&call, group, input, output)?];
            return Ok(Self { call, pairs, layout });
        }
        let inputs: Vec<Bound<'_, PyAny>> = input.extract().map_err(invalid)?;
        let outputs: Vec<Bound<'_, PyAny>> = output.extract().map_err(invalid)?;
        let mut pairs = Vec::with_capacity(inputs.len());
        for (input, output) in inputs.iter().zip(&outputs) {
            pairs.push(ArrayPair::new(&call, group, input, output)?);
        }
        check_apart(&pairs)?;
        Ok(Self { call, pairs, layout })
    }

    /// Blocks until the call is over.
    pub(crate) fn make(&mut self, group: &UntypedGroup) -> Result<()> {
        let arrays = self.pairs.iter_mut().map(ArrayPair::shape_and_buffers);
        if let Some(layout) = &self.layout {
            let tensors = arrays.map(|(shape, buffers)| (shape.element_type(), buffers)).collect();
            return group.exchange_fused(&self.call, tensors, layout);
        }
        for (shape, buffers) in arrays {
            group.exchange(&self.call, shape.element_type(), Some(shape), buffers)?;
        }
        Ok(())
    }
}

/// The arrays of a scatter's root, which has one for each rank.
pub(crate) struct ScatteredArrays {
    blocks: Vec<ArrayMemory>,
    output: ArrayMemory,
}

impl ScatteredArrays {
    pub(crate) fn new(blocks: &[Bound<'_, PyAny>], output: &Bound<'_, PyAny>) -> Result<Self> {
        let blocks: Vec<ArrayMemory> = blocks.iter().map(ArrayMemory::of).collect::<Result<_>>()?;
        let output = ArrayMemory::writable(output)?;
        if blocks.iter().any(|block| block.shape != output.shape || block.overlaps(&output)) {
            return Err(invalid("each block must have the output's shape, and lie apart from it"));
        }
        Ok(Self { blocks, output })
    }

    /// Blocks until the call is over.
    pub(crate) fn scatter(&mut self, group: &UntypedGroup) -> Result<()> {
        let blocks = Vec::from_iter(self.blocks.iter().map(ArrayMemory::bytes));
        group.scatter_blocks(self.output.shape.element_type(), &blocks, self.output.bytes_mut())
    }
}

/// Refuses a fused call in which an output overlaps any other array. It would be reduced twice, or read too late.
fn check_apart(pairs: &[ArrayPair]) -> Result<()> {
    struct ArrayExtent {
        addresses: Range<usize>,
        is_written: bool,
    }
    let mut extents = Vec::new();
    for ArrayPair { input, output, .. } in pairs {
        if let Some(output) = output {
            extents.push(ArrayExtent { addresses: output.addresses(), is_written: true });
        }
        if let InputPlace::Apart(input) = input {
            extents.push(ArrayExtent { addresses: input.addresses(), is_written: false });
        }
    }
    extents.retain(|extent| !extent.addresses.is_empty());
    extents.sort_by_key(|extent| extent.addresses.start);
    // The ends of all the arrays so far, and of the outputs among them.
    let mut used_until = 0;
    let mut written_until = 0;
    for ArrayExtent { addresses, is_written } in extents {
        let free_from = if is_written { used_until } else { written_until };
        if addresses.start < free_from {
            return Err(invalid("an output shares its memory with another array of the call"));
        }
        used_until = used_until.max(addresses.end);
        if is_written {
            written_until = addresses.end;
        }
    }
    Ok(())
}
