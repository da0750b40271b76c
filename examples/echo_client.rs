//! Sends each line of its input to an `echo_server`, and prints the replies: `echo_client SERVER_URI [OWN_URI]`.

use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;

use fabricci::{Attribute, Endpoint, Event};

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("echo_client: {error}");
    ExitCode::FAILURE
}

fn run() -> Result<(), Box<dyn Error>> {
    let mut args = std::env::args().skip(1);
    let server = args.next().ok_or("usage: echo_client SERVER_URI [OWN_URI]")?;
    let endpoint = args.next().map_or_else(|| Endpoint::facing(&server), |uri| Endpoint::bind(&uri))?;
    endpoint.connect(&server, b"", Attribute::ReliableOrdered, 0, None)?;

    let mut lines = io::stdin().lines();
    loop {
        let ready = endpoint.with_event(|event| -> Result<_, Box<dyn Error>> {
            match event {
                Event::Connect { result, .. } => Ok(Some(result?)),
                Event::Recv { connection, data, .. } => {
                    writeln!(io::stdout(), "{}", String::from_utf8_lossy(data))?;
                    Ok(Some(connection.clone()))
                }
                Event::Disconnected { reason, .. } => Err(reason.into()),
                Event::Send { result: Err(error), .. } | Event::DeviceFailed { error, .. } => Err(error.into()),
                _ => Ok(None),
            }
        })?;
        if let Some(connection) = ready {
            let Some(line) = lines.next() else { return Ok(()) };
            connection.send(line?.as_bytes(), 0)?;
        }
    }
}
