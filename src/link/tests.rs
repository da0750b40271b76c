//! Tests of the network links alone, on real sockets and the real libfabric, with a sink that records what it is told.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use super::addresses::open_link;
use super::network::{LinkOptions, Opened};
use super::*;

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Record {
    incoming: Vec<Channel>,
    frames: Vec<(Token, Vec<u8>)>,
    datagrams: Vec<Vec<u8>>,
    writable: usize,
    closed: Vec<(Token, CloseCause)>,
}

impl Sink for Record {
    fn incoming(&mut self, channel: Channel, _traits: Capabilities) -> Token {
        self.incoming.push(channel);
        self.incoming.len() as Token - 1
    }

    fn frame(&mut self, token: Token, _header: Header, body: Span<'_>) {
        assert!(self.closed.iter().all(|(closed, _)| *closed != token));
        self.frames.push((token, body.to_vec()));
    }

    fn datagram(&mut self, _token: Token, body: Span<'_>) {
        self.datagrams.push(body.to_vec());
    }

    fn writable(&mut self, _token: Token) {
        self.writable += 1;
    }

    fn transferred(&mut self, _token: Token, _tag: u32, _outcome: Result<(), crate::RmaFault>) {}

    fn closed(&mut self, token: Token, cause: CloseCause) {
        self.closed.push((token, cause));
    }

    fn failed(&mut self, error: Error) {
        panic!("{error}");
    }
}

struct End {
    link: Box<dyn Link>,
    address: Address,
    seen: Record,
}

impl End {
    fn try_open(uri: &str) -> Result<Self> {
        let Opened { link, bound: address, .. } = open_link(&Address::resolve(uri)?, LinkOptions::default(), None)?;
        Ok(Self { link, address, seen: Record::default() })
    }

    fn open(uri: &str) -> Self {
        Self::try_open(uri).unwrap()
    }

    #[allow(unsafe_code)]
    fn is_signalled(&self) -> bool {
        self.link.descriptors().into_iter().any(|fd| {
            // SAFETY: the one entry is valid.
            unsafe { libc::poll(&mut libc::pollfd { fd, events: libc::POLLIN, revents: 0 }, 1, 0) == 1 }
        })
    }

    /// Works only if a sleeper would have been woken, so that a lost wake-up hangs the test. Returns whether it did.
    fn step(&mut self) -> bool {
        let awake = self.link.arm() != Sleep::UntilSignalled;
        let signalled = self.is_signalled();
        if awake || signalled {
            self.link.on_tick(&mut self.seen, Instant::now(), signalled);
            self.link.poll(&mut self.seen);
        }
        awake || signalled
    }

    fn send(&mut self, channel: Channel, body: &[u8]) -> bool {
        self.link.send(channel, Header::new(1, 0, body.len(), 0), &[body.into()])
    }

    fn socket(&self) -> SocketAddr {
        let Address::Socket(_, socket) = self.address else { panic!("{} has no socket", self.address) };
        socket
    }
}

