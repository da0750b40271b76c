//! What a hardware adapter can do to a link, and Soft-RoCE does not.

use std::time::{Duration, Instant};

use super::ConnectedLink;
use crate::error::{Error, RmaFault};
use crate::link::network::LinkOptions;
use crate::link::{Capabilities, Channel, CloseCause, Header, Link, Sink, Token};
use crate::memory::Span;
use crate::uri::{Address, Transport};

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Arrivals {
    channel: Option<Channel>,
    frames: usize,
}

impl Sink for Arrivals {
    fn incoming(&mut self, channel: Channel, _: Capabilities) -> Token {
        self.channel = Some(channel);
        0
    }
    fn frame(&mut self, _: Token, _: Header, _: Span<'_>) {
        self.frames += 1;
    }
    fn datagram(&mut self, _: Token, _: Span<'_>) {}
    fn writable(&mut self, _: Token) {}
    fn transferred(&mut self, _: Token, _: u32, _: Result<(), RmaFault>) {}
    fn closed(&mut self, _: Token, _: CloseCause) {}
    fn failed(&mut self, error: Error) {
        panic!("{error}");
    }
}

fn open() -> ConnectedLink {
    let uris = std::env::var("FABRICCI_TEST_URIS").unwrap_or_default();
    let uri = uris.split(',').find(|uri| uri.starts_with("verbs:")).expect("FABRICCI_TEST_URIS names no verbs link");
    ConnectedLink::open(Transport::Verbs, Address::resolve(uri).unwrap().sockets()[0], LinkOptions::default()).unwrap()
}

fn step(link: &mut ConnectedLink, seen: &mut Arrivals) {
    link.on_tick(seen, Instant::now(), true);
    link.poll(seen);
}

#[test]
#[ignore = "needs an RDMA device"]
fn receives_whose_completions_a_close_erased_are_replaced() {
    let (mut client, mut server) = (open(), open());
    let address = Address::Socket(Transport::Verbs, server.bound);
    // In all, that is more receives than the link would add for stalled peers.
    for _ in 0..4 {
        let (channel, _) = client.connect(&address, 0, PATIENCE).unwrap();
        let (mut seen, mut erased) = (Arrivals::default(), 0);
        let deadline = Instant::now() + PATIENCE;
        while erased < 50 {
            assert!(Instant::now() < deadline, "the server receives nothing any more");
            client.send(channel, Header::new(1, 0, 1000, 0), &[[1; 1000][..].into()]);
            step(&mut client, &mut Arrivals::default());
            // Once the connection works, its completions are thrown away.
            match seen.frames {
                0 => step(&mut server, &mut seen),
                _ => erased += server.data.channels.buffers.completions.read().unwrap(),
            }
        }
        server.close(seen.channel.unwrap());
        client.close(channel);
    }
}
