//! Probes, metrics, logs, spans, timelines and stragglers.

mod metrics;
mod prometheus;
mod stragglers;
mod traces;

use std::io::{Read, Write};
use std::net::TcpStream;

use crossrep::client::Client;
use serde_json::Value;

use crate::harness::{Cluster, Process, crossrep, run, wait_for};
use crate::programs::{connect, example, sum_graph, vector};

pub(crate) const METRICS: &str = "--metrics-listen=127.0.0.1:0";
/// It holds all that has a meaning in a label, in JSON or on a terminal, and that a name may hold.
const ODD_NAME: &str = "a\"} 1 \\n {{b}} <i>\u{202e}é";

/// The status code and the body. None if nothing listens yet.
fn get(authority: &str, path: &str) -> Option<(u16, String)> {
    let (mut socket, mut answer) = (TcpStream::connect(authority).ok()?, String::new());
    write!(socket, "GET {path} HTTP/1.0\r\n\r\n").ok()?;
    socket.read_to_string(&mut answer).ok()?;
    Some((answer.get(9..12)?.parse().ok()?, answer.split_once("\r\n\r\n")?.1.to_owned()))
}

fn port_of(process: &mut Process) -> String {
    process.wait_for_log("metrics and probes are at http://")
}

/// The sample with exactly this name and these labels.
pub(crate) fn sample(process: &mut Process, series: &str) -> Option<f64> {
    let (_, text) = get(&port_of(process), "/metrics")?;
    text.lines().find_map(|line| {
        line.strip_prefix("crossrep_")?.strip_prefix(series)?.strip_prefix(' ')?.parse().ok()
    })
}

/// Two workers with a slot each, which reach each other by TCP.
fn monitored_cluster(flags: &[&str]) -> Cluster {
    let mut cluster = Cluster::serve(&[flags, &[METRICS]].concat());
    (0..2).for_each(|_| cluster.add_worker(&[flags, &[METRICS, "--slots=1", "--transport=tcp"]].concat()));
    cluster
}

fn sum(client: &Client, len: usize) {
    client.run(&sum_graph(2, len), [vector(len, |index| index).into()]).unwrap();
}
