//! A peer that is killed in mid-transfer is reported as lost, and takes nothing else with it.

use std::time::Instant;

use anyhow::{Result, ensure};
use fabricci::{Access, DisconnectReason};

use super::messages::echo;
use super::peer::{Direction, Peer};
use super::transfers::{OURS, Transfers};
use crate::check::job::step;
use crate::check::orders::{Memory, Order, pattern};

pub fn run(bystander: &mut Peer<'_>, victim: &mut Peer<'_>) -> Result<String> {
    step("starting writes to the peer that is to die");
    // If any RMA is native, that between allocated regions is.
    let local = Memory::Allocated.region_holding(victim.endpoint, pattern(OURS), Access::Local)?;
    let remote = victim.ask_for_memory(Memory::Allocated)?;
    let mut transfers = Transfers::start(victim, Direction::Write, &local, &remote)?;

    step("waiting for the writes to a killed peer to fail");
    victim.tell(&Order::Die)?;
    let start = Instant::now();
    while transfers.any_in_flight() {
        transfers.advance(&local)?;
    }
    transfers.drain(Some(&local))?;

    step("waiting for the killed peer's last message, and its end");
    victim.answer()?;
    ensure!(victim.answer().is_err(), "a message came that the peer never sent");
    let (reason, seconds) = (victim.inbox.reason(), start.elapsed().as_secs_f64());
    let reported = reason.map(|reason| reason.to_string()).unwrap_or_default();
    ensure!(reason == Some(DisconnectReason::Lost), "its death was reported after {seconds:.1} s as: {reported}");
    ensure!(victim.connection().send_blocking(b"").is_err(), "a send to the dead peer succeeded");

    step("echoing through another peer, after the death");
    echo(bystander, &[8, 100_000])?;
    Ok(format!("the death was noticed after {seconds:.1} s, the writes failed, and another peer carried on"))
}
