//! What a rank needs besides its tensors.

use super::*;

const MIB: usize = 1 << 20;

fn resident_bytes(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    value.trim_matches([':', '\t', ' ', 'k', 'B']).parse::<usize>().unwrap() << 10
}

#[test]
fn scratch_memory_does_not_grow_with_the_tensor() {
    const RANKS: usize = 4;
    let script = Script::new(|| {
        let (mut input, mut output) = (vec![1f64; 64 * MIB / 8], vec![1f64; 64 * MIB / 8]);
        let (before, code_before) = (resident_bytes("VmRSS"), resident_bytes("RssFile"));
        let group = Communicator::from_env().unwrap();
        for bytes in [1 << 10, 64 << 10, MIB, 4 * MIB, 64 * MIB] {
            let (input, output) = (&mut input[..bytes / 8], &mut output[..bytes / 8]);
            let block = input.len() / RANKS;
            group.all_reduce_into(input, output, Reduction::Sum).unwrap();
            group.all_reduce(output, Reduction::SumAnyOrder).unwrap();
            group.reduce_scatter_into(output, &mut input[..block], Reduction::Mean).unwrap();
            group.all_gather_into(&input[..block], output).unwrap();
            group.all_to_all(output).unwrap();
            group.broadcast(output, 1).unwrap();
            assert_eq!((output[0], output[output.len() - 1]), (16.0, 16.0));
            input[..block].fill(1.0);
        }
        group.close().unwrap();
        // The pages of code that the calls have touched are no scratch, and depend on how the test was linked.
        let code = resident_bytes("RssFile") - code_before;
        let extra = resident_bytes("VmHWM") - before - code;
        println!("{:.1} MiB besides the tensors and {} MiB of code", extra as f64 / MIB as f64, code / MIB);
        assert!(extra < (20 + RANKS - 1) * MIB, "{} MiB", extra / MIB);
    });
    for transport in ["shm", "tcp"] {
        let cluster = Cluster::serve(&[]);
        for mut rank in start_ranks(&script, &cluster, RANKS, transport) {
            println!("{transport}: {}", rank.wait().success().lines().last().unwrap());
        }
    }
}

#[test]
fn a_tensor_may_pass_four_gibibytes() {
    const LENGTH: usize = (4096 + 3) * MIB / 8 + 1;
    const MARKED: [usize; 4] = [0, 2048 * MIB / 8, 4096 * MIB / 8 + 1, LENGTH - 1];
    let script = Script::new(|| {
        // Rank 1 only reads its tensor, so the pages that it has not marked take no memory.
        let (group, mut values) = (Communicator::from_env().unwrap(), vec![0u64; LENGTH]);
        MARKED.iter().for_each(|&index| values[index] = (index + group.rank()) as u64);
        group.reduce(&mut values, Reduction::Sum, 0).unwrap();
        assert!(group.rank() == 1 || MARKED.iter().all(|&index| values[index] == 2 * index as u64 + 1));
        group.broadcast(&mut values, 1).unwrap();
        assert!(MARKED.iter().all(|&index| values[index] == index as u64 + 1));
        assert!(resident_bytes("VmHWM") < [LENGTH * 8, 0][group.rank()] + 64 * MIB);
    });
    let cluster = Cluster::serve(&[]);
    start_ranks(&script, &cluster, 2, "auto").iter_mut().for_each(|rank| drop(rank.wait().success()));
}
