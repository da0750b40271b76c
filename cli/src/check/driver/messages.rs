//! Messages of every size arrive whole and in order, and each has one completion.

use anyhow::{Context, Result, ensure};

use super::peer::{Peer, compare};
use crate::check::job::step;
use crate::check::orders::{Order, REGION_LEN, pattern};

pub fn run(peer: &mut Peer<'_>) -> Result<String> {
    // Providers change their way of sending at powers of two.
    let edges = (0..=17).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
    let single: Vec<usize> = edges.chain([REGION_LEN]).collect();
    for &len in &single {
        step(format!("echoing a message of {len} bytes"));
        echo(peer, &[len])?;
    }
    let burst: Vec<_> = (0..1000).map(|index| if index % 50 == 0 { 40_000 + index } else { index }).collect();
    step(format!("echoing a burst of {} messages", burst.len()));
    echo(peer, &burst)?;
    peer.expect_no_completion()?;
    Ok(format!("{} messages of 0 to {REGION_LEN} bytes came back whole and in order", single.len() + burst.len()))
}

/// Sends messages of these lengths without waiting, and then checks their echoes and their completions.
pub fn echo(peer: &mut Peer<'_>, lengths: &[usize]) -> Result<()> {
    let messages = || (0..).zip(lengths).map(|(index, &len)| (index, &pattern((index + len as u64) as u8)[..len]));
    peer.ask(&Order::Echo(lengths.len()))?;
    messages().try_for_each(|(index, bytes)| peer.connection().send(bytes, index))?;
    for (index, bytes) in messages() {
        compare(&format!("echo {index}"), &peer.answer()?, bytes)?;
        let (context, result) = peer.completion()?;
        result.with_context(|| format!("send {context} failed"))?;
        ensure!(context == index, "send {context} completed when {index} was due");
    }
    Ok(())
}
