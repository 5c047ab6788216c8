//! `crossrep runs`: lists a cluster's active and recently finished runs.

use std::io::{self, Write};

use serde_json::ser::PrettyFormatter;

use super::output::{PAGE_SIZE, answer, owned_name, write_json, write_table};
use super::security::CoordinatorArgs;
use super::straggler::duration_or_zero;
use crate::cluster::services::program_service_client::ProgramServiceClient;
use crate::error::{Result, listed};
use crate::wire::GrpcChannel;
use crate::wire::address::Address;
use crate::wire::proto::v1::{self, RunState};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    filter: RunFilter,
    /// Print crossrep.v1.ListRunsResponse as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    coordinator: CoordinatorArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum State {
    Queued,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

impl From<State> for RunState {
    fn from(state: State) -> Self {
        match state {
            State::Queued => Self::Queued,
            State::Running => Self::Running,
            State::Succeeded => Self::Succeeded,
            State::Failed => Self::Failed,
            State::Cancelled => Self::Cancelled,
        }
    }
}

/// The flags that choose runs. A run must match all that are given.
#[derive(clap::Args)]
pub(super) struct RunFilter {
    /// Only those of this owner. Only the operator sees those of several
    #[arg(long, value_name = "NAME")]
    owner: Option<String>,
    /// Only those with this name
    #[arg(long, value_name = "NAME")]
    name: Option<String>,
    /// Only those in one of these states, with commas between them
    #[arg(long, value_name = "STATE", value_delimiter = ',', ignore_case = true)]
    state: Vec<State>,
}

impl RunFilter {
    fn matches(&self, run: &v1::Run) -> bool {
        self.owner.as_ref().is_none_or(|owner| *owner == run.owner)
            && self.name.as_ref().is_none_or(|name| *name == run.name)
            && (self.state.is_empty() || self.state.iter().any(|&state| run.state() == state.into()))
    }

    /// All the runs that match, newest first.
    pub(super) async fn list(&self, server: &Address, channel: GrpcChannel) -> Result<Vec<v1::Run>> {
        let (mut client, mut runs, mut page_token) =
            (ProgramServiceClient::new(channel), Vec::new(), String::new());
        loop {
            let page =
                answer(server, client.list_runs(v1::ListRunsRequest { page_size: PAGE_SIZE, page_token }))
                    .await?;
            runs.extend(page.runs.into_iter().filter(|run| self.matches(run)));
            page_token = page.next_page_token;
            if page_token.is_empty() {
                return Ok(runs);
            }
        }
    }
}

pub(super) fn run(Args { filter, json, coordinator }: Args) -> Result<()> {
    let server = coordinator.address()?;
    let runs = super::block_on(async { filter.list(&server, server.connect().await?).await })?;
    print(runs, json)
}

pub(super) fn print(runs: Vec<v1::Run>, json: bool) -> Result<()> {
    let list = v1::ListRunsResponse { runs, ..Default::default() };
    super::print(|output| {
        if json { write_json(output, &list, PrettyFormatter::new()) } else { write(output, &list.runs) }
    })
}

pub(super) fn write(output: &mut dyn Write, runs: &[v1::Run]) -> io::Result<()> {
    write_table(output, "runs", ["RUN", "NAME", "STATE", "DEVICES", "TIME", "DETAILS"], runs.iter().map(row))
}

fn row(run: &v1::Run) -> [String; 6] {
    let time = duration_or_zero(run.ran_for.or(run.queued_for));
    let details = match &run.failure {
        Some(failure) => failure.message.clone(),
        None if let Some(version) = &run.version => format!("published {}:{}", version.name, version.number),
        None if !run.waiting_for.is_empty() => format!("waits for {}", run.waiting_for),
        None => format!("on {}", listed(run.placements.iter().map(|placement| &placement.worker))),
    };
    [
        run.id.clone(),
        owned_name(&run.owner, &run.name),
        run.state().as_str_name().trim_start_matches("RUN_STATE_").to_lowercase(),
        (u64::from(run.replicas) * u64::from(run.partitions)).to_string(),
        format!("{time:.1?}"),
        details,
    ]
}
