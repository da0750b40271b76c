//! Each form of each call does what it says.

use std::collections::HashSet;
use std::io::IoSlice;
use std::thread;

use fabricci::MAX_PAYLOAD;

use crate::assert_is;
use crate::support::*;

#[test]
fn a_connection_carries_its_payload_attribute_contexts_and_uris() {
    each_link(|link| {
        let (client, server) = (Endpoint::bind(link).unwrap(), Endpoint::bind(link).unwrap());
        let cases =
            [(Attribute::ReliableOrdered, 0), (Attribute::ReliableUnordered, 1), (Attribute::Unreliable, MAX_PAYLOAD)];
        for (attribute, len) in cases {
            client.connect(server.uri(), &pattern(1, len), attribute, u64::MAX, Some(PATIENCE)).unwrap();
            let request = server.request();
            assert_eq!(request.payload(), pattern(1, len));
            assert_eq!((request.attribute(), request.peer_uri()), (attribute, client.uri()));
            request.accept(7);
            let (theirs, ours) = (server.accepted().unwrap(), client.connected().unwrap());
            assert_eq!((ours.context(), ours.attribute(), ours.peer_uri()), (u64::MAX, attribute, server.uri()));
            assert_eq!((theirs.context(), theirs.attribute(), theirs.peer_uri()), (7, attribute, client.uri()));
            assert_eq!([ours.transport(), theirs.transport()], [transport(link); 2]);
            ours.send(b"hello", 3).unwrap();
            assert_is!(server.event(), OwnedEvent::Recv { connection, data, .. } if connection == theirs && *data == *b"hello");
            assert_is!(client.event(), OwnedEvent::Send { connection, context: 3, result: Ok(()), .. } if connection == ours);
        }
    });
}

#[test]
fn a_printed_uri_is_short_and_works_in_any_case_and_with_white_space() {
    each_link(|link| {
        let (client, server) = (Endpoint::bind(link).unwrap(), Endpoint::bind(link).unwrap());
        let uri = server.uri();
        assert!(uri.len() < 256 && !uri.contains('+') && !uri.contains("0.0.0.0") && uri != client.uri(), "{uri}");
        let (scheme, rest) = uri.split_once("://").unwrap();
        client.ask(&format!(" {}://{rest}\r\n", scheme.to_uppercase()));
        server.admit();
        assert_eq!(client.connected().unwrap().peer_uri(), uri);
    });
}

#[test]
fn an_endpoint_connects_to_itself() {
    each_link(|link| {
        let endpoint = Endpoint::bind(link).unwrap();
        endpoint.ask(endpoint.uri());
        endpoint.request().accept(1);
        let ends = [endpoint.event(), endpoint.event()].map(|event| event.connection().unwrap().clone());
        assert_eq!(HashSet::from([ends[0].clone(), ends[0].clone(), ends[1].clone()]).len(), 2);
        ends[0].send_blocking(b"me").unwrap();
        assert_eq!(endpoint.event().connection(), Some(&ends[1]));
    });
}

#[test]
fn each_way_to_reject_reaches_the_client() {
    each_link(|link| {
        let (client, server) = (Endpoint::bind(link).unwrap(), Endpoint::bind(link).unwrap());
        let request = || {
            client.ask(server.uri());
            server.request()
        };
        request().reject();
        assert_is!(client.connected(), Err(Error::Rejected { reason, .. }) if reason.is_empty());
        drop(request());
        assert_is!(client.connected(), Err(Error::Rejected { reason, .. }) if reason.is_empty());
        request().reject_with(&pattern(2, MAX_PAYLOAD)).unwrap();
        assert_is!(client.connected(), Err(Error::Rejected { reason, .. }) if reason == pattern(2, MAX_PAYLOAD));
        server.assert_quiet();
    });
}

