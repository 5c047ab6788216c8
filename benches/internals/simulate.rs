//! The planner's picks for large groups, replayed on a virtual clock. Nothing here is a measurement.

use std::time::Duration;

use bytesize::ByteSize;

use crate::collective::simulator::{lower_bounds, simulate};
use crate::collective::{Network, Op, Planner, Topology};
use crate::kernel::Reduction::{Sum, SumAnyOrder};
use crate::tensor::ElementType::{self, Bf16, F32};

/// Makes an op from the elements in the larger of its buffers, and in one rank's block of that.
type Call = fn(usize, usize) -> Op;

const CALLS: [(&str, ElementType, Call); 8] = [
    ("all-reduce", F32, |count, _| Op::AllReduce { count, reduction: Sum }),
    ("all-reduce of bf16", Bf16, |count, _| Op::AllReduce { count, reduction: Sum }),
    ("all-reduce, any order", F32, |count, _| Op::AllReduce { count, reduction: SumAnyOrder }),
    ("reduce-scatter", F32, |_, count| Op::ReduceScatter { count, reduction: Sum }),
    ("reduce-scatter, any order", F32, |_, count| Op::ReduceScatter { count, reduction: SumAnyOrder }),
    ("all-gather", F32, |_, count| Op::AllGather { count }),
    ("all-to-all", F32, |_, count| Op::AllToAll { count }),
    ("broadcast", F32, |count, _| Op::Broadcast { count, root: 0 }),
];

pub(crate) fn report(is_quick: bool) {
    // Ranks, and how many share a host.
    let groups: &[(usize, usize)] =
        if is_quick { &[(8, 1)] } else { &[(8, 1), (64, 8), (512, 1), (4096, 8)] };
    let names = groups.iter().map(|(ranks, per_host)| format!(" {ranks} ranks, {per_host} a host |"));
    println!(
        "Simulated: the time, its ratio to the larger lower bound (L latency, B bandwidth), and the pick.\n"
    );
    println!("| Op | Size |{}\n| --- | --: |{}", names.collect::<String>(), " --- |".repeat(groups.len()));
    for (name, element_type, call) in CALLS {
        for bytes in [None, Some(1 << 20), Some(256 << 20)] {
            print!("| {name} | {} |", bytes.map_or("least".to_owned(), |bytes| ByteSize(bytes).to_string()));
            let count = bytes.map_or(1, |bytes| bytes as usize / element_type.size());
            for &(ranks, per_host) in groups {
                let topology = Topology::new((0..ranks).map(|rank| rank / per_host));
                print!(" {} |", cell(&call(count, count.div_ceil(ranks)), element_type, &topology));
            }
            println!();
        }
    }
}

fn cell(op: &Op, element_type: ElementType, topology: &Topology) -> String {
    let planner = Planner { op, element_type, topology, network: &Network::ETHERNET };
    let pick = planner.estimates()[0];
    let seconds = simulate(&planner, &pick);
    let (latency, bandwidth) = lower_bounds(&planner).expect("the table has only ops with bounds");
    let (ratio, bound) = (seconds / latency.max(bandwidth), if latency > bandwidth { 'L' } else { 'B' });
    format!("{:.1?}, {ratio:.1}× {bound}, {}", Duration::from_secs_f64(seconds), pick.algorithm)
}
