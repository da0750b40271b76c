//! What peers can take of a link before they have proved the key.

use std::time::{Duration, Instant};

use super::RdmLink;
use super::control_rx::MAX_UNPROVEN;
use crate::error::{Error, RmaFault};
use crate::link::network::LinkOptions;
use crate::link::{Capabilities, Channel, CloseCause, Header, Link, Sink, Token};
use crate::memory::Span;
use crate::uri::Address;

/// A protocol with a key. The peers of the first `proven` channels have proved it.
#[derive(Default)]
struct Keyed {
    incoming: usize,
    proven: usize,
    frames: usize,
    closed: Vec<CloseCause>,
}

impl Sink for Keyed {
    fn incoming(&mut self, _: Channel, _: Capabilities) -> Token {
        self.incoming += 1;
        (self.incoming - 1) as Token
    }
    fn trusts(&self, token: Token) -> bool {
        (token as usize) < self.proven
    }
    fn is_stranger(&self, token: Token) -> bool {
        !self.trusts(token)
    }
    fn frame(&mut self, _: Token, _: Header, _: Span<'_>) {
        self.frames += 1;
    }
    fn datagram(&mut self, _: Token, _: Span<'_>) {}
    fn writable(&mut self, _: Token) {}
    fn transferred(&mut self, _: Token, _: u32, _: Result<(), RmaFault>) {}
    fn closed(&mut self, _: Token, cause: CloseCause) {
        self.closed.push(cause);
    }
    fn failed(&mut self, error: Error) {
        panic!("{error}");
    }
}

struct Pair {
    client: RdmLink,
    server: RdmLink,
    seen: Keyed,
}

impl Pair {
    fn new() -> Self {
        let (provider, place) = ("tcp;ofi_rxm", "127.0.0.1:0");
        let address = Address::Ofi { provider: provider.into(), address: place.into() };
        let open = || RdmLink::open(provider, place, &address, LinkOptions::default()).unwrap();
        Self { client: open(), server: open(), seen: Keyed::default() }
    }

    fn dial(&mut self) -> Channel {
        self.client.connect(&self.server.address, 0, Duration::MAX).unwrap().0
    }

    fn run_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(30);
        while !is_done(self) {
            assert!(Instant::now() < deadline, "it never happened");
            for (link, sink) in [(&mut self.client, &mut Keyed::default()), (&mut self.server, &mut self.seen)] {
                link.on_tick(sink, Instant::now(), true);
                link.poll(sink);
            }
        }
    }

    fn send(&mut self, channel: Channel, len: usize) {
        let body = vec![0; len];
        self.run_until(|pair| pair.client.send(channel, Header::new(1, 0, len, 0), &[body[..].into()]));
        self.client.push(channel);
    }
}

#[test]
fn peers_past_the_limit_wait_until_others_have_proved_the_key() {
    let mut pair = Pair::new();
    let first = pair.dial();
    pair.send(first, 8);
    (0..MAX_UNPROVEN + 9).for_each(|_| _ = pair.dial());
    pair.run_until(|pair| pair.seen.incoming >= MAX_UNPROVEN && pair.client.owing.is_empty());
    // This frame follows every `Open`.
    pair.send(first, 8);
    pair.run_until(|pair| pair.seen.frames == 2);
    assert_eq!(pair.seen.incoming, MAX_UNPROVEN);
    pair.seen.proven = 10;
    pair.run_until(|pair| pair.seen.incoming == MAX_UNPROVEN + 10);
}

#[test]
fn only_a_peer_that_has_proved_the_key_has_its_early_packets_kept() {
    for proven in [0, 1] {
        let mut pair = Pair::new();
        pair.seen.proven = proven;
        let channel = pair.dial();
        for sequence in [1, 0] {
            pair.client.data.channels.table[channel.index()].sent = sequence;
            pair.send(channel, 8 << 10);
            pair.run_until(|pair| pair.client.holding() == 0);
        }
        pair.run_until(|pair| pair.seen.frames == 2 || !pair.seen.closed.is_empty());
        assert!(pair.seen.closed == if proven == 0 { vec![CloseCause::Garbled] } else { vec![] });
    }
}
