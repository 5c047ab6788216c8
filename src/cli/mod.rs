//! The `crossrep` command, with a file for each subcommand.

mod bench;
mod check;
mod drain;
mod job;
mod launch;
mod run;
mod serve;
mod signals;
mod status;
mod worker;

use std::ffi::OsString;
use std::io::Write;

use clap::{Parser, Subcommand};
use tracing::level_filters::LevelFilter;

use crate::error::{Error, Result};
use crate::system::limits;

/// XLA's cross-replica ops on a pool of workers.
#[derive(Parser)]
#[command(name = "crossrep", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// What to log to standard error: off, error, warn, info, debug or trace
    /// [default: info for serve and worker, else warn]
    #[arg(long, global = true, env = "CROSSREP_LOG", value_name = "LEVEL", display_order = 900)]
    log: Option<LevelFilter>,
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
    /// Let a worker finish its runs, hand over its buffers and exit
    Drain(drain::Args),
    /// Run a command as each rank of one group on this machine
    Launch(launch::Args),
    /// Time a collective between processes on this machine
    Bench(bench::Args),
}

/// Runs a command line, whose first item is the program's name, and returns the exit status.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let cli = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    let is_server = matches!(cli.command, Command::Serve(_) | Command::Worker(_));
    start_logging(cli.log.unwrap_or(if is_server { LevelFilter::INFO } else { LevelFilter::WARN }));
    limits::raise_descriptor_limit();
    let outcome = match cli.command {
        Command::Serve(args) => serve::run(args),
        Command::Worker(args) => worker::run(args),
        Command::Run(args) => run::run(args),
        Command::Check(args) => check::run(args),
        Command::Status(args) => status::run(args),
        Command::Drain(args) => drain::run(args),
        Command::Launch(args) => match launch::run(args) {
            Ok(Some(failure)) => return fail(&failure.error, failure.exit_status),
            outcome => outcome.map(drop),
        },
        Command::Bench(args) => bench::run(args),
    };
    outcome.map_or_else(|error| fail(&error, 1), |()| 0)
}

fn fail(error: &Error, exit_status: u8) -> u8 {
    let _ = writeln!(std::io::stderr(), "error: {error}");
    exit_status
}

fn start_logging(level: LevelFilter) {
    use tracing_subscriber::filter::Targets;
    use tracing_subscriber::prelude::*;
    let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr);
    let filter = Targets::new().with_target("crossrep", level).with_default(level.min(LevelFilter::WARN));
    // This fails only if the process that calls `main` has a subscriber of its own.
    let _ = tracing_subscriber::registry().with(lines).with(filter).try_init();
}

/// Runs a subcommand's async part. Blocking work that is still going on when it ends is left behind.
fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    block_on_runtime(tokio::runtime::Builder::new_multi_thread(), work)
}

fn block_on_runtime<T>(
    mut runtime: tokio::runtime::Builder,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let runtime = runtime.enable_all().build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}

/// Writes results to standard output. A reader that has had enough, such as `head`, is no failure.
fn print(write: impl FnOnce(&mut dyn Write) -> std::io::Result<()>) -> Result<()> {
    let mut output = std::io::BufWriter::new(std::io::stdout().lock());
    match write(&mut output).and_then(|()| output.flush()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
