//! Peers that are stopped or killed in the middle of a transfer.

use fabricci::Bytes;

use crate::support::*;
use crate::{assert_is, is_all, shuffled, taking};

const PAGE: usize = 32 * KIB;
const PAGES: u32 = 1024;
const LEN: usize = PAGES as usize * PAGE;

/// Makes progress only in its calls, so that a transfer stops halfway when the test wants.
fn by_hand(link: &str) -> Endpoint {
    taking(LEN).progress(Progress::Manual).bind(link).unwrap()
}

/// Starts a child that connects, and then does as each line says: `write` or `read` every page of a handle, or `send`
/// a long message. It tells the outcome, and for a read whether it saw any byte of 9.
fn peer(link: &str, endpoint: &Endpoint, kind: Kind) -> (Process, Connection) {
    let child = Process::spawn(link, |link| {
        let endpoint = taking(LEN).bind(link).unwrap();
        let connection = endpoint.reach(&Parent::hear());
        let kind = if Parent::hear() == "Allocated" { Kind::Allocated } else { Kind::Registered };
        let (ours, pages) = (Memory::holding(&endpoint, kind, &vec![1; LEN], Access::Local), shuffled(PAGES, 1));
        loop {
            let order = Parent::hear();
            let rma =
                || Rma::pages(&ours, RemoteHandle::from_bytes(&endpoint.received()).unwrap(), PAGE, &pages, &pages);
            let outcome = match &order[..] {
                "write" => connection.write(rma().message(b"done"), Completion::Blocking),
                "read" => connection.read(rma(), Completion::Blocking),
                _ => connection.send_bytes(Bytes::from(message(1, LEN)), Completion::Blocking),
            };
            Parent::tell(&format!("{outcome:?} {}", order == "read" && ours.contents().contains(&9)));
        }
    });
    child.tell(endpoint.uri());
    child.tell(&format!("{kind:?}"));
    let connection = endpoint.admit();
    (child, connection)
}

/// Makes progress until the child has told an outcome, and gives that.
fn outcome(child: &mut Process, endpoint: &Endpoint) -> String {
    std::thread::scope(|scope| {
        let hearing = scope.spawn(|| child.hear());
        while !hearing.is_finished() {
            assert_is!(endpoint.wait_event_timeout(ms(5)), None);
        }
        hearing.join().unwrap()
    })
}

fn lend(connection: &Connection, handle: RemoteHandle) {
    connection.send_silent(&handle.to_bytes(), 0).unwrap();
}

#[test]
fn no_write_of_a_peer_that_was_frozen_in_mid_copy_lands_once_its_window_or_region_is_taken_back() {
    each_link(|link| {
        for (kind, by_window) in [(Kind::Allocated, true), (Kind::Registered, true), (Kind::Registered, false)] {
            let endpoint = by_hand(link);
            let (mut child, connection) = peer(link, &endpoint, kind);
            let pool = Memory::new(&endpoint, kind, LEN, Access::Write);
            let ranges = shuffled(PAGES, 2).into_iter().map(|page| page as usize * PAGE).map(|at| at..at + PAGE);
            let window = pool.window(&connection, Access::Write, ranges).unwrap();
            lend(&connection, if by_window { window.handle() } else { pool.handle() });
            child.tell("write");
            let first = shuffled(PAGES, 1)[0] as usize;
            let first = if by_window { shuffled(PAGES, 2)[first] as usize } else { first };
            eventually("a page lands", || endpoint.get_event().is_none() && pool.range(first * PAGE, 1) == [1]);
            child.freeze();
            window.revoke();
            let (pool, mut vector) = if by_window { (Some(pool), vec![]) } else { (None, pool.deregister()) };
            pool.iter().for_each(|pool| pool.copy_in(0, &vec![9; LEN]).unwrap());
            vector.fill(9);
            child.thaw();
            assert_eq!(outcome(&mut child, &endpoint), "Err(Rma(Handle)) false");
            assert!(is_all(&pool.as_ref().map_or(vector, Memory::contents), 9));

            let pool = pool.unwrap_or_else(|| Memory::new(&endpoint, kind, LEN, Access::Write));
            lend(&connection, pool.handle());
            child.tell("write");
            assert_eq!(endpoint.received(), b"done");
            assert!(is_all(&pool.contents(), 1));
        }
    });
}

