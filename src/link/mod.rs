//! Links move frames, and memory if they can. They know nothing of what a frame means.
//!
//! Every call is made under the endpoint's lock, and none may block.

mod addresses;
mod attempts;
pub(crate) mod batching;
pub(crate) mod fabric;
mod network;
mod set;
pub(crate) mod shm;
pub(crate) mod tcp;
#[cfg(test)]
mod tests;

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use addresses::{Dialled, Layout};
pub(crate) use network::Interface;
pub(crate) use set::{Links, Route};

use crate::encryption::Identity;
use crate::error::{Error, Result, RmaFault};
use crate::key::Binding;
use crate::memory::{Caching, Destinations, Direction, Extents, Memory, Span};
use crate::origin::Origin;
use crate::uri::{Address, Transport};

/// The most that a frame's body holds beyond a message or a chunk of RMA data.
pub(crate) const FRAME_OVERHEAD: usize = 128;
/// The longest message that goes as one frame.
pub(crate) const MAX_SHORT_MESSAGE: usize = 64 << 10;
/// A network link sends the frames that it holds for a channel once they are this long.
pub(crate) const BATCH_LEN: usize = 64 << 10;
/// The [chunk](Capabilities::chunk) on TCP. With its headers it just fits four of the kernel's largest segments, which are a
/// little under 64 KiB. A round 256 KiB would need a fifth for the last few bytes, and be a tenth slower.
const SOCKET_CHUNK: usize = 254 << 10;

/// A link's name for one reliable, ordered, two-way stream of frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Channel(pub(crate) u32);

impl Channel {
    #[inline(always)]
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

/// The protocol's name for the connection on a channel.
pub(crate) type Token = u32;

/// A frame's first 8 bytes, little-endian on the wire: kind (8 bits), flags (4), the body's length (20), ack (32).
/// A link reads only the length, and whether the frame [is data](Self::is_data). The protocol never uses the kinds 0
/// and 255, so a link may use them for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header(pub(crate) u64);

impl Header {
    #[inline(always)]
    pub(crate) fn new(kind: u8, flags: u8, len: usize, ack: u32) -> Self {
        debug_assert!(flags < 16 && len < 1 << 20);
        Self(u64::from(kind) | u64::from(flags) << 8 | (len as u64) << 12 | u64::from(ack) << 32)
    }

    #[inline(always)]
    pub(crate) fn kind(self) -> u8 {
        self.0 as u8
    }

    #[inline(always)]
    pub(crate) fn flags(self) -> u8 {
        (self.0 >> 8) as u8 & 15
    }

    /// Whether it is of this kind, and has no flags other than the `allowed` ones.
    #[inline(always)]
    pub(crate) fn is(self, kind: u8, allowed: u8) -> bool {
        self.0 & 0xfff & !(u64::from(allowed) << 8) == u64::from(kind)
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        (self.0 as u32 >> 12) as usize
    }

    #[inline(always)]
    pub(crate) fn ack(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// Data frames have the kinds from this one up.
    pub(crate) const FIRST_DATA_KIND: u8 = 128;

    /// Whether its body is nothing but the next bytes of an RMA or a long message. Such a frame may be reported as several shorter
    /// ones, or be read straight into its [destinations](Sink::destinations).
    #[inline(always)]
    pub(crate) fn is_data(self) -> bool {
        self.kind() >= Self::FIRST_DATA_KIND
    }

    pub(crate) fn with_len(self, len: usize) -> Self {
        Self::new(self.kind(), self.flags(), len, self.ack())
    }
}

/// What one channel can do. Fixed for its life.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capabilities {
    pub(crate) transport: Transport,
    /// The most bytes in a [data frame](Header::is_data). The peer must take that many, whatever its own settings.
    pub(crate) chunk: usize,
    /// The largest body of a datagram, if unreliable connections should use [`Link::send_datagram`].
    pub(crate) datagram: Option<usize>,
    /// Which RMA should go by [`Link::transfer`] and not as frames, if any.
    pub(crate) direct: Option<DirectRma>,
    /// Frames that `send` took still reach the peer after `close`, so closing need not wait for it.
    pub(crate) outlasts_close: bool,
    /// Where the peer is. If a channel of ours learns that only later, [`Sink::located`] tells.
    pub(crate) origin: Origin,
}

/// What the TLS handshake of a channel has established.
pub(crate) struct Secured {
    pub(crate) binding: Binding,
    pub(crate) identity: Option<Arc<Identity>>,
}

/// The RMA that a link moves better than frames do, by what backs the peer's region.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DirectRma {
    pub(crate) allocated: RmaSizes,
    pub(crate) registered_reads: RmaSizes,
    pub(crate) registered_writes: RmaSizes,
}

