//! Parts of a region that one peer may reach, until they are revoked.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::rma::{Side, check_pieces, page_ranges, with_page_number};
use super::{Connection, Region};
use crate::error::{Error, Result};
use crate::gpu::Copier;
use crate::memory::{Access, Direction, RangeMap};
use crate::os::random;
use crate::protocol::RemoteHandle;

/// Some ranges of a region, opened to the peer of one connection by [`Region::window`]. Dropping it revokes it.
///
/// The peer sees the ranges laid end to end, as a region of their total length. A window also ends with its region.
#[must_use = "dropping a window revokes it"]
pub struct Window {
    connection: Connection,
    handle: RemoteHandle,
    /// The region's, if that is on a GPU.
    copier: Option<Arc<Copier>>,
}

impl Region {
    /// Lets `connection`'s peer reach up to [`Rma::MAX_PIECES`](crate::Rma::MAX_PIECES) ranges, with `access` in place of the
    /// region's own. So a pool that is [`Local`](Access::Local) can be reached only through its windows.
    ///
    /// # Errors
    /// [`Error::Piece`] names a range that is out of bounds. The call also refuses writes to a
    /// [shared](crate::Endpoint::share) region, a revoked region, and a connection that has ended or is another endpoint's.
    pub fn window(
        &self,
        connection: &Connection,
        access: Access,
        ranges: impl IntoIterator<Item = Range<usize>>,
    ) -> Result<Window> {
        self.open_window(connection, access, ranges.into_iter().map(|range| range.start as u64..range.end as u64))
    }

    /// Like [`window`](Self::window), for pages of one length. Our page `pages[i]` is the window's page `i`, and our page
    /// `n` starts at `n * page_len`.
    pub fn window_of_pages(
        &self,
        connection: &Connection,
        access: Access,
        page_len: usize,
        pages: &[u32],
    ) -> Result<Window> {
        self.open_window(connection, access, page_ranges(page_len, pages))
            .map_err(|error| with_page_number(error, pages))
    }

    fn open_window(
        &self,
        connection: &Connection,
        access: Access,
        ranges: impl Iterator<Item = Range<u64>>,
    ) -> Result<Window> {
        let shared = connection.shared();
        if !self.belongs_to(shared) {
            return Err(Error::invalid("the connection belongs to another endpoint than the region"));
        }
        if access.allows(Direction::Write) {
            self.check_writable()?;
        }
        let ranges = RangeMap::new(check_pieces(Side::Ours(self.len()), 0, ranges)?);
        let (window, secrets) = ((connection.id(), access, ranges), [random()?, random()?]);
        let handle = shared.enter()?.protocol.open_window((self.handle(), self.memory()), window, secrets)?;
        Ok(Window { connection: connection.clone(), handle, copier: self.memory().copier().cloned() })
    }
}

impl Window {
    /// What the peer needs to reach it. On any other connection it is stale.
    pub fn handle(&self) -> RemoteHandle {
        self.handle
    }

    /// Takes the ranges back, without waiting for the peer, whatever state that is in.
    ///
    /// Once this returns, no write through the window lands, and no read sees what is stored from then on. The peer's
    /// unfinished transfers fail, unless all their bytes had moved. The connection and the region carry on. On a
    /// GPU it waits for the copies that are in flight.
    pub fn revoke(self) {}
}

impl Drop for Window {
    fn drop(&mut self) {
        self.connection.shared().if_open(|protocol| protocol.revoke_window(self.handle));
        if let Some(copier) = &self.copier {
            copier.drain();
        }
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window").field("len", &self.handle.region_len()).finish_non_exhaustive()
    }
}
