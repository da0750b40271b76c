//! No paused, unread, slow or dead connections stop one that the program is reading.

use std::thread;

use crate::assert_is;
use crate::common::*;
use crate::support::*;

/// Checks that a new peer's messages of these lengths each arrive within a second or two.
fn assert_newcomer_is_served(link: &str, server: &Endpoint, lens: &[usize]) {
    let client = taking(128 * MIB).bind(link).unwrap();
    let (connection, theirs) = client.pair_with(server);
    let mut inbox = theirs.inbox().unwrap();
    for (&len, number) in lens.iter().zip(0..) {
        connection.send_silent(&message(number, len), number).unwrap();
        assert_eq!(number_of(&inbox.recv_timeout(ms(3000)).unwrap().unwrap()), number);
    }
}

#[test]
fn connections_that_are_paused_or_unread_with_the_whole_budget_stop_nobody() {
    each_link(|link| {
        let len = size(8, 128) * MIB;
        for pauses in [true, false] {
            let server = taking(len).max_receive_bytes(2 * len).bind(link).unwrap();
            let client = taking(len).linger(Duration::ZERO).bind(link).unwrap();
            let (hogs, theirs) = join_many(&client, &server, 3);
            let mut inboxes = Vec::from_iter(theirs.iter().map(|connection| connection.inbox().unwrap()));
            for (hog, inbox) in hogs.iter().zip(&mut inboxes) {
                hog.send(&message(0, len), 0).unwrap();
                thread::sleep(QUIET);
                if pauses {
                    inbox.connection().pause();
                }
            }
            assert_newcomer_is_served(link, &server, &[64 * KIB + 1, MIB, len, len]);
            for inbox in &mut inboxes {
                inbox.connection().resume();
                assert_eq!(number_of(&inbox.recv_timeout(PATIENCE).unwrap().unwrap()), 0);
            }
        }
    });
}

#[test]
fn senders_that_trickle_stop_nobody() {
    on_tcp(|link| {
        let len = size(16, 128) * MIB;
        let server = taking(len).max_receive_bytes(2 * len).bind(link).unwrap();
        let client = taking(len).linger(Duration::ZERO).bind(link).unwrap();
        for _ in 0..4 {
            client.ask(&Line::to(server.uri(), 0.46, Duration::ZERO).uri);
            server.admit();
            client.connected().unwrap().send_silent(&vec![0; len], 0).unwrap();
        }
        thread::sleep(QUIET);
        assert_newcomer_is_served(link, &server, &[64 * KIB + 1, MIB, len, len]);
    });
}

#[cfg(feature = "tokio")]
fn len() -> usize {
    size(16, 64) * MIB
}

/// The server of `examples/async_server.rs`, with long messages.
#[cfg(feature = "tokio")]
fn echo_server(link: &str) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let endpoint = taking(len()).max_receive_bytes(4 * len()).bind(link).unwrap();
    Parent::tell(endpoint.uri());
    runtime.block_on(async {
        loop {
            let mut inbox = endpoint.accept_async(0).await.unwrap();
            tokio::spawn(async move {
                while let Some(message) = inbox.recv_async().await? {
                    inbox.connection().feed(&message).await?;
                }
                Ok::<_, Error>(())
            });
        }
    })
}

#[cfg(feature = "tokio")]
#[test]
fn a_server_task_that_has_given_up_does_not_hold_up_its_clients_close() {
    each_link(|link| {
        let (mut server, endpoint) = (Process::spawn(link, echo_server), Endpoint::bind(link).unwrap());
        let connection = endpoint.reach(&server.hear());
        connection.pause();
        while connection.send_silent(&[0; 16_000], 0).is_ok() || endpoint.wait_event_timeout(ms(1000)).is_some() {}
        let start = Instant::now();
        assert_is!(endpoint.close(), Ok(()) | Err(Error::Undelivered { .. }));
        assert!(start.elapsed() < PATIENCE);
    });
}

