//! `crossrep run`: runs a program from a file, and prints its results or writes them to a file.

mod arguments;
mod progress;
mod trace;

use std::convert::Infallible;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};

use self::arguments::Input;
use super::check::ProgramArgs;
use super::flags::{duration, label};
use super::names::{self, PublicationArgs};
use super::output::write_value;
use super::security::ClientArgs;
use super::security::DEFAULT_SERVER;
use super::signals::StopSignals;
use crate::cluster::client::tensor_file;
use crate::cluster::client::{Argument, Client, Cluster, Publication, Value, files};
use crate::collective::groups::Grid;
use crate::error::{Result, error, require};
use crate::program::compile::Program;
use crate::program::graph::Graph;
use crate::rank::variables;
use crate::system::environment::variable;
use crate::system::files::{check_replaceable, in_file};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    program: ProgramArgs,
    /// The coordinator [default: a cluster inside this process, or for a name that of `put`]
    #[arg(long, value_name = "URL", value_parser = Cluster::remote)]
    server: Option<Cluster>,
    /// A .safetensors or .npz file, with tensors named after the parameters or arg0, arg1..., or a .npy file for one
    /// parameter. Or a published version, as @NAME or @NAME:NUMBER. It may be given several times
    #[arg(long, value_name = "[NAME=]FILE", value_parser = OsStringValueParser::new().try_map(arguments::input))]
    inputs: Vec<Input>,
    /// Convert inputs to their parameters' types, such as NumPy's float64 to f32
    #[arg(long)]
    cast: bool,
    /// A .safetensors or .npz file to write, with tensors named out0, out1..., or @NAME to publish those [default:
    /// print the results]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// With --output @NAME, print the run's handle and return at once
    #[arg(long, conflicts_with_all = ["timeout", "trace"])]
    detach: bool,
    /// A JSON file to write, with a timeline for each replica that Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Give up after this long, such as 30s or 5m, transfers and time in the queue included [default: no limit]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    /// How often the run is placed again after a worker's failure [default: 3]
    #[arg(long, value_name = "N")]
    retries: Option<u32>,
    /// Start before the queued runs of the same owner that have a lower priority
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
    priority: i32,
    /// Give up once all devices have waited this long, with nothing moving [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = |text: &str| duration(text, Duration::from_millis(1)))]
    stall_timeout: Option<Duration>,
    /// Use only workers that have all these labels, with commas between them
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = label, requires = "server")]
    selector: Vec<(String, String)>,
    /// If the pool is too small, wait for more workers
    #[arg(long, requires = "server")]
    wait_for_pool: bool,
    /// Send all tensors through the coordinator, even if workers can be reached
    #[arg(long, requires = "server")]
    relay_only: bool,
    #[command(flatten, next_help_heading = "With --output @NAME")]
    publication: PublicationArgs,
    #[command(flatten)]
    security: ClientArgs,
}

/// How long an interrupted command tries to cancel its background run.
const CANCEL_WAIT_MAX: Duration = Duration::from_secs(2);

impl Args {
    /// Takes `--output` if that is a name.
    fn take_publication(&mut self) -> Result<Option<Publication>> {
        let Some(name) = self.output.take_if(|it| it.to_str().is_some_and(|it| it.starts_with('@'))) else {
            require!(!self.detach, "--detach needs --output @NAME, by which to find the results later");
            require!(
                !self.publication.are_given(),
                "--label, --if-latest, --keep and --copies need --output @NAME"
            );
            return Ok(None);
        };
        require!(self.trace.is_none(), "--trace cannot be used with --output @NAME");
        self.publication.publication(&name.to_string_lossy().parse()?).map(Some)
    }

    /// Names are of no use in a cluster that ends with this process.
    fn take_cluster(&mut self, publishes: bool) -> Result<Cluster> {
        let uses_names = publishes || self.inputs.iter().any(|input| matches!(input, Input::Version(..)));
        match self.server.take() {
            Some(cluster) => Ok(cluster),
            None if uses_names => {
                Cluster::remote(&variable(variables::SERVER)?.unwrap_or(DEFAULT_SERVER.to_owned()))
            }
            None => Ok(Cluster::local()),
        }
    }
}

