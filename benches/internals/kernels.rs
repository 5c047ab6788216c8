//! Each reduction of two arrays that are far larger than the cache, beside a copy of one: the quicker of
//! `memcpy` and a copy that writes past the cache.

use std::hint::black_box;
use std::time::Instant;

use crate::error::Result;
use crate::kernel::{Fold, Operands, Reduction, model, stream};
use crate::tensor::{ElementType, Storage};

const ROUNDS: usize = 5;

fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

/// Prints the bytes that each kernel reads and writes in a second, as a share of those that a copy does.
pub(crate) fn report(is_quick: bool) -> Result<()> {
    let bytes = if is_quick { 64 << 10 } else { 128 << 20 };
    let [mut first, mut second, mut output] =
        [Storage::new(bytes)?, Storage::new(bytes)?, Storage::new(bytes)?];
    let (mut random, mut copy_times) = (fastrand::Rng::with_seed(1), Vec::new());
    println!("| Type | {} |", Reduction::IN_ORDER.map(|reduction| reduction.to_string()).join(" | "));
    println!("| --- |{}", " --: |".repeat(Reduction::IN_ORDER.len()));
    for element_type in ElementType::ALL.into_iter().filter(|&kind| Fold::new(Reduction::Sum, kind).is_ok()) {
        for input in [&mut first, &mut second] {
            let pattern = model::random(&mut random, element_type, 4096);
            input
                .chunks_mut(pattern.as_bytes().len())
                .for_each(|chunk| chunk.copy_from_slice(pattern.as_bytes()));
        }
        let get = |index: usize| Some(if index == 0 { &*first } else { &*second });
        let share = |reduction| {
            let Ok(fold) = Fold::new(reduction, element_type) else { return String::new() };
            let mut shares = [(); ROUNDS].map(|()| {
                let plain = seconds(|| black_box(&mut output).copy_from_slice(&first));
                let copying = plain.min(seconds(|| stream::copy(&first, black_box(&mut output))));
                let folding = seconds(|| {
                    fold.apply(Operands { count: 2, ranks: 2, streams: true, get: &get }, &mut output)
                });
                copy_times.push(copying);
                (3.0 / folding) / (2.0 / copying)
            });
            shares.sort_by(f64::total_cmp);
            format!("{:.0}%", 100.0 * shares[ROUNDS / 2])
        };
        println!("| {element_type} | {} |", Reduction::IN_ORDER.map(share).join(" | "));
    }
    copy_times.sort_by(f64::total_cmp);
    println!(
        "\nA copy reads and writes {:.1} GB/s.\n",
        2.0 * bytes as f64 / copy_times[copy_times.len() / 2] / 1e9
    );
    Ok(())
}
