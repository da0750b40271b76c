//! An echo server under tokio, with a task for each connection.
//!
//! `cargo run --features tokio --example async_server -- tcp://127.0.0.1:5555`

use std::collections::HashMap;
use std::error::Error;

use fabricci::{Connection, Endpoint, Message, OwnedEvent};
use tokio::sync::mpsc;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let endpoint = Endpoint::bind(&std::env::args().nth(1).ok_or("usage: async_server URI")?)?;
    println!("{}", endpoint.uri());
    let (mut inboxes, mut accepted) = (HashMap::new(), 0);
    loop {
        match endpoint.next_event().await {
            OwnedEvent::ConnectRequest(request) => {
                accepted += 1;
                request.accept(accepted);
            }
            OwnedEvent::Accept { context, result: Ok(connection), .. } => {
                let (inbox, messages) = mpsc::channel(1024);
                inboxes.insert(context, inbox);
                tokio::spawn(echo(connection, messages));
            }
            OwnedEvent::Recv { connection, data, .. } => {
                // Waiting for room would let one client that reads nothing hold up all the others.
                let queued = inboxes.get(&connection.context()).is_some_and(|inbox| inbox.try_send(data).is_ok());
                if !queued {
                    inboxes.remove(&connection.context());
                    connection.disconnect();
                }
            }
            OwnedEvent::Disconnected { connection, .. } => drop(inboxes.remove(&connection.context())),
            OwnedEvent::DeviceFailed { error, .. } => return Err(error.into()),
            _ => {}
        }
    }
}

async fn echo(connection: Connection, mut messages: mpsc::Receiver<Message>) -> fabricci::Result<()> {
    while let Some(message) = messages.recv().await {
        connection.send_async(&message).await?;
    }
    Ok(())
}
