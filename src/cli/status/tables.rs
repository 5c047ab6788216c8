//! A cluster's status as tables.

use std::collections::BTreeMap;
use std::io::{self, Write};

use bytesize::ByteSize;

use crate::cli::output::{owned_name, write_table};
use crate::cli::runs;
use crate::cli::straggler::duration_or_zero;
use crate::error::{counted, listed, named};
use crate::system::net;
use crate::wire::address::Address;
use crate::wire::printable;
use crate::wire::proto::v1;

pub(super) fn write(
    output: &mut dyn Write,
    server: &Address,
    status: &v1::GetStatusResponse,
) -> io::Result<()> {
    let workers = status.workers.iter().map(|worker| worker_row(server, worker));
    write_table(
        output,
        "workers",
        ["WORKER", "ADDRESS", "RELEASE", "SLOTS", "MEMORY", "LOAD", "LABELS", "STATE"],
        workers,
    )?;
    if status.buffers_short_of_copies > 0 {
        writeln!(output, "Short of copies: {}.", counted(status.buffers_short_of_copies as usize, "buffer"))?;
    }
    let names = counted(status.names as usize, "name");
    match (status.store.as_str(), status.store_problem.as_str()) {
        ("", _) if status.names == 0 => {}
        ("", _) => writeln!(output, "Store: none, so all that is published is only in memory ({names}).")?,
        (store, "") => writeln!(output, "Store: {}, with {names}.", printable(store))?,
        (store, problem) => writeln!(output, "Store: {}; {}", printable(store), printable(problem))?,
    }
    writeln!(output)?;
    let in_use =
        Vec::from_iter(status.workers.iter().filter(|worker| worker.memory_used_bytes > 0).map(memory_row));
    if !in_use.is_empty() {
        let headings = ["MEMORY OF", "BUFFERS", "RUNS", "PROGRAMS", "LINKS", "SENDS", "RANKS", "CALLS"];
        write_table(output, "memory", headings, in_use.into_iter())?;
        writeln!(output)?;
    }
    let owners = status.owners.iter().map(|owner| owner_row(owner, status.coordinator_memory_bytes));
    write_table(output, "owners", ["OWNER", "SLOTS", "MEMORY", "COORDINATOR", "RUNNING", "QUEUED"], owners)?;
    writeln!(output)?;
    let headings = ["GROUP", "STATE", "RANKS", "DETAILS"];
    write_table(output, "groups", headings, status.groups.iter().map(group_row))?;
    writeln!(output)?;
    let members = status
        .groups
        .iter()
        .flat_map(|group| group.members.iter().map(|member| member_row(server, group, member)));
    let members: Vec<_> = members.collect();
    if !members.is_empty() {
        let headings = ["GROUP", "RANK", "PROCESS", "ADDRESS", "CALLS", "DETAILS"];
        write_table(output, "members", headings, members.into_iter())?;
        writeln!(output)?;
    }
    runs::write(output, &status.runs)
}

fn worker_row(server: &Address, worker: &v1::Worker) -> [String; 8] {
    // A worker inside the coordinator announces no host of its own.
    let host = if worker.host.is_empty() { &server.host } else { &worker.host };
    let labels: BTreeMap<_, _> = worker.labels.iter().collect();
    [
        worker.name.clone(),
        net::authority(host, worker.grpc_port as u16),
        worker.release.clone(),
        format!("{} of {}", worker.slots_used, worker.slots),
        format!("{} of {}", ByteSize(worker.memory_used_bytes), ByteSize(worker.memory_bytes)),
        format!("{:.2}", worker.load),
        listed(labels.into_iter().map(|(key, value)| format!("{key}={value}"))),
        match worker.state() {
            v1::WorkerState::Draining => format!("draining: waits for {}", worker.waiting_for),
            v1::WorkerState::Away => "away".to_owned(),
            v1::WorkerState::SetAside => "set aside".to_owned(),
            _ => "ready".to_owned(),
        },
    ]
}

fn group_row(group: &v1::Group) -> [String; 4] {
    let missing = named("rank", &group.missing_ranks);
    // These members asked for any rank, and have not been given one yet.
    let unranked = group.members.iter().filter(|member| member.rank.is_none()).count();
    let details = match (&group.failure, group.state()) {
        _ if group.survivors > 0 => {
            let [survivors, newcomers] = [(group.survivors, "survivor"), (group.newcomers, "newcomer")]
                .map(|(count, noun)| counted(count as usize, noun));
            format!("re-forming, with {survivors} and {newcomers} so far")
        }
        (Some(failure), _) => failure.message.clone(),
        _ if group.newcomers > 0 => format!("{} waiting", counted(group.newcomers as usize, "newcomer")),
        _ if group.missing_ranks.is_empty() => String::new(),
        (None, v1::GroupState::Forming) if unranked > 0 => {
            format!("waits for {} of {missing}", group.missing_ranks.len().saturating_sub(unranked))
        }
        (None, v1::GroupState::Forming) => format!("waits for {missing}"),
        (None, _) => format!("{missing} left"),
    };
    let present = (group.world_size as usize + unranked).saturating_sub(group.missing_ranks.len());
    [
        owned_name(&group.owner, &group.name),
        group.state().as_str_name().trim_start_matches("GROUP_STATE_").to_lowercase(),
        format!("{present} of {}", group.world_size),
        details,
    ]
}

fn member_row(server: &Address, group: &v1::Group, member: &v1::group::Member) -> [String; 6] {
    let host = if member.host.is_empty() { &server.host } else { &member.host };
    let waits = member.waits.iter().map(|wait| {
        let time = duration_or_zero(wait.duration);
        format!("waits for {} in {} ({time:.1?})", named("rank", &wait.ranks), wait.call)
    });
    [
        owned_name(&group.owner, &group.name),
        member.rank.map_or("any".to_owned(), |rank| rank.to_string()),
        member.process.clone(),
        net::authority(host, member.data_port as u16),
        member.calls.to_string(),
        waits.collect::<Vec<_>>().join("; "),
    ]
}

/// What takes each worker's memory.
fn memory_row(worker: &v1::Worker) -> [String; 8] {
    let parts = worker.memory_use.unwrap_or_default();
    let size = |bytes| if bytes == 0 { String::new() } else { ByteSize(bytes).to_string() };
    [
        worker.name.clone(),
        size(parts.buffer_bytes),
        size(parts.run_bytes),
        size(parts.program_bytes),
        size(parts.link_bytes),
        size(parts.queued_send_bytes),
        size(parts.hosted_rank_bytes),
        size(parts.call_bytes),
    ]
}

fn owner_row(owner: &v1::OwnerUse, coordinator_bytes: u64) -> [String; 6] {
    let of_cap = |cap: Option<String>| cap.map(|cap| format!(" of {cap}")).unwrap_or_default();
    [
        owner.owner.clone(),
        format!("{}{}", owner.slots_used, of_cap(owner.slots_max.map(|slots| slots.to_string()))),
        format!(
            "{}{}",
            ByteSize(owner.memory_used_bytes),
            of_cap(owner.memory_bytes_max.map(|it| ByteSize(it).to_string()))
        ),
        format!("{} of {}", ByteSize(owner.coordinator_memory_used_bytes), ByteSize(coordinator_bytes)),
        owner.runs_running.to_string(),
        owner.runs_queued.to_string(),
    ]
}
