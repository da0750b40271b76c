//! The sockets that `tcp` channels have taken over from the provider.
//!
//! The provider cannot be made to let go of memory that it has been given. The kernel touches ours only during a call
//! that we make, so on these sockets data goes straight from and to any region, and stops when that is taken back.
//!
//! A socket carries frames as a packet does, with no prefix.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use super::packet::{self, frame_size};
use crate::link::{Cause, Header, Sink, Token};
use crate::memory::{Extent, Extents, Memory, Place, Places, Span, Spans};
use crate::os::poller::{Poller, Trigger};

/// What one poll reads from all the sockets, and from one.
const POLL_BYTES: usize = 1 << 20;
const TURN_BYTES: usize = 512 << 10;
/// What a read counts for on top of its bytes.
const READ_COST: usize = 16 << 10;
/// What one read asks for, unless more of a frame is known to come.
const READ_LEN: usize = 64 << 10;
/// What it asks for beyond a data frame, since another is likely to follow whose data we would rather not copy.
const LOOK_AHEAD: usize = 512;
/// After this many arrivals in a row on one socket it is read without asking whether it is ready, and the others are
/// looked at only once in this many polls.
const STREAK: u32 = 8;
/// What a drain reads before it gives up on finding a quiet moment.
const DRAIN_POLLS: usize = 8;

pub(super) struct Pipe {
    socket: OwnedFd,
    token: Token,
    /// The start of a frame whose end has yet to come.
    partial: Vec<u8>,
    /// The data frame that is arriving, and how much of its body is left.
    arriving: Option<(Header, usize)>,
    /// The padding to pass over next.
    padding: usize,
    /// The last read was of a data frame.
    expects_data: bool,
    has_received: bool,
    /// What the kernel had no room for: these bytes, then these of a region, then this much padding.
    unsent: Vec<u8>,
    lent: Option<(Arc<Memory>, Extents, usize)>,
    awaits_room: bool,
}

/// What a poll has to tell of a channel, besides its frames.
pub(super) enum News {
    Room,
    Ended(Cause),
}

pub(super) struct Pipes {
    /// By channel.
    table: Vec<Option<Pipe>>,
    count: usize,
    poller: Poller,
    /// The channels that the poller has named, and that have yet to be served.
    ready: VecDeque<u32>,
    /// The channels that still have a region's bytes to send.
    lenders: Vec<u32>,
    /// The channel of the latest arrival, and how many it has had in a row.
    streak: (u32, u32),
    polls: u32,
    buffer: Vec<u8>,
    pub(super) news: Vec<(u32, News)>,
}

impl Pipes {
    /// `capacity` is the size of the largest frame.
    pub(super) fn new(capacity: usize) -> io::Result<Self> {
        Ok(Self {
            table: Vec::new(),
            count: 0,
            poller: Poller::new()?,
            ready: VecDeque::with_capacity(256),
            lenders: Vec::new(),
            streak: (0, 0),
            polls: 0,
            buffer: vec![0; capacity + READ_LEN],
            news: Vec::new(),
        })
    }

