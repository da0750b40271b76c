//! Memory that has been taken back is out of reach, even of a transfer that was under way.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use fabricci::{Access, Completion, Error, Region, Rma, RmaMethod};

use super::messages::echo;
use super::peer::{Direction, Peer, RemoteMemory, compare};
use super::transfers::{OURS, Transfers};
use crate::check::job::step;
use crate::check::orders::{Memory, Order, POISON, REGION_LEN, pattern};

/// Soft-RoCE retries for ever a read whose region has gone, so only the send timeout ends that read. Longer uses up
/// `--timeout`, and shorter fails sound transfers on a busy host.
const NATIVE_SEND_TIMEOUT: Duration = Duration::from_secs(4);

/// One deregistration. It has a connection of its own, since a provider's own RMA may be stopped only by closing it.
struct Round<'a> {
    peer: Peer<'a>,
    local: Region,
    remote: RemoteMemory,
    /// Whether RMA is native, so that the deregistration may close the connection.
    may_close: bool,
}

pub fn run(control: &mut Peer<'_>) -> Result<String> {
    let mut closed = Vec::new();
    for memory in Memory::ALL {
        for during in [None, Some(Direction::Write), Some(Direction::Read)] {
            let when = during.map_or("between transfers".into(), |it| format!("during {}s", it.name()));
            step(format!("the peer takes back {} memory {when}", memory.name()));
            closed.push(Round::new(control, memory)?.take_theirs_back(control, during)?);
        }
    }
    step("deregistering our own memory during reads");
    closed.push(Round::new(control, Memory::Registered)?.take_ours_back()?);
    let seen = format!("in {} rounds, stale handles failed and memory stayed unchanged", closed.len());
    Ok(match closed.iter().filter(|&&closed| closed).count() {
        0 => seen,
        count => format!("{seen}; {count} closed their connection, as native RMA may"),
    })
}

impl<'a> Round<'a> {
    fn new(control: &Peer<'a>, memory: Memory) -> Result<Self> {
        let mut peer = control.another()?;
        let local = memory.region_holding(peer.endpoint, &vec![0; REGION_LEN], Access::Local)?;
        let remote = peer.ask_for_memory(memory)?;
        // These show that the handle works, and give the link its grant. The write puts back the bytes that were read.
        let mut may_close = false;
        for direction in [Direction::Read, Direction::Write] {
            peer.start(direction, Rma::new(&local, remote.handle, REGION_LEN), Completion::Blocking)?;
            may_close |= peer.connection().rma_method() == Some(RmaMethod::Native);
        }
        if may_close {
            peer.connection().set_send_timeout(Some(NATIVE_SEND_TIMEOUT))?;
        }
        local.copy_in(0, pattern(OURS))?;
        Ok(Self { peer, local, remote, may_close })
    }

    /// Returns whether the connection closed.
    fn take_theirs_back(mut self, control: &mut Peer<'_>, during: Option<Direction>) -> Result<bool> {
        let transfers = during.map(|direction| Transfers::start(&self.peer, direction, &self.local, &self.remote));
        let mut errors = Vec::new();
        if let Some(mut transfers) = transfers.transpose()? {
            control.tell(&Order::TakeBack)?;
            while control.try_answer()?.is_none() {
                if !transfers.any_in_flight() {
                    control.answer()?;
                    break;
                }
                transfers.advance(&self.local)?;
            }
            errors = transfers.drain(Some(&self.local))?;
        } else {
            control.ask(&Order::TakeBack)?;
        }

        self.local.copy_in(0, pattern(OURS))?;
        for direction in [Direction::Write, Direction::Read] {
            let rma = Rma::new(&self.local, self.remote.handle, REGION_LEN);
            match self.peer.start(direction, rma, Completion::Blocking) {
                Ok(()) => bail!("a {} with the stale handle succeeded", direction.name()),
                Err(error) => errors.push(error),
            }
        }
        compare("our memory, after a read with the stale handle,", &self.local.to_vec()?, pattern(OURS))?;
        let closed = Self::judge(&mut self.peer, self.may_close, errors)?;
        if self.remote.memory != Memory::Allocated {
            compare("the memory that the peer took back", &control.ask(&Order::Show)?, pattern(POISON))?;
        }
        Ok(closed)
    }

    /// Returns whether the connection closed.
    fn take_ours_back(self) -> Result<bool> {
        let Self { mut peer, local, remote, may_close } = self;
        let transfers = Transfers::start(&peer, Direction::Read, &local, &remote)?;
        let mut bytes = local.into_vec()?;
        bytes.copy_from_slice(pattern(POISON));
        let errors = transfers.drain(None)?;
        let closed = Self::judge(&mut peer, may_close, errors)?;
        compare("the memory that we took back", std::hint::black_box(&bytes), pattern(POISON)).map(|()| closed)
    }

    /// Checks that only the transfers failed, and that the connection lives on unless it may close. Returns whether it
    /// closed.
    fn judge(peer: &mut Peer<'_>, may_close: bool, errors: Vec<Error>) -> Result<bool> {
        for error in errors {
            let is_closure = matches!(error, Error::Disconnected | Error::TimedOut);
            ensure!(matches!(error, Error::Rma(_)) || may_close && is_closure, "a transfer failed with: {error}");
        }
        let alive = echo(peer, &[8]);
        peer.connection().disconnect();
        match alive {
            Err(error) if !may_close => Err(error.context("the connection did not live on")),
            alive => Ok(alive.is_err()),
        }
    }
}
