//! Large calls over plain TCP, whose sockets get the caller's pages and no copy.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::spreading::pinned;
use super::*;
use crate::collective::engine::messenger::{Envelope, MessageBuffer, Messenger, Parcel, Subject};
use crate::collective::transport::{DataNode, LinkSettings};
use crate::wire::endpoint::Endpoint;

/// The engines of embedded ranks, which alone splice.
fn members(nodes: &[DataNode]) -> Vec<Engine> {
    let roster = roster(nodes);
    let engine = |(rank, node): (usize, &DataNode)| {
        Engine::with_role(node.session(roster.clone(), rank).unwrap(), 0, Arc::default(), LinkRole::Member)
    };
    nodes.iter().enumerate().map(engine).collect()
}

fn is_spliced(engine: &Engine, op: &FlatOp, size: usize) -> bool {
    engine.plan(op, ElementType::U64, &Vec::from_iter(0..size)).unwrap().closing_barrier.is_some()
}

#[test]
fn only_a_large_call_of_embedded_ranks_on_a_fast_plain_link_is_spliced() {
    let [small, large] =
        [1 << 10, 1 << 21].map(|count| FlatOp::AllReduce { count, reduction: Reduction::Sum });
    for wiring in Wiring::ALL {
        let nodes = wiring.nodes(3);
        let member = members(&nodes).remove(0);
        assert_eq!(
            is_spliced(&member, &large, 3),
            matches!(wiring, Wiring::Tcp | Wiring::Mixed),
            "{wiring:?}"
        );
        assert!(!is_spliced(&member, &small, 3) && !is_spliced(&engines(&nodes)[0], &large, 3));

        let mut with_hosted = roster(&nodes);
        let (hosted, _guard) = nodes[2].add_member("127.0.0.1".into());
        with_hosted.endpoints = with_hosted.endpoints[..2].iter().cloned().chain([hosted]).collect();
        let session = nodes[0].session(with_hosted, 0).unwrap();
        assert!(session.may_splice(&[0, 1]) != matches!(wiring, Wiring::Tls) && !session.may_splice(&[0, 2]));
    }
}

#[test]
fn ranks_on_several_hosts_splice_only_if_all_trust_their_peers() {
    let nodes = Wiring::Tcp.nodes(2);
    for trusting in 0..=2 {
        let mut roster = roster(&nodes);
        let on_own_host = |(rank, endpoint): (usize, &Endpoint)| Endpoint {
            host_id: 2 * rank as u64 + 1,
            trusts_peers: rank < trusting,
            ..endpoint.clone()
        };
        roster.endpoints = roster.endpoints.iter().enumerate().map(on_own_host).collect();
        assert_eq!(nodes[0].session(roster, 0).unwrap().may_splice(&[0, 1]), trusting == 2);
    }
}

#[test]
fn every_op_gives_the_right_values_and_its_buffers_may_change_as_soon_as_it_returns() {
    let mut random = fastrand::Rng::with_seed(15);
    let settings = [LinkSettings::default(), pinned(2)];
    for (wiring, size, settings) in
        [(Wiring::Tcp, 2, settings[0]), (Wiring::Tcp, 3, settings[1]), (Wiring::Mixed, 4, settings[0])]
    {
        let calls = sample_calls(&mut random, size, 1_000_003, Reduction::Sum);
        let run_all = |rank: usize, engine: &mut Engine, ops: &[FlatOp], sequence: u64| {
            let plan = engine.plan(&ops[rank], ElementType::U64, &Vec::from_iter(0..size)).unwrap();
            let (inputs, outputs) = ops[rank].buffer_counts(rank, size);
            let [mut input, mut output] = [inputs, outputs].map(|count| Storage::new(8 * count).unwrap());
            fastrand::Rng::with_seed(rank as u64).fill(&mut input);
            engine
                .run(&plan, Stamp { sequence, fingerprint: 0 }, Buffers::separate(&input, &mut output), None)
                .unwrap();
            let digest = xxhash_rust::xxh3::xxh3_64(&output);
            input.fill(0);
            output.fill(0);
            (digest, plan.closing_barrier.is_some())
        };
        let nodes = wiring.nodes_with(size, settings);
        let [spliced, copied] = [members(&nodes), engines(&nodes)].map(|engines| {
            on_each(engines, |rank, mut engine| {
                let outcomes =
                    (0..).zip(&calls).map(|(sequence, ops)| run_all(rank, &mut engine, ops, sequence));
                outcomes.unzip::<_, _, Vec<u64>, Vec<bool>>()
            })
        });
        for (spliced, copied) in spliced.iter().zip(&copied) {
            assert_eq!(spliced.0, copied.0, "{wiring:?}");
            assert!(spliced.1.iter().filter(|&&it| it).count() >= 5 && !copied.1.contains(&true));
        }
    }
}