    pub(super) fn len(&self) -> usize {
        self.count
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.poller.as_fd().as_raw_fd()
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> Option<&Pipe> {
        self.table.get(index)?.as_ref()
    }

    pub(super) fn add(&mut self, index: usize, socket: OwnedFd, token: Token) -> io::Result<()> {
        self.poller.add(socket.as_raw_fd(), index as u64, Trigger::WhileReadable)?;
        self.table.resize_with(self.table.len().max(index + 1), || None);
        self.table[index] = Some(Pipe {
            socket,
            token,
            partial: Vec::new(),
            arriving: None,
            padding: 0,
            expects_data: false,
            has_received: false,
            unsent: Vec::new(),
            lent: None,
            awaits_room: false,
        });
        self.count += 1;
        // The streak may be that of an earlier socket in this place.
        self.streak.1 = 0;
        Ok(())
    }

    /// Ends a channel's connection, even if a forked child has a copy of its descriptor.
    pub(super) fn remove(&mut self, index: usize) {
        if let Some(pipe) = self.table.get_mut(index).and_then(Option::take) {
            self.poller.remove(&pipe.socket);
            let _ = rustix::net::shutdown(&pipe.socket, rustix::net::Shutdown::Both);
            self.count -= 1;
            self.news.retain(|(other, _)| *other as usize != index);
            self.lenders.retain(|&other| other as usize != index);
        }
    }

    /// Sends `bytes`, and then the `lent` parts of a region with their padding. The channel must have a socket that is
    /// not [full](Pipe::is_full). What the kernel does not take now waits, and makes it full.
    #[inline]
    pub(super) fn send(&mut self, index: usize, bytes: &[u8], lent: Option<(&Arc<Memory>, &[Span<'_>])>) {
        let Some(pipe) = &mut self.table[index] else { return };
        let Some((memory, parts)) = lent else {
            let sent = write(&pipe.socket, &[bytes.into()]);
            if sent < bytes.len() {
                pipe.unsent = bytes[sent..].into();
                self.watch_room(index);
            }
            return;
        };
        let len = Span::total(parts);
        let padding = len.next_multiple_of(8) - len;
        let all: Spans<'_> = [bytes.into()].into_iter().chain(parts.iter().copied()).chain([zeros(padding)]).collect();
        let sent = write(&pipe.socket, &all);
        if sent < bytes.len() + len + padding {
            let extent = |&part: &Span<'_>| memory.extent_of(part).expect("lent bytes are in their region");
            pipe.unsent = bytes.into();
            pipe.lent = Some((Arc::clone(memory), Extents::merged(parts.iter().map(extent)), padding));
            pipe.mark_sent(sent);
            self.lenders.push(index as u32);
            self.watch_room(index);
        }
    }

    /// Has the poller tell of room on a socket for as long as that is full.
    fn watch_room(&mut self, index: usize) {
        let Some(pipe) = &mut self.table[index] else { return };
        let is_full = pipe.is_full();
        if std::mem::replace(&mut pipe.awaits_room, is_full) != is_full {
            let trigger = if is_full { Trigger::WhileReadableOrWritable } else { Trigger::WhileReadable };
            if let Err(error) = self.poller.change(pipe.socket.as_raw_fd(), index as u64, trigger) {
                self.news.push((index as u32, News::Ended(Cause::Gone(error.to_string()))));
            }
        }
    }

    /// Copies what is still to be sent of `memory`, which is valid during this call, and does not touch it again.
    pub(super) fn let_go(&mut self, memory: &Memory) {
        self.lenders.retain(|&index| {
            let Some(pipe) = &mut self.table[index as usize] else { return false };
            if let Some((_, extents, padding)) = pipe.lent.take_if(|(lent, ..)| std::ptr::eq(&**lent, memory)) {
                for Extent { offset, len } in extents.iter() {
                    // SAFETY: the range was checked when it was lent, and our caller keeps the memory valid.
                    let part = unsafe { Span::from_raw(memory.start().add(offset as usize), len as usize) };
                    pipe.unsent.extend(part.to_vec());
                }
                pipe.unsent.extend(std::iter::repeat_n(0, padding));
            }
            pipe.lent.is_some()
        });
    }

    /// Reports a bounded batch of frames, and leaves other [news](Self::news). Returns whether anything happened.
    #[inline]
    pub(super) fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let (latest, streak) = self.streak;
        self.polls = self.polls.wrapping_add(1);
        let is_alone = self.count == 1 || streak >= STREAK && !self.polls.is_multiple_of(STREAK);
        if is_alone && self.get(latest as usize).is_some_and(|pipe| !pipe.is_full()) && self.ready.is_empty() {
            return self.serve(latest, sink) != 0;
        }
        self.poll_all(sink)
    }

    /// A sleep may have ended, or be about to begin, so no socket may miss the next poll.
    pub(super) fn look_at_all_next(&mut self) {
        self.polls = STREAK - 1;
    }

    fn poll_all(&mut self, sink: &mut dyn Sink) -> bool {
        if self.ready.is_empty() && self.count != 0 {
            self.ready.extend(self.poller.take_ready().map(|key| key as u32));
        }
        let (happened, mut spent) = (!self.ready.is_empty(), 0);
        let mut has_drained = false;
        while spent < POLL_BYTES
            && let Some(index) = self.ready.pop_front()
        {
            // A request to connect comes after the messages that had arrived by then.
            if self.get(index as usize).is_some_and(|pipe| !pipe.has_received) && !has_drained {
                has_drained = true;
                self.drain_established(sink);
            }
            spent += self.serve(index, sink);
        }
        happened
    }

    #[cold]
    fn drain_established(&mut self, sink: &mut dyn Sink) {
        let mut spent = 0;
        while spent < DRAIN_POLLS * POLL_BYTES {
            let before = spent;
            for index in self.poller.take_ready().map(|key| key as u32) {
                if spent < DRAIN_POLLS * POLL_BYTES && self.get(index as usize).is_some_and(|pipe| pipe.has_received) {
                    spent += self.serve(index, sink);
                }
            }
            if spent == before {
                break;
            }
        }
    }

    /// Sends what waits on a channel, and reports what has arrived. Returns what that cost, or zero if there was neither.
    fn serve(&mut self, index: u32, sink: &mut dyn Sink) -> usize {
        let Some(Some(pipe)) = self.table.get_mut(index as usize) else { return 0 };
        let mut spent = if pipe.is_full() { pipe.send_waiting() } else { 0 };
        let outcome = loop {
            match pipe.receive(&mut self.buffer, sink) {
                Ok((0, _)) => break Ok(()),
                Ok((len, may_have_more)) => {
                    spent += READ_COST + len;
                    self.streak = (index, if self.streak.0 == index { self.streak.1.saturating_add(1) } else { 1 });
                    if !may_have_more || spent >= TURN_BYTES {
                        break Ok(());
                    }
                }
                Err(cause) => break Err(cause),
            }
        };
        if let Err(cause) = outcome {
            self.remove(index as usize);
            self.news.push((index, News::Ended(cause)));
            return spent + READ_COST;
        }
        if pipe.awaits_room && !pipe.is_full() {
            self.lenders.retain(|&other| other != index);
            self.watch_room(index as usize);
            self.news.push((index, News::Room));
        }
        spent
    }
}

impl Pipe {
    #[inline]
    pub(super) fn is_full(&self) -> bool {
        !self.unsent.is_empty() || self.lent.is_some()
    }

    /// Returns how much the kernel took.
    fn send_waiting(&mut self) -> usize {
        let mut parts = Spans::from_iter([self.unsent[..].into()]);
        if let Some((memory, extents, padding)) = &self.lent {
            let span = |extent| memory.span_of(extent).expect("the link is told to let go before memory is retired");
            parts.extend(extents.iter().map(span).chain([zeros(*padding)]));
        }
        let sent = write(&self.socket, &parts);
        drop(parts);
        self.mark_sent(sent);
        sent
    }

    fn mark_sent(&mut self, len: usize) {
        let of_lent = len.saturating_sub(self.unsent.len());
        self.unsent = self.unsent[len - of_lent..].into();
        if let Some((_, extents, padding)) = &mut self.lent {
            *padding -= of_lent.saturating_sub(extents.left() as usize);
            extents.advance(of_lent as u64);
            if extents.left() == 0 && *padding == 0 {
                self.lent = None;
            }
        }
    }

    /// Makes one read, and reports what it brings. Returns its length, and whether it got all that it asked for.
    #[inline]
    fn receive(&mut self, buffer: &mut [u8], sink: &mut dyn Sink) -> Result<(usize, bool), Cause> {
        let kept = self.partial.len();
        let mut places = match self.arriving {
            Some((header, left)) => sink.places(self.token, header, left),
            None => Places::new(),
        };
        let direct: usize = places.iter().map(|place| place.len()).sum();
        let wanted = match self.partial.first_chunk() {
            Some(&word) => (frame_size(Header(u64::from_le_bytes(word)).len()) - kept).max(READ_LEN),
            None if direct != 0 || self.expects_data && self.arriving.is_none() => LOOK_AHEAD,
            None => READ_LEN,
        };
        places.push(Place::from(&mut buffer[kept..kept + wanted]));
        let len = match read(&self.socket, &places) {
            Ok(0) => return Err(Cause::Gone("the peer closed the connection".into())),
            Ok(len) => len,
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EINTR)) => return Ok((0, false)),
            Err(error) => return Err(Cause::Gone(error.to_string())),
        };
        drop(places);
        self.has_received = true;
        self.expects_data = direct != 0;
        if let (Some((header, _)), landed @ 1..) = (self.arriving, len.min(direct)) {
            sink.landed(self.token, header, landed);
            self.mark_arrived(landed);
        }
        if len > direct {
            buffer[..kept].copy_from_slice(&self.partial);
            let rest = self.report(&buffer[..kept + len - direct], buffer.len() - READ_LEN, sink)?;
            // Its memory is not kept, since most channels are idle.
            self.partial = rest.into();
        }
        Ok((len, len == direct + wanted))
    }

