//! An echo server under tokio, with a task for each connection.
//!
//! `cargo run --features tokio --example async_server -- tcp://127.0.0.1:5555`

use std::error::Error;

use fabricci::{Endpoint, Inbox};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let endpoint = Endpoint::bind(&std::env::args().nth(1).ok_or("usage: async_server URI")?)?;
    println!("{}", endpoint.uri());
    loop {
        tokio::spawn(echo(endpoint.accept_async(0).await?));
    }
}

/// If the client does not read its replies, `feed` waits, the inbox fills up, and that client alone is held back.
async fn echo(mut inbox: Inbox) -> fabricci::Result<()> {
    while let Some(message) = inbox.recv_async().await? {
        inbox.connection().feed(&message).await?;
    }
    Ok(())
}