#[test]
fn what_a_rank_wrote_after_it_gave_up_is_never_taken_for_its_message() {
    const BYTES: usize = 1 << 20;
    let broadcast = |engine: &mut Engine, buffer: &mut [u8], milliseconds| {
        let op = FlatOp::Broadcast { count: buffer.len(), root: 0 };
        let plan = engine.plan(&op, ElementType::U8, &[0, 1]).unwrap();
        assert!(plan.closing_barrier.is_some());
        let stamp = Stamp { sequence: 0, fingerprint: 0 };
        engine.run(&plan, stamp, Buffers::in_place(buffer), Some(Duration::from_millis(milliseconds)))
    };
    // The first call grows the sockets' buffers, so that all of the second fits in the receiver's.
    let mut engines = on_each(members(&Wiring::Tcp.nodes(2)), |_, mut engine| {
        broadcast(&mut engine, &mut vec![0; 16 * BYTES], 60_000).unwrap();
        engine
    });
    let mut sent = vec![1; BYTES];
    assert!(matches!(broadcast(&mut engines[0], &mut sent, 100), Err(Fault::Late(_))));
    sent.fill(9);
    assert!(broadcast(&mut engines[1], &mut vec![0; BYTES], 100).is_err());
}

#[test]
fn a_socket_gives_up_the_pages_of_a_call_that_has_failed() {
    let op = FlatOp::Broadcast { count: 64 << 20, root: 0 };
    let mut engines = on_each(members(&Wiring::Tcp.nodes(2)), |_, mut engine| {
        let plan = engine.plan(&FlatOp::Barrier, ElementType::U8, &[0, 1]).unwrap();
        engine.run(&plan, Stamp { sequence: 0, fingerprint: 0 }, Buffers::in_place(&mut []), None).unwrap();
        engine
    });
    let plan = engines[0].plan(&op, ElementType::U8, &[0, 1]).unwrap();
    let (stamp, patience) = (Stamp { sequence: 1, fingerprint: 0 }, Some(Duration::from_millis(100)));
    assert!(engines[0].run(&plan, stamp, Buffers::in_place(&mut vec![1; 64 << 20]), patience).is_err());
    assert!(engines[0].runner.driver.links.get(1).is_none());
    let plan = engines[1].plan(&op, ElementType::U8, &[0, 1]).unwrap();
    let fault = engines[1].run(&plan, stamp, Buffers::in_place(&mut vec![0; 64 << 20]), None).unwrap_err();
    assert!(matches!(fault, Fault::Lost { peer: 0, .. }), "{fault:?}");
}

/// How far one end of a message has come.
#[derive(Default)]
struct Progress {
    received_bytes: AtomicUsize,
    has_finished: AtomicBool,
}

struct WatchedParcel(Vec<u8>, Arc<Progress>);

impl MessageBuffer for WatchedParcel {
    fn read(&self, range: Range<usize>, reader: &mut dyn FnMut(&[u8])) {
        reader(&self.0[range]);
    }

    fn write(&mut self, range: Range<usize>, writer: &mut dyn FnMut(&mut [u8])) {
        writer(&mut self.0[range]);
    }

    fn note_received(&mut self, bytes: usize) {
        self.1.received_bytes.store(bytes, Relaxed);
    }
}

impl Parcel for WatchedParcel {
    fn buffer(&mut self) -> &mut dyn MessageBuffer {
        self
    }

    fn finish(self: Box<Self>, outcome: Result<usize>) {
        self.1.has_finished.store(outcome.is_ok() && self.0.iter().all(|&byte| byte == 1), Relaxed);
    }
}

#[test]
fn a_message_is_sent_only_once_it_has_been_read_and_received_only_once_its_sender_has_waited_for_that() {
    const BYTES: usize = 1 << 20;
    let nodes = Wiring::Tcp.nodes(2);
    let roster = roster(&nodes);
    let [sent, received] = [(); 2].map(|()| Arc::new(Progress::default()));
    let start = |rank: usize, direction, value, progress| {
        let session = nodes[rank].session(roster.clone(), rank).unwrap();
        let mut messenger = Messenger::new(&session, 0, [0, 1].into(), Arc::default(), Box::new(|_, _| true));
        let envelope = Envelope::new(0, ElementType::U8, 0, BYTES);
        let subject = Subject { direction, peer: Some(1 - rank), envelope, shape: None };
        messenger
            .post(0, subject, Box::new(WatchedParcel(vec![value; BYTES], Arc::clone(progress))))
            .unwrap();
        messenger
    };
    let mut sender = start(0, MessageDirection::Send, 1, &sent);
    let mut receiver = start(1, MessageDirection::Receive, 0, &received);
    while received.received_bytes.load(Relaxed) < BYTES {
        while sender.advance().unwrap() {}
        assert!(!sent.has_finished.load(Relaxed));
        receiver.advance().unwrap();
    }
    while receiver.advance().unwrap() {}
    assert!(!received.has_finished.load(Relaxed));
    while !(sender.is_drained() && receiver.is_drained()) {
        sender.advance().and(receiver.advance()).unwrap();
    }
    assert!(sent.has_finished.load(Relaxed) && received.has_finished.load(Relaxed));
}
