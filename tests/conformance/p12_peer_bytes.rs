//! Point 12: a peer's bytes are input.

use std::fs::{self, OpenOptions};
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::thread;

use rustix::net::SendFlags;

use crate::assert_is;
use crate::support::*;

const MARK: &[u8] = b"damage the header before this";

#[test]
fn noise_at_the_listener_yields_no_event() {
    each_link(|link| {
        let pair = Pair::new(link);
        let mut random = Random::new(0);
        for len in [1, 7, 8, 32, 64, 300, 5000] {
            for noise in [random.bytes(len), vec![0; len], vec![0xff; len]] {
                let Some(socket) = system::plain_socket(pair.server.uri()) else { return };
                rustix::net::send(&socket, &noise, SendFlags::NOSIGNAL).ok();
                pair.assert_works();
            }
        }
        pair.server.assert_quiet();
        pair.client.pair_with(&pair.server);
    });
}

/// Relays one TCP connection to `server`, with `header` in place of the 8 bytes before [`MARK`].
fn damaging_relay(server: &str, header: [u8; 8]) -> String {
    let mut to_server = TcpStream::connect(tcp_address(server).unwrap()).unwrap();
    let listener = TcpListener::bind((to_server.local_addr().unwrap().ip(), 0)).unwrap();
    let uri = format!("{}://{}", transport(server), listener.local_addr().unwrap());
    let is_plain_stream = transport(server) == Transport::Tcp;
    thread::spawn(move || {
        let (mut to_client, _) = listener.accept().unwrap();
        let (mut from, mut to) = (to_server.try_clone().unwrap(), to_client.try_clone().unwrap());
        thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both)));
        let mut buffer = [0; 4096];
        while let Ok(len @ 1..) = to_client.read(&mut buffer) {
            let mark = buffer[..len].windows(MARK.len()).position(|window| window == MARK);
            if let Some(at) = mark {
                buffer[at - 8..at].copy_from_slice(&header);
            }
            to_server.write_all(&buffer[..len]).ok();
            // On a plain stream, a frame whose stated length has yet to come is only a slow one.
            if mark.is_some() && is_plain_stream {
                to_server.write_all(&vec![0; MIB]).ok();
            }
        }
    });
    uri
}

#[test]
fn a_bad_frame_from_the_network_closes_only_its_connection() {
    each_link(|link| {
        if tcp_address(link).is_none() {
            return;
        }
        let pair = Pair::new(link);
        let mut random = Random::new(0);
        let noise = (0..10).map(|_| random.bytes(8).try_into().unwrap());
        for header in [[0; 8], [0xff; 8]].into_iter().chain(noise) {
            pair.client.ask(&damaging_relay(pair.server.uri(), header));
            pair.server.admit();
            pair.client.connected().unwrap().send(MARK, 0).unwrap();
            assert_eq!(pair.server.disconnected(), DisconnectReason::Protocol, "{header:?}");
            assert_eq!(pair.client.completions_then_end(1).0, 0);
            pair.assert_works();
        }
    });
}

/// A peer with a stray pointer: it fills the memory that it shares with noise, and stops.
fn scribbler(link: &str) {
    let endpoint = Endpoint::builder().progress(Progress::Manual).bind(link).unwrap();
    endpoint.reach(&Parent::hear()).send_blocking(b"sound so far").unwrap();
    let key = Parent::hear().parse().unwrap();
    let memory = OpenOptions::new().write(true).open("/proc/self/mem").unwrap();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    for line in maps.lines().filter(|line| line.contains("rw-s") && line.contains("/memfd:")) {
        let mut bounds = line.split(['-', ' ']).map(|bound| u64::from_str_radix(bound, 16).unwrap());
        let (start, end) = (bounds.next().unwrap(), bounds.next().unwrap());
        memory.write_all_at(&pattern(key, (end - start) as usize), start).unwrap();
    }
    Parent::tell("scribbled");
    Parent::hear();
}

#[test]
fn damaged_shared_memory_closes_only_its_connection() {
    each_link(|link| {
        if transport(link) != Transport::Sm {
            return;
        }
        let pair = Pair::new(link);
        for key in 0..10 {
            let mut peer = Process::spawn(link, scribbler);
            peer.tell(pair.server.uri());
            let connection = pair.server.admit();
            pair.server.received();
            peer.tell(&key.to_string());
            peer.hear();
            // A ring that nobody rings for may be left unread, so make the endpoint use it.
            connection.set_send_timeout(Some(ms(200))).unwrap();
            connection.send_blocking(b"into the noise").unwrap_err();
            assert_is!(pair.server.disconnected(), DisconnectReason::Protocol | DisconnectReason::TimedOut);
            pair.assert_works();
        }
    });
}

#[test]
fn sm_admits_another_user_only_if_both_ends_allow_it() {
    each_link(|link| {
        if transport(link) != Transport::Sm || !system::can_change_user() {
            return;
        }
        for (ours, theirs) in [(false, false), (false, true), (true, false), (true, true)] {
            let mut echo = Echo::from(Process::spawn(&theirs.to_string(), |allow| {
                system::become_user(65_534);
                let endpoint = Endpoint::builder().any_user(allow == "true").bind("sm://").unwrap();
                serve(&endpoint);
            }));
            let endpoint = Endpoint::builder().any_user(ours).bind(link).unwrap();
            if ours && theirs {
                Remote::open(&endpoint, &echo.uri, MIB).exercise(&endpoint);
            } else {
                endpoint.ask(&echo.uri);
                let error = endpoint.connected().unwrap_err();
                assert_is!(&error, Error::Unreachable { .. });
                assert_names(&error, "user");
            }
            echo.assert_alive();
        }
    });
}
