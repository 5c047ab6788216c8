//! Tagged messages that lack their other half when a rank closes. Deadlines are too slow to be what ends a call.

use super::*;

const UNREAD: &str = "rank 0 closed the group without receiving a message with tag 7 from rank 1";

/// Runs `check` on a whole group of two, and on a sub-group whose whole group stays open.
fn on_pairs(check: impl Fn(Communicator, Communicator)) {
    for links in [Links::Shm, Links::Tcp] {
        for is_sub_group in [false, true] {
            let cluster = Cluster::serve(&[]);
            let mut whole = form(&cluster, 2, links);
            let pair = match is_sub_group {
                true => on_each(&whole, |group| group.split(0, 0).unwrap()),
                false => std::mem::take(&mut whole),
            };
            let [first, second] = pair.try_into().unwrap();
            check(first, second);
        }
    }
}

#[test]
fn an_unread_message_fails_the_receiver_that_closes_last() {
    on_pairs(|receiver, sender| {
        sender.send(&[1u8], 0, 7).and(sender.close()).unwrap();
        assert_error(&receiver.close().unwrap_err(), ErrorKind::Mismatch, &[UNREAD]);
    });
}

#[test]
fn an_unread_message_fails_the_sender_that_closes_last() {
    on_pairs(|receiver, sender| {
        sender.send(&[1u8], 0, 7).unwrap();
        drop(receiver.close());
        assert_error(&sender.close().unwrap_err(), ErrorKind::Mismatch, &[UNREAD]);
    });
}

#[test]
fn a_receive_with_the_wrong_tag_ends_when_the_sender_closes() {
    on_pairs(|receiver, sender| {
        sender.send(&[1u8], 0, 7).unwrap();
        let receiving = receiver.start_receive(vec![0u8], 1, 8);
        drop(sender.close());
        let texts = ["rank 1 closed the group after it sent 1 message to rank 0", "another tag"];
        assert_error(&receiving.wait().unwrap_err(), ErrorKind::PeerLost, &texts);
    });
}

#[test]
fn a_receive_from_a_rank_that_has_closed_fails() {
    on_pairs(|receiver, sender| {
        sender.close().unwrap();
        assert_error(&receiver.receive(&mut [0u8], 1, 8).unwrap_err(), ErrorKind::PeerLost, &["rank 1"]);
    });
}

#[test]
fn ranks_that_close_while_each_waits_for_the_other_both_fail() {
    on_pairs(|first, second| {
        on_each([first, second], |group| {
            let receiving = group.start_receive(vec![0u8], 1 - group.rank(), 3);
            assert_error(&group.close().unwrap_err(), ErrorKind::PeerLost, &["a message with tag 3"]);
            receiving.wait().unwrap_err();
        });
    });
}

#[test]
fn closing_waits_for_a_message_that_is_still_to_come() {
    on_pairs(|receiver, sender| {
        let receiving = receiver.start_receive(vec![0u8], 1, 3);
        std::thread::scope(|scope| {
            let closing = scope.spawn(|| receiver.close());
            sender.send(&[9u8], 0, 3).and(sender.close()).and(closing.join().unwrap()).unwrap();
        });
        assert_eq!(receiving.wait().unwrap(), [9]);
    });
}
