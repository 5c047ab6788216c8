//! The planner's picks for large groups, replayed on a virtual clock. Nothing here is a measurement.

use std::time::Duration;

use bytesize::ByteSize;

use crate::collective::simulator::{lower_bounds, simulate};
use crate::collective::{Network, Op, Planner, Topology};
use crate::kernel::Reduction;
use crate::tensor::ElementType;

/// Makes an op from the elements in the larger of its buffers, and in one rank's block of that.
type Call = fn(usize, usize) -> Op;

const CALLS: [(&str, Call); 6] = [
    ("all-reduce", |count, _| Op::AllReduce { count, reduction: Reduction::Sum }),
    ("all-reduce, any order", |count, _| Op::AllReduce { count, reduction: Reduction::SumAnyOrder }),
    ("reduce-scatter", |_, count| Op::ReduceScatter { count, reduction: Reduction::Sum }),
    ("all-gather", |_, count| Op::AllGather { count }),
    ("all-to-all", |_, count| Op::AllToAll { count }),
    ("broadcast", |count, _| Op::Broadcast { count, root: 0 }),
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
    for (name, call) in CALLS {
        for bytes in [16, 1 << 20, 256 << 20] {
            print!("| {name} | {} |", ByteSize(bytes as u64));
            for &(ranks, per_host) in groups {
                let op = call(bytes / 4, (bytes / 4usize).div_ceil(ranks));
                print!(" {} |", cell(&op, &Topology::new((0..ranks).map(|rank| rank / per_host))));
            }
            println!();
        }
    }
}

fn cell(op: &Op, topology: &Topology) -> String {
    let planner = Planner { op, element_type: ElementType::F32, topology, network: &Network::ETHERNET };
    let pick = planner.estimates()[0];
    let (seconds, (latency, bandwidth)) = (simulate(&planner, &pick), lower_bounds(&planner));
    let (ratio, bound) = (seconds / latency.max(bandwidth), if latency > bandwidth { 'L' } else { 'B' });
    format!("{:.1?}, {ratio:.1}× {bound}, {}", Duration::from_secs_f64(seconds), pick.algorithm)
}
