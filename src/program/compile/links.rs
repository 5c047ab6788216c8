//! What a device needs to communicate, besides its arrays.

use std::collections::HashSet;

use super::body::{Action, Body};
use super::collect_steps;
use super::exchange::Exchange;
use crate::collective::footprint;

/// What the thread of an outgoing stream takes.
const SENDER_THREAD_BYTES: u64 = 64 << 10;

/// The needs of any one device.
pub(super) struct LinkNeeds {
    /// What its links take, with the engine's scratch memory.
    pub(super) link_bytes: u64,
    /// The arrays of its largest send.
    pub(super) send_bytes: u64,
    /// Those of its largest callback, if it has one.
    pub(super) callback_bytes: Option<u64>,
}

/// `routes` is the number of the program's routes, on each of which a device may both send and receive.
pub(super) fn needs(entry: &Body, routes: usize) -> LinkNeeds {
    let mut steps = Vec::new();
    collect_steps(entry, &mut HashSet::new(), &mut steps);
    let (mut peers, mut call_bytes, mut send_bytes) = (0, 0, 0);
    let mut callback_bytes = None;
    for step in steps {
        let input_bytes =
            || step.inputs.iter().map(|input| input.shape.byte_count() as u64).fold(0, u64::saturating_add);
        if let Some(exchange) = step.action.exchange() {
            let others = exchange.groups().size_max().saturating_sub(1);
            // Each permute may bring a new source and a new target.
            let is_permute = matches!(exchange, Exchange::Permute(_));
            peers = peers.max(if is_permute { others.min(peers + 2) } else { others });
            call_bytes = call_bytes.max(input_bytes());
        } else if let Action::Send(_) = step.action {
            send_bytes = send_bytes.max(input_bytes());
        } else if let Action::Callback(_) = step.action {
            callback_bytes = callback_bytes.max(Some(input_bytes()));
        }
    }
    let route_bytes = 2 * footprint::link_bytes(1, send_bytes) + SENDER_THREAD_BYTES;
    LinkNeeds {
        link_bytes: footprint::engine_bytes(peers, call_bytes) + routes as u64 * route_bytes,
        send_bytes,
        callback_bytes,
    }
}
