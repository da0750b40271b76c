//! Tests of the link alone, with a sink that records what it is told.

use super::*;
use crate::link::CloseCause;
use crate::protocol::{DEFAULT_MAX_MESSAGE, MAX_MESSAGE};

#[derive(Default)]
struct Record {
    incoming: Vec<Channel>,
    frames: usize,
    closed: Vec<CloseCause>,
}

impl Sink for Record {
    fn incoming(&mut self, channel: Channel, _traits: Capabilities) -> Token {
        self.incoming.push(channel);
        self.incoming.len() as Token - 1
    }

    fn frame(&mut self, _token: Token, _header: Header, _body: Span<'_>) {
        self.frames += 1;
    }

    fn datagram(&mut self, _token: Token, _body: Span<'_>) {}

    fn writable(&mut self, _token: Token) {}

    fn transferred(&mut self, _token: Token, _tag: u32, _outcome: Result<(), crate::RmaFault>) {}

    fn closed(&mut self, _token: Token, cause: CloseCause) {
        self.closed.push(cause);
    }

    fn failed(&mut self, error: Error) {
        panic!("{error}");
    }
}

/// A client, its channels, a server that takes the largest messages, and what the server has seen.
fn joined(count: Token) -> (Shm, Vec<Channel>, Shm, Record) {
    let [mut client, mut server] = [DEFAULT_MAX_MESSAGE, MAX_MESSAGE].map(|limit| Shm::new(limit, false).unwrap());
    let address = server.listen(&Address::resolve("sm://").unwrap()).unwrap();
    let channels: Vec<_> = (0..count).map(|token| client.connect(&address, token, Duration::MAX).unwrap().0).collect();
    let (mut seen, start) = (Record::default(), Instant::now());
    while seen.incoming.len() < channels.len()
        || client.peers.table().iter().any(|(_, peer)| peer.notifier.ready_bit.is_none())
    {
        assert!(start.elapsed() < Duration::from_secs(60), "the channels did not open");
        server.on_tick(&mut seen, Instant::now(), true);
        client.on_tick(&mut Record::default(), Instant::now(), true);
    }
    server.on_tick(&mut seen, Instant::now(), true);
    (client, channels, server, seen)
}

fn send(link: &mut Shm, channel: Channel, body: &[u8]) -> bool {
    link.send(channel, Header::new(1, 0, body.len(), 0), &[body.into()])
}

#[test]
fn rings_too_small_for_a_message_that_their_maker_agreed_to_end_the_channel() {
    let (_client, _, mut server, mut seen) = joined(1);
    assert!(!send(&mut server, seen.incoming[0], &vec![0; MAX_MESSAGE]));
    server.poll(&mut seen);
    assert_eq!(seen.closed, [CloseCause::Garbled]);
}

#[test]
fn a_burst_of_acks_leaves_rings_cold_and_one_of_messages_does_not() {
    const RINGS: usize = 100;
    let (mut client, channels, mut server, mut seen) = joined(RINGS as Token);
    let mut now = Instant::now();
    let mut hot_after = |body: &[u8]| {
        for _ in 0..2 {
            now += Duration::from_secs(1);
            server.peers.sweep_if_due(now);
        }
        channels.iter().for_each(|&channel| assert!(send(&mut client, channel, body)));
        while server.poll(&mut seen) {}
        assert_eq!(std::mem::take(&mut seen.frames), RINGS);
        server.peers.table().iter().filter(|(_, peer)| peer.hot).count()
    };
    assert!(hot_after(b"") < RINGS / 4);
    assert!(hot_after(b"message") > RINGS / 2);
}
