//! Messages over 64 KiB.

use std::io::IoSlice;
use std::sync::mpsc;

use fabricci::{Bytes, MAX_MESSAGE, MAX_SEND_SIZE};

use crate::support::*;
use crate::{assert_is, pair_taking, taking};

#[test]
fn messages_of_every_size_keep_their_order_however_they_are_sent() {
    each_link(|link| {
        let pair = pair_taking(link, 9 * MIB);
        let lens = [12, MAX_MESSAGE, MAX_MESSAGE + 1, 100, 300_001, 300_002, 9 * MIB, 12, MIB, MIB + 7, 5 * MIB, 99];
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for (number, len) in (0..).zip(lens.repeat(3)) {
                    let data = pair.server.received();
                    assert_eq!((number_of(&data), data.len()), (number, len));
                }
            });
            for (number, len) in (0..).zip(lens.repeat(3)) {
                let (data, connection) = (message(number, len), &pair.to_server);
                let send = || match number / 12 {
                    0 => connection.send_silent(&data, number),
                    1 => connection.send_bytes(data.clone().into(), Completion::Silent(number)),
                    _ => connection.send_vectored(&[&data[..5], &data[5..]].map(IoSlice::new), Completion::Blocking),
                };
                while let Err(error) = send() {
                    assert_eq!(error, Error::Full);
                    assert_is!(pair.client.event(), OwnedEvent::Writable { .. });
                }
            }
        });
        pair.assert_works();
    });
}

#[test]
fn a_message_of_two_gibibytes_arrives() {
    each_link_alone(|link| {
        let pair = pair_taking(link, MAX_SEND_SIZE);
        // Pages that are never written take no memory.
        let mut data = vec![0; MAX_SEND_SIZE];
        let marks = || (0..MAX_SEND_SIZE).step_by(16 * MIB + 1).chain([MAX_SEND_SIZE - 1]);
        marks().for_each(|at| data[at] = at as u8 | 1);
        let data = Bytes::from(data);
        pair.to_server.send_bytes(data.clone(), Completion::Blocking).unwrap();
        assert!(pair.server.with_event(|event| matches!(event, Event::Recv { data: got, .. } if got == data)));
    });
}

#[test]
fn a_message_over_either_end_s_limit_is_refused_at_once_with_the_setting_s_name() {
    each_link(|link| {
        let pair = Pair::with(link, taking(8 * MIB), taking(MIB), Attribute::ReliableOrdered);
        let data = vec![0; MIB + 1];
        for connection in [&pair.to_server, &pair.to_client] {
            assert_eq!(connection.max_send_size(), MIB);
            let bytes = connection.send_bytes(data.clone().into(), 0);
            for outcome in [connection.send(&data, 0), connection.send_blocking(&data), bytes] {
                assert_is!(outcome.clone(), Err(Error::TooLarge { limit: MIB, .. }));
                assert_names(&outcome.unwrap_err(), "max_send_size");
            }
        }
        let (ours, theirs) =
            (pair.client.allocate(1, Access::Local).unwrap(), pair.server.allocate(1, Access::Write).unwrap());
        let rma = Rma::new(&ours, theirs.handle(), 1).message(&data[..=MAX_MESSAGE]);
        assert_names(&pair.to_server.write(rma, 0).unwrap_err(), "completion message");
        pair.assert_works();
        assert_names(&taking(MAX_SEND_SIZE + 1).bind(link).unwrap_err(), "max_send_size");
        assert_names(&taking(2 * MIB).max_receive_bytes(MIB).bind(link).unwrap_err(), "max_receive_bytes");
    });
}

/// Bytes that use their endpoint when they are dropped, and then say so.
struct Telltale(Vec<u8>, Connection, mpsc::Sender<()>);

impl AsRef<[u8]> for Telltale {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Telltale {
    fn drop(&mut self) {
        let _ = self.1.counters();
        self.2.send(()).unwrap();
    }
}

#[test]
fn bytes_are_kept_and_not_copied_and_their_drop_may_call_the_endpoint() {
    each_link(|link| {
        let (sender, dropped) = mpsc::channel();
        let client = taking(MIB).linger(Duration::ZERO);
        let Pair { client, server, to_server, to_client } =
            Pair::with(link, client, taking(MIB), Attribute::ReliableOrdered);
        let send =
            || to_server.send_bytes(Bytes::from_owner(Telltale(message(1, MIB), to_server.clone(), sender.clone())), 0);
        to_client.pause();
        send().unwrap();
        assert!(dropped.recv_timeout(QUIET).is_err());
        to_client.resume();
        let OwnedEvent::Recv { data, .. } = server.event() else { panic!("no message") };
        let (start, bytes) = (data.as_ptr(), data.into_bytes());
        assert_eq!((bytes.as_ptr(), number_of(&bytes)), (start, 1));
        dropped.recv_timeout(PATIENCE).unwrap();

        to_client.pause();
        send().unwrap();
        drop(client);
        dropped.try_recv().unwrap();
    });
}

#[test]
fn a_long_message_reaches_the_peer_after_a_disconnect() {
    each_link(|link| {
        let pair = Pair::with(link, taking(8 * MIB).linger(PATIENCE), taking(8 * MIB), Attribute::ReliableOrdered);
        (0..2).for_each(|number| pair.to_server.send(&message(number, 8 * MIB - 1), 0).unwrap());
        pair.to_server.disconnect();
        (0..2).for_each(|number| assert_eq!(number_of(&pair.server.received()), number));
        assert_eq!(pair.server.disconnected(), DisconnectReason::Closed);
    });
}

#[test]
fn receive_memory_stays_within_the_budget_however_many_peers_send_and_is_given_back() {
    const LEN: usize = 8 * MIB;
    const PEERS: u64 = 24;
    each_link(|link| {
        let mut server = Process::spawn(link, |link| {
            let endpoint = taking(LEN).max_receive_bytes(3 * LEN).bind(link).unwrap();
            Parent::tell(endpoint.uri());
            (0..PEERS).for_each(|_| drop(endpoint.admit()));
            Parent::hear();
            for _ in 0..PEERS {
                endpoint.with_event(|event| assert_is!(event, Event::Recv { data, .. } if data.len() == LEN));
            }
            Parent::hear();
        });
        let (endpoint, uri) = (taking(LEN).bind(link).unwrap(), server.hear());
        let connections: Vec<_> = (0..PEERS).map(|_| endpoint.reach(&uri)).collect();
        let (id, data) = (server.id(), Bytes::from(vec![1; LEN]));
        let before = system::Usage::of(id).resident;
        let growth = || system::Usage::of(id).resident.saturating_sub(before);
        connections.iter().for_each(|connection| connection.send_bytes(data.clone(), 0).unwrap());
        // One fits the connections' shares, and one more may go past the budget.
        (0..2).for_each(|_| assert_eq!(endpoint.sent(), (0, Ok(()))));
        endpoint.assert_quiet();
        server.tell("read");
        for _ in 2..PEERS {
            assert_eq!(endpoint.sent(), (0, Ok(())));
            assert!(growth() < 7 * LEN, "{} MiB", growth() / MIB);
        }
        eventually("the memory is given back", || growth() < 2 * LEN);
    });
}
