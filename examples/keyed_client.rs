//! Sends one message to an `echo_server` that has a key, by the fastest way there: `keyed_client URI KEY_FILE MESSAGE`.

use std::error::Error;
use std::process::ExitCode;

use fabricci::{Attribute, Endpoint, OwnedEvent};

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("keyed_client: {error}");
    ExitCode::FAILURE
}

fn run() -> Result<(), Box<dyn Error>> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let [uri, key_file, message] = &args[..] else { return Err("usage: keyed_client URI KEY_FILE MESSAGE".into()) };
    let endpoint = Endpoint::builder().dial_only(true).same_host(true).key_file(key_file).facing(uri)?;
    let connection = endpoint.connect_blocking(uri, b"", Attribute::ReliableOrdered, 0, None)?;
    connection.send_blocking(message.as_bytes())?;
    let OwnedEvent::Recv { data, .. } = endpoint.wait_event() else { return Err("the server did not answer".into()) };
    println!("{} over {} from {}", String::from_utf8_lossy(&data), connection.transport(), connection.origin());
    Ok(())
}
