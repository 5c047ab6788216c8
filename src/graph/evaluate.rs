//! Runs one device's part of a program.

use super::Program;
use super::call::Caller;
use super::program::{Action, Step};
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result, counted, named, require};
use crate::tensor::Tensor;

/// Blocks until the device has its results. The engine's roster must be the program's devices, in order.
pub(crate) fn evaluate(
    program: &Program,
    device: usize,
    arguments: &[Tensor],
    engine: &mut Engine,
) -> Result<Vec<Tensor>> {
    check_arguments(program, arguments)?;
    let body = program.entry();
    let mut slots: Vec<Option<Tensor>> = vec![None; body.shapes.len()];
    let mut evaluator = Evaluator { program, device, arguments, engine };
    for (index, step) in body.steps.iter().enumerate() {
        let inputs: Vec<&Tensor> = step.inputs.iter().map(|&slot| live(&slots[slot])).collect();
        let outputs = evaluator.step(index, step, &inputs).map_err(|error| evaluator.explain(error, step))?;
        step.outputs.clone().zip(outputs).for_each(|(slot, output)| slots[slot] = Some(output));
        step.frees.iter().for_each(|&slot| slots[slot] = None);
    }
    Ok(body.results.iter().map(|&slot| live(&slots[slot]).clone()).collect())
}

fn live(slot: &Option<Tensor>) -> &Tensor {
    slot.as_ref().expect("an array is kept until its last use")
}

fn check_arguments(program: &Program, arguments: &[Tensor]) -> Result<()> {
    let parameters = program.parameters();
    require!(
        arguments.len() == parameters.len(),
        "the program takes {}, but got {}",
        counted(parameters.len(), "argument"),
        arguments.len()
    );
    parameters.iter().zip(arguments).try_for_each(|(parameter, argument)| {
        let check = || {
            let (expected, found) = (&parameter.shape, argument.shape());
            require!(found == expected, "the parameter is {expected}, but its argument is {found}");
            Ok(())
        };
        check().map_err(|error: Error| error.at_node(&parameter.name))
    })
}

struct Evaluator<'a> {
    program: &'a Program,
    device: usize,
    arguments: &'a [Tensor],
    engine: &'a mut Engine,
}

impl Evaluator<'_> {
    fn step(&mut self, index: usize, step: &Step, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        self.engine.signal().check()?;
        let shape = &self.program.entry().shapes[step.outputs.start];
        let computed = |kernel: &dyn Fn(&mut [u8])| {
            Tensor::build(shape.clone(), |output| {
                kernel(output);
                Ok(())
            })
        };
        let output = match &step.action {
            &Action::Argument(number) => self.arguments[number].clone(),
            Action::Constant(tensor) => tensor.clone(),
            Action::ReplicaId => Tensor::new(&[], &[self.program.grid().replica_of(self.device) as u32])?,
            Action::PartitionId => Tensor::new(&[], &[self.program.grid().partition_of(self.device) as u32])?,
            Action::Unary(kernel) => computed(&|output| kernel(inputs[0].as_bytes(), output))?,
            Action::Binary(kernel) => {
                computed(&|output| kernel(inputs[0].as_bytes(), inputs[1].as_bytes(), output))?
            }
            Action::Exchange(exchange) => {
                match Caller::new(self.engine, exchange.groups(), self.device, index) {
                    Some(mut caller) => return exchange.run(inputs, shape, &mut caller),
                    None => Tensor::zeros(shape.clone())?,
                }
            }
        };
        Ok(vec![output])
    }

    fn explain(&self, error: Error, step: &Step) -> Error {
        let signal = self.engine.signal();
        let awaited = signal.waiting_for();
        if signal.check().is_ok() || awaited.is_empty() {
            return error.at_node(&step.node);
        }
        let error = error.context(format_args!("waiting for {}", named("device", &awaited)));
        let late = error.kind() == ErrorKind::Timeout && error.ranks().is_empty();
        if late { error.blaming(awaited) } else { error }.at_node(&step.node)
    }
}