#[track_caller]
fn run<const N: usize>(mut ends: [&mut End; N], mut done: impl FnMut(&mut [&mut End; N]) -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !done(&mut ends) {
        assert!(Instant::now() < deadline, "timed out on {}", ends[0].address);
        if ends.iter_mut().map(|end| end.step()).filter(|&worked| worked).count() == 0 {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

/// Opens a channel, proves it with one frame, and returns its two ends.
fn join(client: &mut End, server: &mut End) -> (Channel, Channel) {
    let (channel, _) = client.link.connect(&server.address, 99, PATIENCE).unwrap();
    run([client, server], |[client, _]| client.send(channel, b"hello"));
    run([client, server], |[_, server]| !server.seen.frames.is_empty());
    let (token, body) = server.seen.frames.remove(0);
    assert_eq!(body, b"hello");
    (channel, server.seen.incoming[token as usize])
}

fn uris() -> Vec<String> {
    let listed = std::env::var("FABRICCI_TEST_URIS");
    let listed = listed.as_deref().unwrap_or("tcp://127.0.0.1:0,sock://127.0.0.1:0,ofi://tcp;ofi_rxm/127.0.0.1:0");
    listed.split(',').filter(|uri| !uri.starts_with("sm:")).map(String::from).collect()
}

const SOCKETS: [&str; 2] = ["tcp://127.0.0.1:0", "sock://127.0.0.1:0"];

fn body(number: usize) -> Vec<u8> {
    vec![number as u8; [0, 1, 8, 100, 5000, 65536 + 128, 13][number % 7]]
}

#[test]
fn frames_of_every_size_arrive_in_order_and_before_the_close() {
    for uri in uris() {
        let (mut client, mut server) = (End::open(&uri), End::open(&uri));
        let (channel, _) = join(&mut client, &mut server);
        let mut sent = 0;
        run([&mut client, &mut server], |[client, server]| {
            while sent < 500 && client.send(channel, &body(sent)) {
                sent += 1;
            }
            server.seen.frames.len() == 500
        });
        assert!(server.seen.frames.drain(..).enumerate().all(|(number, (_, frame))| frame == body(number)), "{uri}");
        run([&mut client, &mut server], |[client, _]| client.send(channel, b"last"));
        client.link.close(channel);
        run([&mut client, &mut server], |[_, server]| !server.seen.closed.is_empty());
        assert_eq!(server.seen.frames, [(0, b"last".to_vec())], "{uri}");
    }
}

#[test]
fn a_large_reply_reaches_the_end_that_dialled() {
    for uri in uris() {
        let (mut client, mut server) = (End::open(&uri), End::open(&uri));
        let (_, channel) = join(&mut client, &mut server);
        run([&mut client, &mut server], |[_, server]| server.send(channel, &[5; 5000]));
        run([&mut client, &mut server], |[client, _]| !client.seen.frames.is_empty());
        assert_eq!(client.seen.frames, [(99, vec![5; 5000])], "{uri}");
    }
}

#[test]
fn a_stalled_peer_is_sent_a_bounded_amount_and_holds_up_no_other() {
    for uri in SOCKETS {
        let (mut client, mut stalled, mut lively) = (End::open(uri), End::open(uri), End::open(uri));
        let (channel, _) = join(&mut client, &mut stalled);
        let mut sent = 0;
        // Arming after each frame makes it a packet of its own, small enough to be injected.
        while client.send(channel, &[7; 64]) || (client.step() && client.send(channel, &[7; 64])) {
            client.link.arm();
            sent += 1;
            assert!(sent < 1_000_000, "the provider was given an unbounded queue");
        }
        join(&mut client, &mut lively);
        client.seen.writable = 0;
        run([&mut client, &mut stalled], |[_, stalled]| stalled.seen.frames.len() == sent);
        run([&mut client], |[client]| client.send(channel, b"more"));
    }
}

#[test]
fn peers_frozen_in_the_middle_of_a_packet_hold_up_no_other() {
    for uri in SOCKETS {
        let mut server = End::open(uri);
        let mut frozen: Vec<_> = (0..12).map(|_| End::open(uri)).collect();
        let channels: Vec<_> = frozen.iter_mut().map(|client| join(client, &mut server).0).collect();
        for (client, channel) in frozen.iter_mut().zip(channels) {
            while client.send(channel, &[1; 60_000])
                || (client.link.poll(&mut client.seen) && client.send(channel, &[1; 60_000]))
            {}
        }
        run([&mut server], |[server]| !server.step());
        server.seen.frames.clear();
        join(&mut End::open(uri), &mut server);
    }
}

#[test]
fn an_idle_link_is_silent_even_after_probes() {
    for uri in SOCKETS {
        let (mut client, mut server) = (End::open(uri), End::open(uri));
        // The provider's handshake: version 3, a request, and the promise of 16 bytes that never come.
        let mut promise = [0; 24];
        (promise[0], promise[3]) = (3, 16);
        let probes = [&b""[..], b"G", b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", &promise, &[0xff; 4096]];
        let mut open = Vec::new();
        for (bytes, keep) in probes.into_iter().flat_map(|bytes| [(bytes, true), (bytes, false)]) {
            let mut probe = TcpStream::connect(server.socket()).unwrap();
            probe.write_all(bytes).unwrap();
            open.extend(keep.then_some(probe));
            server.step();
        }
        join(&mut client, &mut server);
        assert_eq!(server.seen.frames, []);
        run([&mut client, &mut server], |[client, server]| !client.step() && !server.step());
        drop(open);
        run([&mut server], |[server]| !server.step());
    }
}

#[test]
fn connecting_where_nobody_listens_closes_the_channel() {
    for uri in uris() {
        let (mut client, gone) = (End::open(&uri), End::open(&uri).address);
        client.link.connect(&gone, 5, PATIENCE).unwrap();
        run([&mut client], |[client]| !client.seen.closed.is_empty());
        assert!(matches!(client.seen.closed[..], [(5, CloseCause::Gone(_))]), "{uri}: {:?}", client.seen.closed);
    }
}

#[test]
fn a_frame_that_lies_about_its_length_garbles_only_its_channel() {
    for uri in uris() {
        let (mut client, mut server) = (End::open(&uri), End::open(&uri));
        let (channel, _) = join(&mut client, &mut server);
        assert!(client.link.send(channel, Header::new(1, 0, 999_999, 0), &[b"short".as_slice().into(); 2]));
        run([&mut client, &mut server], |[_, server]| !server.seen.closed.is_empty());
        assert_eq!(server.seen.closed, [(0, CloseCause::Garbled)]);
        join(&mut client, &mut server);
    }
}

#[test]
fn closing_a_channel_with_unread_packets_loses_nothing_of_another() {
    for uri in uris() {
        let (mut client, mut server) = (End::open(&uri), End::open(&uri));
        let (kept, _) = join(&mut client, &mut server);
        let (doomed, theirs) = join(&mut client, &mut server);
        for channel in [doomed, kept, doomed, kept] {
            assert!(client.send(channel, b"unread"));
            client.link.arm();
        }
        server.link.close(theirs);
        run([&mut client, &mut server], |[client, server]| {
            server.seen.frames.len() == 2 && !client.seen.closed.is_empty()
        });
        assert!(server.seen.frames.iter().all(|(token, _)| *token == 0), "{uri}");
    }
}

#[test]
fn more_channels_than_share_a_queue_all_carry_frames_and_close() {
    const COUNT: usize = 300;
    let (mut client, mut server) = (End::open("sock://127.0.0.1:0"), End::open("sock://127.0.0.1:0"));
    let channels: Vec<_> = (0..COUNT).map(|_| join(&mut client, &mut server)).collect();
    assert!(channels.iter().all(|&(_, theirs)| server.send(theirs, &[1; 500])));
    run([&mut client, &mut server], |[client, _]| client.seen.frames.len() == COUNT);
    for (ours, _) in channels {
        assert!(client.send(ours, b"last"));
        client.link.close(ours);
    }
    run([&mut server], |[server]| server.seen.closed.len() == COUNT);
    assert_eq!(server.seen.frames.len(), COUNT);
}

#[test]
fn a_datagram_of_the_largest_size_arrives() {
    let (mut client, mut server) = (End::open("sock://127.0.0.1:0"), End::open("sock://127.0.0.1:0"));
    let (_, channel) = join(&mut client, &mut server);
    let largest = vec![3; 1500 - 20 - 8 - 8];
    run([&mut client, &mut server], |[_, server]| server.link.send_datagram(channel, largest.as_slice().into()));
    run([&mut client, &mut server], |[client, _]| !client.seen.datagrams.is_empty());
    assert_eq!(client.seen.datagrams, [largest]);
}

#[test]
fn ipv6_carries_frames_and_refuses_an_ipv4_peer() {
    let (mut client, mut server) = (End::open("tcp://[::1]:0"), End::open("tcp://[::1]:0"));
    join(&mut client, &mut server);
    let error = client.link.connect(&End::open("tcp://127.0.0.1:0").address, 0, PATIENCE).unwrap_err();
    assert!(matches!(&error, Error::InvalidUri { reason, .. } if reason.contains("IPv6")), "{error}");
}

#[test]
fn a_port_in_use_and_a_peer_of_another_transport_are_named() {
    let mut first = End::open("tcp://127.0.0.1:0");
    assert!(matches!(End::try_open(&first.address.to_string()), Err(Error::AddressInUse { .. })));
    let error = first.link.connect(&Address::Socket(Transport::Sock, first.socket()), 0, PATIENCE).unwrap_err();
    assert!(error.to_string().contains("sock://"), "{error}");
}

#[test]
fn loopback_is_listed_after_every_other_interface() {
    for (transport, interfaces) in [(Transport::Tcp, tcp::interfaces()), (Transport::Sock, fabric::interfaces())] {
        let addresses = interfaces.unwrap().into_iter().map(|interface| interface.address);
        let ours = addresses.filter(|address| address.transport() == transport);
        let loopback: Vec<_> = ours.map(|address| address.sockets()[0].ip().is_loopback()).collect();
        assert!(loopback.is_sorted() && loopback.last() == Some(&true), "{loopback:?}");
    }
}

#[test]
fn tcp_lists_the_names_and_addresses_that_libfabric_does_in_the_same_order() {
    let destinations = |interfaces: Result<Vec<Interface>>, transport| -> Vec<_> {
        let ours = interfaces.unwrap().into_iter().filter(|interface| interface.address.transport() == transport);
        ours.map(|interface| (interface.name, interface.address.sockets()[0])).collect()
    };
    assert_eq!(destinations(tcp::interfaces(), Transport::Tcp), destinations(fabric::interfaces(), Transport::Sock));
}

#[test]
fn a_drain_reads_every_socket_although_one_has_been_busy_alone() {
    let (mut client, mut server) = (End::open(SOCKETS[0]), End::open(SOCKETS[0]));
    let ((busy, _), (other, _)) = (join(&mut client, &mut server), join(&mut client, &mut server));
    for count in 1..20 {
        assert!(client.send(busy, b"busy"));
        run([&mut client, &mut server], |[_, server]| server.seen.frames.len() == count);
    }
    assert!(client.send(other, b"other"));
    client.link.push(other);
    server.link.drain(&mut server.seen);
    assert_eq!(server.seen.frames[19..], [(1, b"other".to_vec())]);
}

#[test]
fn a_greeting_of_another_version_is_answered_with_ours_and_refused_by_name() {
    let mut server = End::open(SOCKETS[0]);
    let mut newer = TcpStream::connect(server.socket()).unwrap();
    newer.write_all(b"FBCI\x04\0\x05\0").unwrap();
    run([&mut server], |[server]| !server.seen.closed.is_empty());
    assert_eq!(server.seen.closed, [(0, CloseCause::Local(Error::Incompatible { ours: 3..=3, theirs: 4..=5 }))]);
    server.link.close(server.seen.incoming[0]);
    let mut answer = Vec::new();
    newer.read_to_end(&mut answer).unwrap();
    assert_eq!(answer, b"FBCI\x03\0\x03\0\0\0\0\0\0\0\0\0");
}