#[test]
fn a_reader_that_was_frozen_in_mid_copy_fails_and_never_sees_what_is_stored_after_the_revocation() {
    each_link(|link| {
        for kind in Kind::BOTH {
            let endpoint = by_hand(link);
            let (mut child, connection) = peer(link, &endpoint, kind);
            let pool = Memory::new(&endpoint, kind, LEN, Access::Local);
            let window = pool.window(&connection, Access::Read, [LEN / 2..LEN, 0..LEN / 2]).unwrap();
            lend(&connection, window.handle());
            child.tell("read");
            // The request waits for us, so the answer starts only once the reader is frozen, and fills the link.
            assert_is!(endpoint.get_event(), None);
            std::thread::sleep(QUIET);
            child.freeze();
            endpoint.assert_quiet();
            window.revoke();
            pool.copy_in(0, &vec![9; LEN]).unwrap();
            child.thaw();
            assert_eq!(outcome(&mut child, &endpoint), "Err(Rma(Handle)) false");
        }
    });
}

#[test]
fn a_sender_that_is_frozen_or_killed_halfway_holds_up_no_other() {
    each_link(|link| {
        let endpoint = taking(LEN).max_receive_bytes(LEN).progress(Progress::Manual).bind(link).unwrap();
        let [(mut frozen, from_frozen), (mut killed, from_killed), (healthy, from_healthy)] =
            [(); 3].map(|()| peer(link, &endpoint, Kind::Allocated));
        let sender_of_next = || match endpoint.event() {
            OwnedEvent::Recv { connection, data, .. } if number_of(&data) == 1 => connection,
            other => panic!("unexpected {other:?}"),
        };
        // Each round of progress takes about a mebibyte at most.
        let begin = |child: &Process| {
            child.tell("send");
            for _ in 0..8 {
                std::thread::sleep(ms(40));
                assert_is!(endpoint.get_event(), None);
            }
        };
        begin(&frozen);
        frozen.freeze();
        healthy.tell("send");
        assert_eq!(sender_of_next(), from_healthy);
        begin(&killed);
        killed.kill();
        assert_is!(endpoint.event(), OwnedEvent::Disconnected { connection, .. } if connection == from_killed);
        frozen.thaw();
        assert_eq!(sender_of_next(), from_frozen);
        assert_eq!(outcome(&mut frozen, &endpoint), "Ok(()) false");
    });
}

#[test]
fn hundreds_of_peers_frozen_in_mid_packet_stop_nobody_else() {
    const PEERS: usize = 200;
    each_link_alone(|link| {
        // With small socket buffers, the kernel holds only the start of each peer's first packet.
        if tcp_address(link).is_none() || !system::private_network() {
            return;
        }
        for setting in ["tcp_wmem", "tcp_rmem"] {
            std::fs::write(format!("/proc/sys/net/ipv4/{setting}"), "4096 8192 8192").unwrap();
        }
        let mut echo = Echo::from(Process::spawn(link, |link| serve(&taking(64 * KIB).bind(link).unwrap())));
        let mut crowd = Process::spawn(link, |link| {
            let (endpoint, uri) = (taking(64 * KIB).bind(link).unwrap(), Parent::hear());
            let connections: Vec<_> = (0..PEERS).map(|_| endpoint.reach(&uri)).collect();
            Parent::tell("connected");
            Parent::hear();
            connections.iter().for_each(|connection| connection.send(&[0; 64 * KIB], 0).unwrap());
            endpoint.assert_quiet();
            Parent::tell("sent");
            Parent::hear();
        });
        crowd.tell(&echo.uri);
        crowd.hear();
        echo.freeze();
        crowd.tell("send");
        crowd.hear();
        crowd.freeze();
        echo.thaw();
        std::thread::sleep(QUIET);
        let endpoint = Endpoint::bind(link).unwrap();
        round_trip(&endpoint, &endpoint.reach(&echo.uri));
        echo.assert_alive();
    });
}
