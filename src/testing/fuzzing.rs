//! The bodies of the targets in `fuzz/`. Each takes any bytes, and panics only on a fault of ours.

use std::collections::HashSet;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::bare_ring::BareRing;
use super::sim::{Buffer, DirectAccess, Nature, Pair, backwards};
pub use super::socket_bytes::greeting;
use crate::error::Error;
use crate::key::Key;
use crate::link::Header;
use crate::memory::{Access, Direction, Extent, Extents, Memory, RangeMap};
use crate::protocol::{
    Attribute, ConnId, ConnectionEvent, EndpointEvent, InboxItem, MAX_PAYLOAD, NextEvent, RemoteHandle, Report,
    RmaRequest, Settings, WhenFull,
};
use crate::uri::{self, Parsed};

const LONGEST: usize = 66_000;
const ATTRIBUTES: [Attribute; 3] = [Attribute::ReliableOrdered, Attribute::ReliableUnordered, Attribute::Unreliable];
const REGION: usize = 512;

/// The rest of a target's input. Past its end it gives zeros.
struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn bytes(&mut self, len: usize) -> &'a [u8] {
        let (front, rest) = self.0.split_at(len.min(self.0.len()));
        self.0 = rest;
        front
    }

    fn number(&mut self, len: usize) -> u64 {
        self.bytes(len).iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
    }

    fn byte(&mut self) -> usize {
        self.number(1) as usize
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.byte() % choices.len()]
    }

    fn pair(&mut self) -> Pair {
        self.pair_with([Settings::default(), Settings::default()])
    }

    fn pair_with(&mut self, settings: [Settings; 2]) -> Pair {
        let reach = self.pick(&[DirectAccess::Frames, DirectAccess::InCall, DirectAccess::Started]);
        let seed = self.number(1);
        let nature = Nature { seed, room: 1 + seed as usize % 7, reach, outlasts_close: seed < 128 };
        Pair::new(nature, settings)
    }

    /// Any frame, or a datagram if its kind is 0. Its body may start with `prefix`, which would be hard to guess.
    fn frame(&mut self, prefix: &[u8]) -> (Header, Vec<u8>) {
        let (shape, flags) = (self.byte(), self.byte() as u8);
        // The flags' spare bits lead to the higher kinds.
        let kind = (shape as u8 % 16) | (flags & 0x90);
        let ack = if shape & 16 != 0 { self.number(4) } else { 0 };
        let len = self.byte();
        let mut body = [if shape & 32 != 0 { prefix } else { &[] }, self.bytes(len)].concat();
        if shape & 64 != 0 {
            body.resize(body.len() + self.number(2) as usize, 0x55);
        }
        (Header::new(kind, flags % 16, body.len(), ack as u32), body)
    }

    /// Changes a byte of the newest frame on its way to `side`.
    fn damage(&mut self, pair: &Pair, side: usize) {
        let (at, byte) = (self.byte(), self.byte() as u8);
        pair.inbox(0, side, |inbox| match inbox.back_mut() {
            Some((_, body)) if at < body.len() => body[at] = byte,
            Some((header, body)) => *header = Header::new(header.kind(), byte % 16, body.len(), header.ack()),
            None => {}
        });
    }
}

/// The two sides' programs: they answer requests, and check that each context comes back once.
#[derive(Default)]
struct Programs {
    unfinished: HashSet<u64>,
    ended: HashSet<(usize, ConnId)>,
    /// By side: whether its connection is paused, and has a reader that has yet to get the end.
    paused: [bool; 2],
    reading: [bool; 2],
    rejects: bool,
    requested: bool,
}

impl Programs {
    fn take_events(&mut self, pair: &mut Pair) {
        for side in 0..2 {
            while let Some(event) = pair.take(side) {
                if let NextEvent::Recv(id, _) | NextEvent::Connection(id, ..) = event {
                    assert!(!self.ended.contains(&(side, id)), "an event after Disconnected");
                }
                if let NextEvent::Recv(..) = event {
                    assert!(!self.paused[side] && !self.reading[side], "a message that should have waited");
                }
                self.requested |= matches!(event, NextEvent::Endpoint(EndpointEvent::Request(_)));
                match event {
                    NextEvent::Connection(
                        _,
                        ConnectionEvent::Sent | ConnectionEvent::SendFailed(_) | ConnectionEvent::Connected,
                        context,
                    )
                    | NextEvent::Endpoint(EndpointEvent::ConnectFailed(context, _)) => {
                        assert!(self.unfinished.remove(&context), "a second completion");
                    }
                    NextEvent::Connection(id, ConnectionEvent::Disconnected(_) | ConnectionEvent::Finished, _) => {
                        _ = self.ended.insert((side, id))
                    }
                    NextEvent::Endpoint(EndpointEvent::Request(request)) if self.rejects => {
                        pair.sides[side].reject(request.id, b"no")
                    }
                    NextEvent::Endpoint(EndpointEvent::Request(request)) => {
                        assert!(request.payload.len() <= MAX_PAYLOAD);
                        pair.sides[side].accept(request.id, 0);
                    }
                    _ => {}
                }
            }
        }
    }

