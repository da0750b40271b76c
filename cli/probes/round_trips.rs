//! `round_trips lent|owned COUNT`: one thread makes round trips of 8 bytes between two `sm` endpoints.
//!
//! `scripts/instructions` counts what it executes. There is no background thread, and every wait finds its event
//! ready, so the count holds no waiting.

use std::hint::black_box;

use anyhow::{Context, Result, bail, ensure};
use fabricci::{Attribute, Connection, Endpoint, Event, OwnedEvent, Progress};

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [form, count] if form == "lent" => run(count.parse()?, receive_lent),
        [form, count] if form == "owned" => run(count.parse()?, receive_owned),
        _ => bail!("usage: round_trips lent|owned COUNT"),
    }
}

/// Whether a side answers each message.
#[derive(Clone, Copy)]
enum Side {
    Client,
    Server,
}

fn run(count: u64, receive: impl Fn(&Endpoint, Side, &mut u64) -> Result<bool>) -> Result<()> {
    let open = || Endpoint::builder().progress(Progress::Manual).bind("sm://");
    let (client, server) = (open()?, open()?);
    let connection = connect(&client, &server)?;
    let mut sends = 0;
    for number in 0..count {
        connection.send(black_box(&number.to_le_bytes()[..]), number)?;
        while !receive(&server, Side::Server, &mut sends)? {}
        while !receive(&client, Side::Client, &mut sends)? {}
    }
    // The last echo's event is still to come.
    ensure!(sends + 1 >= 2 * count, "only {sends} Send events came in {count} round trips");
    // Neither endpoint could answer the other's close, so dropping them would wait out the linger.
    std::mem::forget((connection, client, server));
    Ok(())
}

fn connect(client: &Endpoint, server: &Endpoint) -> Result<Connection> {
    client.connect(server.uri(), &[], Attribute::ReliableOrdered, 0, None)?;
    let (mut connection, mut accepted) = (None, false);
    while connection.is_none() || !accepted {
        for event in [client.get_event(), server.get_event()].into_iter().flatten() {
            match event {
                OwnedEvent::ConnectRequest(request) => request.accept(0),
                OwnedEvent::Accept { result, .. } => accepted = result.map(|_| true)?,
                OwnedEvent::Connect { result, .. } => connection = Some(result?),
                other => bail!("unexpected {other:?}"),
            }
        }
    }
    connection.context("no connection")
}

/// Takes one event, and says whether it was a message. It counts `Send` events in `sends`.
#[inline(always)]
fn receive_lent(endpoint: &Endpoint, side: Side, sends: &mut u64) -> Result<bool> {
    endpoint.poll(|event| match event {
        Event::Recv { connection, data, .. } => handle(side, connection, data),
        Event::Send { result, .. } => count_send(result, sends),
        other => bail!("unexpected {other:?}"),
    })
}

#[inline(always)]
fn receive_owned(endpoint: &Endpoint, side: Side, sends: &mut u64) -> Result<bool> {
    match endpoint.wait_event() {
        OwnedEvent::Recv { connection, data, .. } => handle(side, &connection, &data),
        OwnedEvent::Send { result, .. } => count_send(result, sends),
        other => bail!("unexpected {other:?}"),
    }
}

#[inline(always)]
fn handle(side: Side, connection: &Connection, data: &[u8]) -> Result<bool> {
    match side {
        Side::Server => connection.send(data, 0)?,
        Side::Client => _ = black_box(u64::from_le_bytes(data.try_into()?)),
    }
    Ok(true)
}

#[inline(always)]
fn count_send(result: fabricci::Result<()>, sends: &mut u64) -> Result<bool> {
    result?;
    *sends += 1;
    Ok(false)
}