#[test]
fn messages_of_every_size_arrive_whole_and_aligned() {
    each_link(|link| {
        let large = || Endpoint::builder().max_send_size(64 * KIB);
        let pair = Pair::with(link, large(), large(), Attribute::ReliableOrdered);
        let around_powers = (8..=16).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
        for len in (0..140).chain(around_powers).filter(|&len| len <= 64 * KIB) {
            pair.to_server.send_silent(&pattern(len as u64, len), 0).unwrap();
            let check = |event: Event<'_>| match event {
                Event::Recv { data, .. } => data == pattern(len as u64, len) && data.as_ptr().addr() % 8 == 0,
                _ => false,
            };
            assert_eq!(pair.server.with_event_timeout(PATIENCE, check), Some(true), "{len} bytes");
        }
    });
}

#[test]
fn the_message_limit_is_the_smaller_of_the_two_ends() {
    each_link(|link| {
        assert_eq!(Pair::new(link).to_server.max_send_size(), 16_384);
        for (client, server) in [(100, 64 * KIB), (64 * KIB, 100)] {
            let [client, server] = [client, server].map(|limit| Endpoint::builder().max_send_size(limit));
            let pair = Pair::with(link, client, server, Attribute::ReliableOrdered);
            assert_eq!([pair.to_server.max_send_size(), pair.to_client.max_send_size()], [100; 2]);
            pair.assert_rma_works(MIB);
        }
    });
}

#[test]
fn a_vectored_send_joins_its_parts_in_each_completion_form() {
    each_link(|link| {
        let pair = Pair::new(link);
        let data = pattern(3, 16 * KIB);
        let parts: Vec<_> =
            [&data[..1], &[], &data[1..100]].into_iter().chain(data[100..].chunks(99)).map(IoSlice::new).collect();
        for completion in [Completion::Silent(1), Completion::Blocking, Completion::Event(2)] {
            pair.to_server.send_vectored(&parts, completion).unwrap();
            assert_eq!(pair.server.received(), data);
        }
        pair.to_server.send_vectored(&[], 3).unwrap();
        assert_eq!(pair.server.received(), b"");
        assert_eq!([pair.client.sent(), pair.client.sent()], [(2, Ok(())), (3, Ok(()))]);
    });
}

#[test]
fn an_unordered_connection_delivers_each_message_once() {
    each_link(|link| {
        let pair = Pair::with(link, Endpoint::builder(), Endpoint::builder(), Attribute::ReliableUnordered);
        (0..500).for_each(|number| pair.to_server.send(&message(number, 1000), number).unwrap());
        let received: HashSet<_> = (0..500).map(|_| number_of(&pair.server.received())).collect();
        let sent: HashSet<_> =
            (0..500).map(|_| pair.client.sent()).filter_map(|(number, result)| result.ok().and(Some(number))).collect();
        assert_eq!([received, sent], [(0..500).collect(), (0..500).collect()]);
        pair.assert_works();
    });
}

#[test]
fn an_unreliable_connection_completes_each_send_and_never_repeats_or_damages_one() {
    each_link(|link| {
        let pair = Pair::with(link, Endpoint::builder(), Endpoint::builder(), Attribute::Unreliable);
        for number in 0..200 {
            pair.to_server.send(&message(number, pair.to_server.max_send_size()), number).unwrap();
            assert_eq!(pair.client.sent(), (number, Ok(())));
        }
        let mut seen = HashSet::from([number_of(&pair.server.received())]);
        while let Some(event) = pair.server.wait_event_timeout(QUIET) {
            let OwnedEvent::Recv { data, .. } = event else { panic!("unexpected {event:?}") };
            assert!(seen.insert(number_of(&data)));
        }
    });
}

#[test]
fn every_way_of_waiting_gives_the_next_event() {
    each_link(|link| {
        let pair = Pair::new(link);
        let server = &pair.server;
        fn number(event: Event<'_>) -> u64 {
            let Event::Recv { data, .. } = event else { panic!("unexpected {event:?}") };
            number_of(data)
        }
        assert!(server.try_poll(number).is_none() && server.get_event().is_none());
        let start = Instant::now();
        assert_eq!(server.with_event_timeout(ms(50), number), None);
        assert!(server.wait_event_timeout(ms(50)).is_none());
        assert_on_time(start, ms(100));
        assert_eq!(server.with_event_timeout(Duration::ZERO, number), None);

        (0..7).for_each(|number| pair.to_server.send_blocking(&message(number, 64)).unwrap());
        assert_eq!(server.poll(number), 0);
        assert_eq!(server.with_event(number), 1);
        assert_eq!(server.try_poll(number), Some(2));
        assert_eq!(server.with_event_timeout(Duration::MAX, number), Some(3));
        assert_eq!(server.get_event().unwrap().lend(number), 4);
        assert_eq!(server.wait_event().lend(number), 5);
        assert_eq!(server.wait_event_timeout(Duration::ZERO).unwrap().lend(number), 6);
    });
}