pub(super) fn run(mut args: Args) -> Result<()> {
    let publication = args.take_publication()?;
    let (graph, program) = args.program.load()?;
    check_files(&args, &program)?;
    let arguments = arguments::from_files(&args.inputs, &program.signature, args.cast)?;

    let cluster = args.take_cluster(publication.is_some())?.with_relay_only(args.relay_only);
    let cluster = cluster.with_credentials(args.security.credentials()?);
    let interrupted = Arc::new(AtomicBool::new(false));
    let mut client = Client::connect(cluster)?.with_interrupt({
        let interrupted = Arc::clone(&interrupted);
        move || interrupted.load(Ordering::Relaxed)
    });
    if let Some(timeout) = args.timeout {
        client = client.with_timeout(timeout);
    }
    client = client.with_priority(args.priority);
    if let Some(timeout) = args.stall_timeout {
        client = client.with_stall_timeout(timeout);
    }
    if let Some(retries) = args.retries {
        client = client.with_retries(retries);
    }
    client = client.with_selector(args.selector).with_wait_for_pool(args.wait_for_pool);
    let recording = Arc::new(OnceLock::new());
    if args.trace.is_some() {
        client = client.recording(Arc::clone(&recording));
    }
    let progress = Arc::clone(&client.progress);
    let arguments =
        arguments::with_versions(&client, &args.inputs, &program.signature.parameters, arguments)?;
    super::block_on(async {
        if let Some(publication) = publication {
            let run = move || run_and_publish(&client, &graph, arguments, &publication, args.detach);
            return run_interruptibly(run, &interrupted, progress::show(&progress)).await;
        }
        let results =
            run_interruptibly(move || client.run(&graph, arguments), &interrupted, progress::show(&progress))
                .await?;
        // The bar is gone by now, so it cannot overwrite what is printed.
        let deliver = move || {
            match &args.output {
                Some(path) => files::write(path, (0..).map(|index| format!("out{index}")).zip(&results))?,
                None => super::print(|output| show(output, program.signature.grid, &results))?,
            }
            if let (Some(path), Some(run)) = (&args.trace, recording.get()) {
                trace::write(path, run, program.signature.grid)?;
            }
            Ok(())
        };
        run_interruptibly(deliver, &interrupted, std::future::pending()).await
    })
}

/// Checks before the run that its output and its trace can be written, so that no work is lost afterwards.
fn check_files(args: &Args, program: &Program) -> Result<()> {
    if let Some(path) = &args.output {
        // A result that is not one whole array is stored with a leading dimension of devices, which counts towards
        // the limits on a shape.
        let stored = program.signature.results.iter().map(|result| match result.tiling {
            Some(_) => Ok(result.whole.clone()),
            None => result.shape.with_leading(program.signature.device_count()),
        });
        tensor_file::check_output(path, &stored.collect::<Result<Vec<_>>>().map_err(in_file(path))?)?;
    }
    if let Some(path) = &args.trace {
        let files = args
            .inputs
            .iter()
            .filter_map(|it| if let Input::File(file) = it { Some(&file.path) } else { None });
        let mut others = files.chain([&args.program.path]).chain(&args.output);
        let resolved = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
        require!(
            others.all(|other| resolved(other) != resolved(path)),
            "the trace would overwrite the program, the inputs or the output; give it a file of its own"
        );
        check_replaceable(path)?;
    }
    Ok(())
}

/// Runs `work` on a blocking thread, and polls `meanwhile` until it ends. The first signal sets `interrupted`, which
/// asks the work to stop. A second one returns without waiting for it.
async fn run_interruptibly<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
    interrupted: &AtomicBool,
    meanwhile: impl Future<Output = Infallible>,
) -> Result<T> {
    let mut signals = StopSignals::new()?;
    let mut work = tokio::task::spawn_blocking(work);
    let mut meanwhile = std::pin::pin!(meanwhile);
    loop {
        tokio::select! {
            ended = &mut work => return ended.map_err(|cause| error!(Internal, "the run failed: {cause}"))?,
            never = &mut meanwhile => match never {},
            _ = signals.next() => {}
        }
        if interrupted.swap(true, Ordering::Relaxed) {
            return Err(error!(Cancelled, "interrupted"));
        }
    }
}

/// Starts a run that publishes its results. Unless it `is_detached`, it waits for that, and an interruption cancels the run.
fn run_and_publish(
    client: &Client,
    graph: &Graph,
    arguments: Vec<Argument>,
    publication: &Publication,
    is_detached: bool,
) -> Result<()> {
    let run = client.start(&client.compile(graph)?, arguments, publication, &[])?;
    if is_detached {
        return super::print(|output| writeln!(output, "{run}"));
    }
    let outcome = client.wait(&run);
    if outcome.is_err() {
        drop(client.with_interrupt(|| false).with_timeout(CANCEL_WAIT_MAX).cancel(&run));
    }
    names::announce(&outcome?)
}

fn show(output: &mut dyn Write, grid: Grid, results: &[Value]) -> std::io::Result<()> {
    let mut named = (0..).map(|index| format!("out{index}")).zip(results);
    named
        .try_for_each(|(name, result)| write_value(output, &name, result, |device| device_name(grid, device)))
}

fn device_name(grid: Grid, device: usize) -> String {
    match grid.partitions() {
        1 => format!("replica {}", grid.replica_of(device)),
        _ => format!("replica {}, partition {}", grid.replica_of(device), grid.partition_of(device)),
    }
}
