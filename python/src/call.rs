//! A collective with all its arguments, which any thread can make without the GIL.

use crossrep::bindings::{self, Buffers, Verb};
use crossrep::{Collective, Reduction, Result, Shape, Tensor};
use pyo3::prelude::*;

use crate::errors::invalid;
use crate::span::Span;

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

enum Action {
    Plain(Verb<'static>),
    Ragged(Vec<usize>, Vec<usize>),
    Permute(Vec<(usize, usize)>),
}

impl Action {
    /// Takes a tuple of a name and that call's settings.
    fn of(action: &Bound<'_, PyAny>) -> PyResult<Result<Self>> {
        let (name, setting) = (action.get_item(0)?, |place: usize| action.get_item(place));
        let name = name.extract::<&str>()?;
        let plain = match name {
            "all_reduce" | "reduce" | "reduce_scatter" => {
                let op = setting(1)?;
                let found =
                    REDUCTIONS.iter().find(|(known, _)| op.extract::<&str>().is_ok_and(|op| op == *known));
                let Some(&(_, reduction)) = found else {
                    let known = REDUCTIONS.map(|(known, _)| known).join(", ");
                    return Ok(Err(invalid(format_args!("op is {op:?}, but must be one of {known}"))));
                };
                match name {
                    "all_reduce" => Verb::AllReduce(reduction),
                    "reduce" => Verb::Reduce(reduction, setting(2)?.extract()?),
                    _ => Verb::ReduceScatter(reduction),
                }
            }
            "broadcast" => Verb::Broadcast(setting(1)?.extract()?),
            "gather" => Verb::Gather(setting(1)?.extract()?),
            "scatter" => Verb::Scatter(setting(1)?.extract()?),
            "all_gather" => Verb::AllGather,
            "all_to_all" => Verb::AllToAll,
            "all_to_all_ragged" => {
                return Ok(Ok(Self::Ragged(setting(1)?.extract()?, setting(2)?.extract()?)));
            }
            _ => return Ok(Ok(Self::Permute(setting(1)?.extract()?))),
        };
        Ok(Ok(Self::Plain(plain)))
    }

    fn verb(&self) -> Verb<'_> {
        match self {
            Self::Plain(verb) => *verb,
            Self::Ragged(send_counts, receive_counts) => Verb::AllToAllRagged { send_counts, receive_counts },
            Self::Permute(pairs) => Verb::Permute(pairs),
        }
    }
}

enum Input {
    /// The rank only receives.
    Absent,
    Apart(Span),
    InOutput,
    /// It overlapped the output in a way that the call cannot work with.
    Copied(Tensor),
}

struct Operand {
    /// What all ranks must share.
    shape: Shape,
    input: Input,
    output: Option<Span>,
}

impl Operand {
    fn new(
        verb: Verb<'_>,
        group: &dyn Collective,
        input: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
    ) -> Result<Self> {
        let input = (!input.is_none()).then(|| Span::of(input)).transpose()?;
        let output = (!output.is_none()).then(|| Span::writable(output)).transpose()?;
        let sides = if let Verb::Scatter(_) = verb { [&output, &input] } else { [&input, &output] };
        let shape =
            sides.into_iter().flatten().next().ok_or_else(|| invalid("there is no array"))?.shape.clone();
        let input = match (input, &output) {
            (None, _) => Input::Absent,
            (Some(input), None) => Input::Apart(input),
            (Some(input), Some(output)) => Input::beside(input, output, verb, group)?,
        };
        Ok(Self { shape, input, output })
    }

    fn buffers(&mut self) -> (&Shape, Buffers<'_>) {
        let output = self.output.as_mut().map_or(&mut [][..], Span::bytes_mut);
        let buffers = match &self.input {
            Input::Absent => Buffers::separate(&[], output),
            Input::Apart(span) => Buffers::separate(span.bytes(), output),
            Input::InOutput => Buffers::in_place(output),
            Input::Copied(tensor) => Buffers::separate(tensor.as_bytes(), output),
        };
        (&self.shape, buffers)
    }
}

impl Input {
    fn beside(input: Span, output: &Span, verb: Verb<'_>, group: &dyn Collective) -> Result<Self> {
        let (read, written) = (input.addresses(), output.addresses());
        if input.shape.element_type() != output.shape.element_type() {
            let (from, to) = (input.shape.element_type(), output.shape.element_type());
            return Err(invalid(format_args!("the input is of {from}, but the output is of {to}")));
        }
        let is_in_place = match verb {
            Verb::AllReduce(_)
            | Verb::Reduce(..)
            | Verb::Broadcast(_)
            | Verb::AllToAll
            | Verb::Permute(_) => read == written,
            _ => false,
        };
        let is_own_block = verb == Verb::AllGather
            && read.start == written.start + group.rank() * read.len()
            && read.len().checked_mul(group.world_size()) == Some(written.len());
        Ok(match read.start < written.end && written.start < read.end {
            false => Self::Apart(input),
            true if is_in_place || is_own_block => Self::InOutput,
            true => Self::Copied(Tensor::from_bytes(input.shape.clone(), input.bytes())?),
        })
    }
}

pub(crate) struct Call {
    action: Action,
    operands: Vec<Operand>,
    /// Set if the call is fused.
    layout: Option<String>,
}

impl Call {
    /// With a layout, `input` and `output` are lists of one length. Any array may be `None` if it is unused.
    pub(crate) fn new(
        group: &dyn Collective,
        action: &Bound<'_, PyAny>,
        input: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        layout: Option<String>,
    ) -> Result<Self> {
        let action = Action::of(action)
            .map_err(|cause| invalid(format_args!("a setting is not valid: {cause}")))??;
        let operand = |input: &_, output: &_| Operand::new(action.verb(), group, input, output);
        let operands = if layout.is_some() {
            let [inputs, outputs] =
                [input, output].map(|list| list.extract::<Vec<Bound<'_, PyAny>>>().map_err(invalid));
            let pairs = inputs?.into_iter().zip(outputs?);
            check_apart(pairs.map(|(input, output)| operand(&input, &output)).collect::<Result<_>>()?)?
        } else {
            vec![operand(input, output)?]
        };
        Ok(Self { action, operands, layout })
    }

    pub(crate) fn make(&mut self, group: &dyn Collective) -> Result<()> {
        let (verb, mut operands) = (self.action.verb(), self.operands.iter_mut().map(Operand::buffers));
        if let Some(layout) = &self.layout {
            let operands = operands.map(|(shape, buffers)| (shape.element_type(), buffers));
            return bindings::fused(group, verb, operands.collect(), layout);
        }
        operands.try_for_each(|(shape, buffers)| {
            bindings::exchange(group, verb, shape.element_type(), Some(shape), buffers)
        })
    }
}

/// An output that shared memory with another array of a fused call would be reduced twice, or read too late.
fn check_apart(operands: Vec<Operand>) -> Result<Vec<Operand>> {
    let mut spans = Vec::new();
    for Operand { input, output, .. } in &operands {
        spans.extend(output.iter().map(|span| (span.addresses(), true)));
        if let Input::Apart(span) = input {
            spans.push((span.addresses(), false));
        }
    }
    spans.retain(|(addresses, _)| !addresses.is_empty());
    spans.sort_by_key(|(addresses, _)| addresses.start);
    let (mut used_until, mut written_until) = (0, 0);
    for (addresses, is_written) in spans {
        if addresses.start < if is_written { used_until } else { written_until } {
            return Err(invalid("an output shares its memory with another array of the call"));
        }
        used_until = used_until.max(addresses.end);
        written_until = if is_written { addresses.end } else { written_until };
    }
    Ok(operands)
}
