//! What a release that speaks only protocol version 1 does where it lacks something.

use super::peer::puppet::{MESSAGE_LEN, SEND_TIMEOUT};
use super::*;

/// Starts the first release as a puppet. Gives it, our endpoint, and our end of its connection.
pub fn meet(link: &str) -> Option<(Process, Endpoint, Connection)> {
    let endpoint = Endpoint::builder().linger(QUIET).max_send_size(MIB).bind(link).unwrap();
    let puppet = start(Some(RELEASED_PEERS.first()?), &format!("puppet {link} {}", endpoint.uri()));
    let connection = endpoint.admit();
    Some((puppet, endpoint, connection))
}

pub fn ask(puppet: &mut Process, order: &str) -> String {
    puppet.tell(order);
    puppet.hear()
}

/// The handle of the puppet's region.
pub fn borrow_region(puppet: &mut Process, endpoint: &Endpoint) -> RemoteHandle {
    ask(puppet, "lend");
    RemoteHandle::from_bytes(&endpoint.received()).unwrap()
}

/// Pauses the connection, or gives it an inbox that nobody reads, until the result is called.
fn hold_back(connection: &Connection, by_pause: bool) -> impl FnOnce() {
    let inbox = (!by_pause).then(|| connection.inbox().unwrap());
    if by_pause {
        connection.pause();
    }
    move || inbox.map_or_else(|| connection.resume(), drop)
}

#[test]
fn a_pause_or_an_unread_inbox_holds_it_back_and_loses_nothing() {
    LazyLock::force(&RELEASED_PEERS);
    each_link(|link| {
        for by_pause in [true, false] {
            let Some((mut puppet, endpoint, connection)) = meet(link) else { return };
            let release = hold_back(&connection, by_pause);
            ask(&mut puppet, "send 500");
            endpoint.assert_quiet();
            assert!(connection.counters().unwrap().bytes_received < 300 * KIB as u64);
            release();
            (0..500).for_each(|number| assert_eq!(number_of(&endpoint.received()), number));
            assert_eq!(ask(&mut puppet, "await sends"), "500 succeeded");
        }
    });
}

#[test]
fn its_send_timeout_runs_while_it_is_held_back() {
    LazyLock::force(&RELEASED_PEERS);
    each_link(|link| {
        for by_pause in [true, false] {
            let Some((mut puppet, endpoint, connection)) = meet(link) else { return };
            let (release, start) = (hold_back(&connection, by_pause), Instant::now());
            ask(&mut puppet, "shorten timeout");
            ask(&mut puppet, "send 500");
            let acked = if by_pause { 0 } else { (32 * KIB).div_ceil(MESSAGE_LEN) };
            assert_eq!(ask(&mut puppet, "await sends"), format!("{acked} succeeded"));
            assert_eq!(ask(&mut puppet, "await end"), "0 messages, TimedOut");
            assert_on_time(start, SEND_TIMEOUT);

            release();
            let arrived = connection.counters().unwrap().messages_received;
            (0..arrived).for_each(|number| assert_eq!(number_of(&endpoint.received()), number));
            assert_eq!(endpoint.disconnected(), DisconnectReason::Lost);
        }
    });
}

#[test]
fn it_takes_our_close_for_a_clean_one_even_if_the_linger_cuts_that_short() {
    LazyLock::force(&RELEASED_PEERS);
    each_link(|link| {
        let Some((mut puppet, endpoint, connection)) = meet(link) else { return };
        let sent = (0..).take_while(|&number| connection.send_silent(&message(number, 16 * KIB), 0).is_ok()).count();
        connection.disconnect();
        eventually("the cut is counted", || endpoint.counters().unwrap().connections_cut_short == 1);
        let answer = ask(&mut puppet, "await end");
        let (taken, reason) = answer.split_once(" messages, ").unwrap();
        assert!(taken.parse::<usize>().unwrap() < sent);
        assert_eq!(reason, "Closed");
    });
}

