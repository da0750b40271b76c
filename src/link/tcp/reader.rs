//! Turns the bytes of a socket into frames.
//!
//! The kernel touches our memory only during a call that we make. So the body of a data frame is read straight into its
//! region, which can still be taken back at any moment.

use rustix::io::Errno;

use super::control::{self, Control};
use super::greeting::{self, Mismatch, Protection};
use crate::link::{FRAME_OVERHEAD, Header, MAX_SHORT_MESSAGE, Sink, Token};
use crate::memory::{Destination, Destinations};

const HEADER: usize = size_of::<Header>();
/// A data frame is reported in parts. Any other must come whole, and has at most this length.
const LONGEST_WHOLE: usize = HEADER + FRAME_OVERHEAD + MAX_SHORT_MESSAGE;
/// What one read asks for. More leaves the cache before it is reported, and less takes more system calls.
/// At this length the longest whole frame needs no second read, and so no allocation for its first part.
const READ_LEN: usize = LONGEST_WHOLE;
/// What a read asks for beyond a long data frame, since another is likely to follow. With more, more of that frame's data
/// is copied. With less, the short frames in between take reads of their own.
const LOOK_AHEAD: usize = 512;
/// The length from which a data frame is long. To copy a shorter one costs less than a read of its own.
pub(super) const LONG_DATA: usize = 16 << 10;
/// The length of the buffer that all of a link's readers share.
pub(crate) const BUFFER_LEN: usize = LONGEST_WHOLE + READ_LEN;

/// Why nothing more can be read.
#[derive(Debug, PartialEq)]
pub(crate) enum ReadError {
    EndOfStream,
    Socket(Errno),
    Greeting(Mismatch),
    /// TLS has refused the peer or its bytes, or has been refused.
    #[cfg_attr(not(feature = "tls"), expect(dead_code))]
    Tls(String),
    /// A frame is too long, or is one of the link's own and makes no sense.
    Garbled,
}

/// What one read brought.
#[derive(Default)]
pub(crate) struct Arrival {
    pub(crate) len: usize,
    /// Another call may bring more, with no signal from the poller.
    pub(crate) may_have_more: bool,
    /// One of the link's own frames, at which reporting has stopped. The bytes behind it count in the next call.
    pub(crate) control: Option<Control>,
}

/// What a TLS session's last call took from the kernel, which its plain text does not tell.
#[derive(Clone, Copy, Default)]
pub(crate) struct WireRead {
    pub(super) len: usize,
    /// Another call may bring more, with no signal from the poller.
    pub(super) may_have_more: bool,
}

#[derive(Default)]
pub(crate) struct Reader {
    is_greeted: bool,
    /// The start of a frame, or of the greeting, whose end has yet to come.
    partial: Vec<u8>,
    /// Reporting has stopped at one of the link's own frames, so `partial` may hold whole frames too.
    was_interrupted: bool,
    /// The socket is no part of a channel yet, so its first frame must be one of the link's own.
    is_joining: bool,
    /// The data frame that is arriving, and how much of its body is left.
    arriving: Option<(Header, usize)>,
    /// The last read was of a long data frame.
    expects_data: bool,
}

impl Reader {
    pub(super) fn new(is_joining: bool) -> Self {
        Self { is_joining, ..Self::default() }
    }

    /// Whether a long frame has begun, and its end has yet to come.
    #[inline]
    pub(super) fn is_within_long_frame(&self) -> bool {
        let begun = || self.partial.first_chunk().map(|&word| Header(u64::from_le_bytes(word)));
        self.arriving.map(|(header, _)| header).or_else(begun).is_some_and(|header| header.len() >= LONG_DATA)
    }

    pub(super) fn is_joining(&self) -> bool {
        self.is_joining
    }

    pub(crate) fn is_greeted(&self) -> bool {
        self.is_greeted
    }

