//! The `crossrep` command. Each subcommand has a file or a folder, with its `Args` and its `run`.
//!
//! The doc comments on flags and subcommands are the text of `--help`.

mod bench;
mod bench_internals;
mod buffers;
mod cancel;
mod check;
mod collector;
mod drain;
mod flags;
mod free;
mod job;
mod kubernetes;
mod launch;
mod log_queue;
mod monitoring;
mod names;
mod offer;
mod output;
mod run;
mod runs;
mod security;
mod serve;
mod sharing;
mod signals;
mod status;
mod straggler;
pub mod telemetry;
mod worker;

use std::ffi::OsString;
use std::io::Write;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use tracing::level_filters::LevelFilter;

use self::log_queue::LogQueue;
use self::telemetry::{LogFormat, TelemetryArgs};
use crate::error::{Error, Result};
pub use crate::system::heap::CountingAllocator;
use crate::system::limits;

/// XLA's cross-replica ops on a pool of workers.
#[derive(Parser)]
#[command(name = "crossrep", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    telemetry: TelemetryArgs,
}

#[derive(Subcommand)]
enum Command {
    /// Run a coordinator, with workers inside it
    Serve(serve::Args),
    /// Run a worker that joins a coordinator's pool
    Worker(worker::Args),
    /// Run a program, on a cluster or inside this process
    Run(run::Args),
    /// Verify a program, and show its groups, algorithms and bytes moved
    Check(check::Args),
    /// Show a cluster's workers, groups and runs
    Status(status::Args),
    /// List a cluster's runs, newest first
    Runs(runs::Args),
    /// Stop runs
    Cancel(cancel::Args),
    /// List a cluster's buffers, oldest first
    Buffers(buffers::Args),
    /// Free buffers
    Free(free::Args),
    /// Publish a tensor file as the next version of a name
    Put(names::PutArgs),
    /// Fetch a version of a name
    Get(names::GetArgs),
    /// List names, a name's versions or a version's tensors
    Ls(names::ListArgs),
    /// Delete names or versions
    Rm(names::RemoveArgs),
    /// Let a worker finish its runs, hand over its buffers and exit
    Drain(drain::Args),
    /// Run a command as each rank of one group on this machine
    Launch(launch::Args),
    /// Time a collective between processes on this machine
    Bench(bench::Args),
    /// Report on the kernels and the schedules
    #[command(hide = true)]
    BenchInternals(bench_internals::Args),
}

/// Runs a command line, whose first item is the program's name, and returns the exit status.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let matches = without_empty_variables(Cli::command()).try_get_matches_from(arguments);
    let cli = match matches.and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(cli) => cli,
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    // A server must go on though nobody reads its log.
    let is_server = matches!(cli.command, Command::Serve(_) | Command::Worker(_));
    let log = is_server.then(LogQueue::start).and_then(Result::ok);
    let exit_status = execute(cli, log.as_ref());
    log.inspect(LogQueue::flush);
    exit_status
}

/// Runs a command, and returns the exit status. Its log goes through `log` if there is one.
fn execute(cli: Cli, log: Option<&LogQueue>) -> u8 {
    // The name under which spans are exported, and the default level of the log.
    let (service, level) = match cli.command {
        Command::Serve(_) => ("crossrep-coordinator", LevelFilter::INFO),
        Command::Worker(_) => ("crossrep-worker", LevelFilter::INFO),
        _ => ("crossrep-client", LevelFilter::WARN),
    };
    // Prints an error, as a JSON log line if that is what the reader of standard error expects.
    let fail = |error: &Error, exit_status: u8| {
        match cli.telemetry.log_format {
            LogFormat::Json if tracing::enabled!(tracing::Level::ERROR) => tracing::error!("{error}"),
            _ if let Some(log) = log => log.push(format!("error: {error}\n")),
            _ => drop(writeln!(std::io::stderr(), "error: {error}")),
        }
        exit_status
    };
    // It sends its last spans when it is dropped, so it must live until the end.
    let _exporter = match cli.telemetry.start(service, level, log.cloned()) {
        Ok(exporter) => exporter,
        Err(error) => return fail(&error, 1),
    };
    limits::raise_descriptor_limit();
    let outcome = match cli.command {
        Command::Serve(args) => serve::run(args),
        Command::Worker(args) => worker::run(args),
        Command::Run(args) => run::run(args),
        Command::Check(args) => check::run(args),
        Command::Status(args) => status::run(args),
        Command::Runs(args) => runs::run(args),
        Command::Cancel(args) => cancel::run(args),
        Command::Buffers(args) => buffers::run(args),
        Command::Free(args) => free::run(args),
        Command::Put(args) => names::put(args),
        Command::Get(args) => names::get(args),
        Command::Ls(args) => names::list(args),
        Command::Rm(args) => names::remove(args),
        Command::Drain(args) => drain::run(args),
        Command::Launch(args) => match launch::run(args) {
            Ok(Some(failure)) => return fail(&failure.error, failure.exit_status),
            outcome => outcome.map(drop),
        },
        Command::Bench(args) => bench::run(args),
        Command::BenchInternals(args) => bench_internals::run(args),
    };
    outcome.map_or_else(|error| fail(&error, 1), |()| 0)
}

/// Makes the command ignore environment variables that are set but empty, as the library does.
fn without_empty_variables(command: clap::Command) -> clap::Command {
    let is_empty = |name: &std::ffi::OsStr| std::env::var_os(name).is_some_and(|value| value.is_empty());
    let forget = |flag: clap::Arg| if flag.get_env().is_some_and(is_empty) { flag.env(None) } else { flag };
    command.mut_args(forget).mut_subcommands(without_empty_variables)
}

/// Runs a subcommand's async part on a new runtime. It does not wait for blocking tasks that are still running at the
/// end.
fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    block_on_runtime(shared_runtime(), work)
}

/// A runtime for a server with several clients.
fn shared_runtime() -> tokio::runtime::Builder {
    /// A busy runtime looks for new input after this many turns of its tasks. A turn that moves a tensor takes about a
    /// millisecond, so tokio's 61 would delay every message of every other client.
    const EVENT_INTERVAL: u32 = 4;
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.event_interval(EVENT_INTERVAL);
    runtime
}

/// Like [`block_on`], with a choice of runtime.
fn block_on_runtime<T>(
    mut runtime: tokio::runtime::Builder,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let runtime = runtime.enable_all().build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}

/// Writes results to standard output. It is no failure if the reader closes the pipe early, as `head` does.
fn print(write: impl FnOnce(&mut dyn Write) -> std::io::Result<()>) -> Result<()> {
    let mut output = std::io::BufWriter::new(std::io::stdout().lock());
    match write(&mut output).and_then(|()| output.flush()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
