//! Times the gRPC service against what it is built from: bare gRPC, and embedded ranks.
//!
//! `cargo bench --bench service` does that, and then times what TLS costs. `-- tls` times only the latter, and
//! `-- control` times the control plane instead, and `-- round-trip` prints only the seconds of an empty call.
//! With `-- --quick` a run is small and short, and only shows that it works.
//! The cases take turns in each round, and a time is the median over rounds of the mean over a batch.

mod cipher;
mod control;
mod crowd;
mod echo;
mod programs;
mod sessions;
mod threads;
mod tls;

#[allow(dead_code, missing_docs, unreachable_pub, clippy::all, reason = "the code is generated")]
mod proto {
    tonic::include_proto!("crossrep.v1");
}

use std::process::Command;
use std::time::{Duration, Instant};

use tokio::runtime::Runtime;
use tonic::transport::{Channel, Endpoint};

use self::crowd::Crowd;
use self::programs::{Resident, Small};
use self::proto::rank_service_client::RankServiceClient;
use self::sessions::Pair;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The HTTP/2 settings of the clients and of the echo, which are a worker's.
const STREAM_WINDOW_BYTES: u32 = 8 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;
const FRAME_BYTES_MAX: u32 = 1 << 20;

struct Scale {
    rounds: usize,
    /// The calls in a batch on a small tensor, and on a large one.
    small_calls: u32,
    large_calls: u32,
    large_bytes: usize,
}

fn has_flag(flag: &str) -> bool {
    std::env::args().any(|argument| argument == flag)
}

fn main() -> Result<()> {
    if has_flag("control") {
        return control::report();
    }
    if has_flag("--as-echo") {
        return echo::serve();
    }
    let scale = match has_flag("--quick") {
        true => Scale { rounds: 1, small_calls: 10, large_calls: 1, large_bytes: 5 << 20 },
        false => Scale { rounds: 9, small_calls: 500, large_calls: 4, large_bytes: 64 << 20 },
    };
    if has_flag("round-trip") {
        return print_round_trip(&scale);
    }
    if !has_flag("tls") {
        compare_with_parts(&scale)?;
    }
    tls::compare_with_plain(&scale)
}

/// The mean time of an empty unary call to a bare server.
fn empty_call(bare: &Client, scale: &Scale) -> Result<Duration> {
    let mut empty = RankServiceClient::new(bare.channel.clone());
    bare.mean(scale.small_calls, async || {
        Ok(empty.leave_group(proto::LeaveGroupRequest::default()).await.map(drop)?)
    })
}

fn print_round_trip(scale: &Scale) -> Result<()> {
    let mut echo = echo::start()?;
    let bare = Client::connect(&echo.wait_for("listening on ")?)?;
    let mut times = (0..scale.rounds).map(|_| empty_call(&bare, scale)).collect::<Result<Vec<_>>>()?;
    times.sort();
    println!("{}", times[times.len() / 2].as_secs_f64());
    Ok(())
}

fn compare_with_parts(scale: &Scale) -> Result<()> {
    let mut coordinator =
        Crowd::start(1, |_| crossrep(&["serve", "--workers", "0", "--listen", "127.0.0.1:0"]))?;
    let server = coordinator.wait_for("listening on ")?;
    let mut workers = Crowd::start(2, |_| crossrep(&["worker", "--server", &server]))?;
    workers.wait_for("joined ")?;
    let (mut first, mut second) = (echo::start()?, echo::start()?);
    let echoes = [first.wait_for("listening on ")?, second.wait_for("listening on ")?];

    let (bare, client) = (Client::connect(&echoes[0])?, Client::connect(&server)?);
    let mut small = client.runtime.block_on(Small::new(client.channel.clone()))?;
    compare(
        scale,
        &mut [
            ("an empty unary call to a bare server", &mut || empty_call(&bare, scale)),
            ("a compiled all-reduce of f32[4] on two workers", &mut || {
                client.mean(scale.small_calls, async || small.run().await)
            }),
        ],
    )?;

    println!("an all-reduce of {} MiB on two ranks:", scale.large_bytes >> 20);
    let mut resident = client.runtime.block_on(Resident::new(client.channel.clone(), scale.large_bytes))?;
    compare(
        scale,
        &mut [
            ("embedded ranks", &mut || embedded("shm", scale.large_bytes, &[])),
            ("a program on resident buffers", &mut || {
                client.mean(scale.large_calls, async || resident.run().await)
            }),
        ],
    )?;
    client.runtime.block_on(resident.check())?;

    let mut echo = Pair::echoed(&echoes, scale.large_bytes)?;
    let mut direct = Pair::hosted(&server, true, scale.large_bytes)?;
    let mut relayed = Pair::hosted(&server, false, scale.large_bytes)?;
    compare(
        scale,
        &mut [
            ("a bare echo of those bytes by both", &mut || echo.mean(scale.large_calls)),
            ("hosted ranks", &mut || direct.mean(scale.large_calls)),
            ("hosted ranks, relayed", &mut || relayed.mean(scale.large_calls)),
        ],
    )?;
    [echo, direct, relayed].iter().try_for_each(Pair::check)
}