    /// Calls `read` at most once, and reports the frames that it brings. `greeted` is called before the first frame of the stream.
    #[inline]
    pub(crate) fn receive(
        &mut self,
        read: impl FnOnce(&mut [Destination<'_>]) -> Result<usize, Errno>,
        buffer: &mut [u8],
        (sink, token): (&mut dyn Sink, Token),
        greeted: impl FnOnce(&mut dyn Sink),
    ) -> Result<Arrival, ReadError> {
        let kept = self.partial.len();
        if self.was_interrupted {
            buffer[..kept].copy_from_slice(&self.partial);
            return self.report_and_keep(&buffer[..kept], kept, true, sink, token);
        }
        let mut destinations =
            self.arriving.map_or_else(Destinations::new, |(header, left)| sink.destinations(token, header, left));
        let direct: usize = destinations.iter().map(Destination::len).sum();
        let is_between_data = self.expects_data && self.arriving.is_none() && kept < HEADER;
        let is_long = direct != 0 && self.arriving.is_some_and(|(header, _)| header.len() >= LONG_DATA);
        let wanted = if is_long || is_between_data { LOOK_AHEAD } else { READ_LEN };
        destinations.push(Destination::from(&mut buffer[kept..kept + wanted]));
        let len = match read(&mut destinations) {
            Ok(0) => return Err(ReadError::EndOfStream),
            Ok(len) => len,
            Err(Errno::AGAIN) => return Ok(Arrival::default()),
            Err(error) => return Err(ReadError::Socket(error)),
        };
        drop(destinations);
        self.expects_data = is_long;
        if let (Some((header, left)), in_place @ 1..) = (self.arriving, len.min(direct)) {
            sink.received_in_place(token, header, in_place);
            self.arriving = (in_place < left).then(|| (header, left - in_place));
        }
        let may_have_more = len == direct + wanted;
        if len <= direct {
            return Ok(Arrival { len, may_have_more, control: None });
        }
        buffer[..kept].copy_from_slice(&self.partial);
        let mut bytes = &buffer[..kept + len - direct];
        if !self.is_greeted {
            let Some(frames) = greeting::read(bytes, Protection::None).map_err(ReadError::Greeting)? else {
                bytes.clone_into(&mut self.partial);
                return Ok(Arrival { len, may_have_more, control: None });
            };
            (self.is_greeted, bytes) = (true, frames);
            greeted(sink);
        }
        self.report_and_keep(bytes, len, may_have_more, sink, token)
    }

    /// Reports the frames in `bytes`, and keeps the rest. `len` bytes are new.
    #[inline]
    fn report_and_keep(
        &mut self,
        bytes: &[u8],
        len: usize,
        may_have_more: bool,
        sink: &mut dyn Sink,
        token: Token,
    ) -> Result<Arrival, ReadError> {
        if self.is_joining && bytes.first().is_some_and(|&kind| kind != control::KIND) {
            return Err(ReadError::Garbled);
        }
        let (rest, control) = self.report(bytes, sink, token)?;
        self.is_joining &= control.is_none();
        self.was_interrupted = control.is_some() && !rest.is_empty();
        if rest.len() == bytes.len() && !self.is_joining {
            sink.arriving(token);
        }
        if rest.is_empty() {
            // Most channels are idle, so the buffer is freed.
            self.partial = Vec::new();
        } else {
            rest.clone_into(&mut self.partial);
        }
        let len = if self.was_interrupted { len.saturating_sub(rest.len()) } else { len };
        Ok(Arrival { len, may_have_more, control })
    }

    /// Reports the frames in `bytes`. Stops at one that has to come whole, or after one of the link's own, which it returns
    /// with the bytes that are left.
    #[inline]
    fn report<'a>(
        &mut self,
        mut bytes: &'a [u8],
        sink: &mut dyn Sink,
        token: Token,
    ) -> Result<(&'a [u8], Option<Control>), ReadError> {
        if let Some((header, left)) = self.arriving.take() {
            bytes = self.report_data(header, left, bytes, sink, token);
        }
        while let Some((&word, after)) = bytes.split_first_chunk() {
            let header = Header(u64::from_le_bytes(word));
            bytes = match after.split_at_checked(header.len()) {
                _ if header.is_data() => self.report_data(header, header.len(), after, sink, token),
                _ if HEADER + header.len() > LONGEST_WHOLE => return Err(ReadError::Garbled),
                Some((body, rest)) if header.kind() == control::KIND => {
                    return Ok((rest, Some(Control::parse(header, body).ok_or(ReadError::Garbled)?)));
                }
                Some((body, rest)) => {
                    sink.frame(token, header, body.into());
                    rest
                }
                None => break,
            };
        }
        Ok((bytes, None))
    }

    /// Reports as much as `bytes` has of a data frame's last `left` bytes, and returns what follows.
    fn report_data<'a>(
        &mut self,
        header: Header,
        left: usize,
        bytes: &'a [u8],
        sink: &mut dyn Sink,
        token: Token,
    ) -> &'a [u8] {
        let (part, rest) = bytes.split_at(left.min(bytes.len()));
        if !part.is_empty() {
            sink.frame(token, header.with_len(part.len()), part.into());
        }
        self.arriving = (part.len() < left).then(|| (header, left - part.len()));
        rest
    }
}