/// A set of RMAs, by their lengths.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RmaSizes {
    pub(crate) shortest: u64,
    pub(crate) longest: u64,
    /// What the pieces of a scattered one must hold on average.
    pub(crate) shortest_piece: u64,
}

impl RmaSizes {
    pub(crate) const ALL: Self = Self { shortest: 0, longest: u64::MAX, shortest_piece: 0 };
    pub(crate) const NONE: Self = Self { shortest: u64::MAX, ..Self::ALL };

    /// Those of one piece, between two lengths.
    pub(crate) const fn whole(shortest: u64, longest: u64) -> Self {
        Self { shortest, longest, shortest_piece: u64::MAX }
    }

    pub(crate) fn include(self, len: u64, pieces: usize) -> bool {
        (self.shortest..=self.longest).contains(&len) && (pieces == 1 || len / pieces as u64 >= self.shortest_piece)
    }
}

/// Bytes of a frame that a link may go on reading after the call, until it is [told to stop](Link::stop_sending_from).
#[derive(Clone, Copy)]
pub(crate) struct ZeroCopyBody<'a> {
    pub(crate) memory: &'a Arc<Memory>,
    /// They are all in `memory`.
    pub(crate) parts: &'a [Span<'a>],
    /// It will not be told to stop before the frame has arrived, or its channel has ended.
    pub(crate) until_arrival: bool,
}

/// The bulk data that a channel is about to send.
#[derive(Clone, Copy)]
pub(crate) struct NextData<'a> {
    /// Where its first piece lies, and that piece's length.
    pub(crate) buffer: &'a Memory,
    pub(crate) piece_len: usize,
    /// How much is left of its RMA or message, unless more work is queued behind that.
    pub(crate) last_bytes: Option<u64>,
}

/// What a peer's link needs to reach one of our regions by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Grant {
    /// Whatever the link needs, such as an address and a key. The protocol passes these on unread.
    pub(crate) words: [u64; 4],
}

/// One move between local memory and a granted region. The protocol has checked both ranges and the right.
pub(crate) struct Transfer<'a> {
    pub(crate) direction: Direction,
    pub(crate) local: &'a Arc<Memory>,
    pub(crate) local_offset: usize,
    /// The [words](Grant::words) of the peer's grant.
    pub(crate) words: [u64; 4],
    pub(crate) remote_offset: u64,
    pub(crate) len: usize,
    /// If that is only the first piece: all the local ranges, and all the remote ones. A link may go on into them.
    pub(crate) scattered: Option<(&'a Extents, &'a Extents)>,
    pub(crate) caching: Caching,
    /// Given back in [`Sink::transferred`].
    pub(crate) tag: u32,
}

/// What [`Link::transfer`] did. A link may take fewer bytes than it was offered, but at least one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TransferStatus {
    /// This many bytes are in place.
    Done(usize),
    /// This many are under way. One [`Sink::transferred`] follows, unless the channel ends first.
    Started(usize),
    /// No room. [`Sink::writable`] follows.
    Later,
    /// The peer's region is gone.
    Stale,
    /// The link cannot do it, so use frames.
    Unsupported,
}

/// Whether the endpoint may sleep on a link's descriptors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sleep {
    /// No: there is work, so call `on_tick` and `poll` first.
    Busy,
    /// Yes, but call `on_tick` and `poll` again within this time.
    For(Duration),
    /// Yes: a descriptor turns readable when there is work.
    UntilSignalled,
}

impl Sleep {
    fn until(time: Instant) -> Self {
        Self::For(time.saturating_duration_since(Instant::now()))
    }

    /// The shorter of the two.
    fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Busy, _) | (_, Self::Busy) => Self::Busy,
            (Self::For(one), Self::For(other)) => Self::For(one.min(other)),
            (Self::UntilSignalled, rest) | (rest, Self::UntilSignalled) => rest,
        }
    }
}

/// Where a link reports. Nothing more is reported for a channel after `closed` or [`Link::close`].
pub(crate) trait Sink {
    /// The reports that follow are from this link of the set.
    fn reporting(&mut self, _link: u32) {}
    /// Whether the program is in the middle of a run of events, and so has not run out of work.
    fn is_busy(&self) -> bool {
        false
    }
    /// Whether the program has yet to take earlier messages of a channel, so that later ones are in no hurry.
    fn has_untaken_events(&self, _token: Token) -> bool {
        false
    }
    /// Whether any operation is unfinished, or has an event that the program has yet to take.
    fn has_operations(&self) -> bool {
        false
    }
    /// A peer opened a channel.
    fn incoming(&mut self, channel: Channel, capabilities: Capabilities) -> Token;
    /// Whether a channel's peer may be given what other peers depend on. With a key, it must prove itself first.
    fn trusts(&self, _token: Token) -> bool {
        true
    }