    fn set_paused(&mut self, pair: &mut Pair, side: usize, id: ConnId, paused: bool) {
        pair.sides[side].set_paused(id, paused);
        self.paused[side] = paused;
    }

    fn drop_reader(&mut self, pair: &mut Pair, side: usize, id: ConnId) {
        if std::mem::take(&mut self.reading[side]) {
            pair.sides[side].remove_inbox(id);
        }
    }

    /// Does one of the things that hold a peer back or let it go on.
    fn steer(&mut self, input: &mut Input<'_>, pair: &mut Pair, side: usize, id: ConnId) {
        match input.byte() % 7 {
            choice @ (0 | 1) => self.set_paused(pair, side, id, choice == 0),
            2 => self.reading[side] |= pair.sides[side].add_inbox(id).is_ok(),
            3 => self.drop_reader(pair, side, id),
            4 if self.reading[side] => match pair.sides[side].read_inbox(id) {
                Some(InboxItem::Message(_)) => assert!(!self.paused[side], "a message of a paused connection"),
                Some(InboxItem::End(_)) => self.reading[side] = false,
                None => {}
            },
            6 if input.byte() % 4 == 1 => {
                let long = Memory::keeping(vec![3; LONGEST - input.byte()].into());
                _ = pair.sides[side].send_long(id, &long, Report::NONE, WhenFull::Wait(None));
            }
            5 => {
                let long = vec![2; 64 * input.byte()];
                (0..8).for_each(|_| _ = pair.send(side, id, &long, Report::NONE));
            }
            _ => pair.settle(),
        }
    }

    /// Breaks the channel, after which everything must complete and be freed.
    fn finish(mut self, pair: &mut Pair) {
        for cut in [false, true, false] {
            if cut {
                pair.cut(0);
            }
            pair.settle();
            self.take_events(pair);
        }
        pair.settle();
        assert!(self.unfinished.is_empty(), "an operation never completed");
        pair.assert_empty();
    }
}

