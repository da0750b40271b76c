//! What a driver and a responder say to each other, and the test patterns that both can compute.
//!
//! An order is one message of JSON, and gets one message in answer on the same connection.

use std::ops::Range;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use fabricci::{Access, Connection, Endpoint, Inbox, Message, Region};
use serde::{Deserialize, Serialize};

/// The connect payload. Its number changes whenever the orders or the list of responders do.
pub const GREETING: &str = "fabricci check 1";
/// The start of a message that says why its sender is giving up.
const FAILURE: &str = "fabricci check failed: ";

/// A worker has one region at a time, which with its endpoint must stay under the usual `ulimit -l` of 8 MiB.
/// A smaller region would not exercise the paths for long transfers.
pub const REGION_LEN: usize = 2 << 20;
/// The ranges of its region that a window covers.
pub const WINDOW: [Range<usize>; 2] = [REGION_LEN / 2..REGION_LEN, 0..REGION_LEN / 2];
/// The pattern that a responder stores in memory that it has taken back.
pub const POISON: u8 = 255;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Memory {
    Allocated,
    Registered,
    /// A window on registered memory.
    Window,
}

impl Memory {
    pub const ALL: [Self; 3] = [Self::Allocated, Self::Registered, Self::Window];

    pub fn name(self) -> &'static str {
        match self {
            Self::Allocated => "allocated",
            Self::Registered => "registered",
            Self::Window => "window",
        }
    }

    /// A region of this kind that holds `bytes`. For a window, this is the registered region under it.
    pub fn region_holding(self, endpoint: &Endpoint, bytes: &[u8], access: Access) -> Result<Region> {
        if self != Self::Allocated {
            return Ok(endpoint.adopt(bytes.to_vec(), access)?);
        }
        let region = endpoint.allocate(bytes.len(), access)?;
        region.copy_in(0, bytes)?;
        Ok(region)
    }

    /// A region's bytes in the order in which RMA through this kind of memory sees them.
    pub fn in_rma_order(self, region: &[u8]) -> Vec<u8> {
        let is_window = self == Self::Window && region.len() == REGION_LEN;
        if is_window { WINDOW.map(|range| &region[range]).concat() } else { region.to_vec() }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    /// Answer, and then send back this many messages as they come.
    Echo(usize),
    /// Replace your memory by new memory that holds pattern 0. The answer is its handle.
    Lend(Memory),
    /// Deregister or revoke that memory, and at once store [`POISON`] in it. Allocated memory is only freed.
    TakeBack,
    /// Answer with all the bytes of that memory.
    Show,
    /// Answer, and then die by `SIGKILL`.
    Die,
    /// Answer, and then exit.
    Finish,
}

/// A region's worth of bytes, which have no period and differ from those of any other number.
pub fn pattern(number: u8) -> &'static [u8] {
    const SHIFT: usize = 67;
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let (mut bytes, mut state) = (vec![0; REGION_LEN + 256 * SHIFT], 1u64);
        for word in bytes.chunks_exact_mut(8) {
            state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
            word.copy_from_slice(&(state ^ state >> 32).to_le_bytes());
        }
        bytes
    });
    &NOISE[usize::from(number) * SHIFT..][..REGION_LEN]
}

/// The next message. The peer's failure or end is an error.
pub fn receive(inbox: &mut Inbox) -> Result<Message> {
    match (inbox.recv(), inbox.reason()) {
        (_, Some(reason)) => bail!(reason),
        (received, None) => unless_failure(received?.context("the connection has ended")?),
    }
}

pub fn unless_failure(message: Message) -> Result<Message> {
    match message.strip_prefix(FAILURE.as_bytes()) {
        Some(cause) => bail!("the peer failed: {}", String::from_utf8_lossy(cause)),
        None => Ok(message),
    }
}

pub fn tell_failure(connection: &Connection, error: &anyhow::Error) {
    // A peer that does not get this learns from the end of the connection.
    let _ = connection.set_send_timeout(Some(Duration::from_secs(2)));
    let _ = connection.send_silent(format!("{FAILURE}{error:#}").as_bytes(), 0);
}