    /// Whether a channel's peer has yet to make a request that the program will see, or has been turned away.
    fn is_stranger(&self, _token: Token) -> bool {
        false
    }

    /// A channel that we started has found its peer. This comes before its first frame.
    fn located(&mut self, _token: Token, _origin: Origin) {}
    /// A channel is encrypted. This comes before its first frame.
    fn secured(&mut self, _token: Token, _secured: Secured) {}
    /// The next frame of a channel. `body` has the length in `header`.
    fn frame(&mut self, token: Token, header: Header, body: Span<'_>);
    /// Where up to `len` of the next bytes of a data frame belong. If it gives none, report them by `frame`.
    fn destinations(&mut self, _token: Token, _header: Header, _len: usize) -> Destinations<'_> {
        Destinations::new()
    }
    /// How a link that copies a data frame's bytes by itself should store them.
    fn caching(&self, _token: Token, _header: Header) -> Caching {
        Caching::Usual
    }
    /// This many bytes are in the destinations that were just given.
    fn received_in_place(&mut self, _token: Token, _header: Header, _len: usize) {}
    /// Bytes have come that do not yet make a frame.
    fn arriving(&mut self, _token: Token) {}
    /// A datagram for a channel.
    fn datagram(&mut self, token: Token, body: Span<'_>);
    /// A channel that refused a frame, datagram or transfer may have room now.
    fn writable(&mut self, token: Token);
    /// A transfer that was `Started` has ended. Success means that the bytes are in place, or at least
    /// visible to the peer before any later frame.
    fn transferred(&mut self, token: Token, tag: u32, outcome: Result<(), RmaFault>);
    /// A channel broke, could not be opened, or was closed by the peer. Every frame that arrived has been
    /// reported. The channel stays allocated until [`Link::close`].
    fn closed(&mut self, token: Token, cause: CloseCause);
    /// The whole link is beyond use.
    fn failed(&mut self, error: Error);
}

/// A sink that can take a run of one channel's frames for the price of one look-up.
pub(crate) trait FrameSink: Sink {
    /// What to call in place of [`Sink::frame`], unless the channel's frames are unwanted.
    fn receiver(&mut self, token: Token) -> Option<impl FnMut(Header, Span<'_>)> {
        Some(move |header, body: Span<'_>| self.frame(token, header, body))
    }
}

impl FrameSink for dyn Sink + '_ {}

/// What the caller of a poll expects to find.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PollHint {
    Anything,
    /// The reply to what it has just sent.
    Reply,
    /// The same, and it would rather spin for a moment than find nothing.
    ReplyShortly,
}

/// Why a channel ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum CloseCause {
    /// The peer is gone or was never there. The text completes "cannot reach URI: ".
    Gone(String),
    /// The peer's host has been silent for too long.
    TimedOut,
    /// The peer is not known to be who it should be, or its bytes not to be its own. The text completes "cannot authenticate
    /// with URI: ".
    Unauthenticated(String),
    /// The peer's bytes made no sense to the link.
    Garbled,
    /// Something failed at our end, or we refused the peer.
    Local(Error),
}

/// A listening address and its channels.
pub(crate) trait Link: Send {
    /// Starts a channel to `peer`. Sends may be refused until it is up. That nobody answers is reported by
    /// [`Sink::closed`]; an error here is about our own end or the address. If the peer has several addresses, they
    /// share the `timeout`.
    fn connect(&mut self, peer: &Address, token: Token, timeout: Duration) -> Result<(Channel, Capabilities)>;

