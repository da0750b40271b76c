//! The fuzz target for what a `tcp` socket brings: the greeting, and the frames behind it.

use crate::error::{Error, RmaFault};
use crate::link::tcp::reader::{BUFFER_LEN, ReadError, Reader};
use crate::link::{Capabilities, Channel, CloseCause, Header, Sink, Token};
use crate::memory::{Caching, Destination, Destinations, Span};

/// The frames that a reader reports. The bytes of a data frame are listed one by one, since it may come in any parts.
#[derive(Default)]
struct Frames {
    all: Vec<(u8, Vec<u8>)>,
    is_greeted: bool,
    /// Where data is read to directly, if anywhere.
    place: Vec<u8>,
}

impl Sink for Frames {
    fn frame(&mut self, _: Token, header: Header, body: Span<'_>) {
        assert_eq!(header.len(), body.len());
        match header.is_data() {
            true => self.all.extend(body.to_vec().into_iter().map(|byte| (header.kind(), vec![byte]))),
            false => self.all.push((header.kind(), body.to_vec())),
        }
    }

    fn destinations(&mut self, _: Token, _: Header, len: usize) -> Destinations<'_> {
        self.place.chunks_mut(len).take(1).map(Destination::from).collect()
    }

    fn received_in_place(&mut self, token: Token, header: Header, len: usize) {
        let received_in_place = self.place[..len].to_vec();
        self.frame(token, header.with_len(len), received_in_place[..].into());
    }

    fn incoming(&mut self, _: Channel, _: Capabilities) -> Token {
        unreachable!("a reader reports only frames")
    }
    fn datagram(&mut self, _: Token, _: Span<'_>) {}
    fn writable(&mut self, _: Token) {}
    fn transferred(&mut self, _: Token, _: u32, _: Result<(), RmaFault>) {}
    fn closed(&mut self, _: Token, _: CloseCause) {}
    fn failed(&mut self, _: Error) {}
}

/// Reads `stream` to its end, at most `step` bytes at a time.
fn read_all(mut stream: &[u8], step: usize, place_len: usize) -> (Frames, ReadError) {
    let (mut reader, mut buffer) = (Reader::default(), vec![0; BUFFER_LEN]);
    let mut frames = Frames { place: vec![0; place_len], ..Frames::default() };
    loop {
        let read = |destinations: &mut [Destination<'_>]| {
            let offered = &stream[..step.min(stream.len())];
            let destinations =
                destinations.iter_mut().map(|place| std::mem::replace(place, Destination::from(&mut [][..])));
            let len = offered.len() - Destination::fill(destinations, offered.into(), Caching::Usual).len();
            stream = &stream[len..];
            Ok(len)
        };
        if let Err(error) = reader.receive(read, &mut buffer, (&mut frames, 0), |_| ()) {
            frames.is_greeted = reader.is_greeted();
            return (frames, error);
        }
    }
}

/// Only a greeting that includes our version and announces no TLS leads to frames, and how the bytes are cut into reads
/// changes nothing.
pub fn greeting(input: &[u8]) {
    let [step, place_len, stream @ ..] = input else { return };
    let (whole, end) = read_all(stream, usize::MAX, 0);
    let (cut, cut_end) = read_all(stream, usize::from(*step) + 1, usize::from(*place_len));
    assert_eq!((&whole.all, whole.is_greeted, end), (&cut.all, cut.is_greeted, cut_end));
    let version = |at: usize| u16::from_le_bytes([stream[at], stream[at + 1]]);
    let is_ours = stream.len() >= 16
        && stream.starts_with(b"FBCI")
        && (version(4)..=version(6)).contains(&3)
        && stream[8] & 1 == 0;
    assert_eq!(whole.is_greeted, is_ours);
    assert!(is_ours || whole.all.is_empty(), "a frame without a greeting");
}
