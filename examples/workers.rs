//! A request and reply service on worker threads. It answers each number with that connection's running total.
//!
//! `workers serve [URI]` is the service, and `workers ask SERVER_URI [OWN_URI]` a client that checks it.
//! All events of one connection go to one worker, which keeps them in order and needs no lock for their state.

use std::collections::HashMap;
use std::error::Error;
use std::process::ExitCode;
use std::thread;

use crossbeam_channel::Receiver;
use fabricci::{Attribute, Connection, Endpoint, OwnedEvent};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const WORKERS: usize = 4;
const QUEUE: usize = 256;
const REQUESTS: u64 = 1000;

fn main() -> ExitCode {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let open = |uri: Option<&String>| uri.map_or_else(Endpoint::new, |uri| Endpoint::bind(uri)).map_err(Box::from);
    let outcome = match (args.first().map(String::as_str), args.get(1)) {
        (Some("serve"), uri) => open(uri).and_then(|endpoint| serve(&endpoint)),
        (Some("ask"), Some(server)) => open(args.get(2)).and_then(|endpoint| ask(&endpoint, server)),
        _ => Err("usage: workers serve [URI] | workers ask SERVER_URI [OWN_URI]".into()),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("workers: {error}");
    ExitCode::FAILURE
}

fn serve(endpoint: &Endpoint) -> Result<()> {
    println!("{}", endpoint.uri());
    let mut queues = Vec::new();
    for _ in 0..WORKERS {
        let (queue, events) = crossbeam_channel::bounded(QUEUE);
        thread::spawn(|| work(events));
        queues.push(queue);
    }
    // A connection's context is its number, which picks its worker.
    let mut accepted = 0;
    for event in endpoint.event_channel(QUEUE)? {
        match event {
            OwnedEvent::ConnectRequest(request) => {
                request.accept(accepted);
                accepted += 1;
            }
            OwnedEvent::DeviceFailed { error, .. } => return Err(error.into()),
            event => {
                if let Some(number) = event.connection().map(Connection::context) {
                    queues[number as usize % WORKERS].send(event)?;
                }
            }
        }
    }
    Ok(())
}

fn work(events: Receiver<OwnedEvent>) {
    let mut totals = HashMap::new();
    for event in events {
        match event {
            OwnedEvent::Accept { context, result: Ok(_), .. } => _ = totals.insert(context, 0),
            OwnedEvent::Recv { connection, data, .. } => {
                // Events that were already in a channel still come after a `disconnect`.
                let Some(total) = totals.get_mut(&connection.context()) else { continue };
                if let Err(error) = reply(&connection, total, &data) {
                    eprintln!("dropped {}: {error}", connection.peer_uri());
                    connection.disconnect();
                    totals.remove(&connection.context());
                }
            }
            OwnedEvent::Disconnected { connection, .. } => _ = totals.remove(&connection.context()),
            _ => {}
        }
    }
}

fn reply(connection: &Connection, total: &mut u64, request: &[u8]) -> Result<()> {
    *total = total.wrapping_add(u64::from_le_bytes(request.try_into()?));
    Ok(connection.send_silent(&total.to_le_bytes(), 0)?)
}

fn ask(endpoint: &Endpoint, server: &str) -> Result<()> {
    endpoint.connect(server, b"", Attribute::ReliableOrdered, 0, None)?;
    let (mut replies, mut total) = (0, 0);
    while replies < REQUESTS {
        match endpoint.wait_event() {
            OwnedEvent::Connect { result, .. } => {
                let connection = result?;
                (1..=REQUESTS).try_for_each(|number| connection.send_silent(&number.to_le_bytes(), number))?;
            }
            OwnedEvent::Recv { data, .. } => {
                replies += 1;
                total += replies;
                if *data != total.to_le_bytes() {
                    return Err(format!("reply {replies} is not {total}").into());
                }
            }
            OwnedEvent::Disconnected { reason, .. } => return Err(reason.into()),
            OwnedEvent::DeviceFailed { error, .. } => return Err(error.into()),
            _ => {}
        }
    }
    println!("{replies} replies in order, and the total is {total}");
    Ok(())
}