#[test]
fn wake_stops_a_spinning_or_sleeping_loop() {
    each_link(|link| {
        let endpoint = Endpoint::bind(link).unwrap();
        let is_wake = |event: Event<'_>| matches!(event, Event::Wake { context: 9, .. });
        for spin in [true, false] {
            thread::scope(|scope| {
                let waiter = scope.spawn(|| if spin { endpoint.poll(is_wake) } else { endpoint.with_event(is_wake) });
                thread::sleep(ms(20));
                endpoint.wake(9).unwrap();
                assert!(waiter.join().unwrap());
            });
        }
    });
}

#[test]
fn held_events_stay_intact_block_nothing_and_outlive_the_endpoint() {
    each_link(|link| {
        let pair = Pair::new(link);
        let mut held = Vec::new();
        for number in 0..1500 {
            pair.to_server.send_silent(&message(number, 16 * KIB), 0).unwrap();
            held.push((number, pair.server.event()));
        }
        let mut random = Random::new(0);
        let mut check = move |held: &mut Vec<(u64, OwnedEvent)>| {
            for _ in 0..750 {
                let (number, event) = held.swap_remove(random.below(held.len()));
                assert_is!(event, OwnedEvent::Recv { data, .. } if number_of(&data) == number);
            }
        };
        check(&mut held);
        drop(pair);
        thread::spawn(move || check(&mut held)).join().unwrap();
    });
}

#[test]
fn the_event_channel_serves_select_and_closes_with_its_endpoint() {
    each_link(|link| {
        let Pair { client, server, to_server, .. } = Pair::new(link);
        let (ours, theirs) = (client.event_channel(4).unwrap(), server.event_channel(0).unwrap());
        (0..100).for_each(|number| to_server.send(&message(number, 64), number).unwrap());
        let (mut sent, mut received) = (0, 0);
        while sent + received < 200 {
            crossbeam_channel::select! {
                recv(ours) -> event => {
                    assert_is!(event, Ok(OwnedEvent::Send { context, result: Ok(()), .. }) if context == sent);
                    sent += 1;
                }
                recv(theirs) -> event => {
                    assert_is!(event, Ok(OwnedEvent::Recv { data, .. }) if number_of(&data) == received);
                    received += 1;
                }
                default(PATIENCE) => panic!("the channels went quiet"),
            }
        }
        drop(server);
        assert!(theirs.recv_timeout(PATIENCE).unwrap_err().is_disconnected());
    });
}

#[test]
fn rma_moves_exactly_its_range_between_every_kind_of_region() {
    each_link(|link| {
        let pair = Pair::new(link);
        for (local, remote) in Kind::pairs() {
            for len in [1, 7, 4096, 65_537, MIB + 3] {
                let data = pattern(len as u64, len);
                let padded = |before, after| [vec![0; before], data.clone(), vec![0; after]].concat();
                let source = Memory::holding(&pair.client, local, &[&[9; 3][..], &data, &[9]].concat(), Access::Local);
                let theirs = Memory::new(&pair.server, remote, len + 10, Access::ReadWrite);
                let target = Memory::new(&pair.client, local, len + 2, Access::Local);
                let handle = RemoteHandle::from_bytes(&theirs.handle().to_bytes()).unwrap();
                assert_eq!((handle, handle.region_len()), (theirs.handle(), len as u64 + 10));

                pair.to_server.write(Rma::new(&source, handle, len).local_offset(3).remote_offset(5), 1).unwrap();
                assert_eq!(pair.client.sent(), (1, Ok(())));
                assert!(theirs.contents() == padded(5, 5), "write of {len} from {local:?} to {remote:?}");
                let read = Rma::new(&target, handle, len).local_offset(1).remote_offset(5).message(b"read");
                pair.to_server.read(read, 2).unwrap();
                assert_eq!(pair.client.sent(), (2, Ok(())));
                assert!(target.contents() == padded(1, 1), "read of {len} from {remote:?} to {local:?}");
                assert_eq!(pair.server.received(), b"read");
            }
        }
    });
}