#[cfg(feature = "tokio")]
#[test]
fn clients_that_read_no_replies_hold_up_only_themselves_and_leave_no_memory_when_killed() {
    use crate::support::system::Usage;

    fn deaf_client(link: &str) {
        let endpoint = taking(len()).bind(link).unwrap();
        let (connection, data) = (endpoint.reach(&Parent::hear()), fabricci::Bytes::from(vec![1; len()]));
        connection.pause();
        while connection.send_bytes(data.clone(), Completion::Silent(0)).is_ok()
            || endpoint.wait_event_timeout(ms(1000)).is_some()
        {}
        Parent::tell("stuck");
        Parent::hear();
    }
    each_link(|link| {
        let mut server = Process::spawn(link, echo_server);
        let (uri, endpoint) = (server.hear(), taking(len()).bind(link).unwrap());
        let mut inbox = endpoint.reach(&uri).inbox().unwrap();
        let mut echo = |len| {
            inbox.connection().send_silent(&message(1, len), 0).unwrap();
            assert_eq!(number_of(&inbox.recv_timeout(PATIENCE / 2).unwrap().unwrap()), 1);
        };
        let before = Usage::of(server.id()).resident;
        let mut clients = [(); 4].map(|()| Process::spawn(link, deaf_client));
        clients.iter().for_each(|client| client.tell(&uri));
        clients.iter_mut().for_each(|client| _ = client.hear());
        [MIB, len(), len()].into_iter().for_each(&mut echo);
        clients.iter_mut().for_each(Process::kill);
        [len(), MIB].into_iter().for_each(&mut echo);
        // The allocator keeps up to two of the copies that `feed` made.
        eventually("the memory is given back", || Usage::of(server.id()).resident < before + 2 * len() + 12 * MIB);
    });
}

/// How many messages a connection takes before it is full.
fn room_of(connection: &Connection, len: usize) -> usize {
    (0..)
        .take_while(|_| connection.send(&vec![0; len], 0).inspect_err(|error| assert_eq!(*error, Error::Full)).is_ok())
        .count()
}

#[test]
fn a_healthy_subscriber_keeps_an_equal_part_beside_a_hundred_paused_ones() {
    each_link_alone(|link| {
        for len in [64, 4 * KIB] {
            let publisher = Endpoint::builder().linger(Duration::ZERO).bind(link).unwrap();
            let subscribers = Endpoint::bind(link).unwrap();
            let (ours, theirs) = join_many(&publisher, &subscribers, 101);
            let rate = || {
                let (start, count) = (Instant::now(), size(20_000, 200_000));
                thread::scope(|scope| {
                    scope.spawn(|| (0..count).for_each(|_| assert_is!(subscribers.event(), OwnedEvent::Recv { .. })));
                    (0..count).for_each(|_| send_when_room(&publisher, &ours[100], &vec![0; len]));
                });
                count as f64 / start.elapsed().as_secs_f64()
            };
            let alone = rate();
            for (connection, subscriber) in ours.iter().zip(&theirs).take(100) {
                subscriber.pause();
                loop {
                    while connection.send_silent(&vec![0; len], 0).is_ok() {}
                    if publisher.wait_event_timeout(ms(10)).is_none() {
                        break;
                    }
                }
            }
            let (beside, queued) = (rate(), publisher.counters().unwrap());
            eventually("all has arrived", || ours[100].counters().unwrap().queued_operations == 0);
            let room = room_of(&ours[100], len);
            figure(
                link,
                format!("{len} B beside 100 paused: room for {room}, {:.2} of its speed; {queued:?}", beside / alone),
            );
            assert!(room >= (32_768 / 102).min(32 * MIB / 102 / len), "room for {room}");
            assert!(queued.queued_operations < 2 * 32_768 && queued.queued_bytes < 2 * 32 * MIB as u64, "{queued:?}");
        }
    });
}

#[test]
fn the_first_of_many_senders_gains_no_lead_that_lasts() {
    each_link_alone(|link| {
        let (client, server) = (Endpoint::bind(link).unwrap(), Endpoint::bind(link).unwrap());
        let count = size(200, 2000);
        let (connections, _) = join_many(&client, &server, count);
        let _drain = server.event_channel(1).map(|events| thread::spawn(move || events.iter().count()));
        let mut sends = Vec::from_iter(connections.iter().map(|connection| room_of(connection, 8)));
        let mut total = 0;
        while total < 800 * count {
            if let OwnedEvent::Writable { connection, .. } = client.event() {
                let sent = room_of(&connection, 8);
                sends[connection.context() as usize] += sent;
                total += sent;
            }
        }
        sends.sort();
        let (least, median, most) = (sends[0], sends[count / 2], sends[count - 1]);
        figure(link, format!("{count} senders: {least} to {most} sends, median {median}"));
        assert!(most <= 4 * median, "{least} to {most} sends, median {median}");
    });
}
