//! The digest by which a repeated request finds the results that its first try has left.
//!
//! Workers keep it with those results, and announce it to the next coordinator, which may be of a later release. So its
//! inputs are spelled out here, and depend on no name or layout in the code.

use super::state::{Choice, RunArgument};
use crate::cluster::model::buffer::ReplicationPolicy;
use crate::cluster::model::id::{RequestDigest, ResultDigest};
use crate::security::Owner;
use crate::system::id::Id;
use crate::tensor::Tensor;

/// Identifies a request. It covers all that decides the results, so that a request id that is used again for
/// other work does not get the first results. `program` is the program's own digest.
pub(super) fn request_digest(
    owner: Owner,
    request_id: &str,
    replication: &ReplicationPolicy,
    program: Id,
    arguments: &[RunArgument],
) -> RequestDigest {
    // This text is a fixed format. Its words name nothing in the code.
    let labels: Vec<String> =
        replication.selector.iter().map(|(key, value)| format!("{key:?}: {value:?}")).collect();
    let request = format!(
        "{request_id} Custody {{ copies: {}, selector: {{{}}} }}",
        replication.copies,
        labels.join(", ")
    );
    // A request id holds no control character, so it cannot imitate this. The default owner's digests have no such part.
    let request = if owner == Owner::DEFAULT { request } else { format!("{owner}\n{request}") };
    let values = arguments.iter().flat_map(|argument| match argument {
        RunArgument::Replicated(tensor) => vec![b"replicated", tensor.as_bytes()],
        RunArgument::PerDevice(tensors) => {
            [&b"per device"[..]].into_iter().chain(tensors.iter().map(Tensor::as_bytes)).collect()
        }
        RunArgument::Buffer(id) => vec![b"buffer", bytemuck::bytes_of(&id.0)],
        RunArgument::Chosen(choices) => {
            let parts = choices.iter().flat_map(|choice| match choice {
                Choice::Tensor(tensor) => [&[][..], tensor.as_bytes()],
                Choice::Shard { buffer, shard } => [bytemuck::bytes_of(&buffer.0), bytemuck::bytes_of(shard)],
            });
            [&b"chosen"[..]].into_iter().chain(parts).collect()
        }
        RunArgument::Awaited { run, index } => {
            vec![b"result", bytemuck::bytes_of(&run.0), bytemuck::bytes_of(index)]
        }
    });
    RequestDigest(Id::digest([request.as_bytes(), bytemuck::bytes_of(&program)].into_iter().chain(values)))
}

/// Identifies the result at `index` of a request.
pub(super) fn result_digest(request: RequestDigest, index: usize) -> ResultDigest {
    ResultDigest(Id::digest([bytemuck::bytes_of(&request.0), &index.to_le_bytes()]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_digest_is_the_same_in_every_release() {
        let replication = ReplicationPolicy::new(2, [("zone".to_owned(), "east".to_owned())].into()).unwrap();
        let program = "000102030405060708090a0b0c0d0e0f".parse().unwrap();
        let tensor = |values: &[u8]| Tensor::new(&[values.len()], values).unwrap();
        let arguments = [
            RunArgument::Replicated(tensor(&[1, 2])),
            RunArgument::PerDevice(vec![tensor(&[3]), tensor(&[4])]),
            RunArgument::Buffer(Id::LEAST.into()),
        ];
        let digest =
            |owner: &str| request_digest(owner.parse().unwrap(), "step-7", &replication, program, &arguments);
        assert_eq!(digest("").to_string(), "42e974fb436729d3d471cf448d467c9b");
        assert_eq!(digest("alice").to_string(), "cb8a6c0431dfe6fd7310512bca8ef7b6");
    }
}
