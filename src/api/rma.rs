//! The description of one transfer.

use std::ops::Range;
use std::sync::Arc;

use super::Region;
use crate::error::{Error, Result};
use crate::memory::{Direction, Extent, Extents};
use crate::protocol::{NewOperation, RemoteHandle, RmaRequest};
use crate::runtime::Shared;

/// One transfer between a local region and a peer's, for [`write`](crate::Connection::write) or
/// [`read`](crate::Connection::read).
///
/// ```
/// use fabricci::{Access, Attribute, Completion, Endpoint, OwnedEvent, Rma};
///
/// let endpoint = Endpoint::bind("sm://")?;
/// endpoint.connect(endpoint.uri(), b"", Attribute::ReliableOrdered, 0, None)?;
/// let connection = loop {
///     match endpoint.wait_event() {
///         OwnedEvent::ConnectRequest(request) => request.accept(0),
///         OwnedEvent::Connect { result, .. } => break result?,
///         _ => {}
///     }
/// };
/// // The peer would allocate this, and send us `theirs.handle().to_bytes()`.
/// let theirs = endpoint.allocate(4096, Access::Write)?;
/// let ours = endpoint.allocate(5, Access::Local)?;
/// ours.copy_in(0, b"hello")?;
///
/// connection.write(Rma::new(&ours, theirs.handle(), 5).remote_offset(100), Completion::Blocking)?;
///
/// let mut arrived = [0; 5];
/// theirs.copy_out(100, &mut arrived)?;
/// assert_eq!(&arrived, b"hello");
/// # Ok::<_, fabricci::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "this only describes a transfer: give it to Connection::write or Connection::read"]
pub struct Rma<'a> {
    local: &'a Region,
    local_offset: usize,
    remote: RemoteHandle,
    remote_offset: u64,
    shape: Shape<'a>,
    message: Option<&'a [u8]>,
    fence: bool,
}

#[derive(Clone, Copy, Debug)]
enum Shape<'a> {
    One(usize),
    Pages { len: usize, ours: &'a [u32], theirs: &'a [u32] },
    Ranges { ours: &'a [Range<usize>], theirs: &'a [Range<u64>] },
}

impl<'a> Rma<'a> {
    /// The most pages or ranges on each side of one RMA, or in one window.
    pub const MAX_PIECES: usize = 1 << 20;

    /// Describes a transfer of `len` bytes at the start of both regions. With a `len` of 0, it only carries its fence and message.
    pub fn new(local: &'a Region, remote: RemoteHandle, len: usize) -> Self {
        Self::of(local, remote, Shape::One(len))
    }

    /// Describes a transfer of many pages as one operation: our page `ours[i]` goes to, or comes from, the peer's page
    /// `theirs[i]`. Page `n` starts at `n * page_len`.
    ///
    /// There is one completion, and the message follows only if every page landed. The call refuses the whole with
    /// [`Error::Piece`] if any page is outside its region. The lists are copied during the call.
    pub fn pages(local: &'a Region, remote: RemoteHandle, page_len: usize, ours: &'a [u32], theirs: &'a [u32]) -> Self {
        Self::of(local, remote, Shape::Pages { len: page_len, ours, theirs })
    }

    /// Like [`pages`](Self::pages), for any ranges. Each side's are laid end to end, so the two lists may be cut
    /// differently, and need only the same total length.
    pub fn ranges(local: &'a Region, remote: RemoteHandle, ours: &'a [Range<usize>], theirs: &'a [Range<u64>]) -> Self {
        Self::of(local, remote, Shape::Ranges { ours, theirs })
    }

    fn of(local: &'a Region, remote: RemoteHandle, shape: Shape<'a>) -> Self {
        Self { local, local_offset: 0, remote, remote_offset: 0, shape, message: None, fence: false }
    }

    /// Where the range starts in the local region, or where our pages or ranges are counted from.
    pub fn local_offset(self, local_offset: usize) -> Self {
        Self { local_offset, ..self }
    }

    /// The same in the peer's region.
    pub fn remote_offset(self, remote_offset: u64) -> Self {
        Self { remote_offset, ..self }
    }

    /// A completion message, which the peer gets as a `Recv` once the bytes are in place, and never if the
    /// transfer fails. It holds at most 64 KiB, and is copied during the call.
    pub fn message(self, message: &'a [u8]) -> Self {
        Self { message: Some(message), ..self }
    }

    /// Starts this transfer, and later ones, only once all earlier RMA on the connection has completed. If one
    /// of those fails, and the program had not learnt so by this call, this one fails too.
    pub fn fence(self) -> Self {
        Self { fence: true, ..self }
    }

