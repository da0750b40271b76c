//! What tasks cost, and what one that only sleeps on an endpoint costs those who are busy on it.
//!
//! | Arguments | Prints |
//! |---|---|
//! | `serve poll\|inbox\|workers COMPANY URI` | the URI that it has bound; it then serves one client until it is killed |
//! | `stream silent\|feed COMPANY SERVER SECONDS` | the millions of messages that it sends in a second |
//!
//! A server echoes the messages of `waiting ping`, and only reads those of `stream`. It does so from a thread that polls,
//! or from a task that reads an inbox, on a runtime with one thread or with `workers`. `COMPANY` is `alone`, or
//! `beside-accept` if a task waits for a request to connect meanwhile.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use fabricci::{Attribute, Connection, Endpoint, Error, Event, OwnedEvent};
use tokio::runtime::{Builder, Runtime};

const PING: [u8; 8] = [0; 8];
const STREAMED: [u8; 8] = [1; 8];
/// A stream reads the clock after this many messages.
const BATCH: u32 = 4096;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", how @ ("poll" | "inbox" | "workers"), company @ ("alone" | "beside-accept"), uri] => {
            serve(how, company != "alone", uri)
        }
        ["stream", how @ ("silent" | "feed"), company @ ("alone" | "beside-accept"), server, seconds] => {
            stream(how == "feed", company != "alone", server, Duration::try_from_secs_f64(seconds.parse()?)?)
        }
        _ => bail!("usage: tasks serve poll|inbox|workers COMPANY URI | stream silent|feed COMPANY SERVER SECONDS"),
    }
}

/// A runtime, on which a task may be waiting for a request that never comes.
fn runtime(has_workers: bool, accepts: bool, endpoint: &Arc<Endpoint>) -> Result<Runtime> {
    let runtime = if has_workers { Builder::new_multi_thread() } else { Builder::new_current_thread() }
        .worker_threads(2)
        .enable_io()
        .build()?;
    if accepts {
        let endpoint = Arc::clone(endpoint);
        runtime.spawn(async move { endpoint.accept_async(0).await });
    }
    Ok(runtime)
}

fn serve(how: &str, accepts: bool, uri: &str) -> Result<()> {
    let endpoint = Arc::new(Endpoint::bind(uri)?);
    println!("{}", endpoint.uri());
    let OwnedEvent::ConnectRequest(request) = endpoint.wait_event() else { bail!("that was no request") };
    let runtime = runtime(how != "inbox", accepts, &endpoint)?;
    if how == "poll" {
        request.accept(0);
        loop {
            endpoint.poll(|event| match event {
                Event::Recv { connection, data, .. } if data == PING => connection.send_silent(data, 0),
                _ => Ok(()),
            })?;
        }
    }
    let mut inbox = request.accept_inbox(0)?;
    runtime.block_on(runtime.spawn(async move {
        while let Some(message) = inbox.recv_async().await? {
            if *message == PING {
                inbox.connection().feed(&message).await?;
            }
        }
        Ok(())
    }))?
}

fn stream(feeds: bool, accepts: bool, server: &str, time: Duration) -> Result<()> {
    let endpoint = Arc::new(Endpoint::builder().facing(server)?);
    let connection = endpoint.connect_blocking(server, &[], Attribute::ReliableOrdered, 0, None)?;
    let runtime = runtime(!feeds, accepts, &endpoint)?;
    let rate_over = |time| {
        let (start, mut count) = (Instant::now(), 0);
        while start.elapsed() < time {
            if feeds { runtime.block_on(feed_batch(&connection)) } else { send_batch(&endpoint, &connection) }?;
            count += BATCH;
        }
        anyhow::Ok(f64::from(count) / start.elapsed().as_secs_f64() / 1e6)
    };
    rate_over(time / 10)?;
    println!("{}", rate_over(time)?);
    Ok(())
}

async fn feed_batch(connection: &Connection) -> fabricci::Result<()> {
    for _ in 0..BATCH {
        connection.feed(&STREAMED).await?;
    }
    Ok(())
}

fn send_batch(endpoint: &Endpoint, connection: &Connection) -> fabricci::Result<()> {
    for _ in 0..BATCH {
        while let Err(error) = connection.send_silent(&STREAMED, 0) {
            let Error::Full = error else { return Err(error) };
            endpoint.poll(|_| ());
        }
    }
    Ok(())
}