#[test]
fn one_region_serves_every_connection_of_its_endpoint() {
    each_link(|link| {
        let pair = Pair::new(link);
        let other = Endpoint::bind(link).unwrap();
        let (_, to_other) = pair.server.pair_with(&other);
        for kind in Kind::BOTH {
            let shared = Memory::new(&pair.server, kind, 2, Access::Write);
            for (offset, endpoint, connection) in [(0, &pair.client, &pair.to_server), (1, &other, &to_other)] {
                let source = Memory::holding(endpoint, kind, &[offset + 1], Access::Local);
                let rma = Rma::new(&source, shared.handle(), 1).remote_offset(offset.into());
                connection.write(rma, Completion::Blocking).unwrap();
            }
            assert_eq!(shared.contents(), [1, 2]);
        }
    });
}

#[test]
fn messages_and_rma_work_between_processes() {
    each_link(|link| {
        let (echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        for len in [1, 5000, 4 * MIB + 1] {
            Remote::open(&endpoint, &echo.uri, len).exercise(&endpoint);
        }
    });
}

#[test]
fn settings_start_at_their_defaults_and_can_be_changed() {
    each_link(|link| {
        let Pair { client, server, to_server, .. } = Pair::new(link);
        let [minute, hour] = [60, 3600].map(|seconds| Some(Duration::from_secs(seconds)));
        assert_eq!((to_server.send_timeout(), to_server.keepalive()), (Ok(None), Ok(None)));
        assert_eq!(client.max_operations(), Ok(32_768));
        client.set_send_timeout(minute).unwrap();
        client.set_keepalive(hour).unwrap();
        client.set_max_operations(64).unwrap();
        assert_eq!(
            (client.send_timeout(), client.keepalive(), client.max_operations()),
            (Ok(minute), Ok(hour), Ok(64))
        );
        assert_eq!((to_server.send_timeout(), to_server.keepalive()), (Ok(None), Ok(hour)));
        let (newer, _) = client.pair_with(&server);
        assert_eq!((newer.send_timeout(), newer.keepalive()), (Ok(minute), Ok(hour)));
        newer.set_send_timeout(Some(Duration::MAX)).unwrap();
        newer.set_keepalive(Some(Duration::MAX)).unwrap();
        newer.send_blocking(b"the longest times do not overflow").unwrap();
    });
}

#[test]
fn counters_add_up_the_traffic() {
    each_link(|link| {
        let pair = Pair::new(link);
        pair.assert_works();
        pair.assert_rma_works(100);
        for counters in [pair.to_server.counters().unwrap(), pair.client.counters().unwrap()] {
            assert_eq!((counters.messages_sent, counters.bytes_sent), (1, 5));
            assert_eq!((counters.messages_received, counters.bytes_received), (1, 4));
            assert_eq!((counters.bytes_written, counters.bytes_read, counters.queued_operations), (400, 400, 0));
        }
    });
}

#[test]
fn an_endpoint_facing_a_uri_connects_to_it_and_a_blocking_connect_leaves_other_events_queued() {
    each_link(|link| {
        let server = Echo::start(link);
        let client = Endpoint::facing(&server.uri).unwrap();
        client.wake(7).unwrap();
        let connection = client.connect_blocking(&server.uri, b"", Attribute::ReliableOrdered, 5, None).unwrap();
        assert_eq!((connection.context(), connection.transport()), (5, transport(link)));
        assert!(matches!(client.event(), OwnedEvent::Wake { context: 7, .. }));
        round_trip(&client, &connection);
        let region = client.allocate(3, Access::Local).unwrap();
        region.copy_in(1, b"x").unwrap();
        assert_eq!(region.to_vec().unwrap(), b"\0x\0");
    });
}
