//! Sends every message back, and sleeps while there is none: `echo_server [URI]`.

use std::process::ExitCode;

use fabricci::{Endpoint, Event, Result};

fn main() -> ExitCode {
    let Err(error) = serve();
    eprintln!("echo_server: {error}");
    ExitCode::FAILURE
}

fn serve() -> Result<std::convert::Infallible> {
    let endpoint = std::env::args().nth(1).map_or_else(Endpoint::new, |uri| Endpoint::bind(&uri))?;
    println!("{}", endpoint.uri());
    loop {
        endpoint.with_event(|event| {
            match event {
                Event::ConnectRequest(request) => request.accept(0),
                Event::Recv { connection, data, .. } => {
                    // The usual cause is a client that sends without reading.
                    if let Err(error) = connection.send_silent(data, 0) {
                        eprintln!("dropped {}: {error}", connection.peer_uri());
                        connection.disconnect();
                    }
                }
                Event::DeviceFailed { error, .. } => return Err(error),
                _ => {}
            }
            Ok(())
        })?;
    }
}
