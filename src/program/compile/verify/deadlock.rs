//! Refuses a program with a receive that is sure to wait for ever. Receives inside loops and branches are not judged.

use std::collections::{HashMap, HashSet};

use crate::collective::groups::Grid;
use crate::collective::ids::Device;
use crate::error::{Quoted, Result, error};
use crate::program::compile::body::{Action, Body, Route, Step};

/// Adds to `channels` those on which this step sends, also from within its bodies.
fn collect_sends(step: &Step, seen: &mut HashSet<*const Body>, channels: &mut HashSet<usize>) {
    if let Action::Send(route) = &step.action {
        channels.insert(route.channel);
    }
    for body in step.action.bodies() {
        if seen.insert(std::sync::Arc::as_ptr(body)) {
            for inner in &body.steps {
                collect_sends(inner, seen, channels);
            }
        }
    }
}

/// A receive that comes before every send on its channel.
struct EarlyReceive<'a> {
    node: &'a str,
    /// The source of each device that has one.
    sources: HashMap<Device, Device>,
}

/// The source of each device that has one.
fn sources(route: &Route, grid: Grid) -> HashMap<Device, Device> {
    let mut sources = HashMap::new();
    for device in (0..grid.device_count()).map(Device) {
        if let Some(source) = route.pairs.source(device) {
            sources.insert(device, source);
        }
    }
    sources
}

/// Whether following the sources leads from some device back to itself.
fn has_ring(sources: &HashMap<Device, Device>) -> bool {
    sources.keys().any(|first| {
        let chain = std::iter::successors(sources.get(first), |&device| sources.get(device));
        chain.take(sources.len()).any(|device| device == first)
    })
}

/// Checks the entry's receives. An error names the node of the receive.
///
/// A receive may come before the send on its channel, as in a pipeline. That fails if the pairs form a ring, if a
/// reduction over both ends of a pair comes between the two, or if there is no send at all.
pub(super) fn check(entry: &Body, grid: Grid) -> Result<()> {
    let mut seen_bodies = HashSet::new();
    // The channels on which there has been a send.
    let mut sent = HashSet::new();
    // The first receive on each of the other channels.
    let mut early: HashMap<usize, EarlyReceive<'_>> = HashMap::new();
    let mut checked_groups = HashSet::new();
    for step in &entry.steps {
        collect_sends(step, &mut seen_bodies, &mut sent);
        early.retain(|channel, _| !sent.contains(channel));
        if let Action::Receive(route) = &step.action
            && !sent.contains(&route.channel)
            && !early.contains_key(&route.channel)
        {
            let sources = sources(route, grid);
            if has_ring(&sources) {
                let cause = "devices would wait here for each other in a ring; put the send first";
                return Err(error!(InvalidArgument, "{cause}").at_node(&step.node));
            }
            if !sources.is_empty() {
                early.insert(route.channel, EarlyReceive { node: &step.node, sources });
            }
        }
        if let Some(exchange) = step.action.exchange()
            && exchange.reduction().is_some()
        {
            let groups = exchange.groups();
            for (channel, receive) in &early {
                let are_together = |(&target, source)| groups.group_of(target).contains(source);
                let is_new = checked_groups.insert((*channel, std::ptr::from_ref(groups)));
                if is_new && receive.sources.iter().any(are_together) {
                    let cause = format_args!("its sender first waits for it in node {}", Quoted(&step.node));
                    return Err(error!(InvalidArgument, "{cause}; put the send first").at_node(receive.node));
                }
            }
        }
    }
    match early.values().map(|receive| receive.node).min() {
        Some(node) => Err(error!(InvalidArgument, "nothing is sent on its channel").at_node(node)),
        None => Ok(()),
    }
}
