//! The worker that runs one check. Each check returns what it saw, or its first fault.

mod deregistration;
mod killed_peer;
mod messages;
mod peer;
mod rma;
mod transfers;

use anyhow::{Result, bail};
use fabricci::Endpoint;

use super::job::{Check, step};
use super::orders::{self, Order};
use peer::Peer;

pub fn run(endpoint: &Endpoint, check: Check, uris: &[String]) -> Result<String> {
    step("connecting");
    let mut peers = uris.iter().map(|uri| Peer::connect(endpoint, uri)).collect::<Result<Vec<_>>>()?;
    let outcome = match (check, &mut peers[..]) {
        (Check::Messages, [peer]) => messages::run(peer),
        (Check::Rma, [peer]) => rma::run(peer),
        (Check::KilledPeer, [bystander, victim]) => killed_peer::run(bystander, victim),
        (Check::Deregistration, [peer]) => deregistration::run(peer),
        _ => bail!("the check has the wrong number of peers"),
    };
    let seen = outcome.inspect_err(|error| peers.iter().for_each(|it| orders::tell_failure(it.connection(), error)))?;
    step("saying goodbye");
    peers[0].ask(&Order::Finish).map(|_| seen)
}
