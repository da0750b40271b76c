//! `churn SERVER OPEN COUNT`: holds `OPEN` connections to a `waiting echo` server, replaces about `COUNT` of them at
//! random, and prints the microseconds for each.

use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use fabricci::{Attribute, Connection, Endpoint, OwnedEvent};

/// How many connections are closed together, and then opened together.
const BATCH: usize = 20;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [server, open, count] = &arguments[..] else { bail!("usage: churn SERVER OPEN COUNT") };
    let (open, count): (usize, usize) = (open.parse()?, count.parse()?);
    ensure!(open >= BATCH, "OPEN is {open}, and must be at least {BATCH}");

    let (endpoint, mut connections) = (Endpoint::facing(server)?, Vec::new());
    while connections.len() < open {
        open_together(&endpoint, server, BATCH.min(open - connections.len()), &mut connections)?;
    }
    let mut mean_of = |count: usize| {
        let (start, batches, random) = (Instant::now(), count.div_ceil(BATCH), RandomState::new());
        for batch in 0..batches {
            for number in 0..BATCH {
                let index = random.hash_one((batch, number)) as usize % connections.len();
                connections.swap_remove(index).disconnect();
            }
            open_together(&endpoint, server, BATCH, &mut connections)?;
        }
        anyhow::Ok(start.elapsed().as_secs_f64() * 1e6 / (batches * BATCH) as f64)
    };
    mean_of(count / 10)?;
    println!("{}", mean_of(count)?);
    Ok(())
}

fn open_together(endpoint: &Endpoint, server: &str, count: usize, connections: &mut Vec<Connection>) -> Result<()> {
    for _ in 0..count {
        endpoint.connect(server, &[], Attribute::ReliableOrdered, 0, None)?;
    }
    for _ in 0..count {
        match endpoint.wait_event() {
            OwnedEvent::Connect { result, .. } => connections.push(result?),
            other => bail!("unexpected {other:?}"),
        }
    }
    Ok(())
}
