//! Callbacks, through the Rust client and the command.

use std::sync::Arc;

use crossrep::graph::{Builder, Comparison, Graph};
use crossrep::{ElementType, Shape, Tensor};
use parking_lot::Mutex;
use rustix::process::Signal;

use super::{Folder, connect};
use crate::harness::{Cluster, Relay, run};

/// Each of two replicas counts up to `end`, and passes every number to the client.
fn counting(end: u32) -> Graph {
    let builder = Builder::new("count", 2);
    let scalar = Shape::new(ElementType::U32, &[]).unwrap();
    let number = |value: u32| Tensor::new(&[], &[value]).unwrap();
    let condition = builder.function("more", |f| {
        f.compare(f.parameter(scalar.clone()), Comparison::Lt, f.constant(number(end)))
    });
    let body = builder.function("step", |f| {
        let count = f.parameter(scalar.clone());
        f.callback("count", count);
        f.add(count, f.constant(number(1)))
    });
    builder.build(builder.while_loop(builder.constant(number(0)), &condition, &body)).unwrap()
}

#[test]
fn every_callback_comes_once_and_in_order_though_the_connection_is_reset() {
    const END: u32 = 6000;
    let cluster = Cluster::start(2, &[]);
    let relay = Relay::to(&cluster.url);
    let seen = Arc::new(Mutex::new([Vec::new(), Vec::new()]));
    let record = Arc::clone(&seen);
    let client = connect(&relay.url()).with_callbacks(move |values| {
        let count = values.tensors[0].as_slice::<u32>()?[0];
        record.lock()[values.device].push(count);
        if (values.device, count) == (1, 3) {
            relay.reset();
        }
        Ok(())
    });
    client.run(&counting(END), []).unwrap();
    assert!(seen.lock().iter().all(|counts| counts.iter().copied().eq(0..END)));
}

#[test]
fn a_run_that_is_tried_again_repeats_no_callback() {
    const END: u32 = 20_000;
    for kills_coordinator in [false, true] {
        let cluster = Arc::new(Mutex::new(Cluster::start(2, &[])));
        let seen = Arc::new(Mutex::new([Vec::new(), Vec::new()]));
        let (record, victims) = (Arc::clone(&seen), Arc::clone(&cluster));
        let client = connect(&cluster.lock().url).with_callbacks(move |values| {
            let mut record = record.lock();
            record[values.device].push(values.tensors[0].as_slice::<u32>()?[0]);
            if values.device == 1 && record[1].len() == 4 {
                let mut cluster = victims.lock();
                if kills_coordinator {
                    cluster.restart(&["--warm-up=2m"]);
                } else {
                    cluster.workers[0].signal(Signal::KILL);
                }
            }
            Ok(())
        });
        client.run(&counting(END), []).unwrap();
        assert!(seen.lock().iter().all(|counts| counts.iter().copied().eq(0..END)), "{kills_coordinator}");
    }
}

#[test]
fn the_command_prints_callbacks_to_standard_error() {
    let folder = Folder::new();
    counting(2).save(folder.file("count.textproto")).unwrap();
    let outcome = run(&mut folder.crossrep(&["run", "count.textproto"]));
    let of_second = Vec::from_iter(outcome.stderr.lines().filter(|line| line.starts_with("device 1")));
    assert_eq!(of_second, ["device 1: count: u32[] 0", "device 1: count: u32[] 1"]);
    assert!(outcome.success().contains("replica 1: u32[] 2"));
}