#[test]
fn we_see_when_the_linger_cuts_its_close_short() {
    LazyLock::force(&RELEASED_PEERS);
    each_link(|link| {
        let Some((mut puppet, _endpoint, connection)) = meet(link) else { return };
        let mut inbox = connection.inbox().unwrap();
        ask(&mut puppet, "send 500");
        puppet.tell("exit");
        puppet.finish();
        while inbox.recv().is_ok_and(|message| message.is_some()) {}
        assert_eq!(inbox.reason(), Some(DisconnectReason::CutShort));
    });
}

#[test]
fn its_rma_is_counted_only_where_we_take_part() {
    LazyLock::force(&RELEASED_PEERS);
    each_link(|link| {
        for kind in Kind::BOTH {
            let Some((mut puppet, endpoint, connection)) = meet(link) else { return };
            for (access, outcome) in [(Access::Write, "Ok(())"), (Access::Read, "Err(Rma(Access))")] {
                let region = Memory::new(&endpoint, kind, KIB, access);
                connection.send_blocking(&region.handle().to_bytes()).unwrap();
                assert_eq!(ask(&mut puppet, "write"), outcome);
            }
            puppet.tell("exit");
            assert_eq!(endpoint.disconnected(), DisconnectReason::Closed);
            let counters = endpoint.counters().unwrap();
            let seen = u64::from((transport(link), kind) != (Transport::Sm, Kind::Allocated));
            assert_eq!((counters.rma_served, counters.rma_refused), (seen, seen));
        }
    });
}

#[test]
fn it_is_sent_no_tally_of_our_rma() {
    LazyLock::force(&RELEASED_PEERS);
    each_link(|link| {
        let Some((mut puppet, endpoint, connection)) = meet(link) else { return };
        let handle = borrow_region(&mut puppet, &endpoint);
        write_and_read_back(&endpoint, &connection, Kind::Allocated, handle, 1);
        connection.disconnect();
        assert_eq!(ask(&mut puppet, "await end"), "0 messages, Closed");
    });
}

#[test]
fn it_reaches_our_regions_after_they_have_outgrown_one_file() {
    if RELEASED_PEERS.is_empty() {
        return;
    }
    let test = |link: &str| {
        let (mut puppet, endpoint, connection) = meet(link).unwrap();
        system::set_limit(rustix::process::Resource::Fsize, Some(4 * MIB));
        let lend = |number| Memory::holding(&endpoint, Kind::Allocated, &message(number, MIB), Access::Read);
        let regions = Vec::from_iter((0..8).map(lend));
        for number in [0, 7, 1, 4, 0] {
            connection.send_blocking(&regions[number].handle().to_bytes()).unwrap();
            assert_eq!(ask(&mut puppet, "read"), format!("message {number}"));
        }
    };
    let paths = env::join_paths(&*RELEASED_PEERS).unwrap();
    for link in links() {
        Process::spawn_with(&link, test, |command| command.env(PREBUILT, &paths)).finish();
    }
}

#[test]
fn its_slow_read_can_set_off_our_keepalive_but_goes_on() {
    LazyLock::force(&RELEASED_PEERS);
    each_link(|link| {
        let (Some(release), Transport::Tcp) = (RELEASED_PEERS.first(), transport(link)) else { return };
        let endpoint = Endpoint::bind(link).unwrap();
        let mut puppet = start(Some(release), &format!("puppet {link} {}", slow_line_to(endpoint.uri())));
        let connection = endpoint.admit();
        let region = Memory::holding(&endpoint, Kind::Allocated, &message(1, 3 * MIB), Access::Read);
        connection.send_blocking(&region.handle().to_bytes()).unwrap();
        connection.set_keepalive(Some(ms(300))).unwrap();
        assert_eq!(ask(&mut puppet, "read"), "message 1");
        // That depends on how much the sockets hold.
        let event = endpoint.get_event();
        assert_is!(event, None | Some(OwnedEvent::KeepaliveTimedOut { .. }));
        connection.send_blocking(b"still open").unwrap();
    });
}