/// Adds and damages frames on an open connection, while both sides send, do RMA, pause and read.
pub fn frames(input: &[u8]) {
    let input = &mut Input(input);
    // The byte that picks the attribute picks the settings too.
    let choice = usize::from(input.0.get(2).copied().unwrap_or(0)) / ATTRIBUTES.len();
    let mut settings = [Settings::default(), Settings::default()];
    for (side, settings) in settings.iter_mut().enumerate() {
        settings.has_background = choice % 4 != 2 + side;
        (settings.max_send_size, settings.max_receive_bytes) = (LONGEST, Some(LONGEST * (1 + choice / 12 % 3)));
        settings.short_read_ahead = [settings.short_read_ahead, 1000, 1][choice / 4 % 3];
    }
    let (mut pair, mut programs) = (input.pair_with(settings), Programs::default());
    let ids = pair.open(input.pick(&ATTRIBUTES));
    let open: [Buffer; 2] = [0, 1].map(|side| pair.buffer(side, REGION, Access::ReadWrite, true));
    let guarded = pair.buffer(0, REGION, Access::Read, true);
    let pool = pair.buffer(0, REGION, Access::Local, true);
    let ranges = RangeMap::new([100, 0].map(|offset| Extent { offset, len: 50 }).into());
    let window = pair.sides[0]
        .open_window((pool.handle, &pool.memory), (ids[0], Access::ReadWrite, ranges), [7, 8])
        .expect("it is open");
    let handles = [open[0].handle, open[1].handle, guarded.handle, window];
    open.iter().for_each(|buffer| buffer.set(0, &[0x55; REGION]));
    // A link that reaches memory by itself trusts its peer to keep to the rights.
    let (mut registered, mut context, rights_hold) = ([true; 2], 0, pair.registered() == 0);
    while !input.0.is_empty() {
        let step = input.byte();
        let (side, mut started) = (step % 2, false);
        // A context has the parity of its side.
        context = context / 2 * 2 + 2 + side as u64;
        match step / 2 % 10 {
            0 => {
                let prefix = input.pick(&handles).to_bytes();
                pair.inbox(0, side, |inbox| inbox.push_back(input.frame(&prefix)));
            }
            1 => input.damage(&pair, side),
            2 => started = pair.send(side, ids[side], &vec![1; input.byte()], Report::event(context)).is_ok(),
            3 if registered[side] => {
                let (direction, start) = (input.pick(&[Direction::Read, Direction::Write]), input.number(1));
                let (remote, remote_start, len) = (input.pick(&handles), 2 * input.number(1), input.number(1));
                let piece_len = if step & 32 != 0 && remote_start + len <= remote.region_len() { 7 } else { 256 };
                let request = RmaRequest {
                    direction,
                    local: &open[side].memory,
                    ours: backwards(start, len, piece_len),
                    remote,
                    theirs: backwards(remote_start, len, piece_len),
                    message: (step & 64 != 0).then_some(b"done"),
                    fence: step & 128 != 0,
                };
                started = pair.rma(side, ids[side], &request, Report::event(context)).is_ok();
            }
            4 if step & 128 != 0 => pair.sides[0].revoke_window(window),
            4 if std::mem::take(&mut registered[side]) => pair.sides[side].deregister(open[side].handle),
            5 => pair.wait(side, Duration::from_secs(input.number(1))),
            6 => programs.take_events(&mut pair),
            7 => {
                pair.sides[side].disconnect(ids[side]);
                programs.unfinished.retain(|context| *context as usize % 2 != side);
                programs.ended.insert((side, ids[side]));
            }
            9 => programs.steer(input, &mut pair, side, ids[side]),
            _ => _ = pair.tick(side),
        }
        if started {
            programs.unfinished.insert(context);
        }
    }
    for (side, id) in ids.into_iter().enumerate() {
        programs.set_paused(&mut pair, side, id, false);
        programs.drop_reader(&mut pair, side, id);
    }
    programs.finish(&mut pair);
    assert!(!rights_hold || guarded.get(0, REGION) == [0; REGION], "a read-only region changed");
    let beside = [pool.get(50, 50), pool.get(150, REGION - 150)].concat();
    assert!(!rights_hold || beside.iter().all(|&byte| byte == 0), "a write beside a window");
}

/// Adds, drops and damages frames while a connection opens: without keys, with one, and with a wrong or missing one.
pub fn handshake(input: &[u8]) {
    for secrets in [["", ""], ["one", "one"], ["one", "two"], ["", "one"], ["one", ""]] {
        handshake_with(&mut Input(input), secrets);
    }
}

fn handshake_with(input: &mut Input<'_>, secrets: [&str; 2]) {
    let mut pair = input
        .pair_with(secrets.map(|secret| Settings { key: Key::new(secret.as_bytes()).ok(), ..Settings::default() }));
    pair.connect(0, b"payload", input.pick(&ATTRIBUTES), 1).expect("the link takes every connect");
    let mut programs = Programs { unfinished: [1].into(), rejects: input.pick(&[false, true]), ..Programs::default() };
    while !input.0.is_empty() {
        let step = input.byte();
        let side = step % 2;
        match step / 2 % 7 {
            0 => {
                let versions = if step < 128 { b"FBCI\x03\0\x03\0" } else { b"FBCI\x01\0\x02\0" };
                pair.inbox(0, side, |inbox| inbox.push_back(input.frame(versions)));
            }
            1 => input.damage(&pair, side),
            2 => pair.inbox(0, side, |inbox| inbox.clear()),
            3 => programs.take_events(&mut pair),
            4 => pair.wait(side, Duration::from_secs(input.number(1))),
            _ => _ = pair.tick(side),
        }
    }
    pair.settle();
    programs.take_events(&mut pair);
    assert!(!programs.requested || secrets[1].is_empty() || secrets[0] == secrets[1], "a request without the key");
    programs.finish(&mut pair);
}