/// Runs a batch, and returns the mean time of its calls.
type Batch<'a> = &'a mut dyn FnMut() -> Result<Duration>;

/// Prints each case's time, and its ratio to the first. One round goes before, to warm up.
fn compare(scale: &Scale, cases: &mut [(&str, Batch<'_>)]) -> Result<()> {
    compare_medians(scale, cases).map(drop)
}

/// Like [`compare`], and returns the times.
fn compare_medians(scale: &Scale, cases: &mut [(&str, Batch<'_>)]) -> Result<Vec<Duration>> {
    let mut times = vec![Vec::new(); cases.len()];
    for _ in 0..=scale.rounds {
        for ((_, batch), times) in cases.iter_mut().zip(&mut times) {
            times.push(batch()?);
        }
    }
    let mut medians = Vec::new();
    for ((name, _), mut times) in cases.iter().zip(times) {
        times.remove(0);
        times.sort();
        let (least, median, most) = (times[0], times[times.len() / 2], times[times.len() - 1]);
        medians.push(median);
        let ratio = median.div_duration_f64(medians[0]);
        println!("{name:<48} {median:>9.1?} {ratio:>5.2}x   from {least:.1?} to {most:.1?}");
    }
    Ok(medians)
}

fn crossrep(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_crossrep"));
    command.args(arguments).env_clear();
    command
}

/// The command that times an all-reduce on two embedded ranks. It is out of place, as a program is.
fn embedded_command(transport: &str, bytes: usize, variables: &[(&str, String)]) -> Command {
    let mut command = crossrep(&["bench", "all-reduce", "--ranks", "2", "--transport", transport, "--json"]);
    command.arg(format!("--bytes={bytes}")).envs(variables.iter().cloned());
    command
}

fn embedded(transport: &str, bytes: usize, variables: &[(&str, String)]) -> Result<Duration> {
    let output = embedded_command(transport, bytes, variables).output()?;
    let line: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    Ok(Duration::from_secs_f64(line["time_us"].as_f64().ok_or("bench gave no time")? / 1e6))
}

/// The bytes of f32 values that differ from their neighbours, and add up exactly.
fn ramp(bytes: usize, factor: usize) -> bytes::Bytes {
    (0..bytes / 4).flat_map(|index| ((index % 8191 * factor) as f32).to_le_bytes()).collect::<Vec<_>>().into()
}

/// A connection, driven by whichever one thread uses it.
struct Client {
    runtime: Runtime,
    channel: Channel,
}

impl Client {
    fn connect(url: &str) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let endpoint = Endpoint::from_shared(url.to_owned())?
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES_MAX);
        Ok(Self { channel: runtime.block_on(endpoint.connect())?, runtime })
    }

    fn mean(&self, calls: u32, mut call: impl AsyncFnMut() -> Result<()>) -> Result<Duration> {
        self.runtime.block_on(async {
            let start = Instant::now();
            for _ in 0..calls {
                call().await?;
            }
            Ok(start.elapsed() / calls)
        })
    }
}