    pub(super) fn operation(self, direction: Direction, endpoint: &Arc<Shared>) -> Result<NewOperation<'a>> {
        let Self { local, local_offset, remote, remote_offset, shape, message, fence } = self;
        if !local.belongs_to(endpoint) {
            return Err(Error::invalid("the local region belongs to another endpoint"));
        }
        if direction == Direction::Read {
            local.check_writable()?;
        }
        let our_side = Side::Ours(local.len());
        let (ours, theirs) = match shape {
            Shape::One(len) => {
                local.check_range(local_offset, len)?;
                (Extents::one(local_offset as u64, len as u64), Extents::one(remote_offset, len as u64))
            }
            Shape::Pages { ours, theirs, .. } if ours.len() != theirs.len() => {
                let (ours, theirs) = (ours.len(), theirs.len());
                return Err(Error::invalid(format!("there are {ours} local pages, and {theirs} of the peer's")));
            }
            Shape::Pages { len, ours, theirs } => (
                check_pages(our_side, local_offset as u64, len, ours)?,
                check_pages(Side::Theirs(remote), remote_offset, len, theirs)?,
            ),
            Shape::Ranges { ours, theirs } => (
                check_ranges(our_side, local_offset as u64, ours.iter().map(|it| it.start as u64..it.end as u64))?,
                check_ranges(Side::Theirs(remote), remote_offset, theirs.iter().cloned())?,
            ),
        };
        if ours.left() != theirs.left() {
            let (ours, theirs) = (ours.left(), theirs.left());
            return Err(Error::invalid(format!("the local ranges hold {ours} bytes, and the peer's {theirs}")));
        }
        Ok(NewOperation::Rma(RmaRequest { direction, local: local.memory(), ours, remote, theirs, message, fence }))
    }
}

/// A region that pieces must lie in.
#[derive(Clone, Copy)]
pub(super) enum Side {
    /// With its length.
    Ours(usize),
    Theirs(RemoteHandle),
}

impl Side {
    fn size(self) -> u64 {
        match self {
            Self::Ours(len) => len as u64,
            Self::Theirs(handle) => handle.region_len().min(u64::MAX / 2),
        }
    }
}

pub(super) fn page_ranges(page_len: usize, pages: &[u32]) -> impl Iterator<Item = Range<u64>> {
    let start = move |page: u64| page.saturating_mul(page_len as u64);
    pages.iter().map(move |&page| start(page.into())..start(u64::from(page) + 1))
}

/// Adds the page's number to an error about one of the [`page_ranges`] of `pages`.
pub(super) fn with_page_number(error: Error, pages: &[u32]) -> Error {
    match error {
        Error::Piece { index, reason } => {
            Error::Piece { index, reason: format!("is page {}, whose range {reason}", pages[index]) }
        }
        other => other,
    }
}

fn check_pages(side: Side, base: u64, page_len: usize, pages: &[u32]) -> Result<Extents> {
    let fit = |count: u64, base: u64, size: u64| {
        count.checked_mul(page_len as u64).is_some_and(|len| len <= size && base <= size - len)
    };
    let highest = pages.iter().copied().fold(0, u32::max);
    let are_all_valid = pages.len() <= Rma::MAX_PIECES
        && fit(u64::from(highest) + 1, base, side.size())
        && fit(pages.len() as u64, 0, u64::MAX);
    match are_all_valid {
        true => Ok(Extents::of_pages(base, page_len as u64, pages)),
        // This finds the page to blame.
        false => check_ranges(side, base, page_ranges(page_len, pages)).map_err(|error| with_page_number(error, pages)),
    }
}

fn check_ranges(side: Side, base: u64, ranges: impl Iterator<Item = Range<u64>>) -> Result<Extents> {
    check_pieces(side, base, ranges).map(Extents::merged)
}

/// The ranges moved up by `base`, provided that they are not too many, and all within the region.
pub(super) fn check_pieces(side: Side, base: u64, ranges: impl Iterator<Item = Range<u64>>) -> Result<Vec<Extent>> {
    let (whose, size) = (if let Side::Ours(_) = side { "the local" } else { "the peer's" }, side.size());
    let too_many = || Error::invalid(format!("there are more than {} pieces in one list", Rma::MAX_PIECES));
    let mut pieces =
        Vec::with_capacity(Some(ranges.size_hint().0).filter(|&count| count <= Rma::MAX_PIECES).ok_or_else(too_many)?);
    let mut total = 0u64;
    for (index, Range { start, end }) in ranges.enumerate() {
        let (start, end) = (start.saturating_add(base), end.saturating_add(base));
        let flaw = match total.checked_add(end.saturating_sub(start)) {
            _ if index == Rma::MAX_PIECES => return Err(too_many()),
            _ if end < start => "ends before it starts".into(),
            _ if end > size => format!("is out of the bounds of {whose} region of {size} bytes"),
            None => "makes the list longer than any memory".into(),
            Some(sum) => {
                total = sum;
                pieces.push(Extent { offset: start, len: end - start });
                continue;
            }
        };
        return Err(Error::Piece { index, reason: format!("({start}..{end}) {flaw}") });
    }
    Ok(pieces)
}