/// Scribbles on a ring and its control words between reads and writes. Neither may pass the ring's end.
pub fn ring(input: &[u8]) {
    /// Fills the word after the ring, and is kept out of the ring itself.
    const GUARD: u8 = 0xa5;
    let (input, mut ring) = (&mut Input(input), BareRing::new(0));
    let (guard, end) = (u64::from_ne_bytes([GUARD; 8]), BareRing::START + ring.size());
    let clean = |word: u64| !word.to_le_bytes().contains(&GUARD);
    ring.word(end).store(guard, Ordering::Relaxed);
    while !input.0.is_empty() {
        match input.byte() % 5 {
            0 => match ring.read() {
                Ok(Some((header, body))) => assert!(
                    body.len() == header.len() && body.last_chunk().is_none_or(|last: &[u8; 8]| !last.contains(&GUARD))
                ),
                Ok(None) => {}
                Err(()) => break,
            },
            1 => ring.free_read(),
            2 => {
                let body = vec![1; input.number(2) as usize % (ring.size() / 3)];
                let header = Header::new(1, 0, body.len(), 0);
                if clean(header.0) {
                    ring.write(header, [&body, &[]]);
                }
            }
            _ => {
                let (offset, word) = (input.number(2) as usize * 8 % end, input.number(8));
                if clean(word) {
                    ring.word(offset).store(word.to_le(), Ordering::Relaxed);
                }
            }
        }
    }
    assert_eq!(ring.word(end).load(Ordering::Relaxed), guard, "a write passed the end of the ring");
}

/// A handle that parses gives the same bytes back, and reaches a region only if it is that region's, to the bit.
pub fn handle(input: &[u8]) {
    let Ok(remote) = RemoteHandle::from_bytes(input) else { return };
    assert_eq!(remote.to_bytes(), input);
    let mut pair = Input(&[]).pair();
    let ids = pair.open(Attribute::ReliableOrdered);
    let [ours, theirs] = [0, 1].map(|side| pair.buffer(side, REGION, Access::ReadWrite, true));
    ours.set(0, &[1]);
    let (direction, local) = (Direction::Write, &ours.memory);
    let range = || Extents::one(0, 1);
    let request = RmaRequest { direction, local, ours: range(), remote, theirs: range(), message: None, fence: false };
    pair.rma(0, ids[0], &request, Report::event(0)).expect("an idle connection has room");
    pair.settle();
    let Some(NextEvent::Connection(_, notice, _)) = pair.take(0) else { panic!("no event") };
    let genuine = input == theirs.handle.to_bytes();
    assert_eq!((notice == ConnectionEvent::Sent, theirs.get(0, 1) == [1]), (genuine, genuine));
}

/// A URI that parses prints as one that means the same. One that does not has an error of one line.
pub fn uri(input: &[u8]) {
    match uri::parse(&String::from_utf8_lossy(input)) {
        // Printing may add a slash, or spell an address out, and so pass the limit.
        Ok(Parsed::Address(address)) if address.to_string().len() > uri::MAX_URI => {}
        Ok(Parsed::Address(address)) => assert_eq!(uri::parse(&address.to_string()), Ok(Parsed::Address(address))),
        Ok(Parsed::Named(_, host, _)) => assert!(!host.is_empty() && !host.contains('\0')),
        Err(error) => assert_one_line(&error),
    }
}

/// A configuration file gives sections, or an error of one line that names the file.
pub fn config(input: &[u8]) {
    if let Err(error) = crate::config::parse(input, "cci.ini") {
        assert!(error.to_string().starts_with("cci.ini: "), "{error}");
        assert_one_line(&error);
    }
}

fn assert_one_line(error: &Error) {
    assert!(!error.to_string().contains(char::is_control), "{error:?}");
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use proptest::prelude::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        /// Small bytes are the likeliest to mean something.
        #[test]
        fn the_frames_target_passes_on_random_input(input in prop::collection::vec(0..20u8, 0..200)) {
            super::frames(&input);
        }
    }

    #[test]
    fn every_target_passes_on_its_corpus() {
        type Body = fn(&[u8]);
        let targets: [(&str, Body); 7] = [
            ("greeting", super::greeting),
            ("frames", super::frames),
            ("handshake", super::handshake),
            ("ring", super::ring),
            ("handle", super::handle),
            ("uri", super::uri),
            ("config", super::config),
        ];
        for (name, body) in targets {
            let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/corpus").join(name);
            let files: Vec<_> = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()).collect();
            assert!(!files.is_empty(), "{} is empty", folder.display());
            for file in files {
                println!("{}", file.display());
                body(&fs::read(file).unwrap());
            }
        }
    }
}