#[test]
fn we_write_and_read_its_pages() {
    LazyLock::force(&RELEASED_PEERS);
    each_link(|link| {
        let Some((mut puppet, endpoint, connection)) = meet(link) else { return };
        let handle = borrow_region(&mut puppet, &endpoint);
        let (ours, theirs) = ([0, 1, 2, 3], [3, 0, 1, 2]);
        for (key, (kind, page_len)) in (0..).zip(Kind::BOTH.into_iter().flat_map(|kind| [(kind, 7), (kind, 300_001)])) {
            let data = pattern(key, 4 * page_len);
            let source = Memory::holding(&endpoint, kind, &data, Access::Local);
            let target = Memory::new(&endpoint, kind, data.len(), Access::Local);
            let write = Rma::pages(&source, handle, page_len, &ours, &theirs);
            connection.write(write.message(&message(key, 100)), Completion::Blocking).unwrap();
            connection.read(Rma::new(&target, handle, data.len()), Completion::Blocking).unwrap();
            assert!(target.contents() == [&data[page_len..], &data[..page_len]].concat());
            connection.read(Rma::pages(&target, handle, page_len, &ours, &theirs), Completion::Blocking).unwrap();
            assert!(target.contents() == data);
        }
        connection.disconnect();
        assert_eq!(ask(&mut puppet, "await end"), "4 messages, Closed");
    });
}

#[test]
fn it_gets_the_message_of_an_empty_rma() {
    LazyLock::force(&RELEASED_PEERS);
    each_link(|link| {
        let Some((mut puppet, endpoint, connection)) = meet(link) else { return };
        let (handle, nothing) = (borrow_region(&mut puppet, &endpoint), endpoint.allocate(0, Access::Local).unwrap());
        let empty = Rma::new(&nothing, handle, 0).fence();
        connection.write(empty.message(&message(0, 100)), Completion::Blocking).unwrap();
        connection.read(empty.message(&message(1, 100)), Completion::Blocking).unwrap();
        connection.disconnect();
        assert_eq!(ask(&mut puppet, "await end"), "2 messages, Closed");
    });
}

#[test]
fn it_reads_and_writes_through_our_window_until_that_is_revoked() {
    LazyLock::force(&RELEASED_PEERS);
    each_link(|link| {
        let Some((mut puppet, endpoint, connection)) = meet(link) else { return };
        let mut order = |verb, handle: RemoteHandle| {
            connection.send_blocking(&handle.to_bytes()).unwrap();
            ask(&mut puppet, verb)
        };
        for (kind, unit) in Kind::BOTH.into_iter().flat_map(|kind| [(kind, 7), (kind, 300_001)]) {
            let data = pattern(unit as u64, 4 * unit);
            let pool = Memory::holding(&endpoint, kind, &data, Access::Local);
            let source = pool.window(&connection, Access::Read, [2 * unit..3 * unit, 0..unit]).unwrap();
            let target = pool.window(&connection, Access::Write, [unit..2 * unit, 3 * unit..4 * unit]).unwrap();
            assert_eq!(order("refill", source.handle()), "Ok(())");
            assert_eq!(order("write", source.handle()), "Err(Rma(Access))");
            assert_eq!(order("write", target.handle()), "Ok(())");
            assert!(pool.contents() == [0, 2, 2, 0].map(|part| &data[part * unit..][..unit]).concat());
            let handle = target.handle();
            target.revoke();
            assert_eq!(order("write", handle), "Err(Rma(Handle))");
        }
    });
}

#[test]
fn a_message_over_its_limit_is_refused() {
    LazyLock::force(&RELEASED_PEERS);
    each_link(|link| {
        let Some((mut puppet, _endpoint, connection)) = meet(link) else { return };
        let most = connection.max_send_size();
        assert!(most <= fabricci::MAX_MESSAGE);
        for data in [vec![0; most + 1], vec![0; MIB]] {
            for refused in [connection.send(&data, 0), connection.send_bytes(data.into(), 0)] {
                assert_names(&refused.unwrap_err(), "max_send_size");
            }
        }
        connection.send_blocking(&message(0, most)).unwrap();
        connection.disconnect();
        assert_eq!(ask(&mut puppet, "await end"), "1 messages, Closed");
    });
}
