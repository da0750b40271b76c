//! Reads and writes change just the bytes that they name, between every kind of memory.

use anyhow::Result;
use fabricci::{Access, Completion, Region, Rma};

use super::peer::{Direction, Peer, RemoteMemory, compare};
use crate::check::job::{Method, Update, step, tell_supervisor};
use crate::check::orders::{Memory, Order, REGION_LEN, pattern};

/// The kind of our memory, and of the peer's.
const PAIRS: [(Memory, Memory); 5] = [
    (Memory::Allocated, Memory::Allocated),
    (Memory::Registered, Memory::Allocated),
    (Memory::Allocated, Memory::Registered),
    (Memory::Registered, Memory::Registered),
    (Memory::Registered, Memory::Window),
];
const PAGE_LEN: usize = 32 << 10;

enum Shape {
    Range { ours: usize, theirs: usize, len: usize },
    Pages { ours: Vec<u32>, theirs: Vec<u32> },
}

impl Shape {
    fn all() -> [(&'static str, Self); 3] {
        // An odd stride never comes to a page twice.
        let pages = |stride: u32| (0..48).map(|index| (1 + index * stride) % (REGION_LEN / PAGE_LEN) as u32).collect();
        [
            ("short ranges", Self::Range { ours: 3, theirs: 4093, len: 7 }),
            ("long ranges", Self::Range { ours: 5, theirs: 1001, len: REGION_LEN - 5000 }),
            ("pages", Self::Pages { ours: pages(11), theirs: pages(27) }),
        ]
    }

    fn rma<'a>(&'a self, local: &'a Region, remote: &RemoteMemory) -> Rma<'a> {
        match self {
            &Self::Range { ours, theirs, len } => {
                Rma::new(local, remote.handle, len).local_offset(ours).remote_offset(theirs as u64)
            }
            Self::Pages { ours, theirs } => Rma::pages(local, remote.handle, PAGE_LEN, ours, theirs),
        }
    }

    /// Our offset, the peer's and the length of each piece.
    fn pieces(&self) -> Vec<(usize, usize, usize)> {
        let start = |&page: &u32| page as usize * PAGE_LEN;
        match self {
            &Self::Range { ours, theirs, len } => vec![(ours, theirs, len)],
            Self::Pages { ours, theirs } => {
                ours.iter().zip(theirs).map(|(a, b)| (start(a), start(b), PAGE_LEN)).collect()
            }
        }
    }
}

pub fn run(peer: &mut Peer<'_>) -> Result<String> {
    let (mut methods, mut count) = (Vec::new(), 0);
    for (ours, theirs) in PAIRS {
        step(format!("making {} memory here, and {} memory there", ours.name(), theirs.name()));
        let local = ours.region_holding(peer.endpoint, pattern(0), Access::Local)?;
        let mut remote = peer.ask_for_memory(theirs)?;
        for (name, shape) in Shape::all() {
            let mut run = |direction: Direction| {
                step(format!("a {} of {name}, {} here and {} there", direction.name(), ours.name(), theirs.name()));
                count += 1;
                transfer(peer, direction, &shape, (&local, pattern(count)), &mut remote)?;
                anyhow::Ok(peer.connection().rma_method().map(|method| method.to_string()))
            };
            let (write, read) = (run(Direction::Write)?, run(Direction::Read)?);
            let [ours, theirs, shape] = [ours.name(), theirs.name(), name].map(String::from);
            methods.push(Method { ours, theirs, shape, write, read });
            tell_supervisor(&Update::Methods(methods.clone()));
        }
    }
    Ok(format!("{count} reads and writes of ranges and pages changed the right bytes and no others"))
}

/// Fills the local region with `bytes`, makes one transfer, and checks both sides.
fn transfer(
    peer: &mut Peer<'_>,
    direction: Direction,
    shape: &Shape,
    (local, bytes): (&Region, &[u8]),
    remote: &mut RemoteMemory,
) -> Result<()> {
    local.copy_in(0, bytes)?;
    // The `Show` order travels as the completion message, so the bytes must be in place when it arrives.
    let show = serde_json::to_vec(&Order::Show)?;
    peer.start(direction, shape.rma(local, remote).message(&show), Completion::Blocking)?;
    let (found, mut expected) = (local.to_vec()?, bytes.to_vec());
    for (ours, theirs, len) in shape.pieces() {
        let (ours, theirs) = (&mut expected[ours..][..len], &mut remote.bytes[theirs..][..len]);
        if direction == Direction::Write { theirs.copy_from_slice(ours) } else { ours.copy_from_slice(theirs) }
    }
    compare("our memory", &found, &expected)?;
    compare("the peer's memory", &remote.memory.in_rma_order(&peer.answer()?), &remote.bytes)
}
