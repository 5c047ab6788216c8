//! The arguments of a run, and their check against a program's parameters.

use std::sync::Arc;

use super::handles::Buffer;
use super::leases::BufferLease;
use super::names::NamedTensor;
use super::prepared::PreparedProgram;
use super::value::Value;
use crate::error::{Result, counted, require};
use crate::wire::proto::v1;

/// What a parameter gets. Make one with `.into()` from a [`Tensor`](crate::tensor::Tensor) for all devices, a `Vec` with a tensor for
/// each, a [`Value`], a [`Buffer`] or a [`NamedTensor`]. No data is copied.
#[derive(Clone, Debug)]
pub struct Argument(pub(super) Operand<Buffer>);

/// What a run takes for one parameter.
#[derive(Clone, Debug)]
pub(super) enum Operand<B> {
    Given(Location<B>),
    /// The cluster finds it, and checks it against its parameter.
    Named(v1::NamedTensor),
}

/// Where a value is: in this process, or in a buffer on the workers.
#[derive(Clone, Debug)]
pub(super) enum Location<B> {
    Local(Value),
    Resident(B),
}

impl<V: Into<Value>> From<V> for Argument {
    fn from(value: V) -> Self {
        Self(Operand::Given(Location::Local(value.into())))
    }
}

impl From<Buffer> for Argument {
    fn from(buffer: Buffer) -> Self {
        Self(Operand::Given(Location::Resident(buffer)))
    }
}

impl From<&Buffer> for Argument {
    fn from(buffer: &Buffer) -> Self {
        buffer.clone().into()
    }
}

impl From<&NamedTensor> for Argument {
    fn from(tensor: &NamedTensor) -> Self {
        Self(Operand::Named(tensor.message.clone()))
    }
}

/// An argument inside a call.
pub(super) type RunOperand = Operand<Arc<BufferLease>>;

/// A value inside a call. It holds a lease and not a [`Buffer`], which keeps the client's runtime alive
/// and so must not be dropped on that runtime.
pub(super) type RunValue = Location<Arc<BufferLease>>;

/// Checks the arguments against the program's parameters.
///
/// It also returns the handles among them, which the calling thread must hold until the call ends: one may be the last
/// reference to another client.
pub(super) fn bind(
    program: &PreparedProgram,
    arguments: impl IntoIterator<Item = Argument>,
) -> Result<(Vec<RunOperand>, Vec<Buffer>)> {
    let signature = &program.signature;
    let arguments: Vec<_> = arguments.into_iter().collect();
    let (count, given) = (signature.parameters.len(), arguments.len());
    require!(given == count, "the program takes {}, but got {given}", counted(count, "argument"));
    for (Argument(operand), parameter) in arguments.iter().zip(&signature.parameters) {
        let fit = match operand {
            Operand::Given(Location::Local(value)) => program.check(parameter, value),
            Operand::Given(Location::Resident(buffer)) => {
                buffer.lease.layout.check(parameter, signature.device_count())
            }
            Operand::Named(_) => Ok(()),
        };
        fit.map_err(|error| parameter.blame(error))?;
    }
    Ok(detach(arguments))
}

/// Parts the arguments from the handles among them, which the calling thread must hold as for [`bind`].
pub(super) fn detach(arguments: Vec<Argument>) -> (Vec<RunOperand>, Vec<Buffer>) {
    let mut handles = Vec::new();
    let operands = arguments.into_iter().map(|Argument(operand)| match operand {
        Operand::Given(Location::Local(value)) => Operand::Given(Location::Local(value)),
        Operand::Given(Location::Resident(buffer)) => {
            let lease = Arc::clone(&buffer.lease);
            handles.push(buffer);
            Operand::Given(Location::Resident(lease))
        }
        Operand::Named(tensor) => Operand::Named(tensor),
    });
    (operands.collect(), handles)
}
