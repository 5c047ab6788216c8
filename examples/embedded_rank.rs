//! An embedded rank that makes the same calls as the clients in `python/`, `node/` and `go/`.

use crossrep::{Collective, CollectiveExt, Communicator, Reduction};

/// 64 MiB of f32.
const LENGTH: usize = 16 << 20;

fn main() -> crossrep::Result<()> {
    let group = Communicator::from_env()?;
    let (rank, size) = (group.rank(), group.world_size());

    let mut ranks = vec![0; size];
    group.all_gather_into(&[rank as i32], &mut ranks)?;
    println!("rust: rank {rank} is among {ranks:?}");

    let ramp = |factor: usize| (0..LENGTH).map(move |index| (index % 1021 * factor) as f32);
    let mut values: Vec<f32> = ramp(rank + 1).collect();
    group.all_reduce(&mut values, Reduction::Sum)?;
    assert!(values.into_iter().eq(ramp(size * (size + 1) / 2)), "the sum is wrong");
    println!("rust: 64 MiB summed over {size} ranks");
    group.close()
}