    fn mark_arrived(&mut self, len: usize) {
        let Some((header, left)) = self.arriving else { return };
        self.arriving = (len < left).then_some((header, left - len));
        if len == left {
            self.padding = header.len().next_multiple_of(8) - header.len();
        }
    }

    /// Reports the frames in `bytes`, and returns the start of one that has to come whole.
    #[inline]
    fn report<'a>(&mut self, mut bytes: &'a [u8], capacity: usize, sink: &mut dyn Sink) -> Result<&'a [u8], Cause> {
        loop {
            if let Some((header, left)) = self.arriving {
                let part;
                (part, bytes) = bytes.split_at(left.min(bytes.len()));
                if !part.is_empty() {
                    sink.frame(self.token, header.with_len(part.len()), part.into());
                }
                self.mark_arrived(part.len());
            }
            let skipped = self.padding.min(bytes.len());
            (self.padding, bytes) = (self.padding - skipped, &bytes[skipped..]);
            bytes = packet::read_frames(bytes, |header, body| {
                sink.frame(self.token, header, body.into());
            });
            let Some((&word, body)) = bytes.split_first_chunk() else { return Ok(bytes) };
            let header = Header(u64::from_le_bytes(word));
            if !header.is_data() {
                return if frame_size(header.len()) <= capacity { Ok(bytes) } else { Err(Cause::Garbled) };
            }
            (self.arriving, bytes) = (Some((header, header.len())), body);
        }
    }
}