    /// Copies one frame, whose body is the spans joined. Returns false, having taken nothing, if there
    /// is no room or the channel is broken: `writable` or `closed` follows. A network link holds it for others
    /// to join, until [`BATCH_LEN`] bytes have gathered or until `push`, `push_all`, `finish`, `close` or `arm`.
    fn send(&mut self, channel: Channel, header: Header, body: &[Span<'_>]) -> bool;

    /// The most bytes in the next data frame, if that may be longer than the [chunk](Capabilities::chunk) because the peer will
    /// copy it from where it lies. The link goes on reading such a frame
    /// until the peer has it, and must copy what is left if it is [told to stop](Self::stop_sending_from) sooner.
    fn longer_chunk(&mut self, _channel: Channel, _next: NextData<'_>) -> Option<usize> {
        None
    }

    /// Like `send`, for a data frame whose body is in a region.
    fn send_zero_copy(&mut self, channel: Channel, header: Header, body: ZeroCopyBody<'_>) -> bool {
        self.send(channel, header, body.parts)
    }

    /// Sends the frames that a channel holds.
    fn push(&mut self, _channel: Channel) {}

    /// The same for every channel. If that is much work it does a part, and returns false: the next call goes on.
    fn push_all(&mut self) -> bool {
        true
    }

    /// About how many channels hold frames.
    fn holding(&self) -> usize {
        0
    }

    /// Like `push`, when no frame will follow.
    fn finish(&mut self, channel: Channel) {
        self.push(channel);
    }

    /// Has an idle channel end with [`CloseCause::TimedOut`] once its peer's host is silent for this long, if the link can tell.
    fn set_peer_timeout(&mut self, _channel: Channel, _timeout: Option<Duration>) {}

    /// For how long the peer's host has been silent about bytes that wait for it, if the link knows of any.
    fn unanswered_for(&self, _channel: Channel) -> Option<Duration> {
        None
    }

    /// The time by which held frames are timed, which a simulated link makes up.
    fn now(&self) -> Instant {
        Instant::now()
    }

    /// Stops reading the [zero-copy bodies](ZeroCopyBody) that are in `memory`, which stays valid during the call.
    fn stop_sending_from(&mut self, _memory: &Memory) {}

    /// Like `send`, for a body that may be lost. Used only if [`Capabilities::datagram`] is set, and only once a
    /// frame from the peer has arrived.
    fn send_datagram(&mut self, _channel: Channel, _body: Span<'_>) -> bool {
        false
    }

    /// Takes no more channels from peers, and frees the address if the open channels do not need it.
    fn stop_listening(&mut self) {}

    /// Frees a channel at once. The peer's link reports it `closed`.
    fn close(&mut self, channel: Channel);

    /// The hot path: reports a bounded batch of what has arrived. Returns whether anything happened.
    fn poll(&mut self, sink: &mut dyn Sink) -> bool;

    /// Reports all that has arrived, unless that is several megabytes.
    fn drain(&mut self, sink: &mut dyn Sink) {
        // One empty poll may only have begun a packet.
        _ = (0..64).all(|_| self.poll(sink) || self.poll(sink));
    }

    /// The slow path: new peers, dead peers and timers. A `poll` follows. It runs at every tick while
    /// the endpoint is busy, and after every sleep. Unless `signalled`, no descriptor was readable just now.
    /// Returns whether anything happened.
    fn on_tick(&mut self, sink: &mut dyn Sink, now: Instant, signalled: bool) -> bool;

    /// If a [failure](Sink::failed) calls for the link to be dropped, reports its channels closed and gives what takes its place.
    fn successor(&mut self, _sink: &mut dyn Sink) -> Option<Box<dyn Link>> {
        None
    }

    /// Sends held frames and prepares the descriptors for a sleep. Any later call may undo that.
    fn arm(&mut self) -> Sleep;

    /// What to sleep on. The same for the link's whole life.
    fn descriptors(&self) -> Vec<RawFd>;

    /// Whether its descriptors may be watched edge-triggered, with no preparation for each sleep. The watcher then passes
    /// every signal on by [`note_signal`](Self::note_signal), and `arm` says `Busy` until all that it stood for is done.
    #[cfg(feature = "tokio")]
    fn signals_each_arrival(&self) -> bool {
        false
    }

    #[cfg(feature = "tokio")]
    fn note_signal(&mut self) {}

    /// Whether allocated regions must be of pages that can be mapped twice.
    fn needs_shared_pages(&self) -> bool {
        false
    }

    /// Prepares a new region for transfers.
    fn register(&mut self, _memory: &Arc<Memory>) -> Result<()> {
        Ok(())
    }

    /// Keeps peers from a region that our own transfers may go on using, if the link can.
    fn revoke_remote_access(&mut self, _memory: &Memory) {}

    /// Undoes `register`. When it returns, neither peers nor started transfers touch the memory, unless the link
    /// [is releasing](Self::is_releasing) it.
    fn deregister(&mut self, _memory: &Memory) {}

    /// Whether a region that was deregistered or revoked is still with an adapter that cannot be stopped. Ticks end that.
    fn is_releasing(&self, _memory: &Memory) -> bool {
        false
    }

    /// Lets the channel's peer reach a region, or returns `None` to keep it to frames.
    fn grant(&mut self, _channel: Channel, _memory: &Memory) -> Option<Grant> {
        None
    }

    /// Whether a region of ours can be the local side of a transfer.
    fn can_transfer(&self, _memory: &Memory) -> bool {
        true
    }

    /// Moves bytes with no help from the peer's program.
    fn transfer(&mut self, _channel: Channel, _transfer: Transfer<'_>) -> TransferStatus {
        TransferStatus::Unsupported
    }

    /// The peer took a grant back.
    fn forget_grant(&mut self, _channel: Channel, _words: [u64; 4]) {}
}