fn zeros(len: usize) -> Span<'static> {
    [0; 8][..len].into()
}

/// Returns how much the kernel took. A broken socket takes everything: its reader is the one to find that out, once it
/// has had what arrived before.
#[inline]
fn write(socket: &OwnedFd, parts: &[Span<'_>]) -> usize {
    const FLAGS: i32 = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
    // SAFETY: spans are readable and laid out as `iovec`s, and zeros are a valid header.
    let sent = unsafe {
        match parts {
            [part] => libc::send(socket.as_raw_fd(), part.start().cast(), part.len(), FLAGS),
            _ => libc::sendmsg(socket.as_raw_fd(), &message(parts), FLAGS),
        }
    };
    usize::try_from(sent).unwrap_or_else(|_| match io::Error::last_os_error().raw_os_error() {
        Some(libc::EAGAIN | libc::EINTR | libc::ENOBUFS | libc::ENOMEM) => 0,
        _ => {
            // Nothing more may follow the gap, and the reader must hear of it whatever the error was.
            let _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Both);
            Span::total(parts)
        }
    })
}

#[inline]
fn read(socket: &OwnedFd, places: &[Place<'_>]) -> io::Result<usize> {
    // SAFETY: places are writable and laid out as `iovec`s.
    let len = unsafe {
        match places {
            [place] => libc::recv(socket.as_raw_fd(), place.start().cast(), place.len(), libc::MSG_DONTWAIT),
            _ => libc::recvmsg(socket.as_raw_fd(), &mut message(places), libc::MSG_DONTWAIT),
        }
    };
    usize::try_from(len).map_err(|_| io::Error::last_os_error())
}

/// A header for a list of things that are laid out as `iovec`s.
fn message<T>(parts: &[T]) -> libc::msghdr {
    const { assert!(size_of::<T>() == size_of::<libc::iovec>()) };
    // SAFETY: it holds only numbers and pointers.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (parts.as_ptr().cast_mut().cast(), parts.len() as _);
    message
}
