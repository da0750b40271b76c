//! The older peer, which `scripts/build-against` builds against the library of the commit in `commit.txt`.
//!
//! `peer LINK KEY` prints its URI, and accepts every request until its input ends. `peer LINK KEY SERVER_URI` prints
//! `connecting`, and then `connected` or `failed: CAUSE`. An empty KEY means none.

use std::error::Error;
use std::time::Duration;
use std::{env, io, thread};

use fabricci::{Attribute, Endpoint, OwnedEvent};

/// Far longer than a refusal may take, so that a test can tell the two apart.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [link, key, server @ ..] = &arguments[..] else { return Err("usage: peer LINK KEY [SERVER_URI]".into()) };
    let builder = Endpoint::builder().connect_timeout(CONNECT_TIMEOUT);
    let endpoint = if key.is_empty() { builder } else { builder.key(key) }.bind(link)?;

    if let [server] = server {
        println!("connecting");
        match endpoint.connect_blocking(server, b"", Attribute::ReliableOrdered, 0, None) {
            Ok(_) => println!("connected"),
            Err(error) => println!("failed: {error}"),
        }
        return Ok(());
    }

    println!("{}", endpoint.uri());
    thread::spawn(move || {
        loop {
            if let OwnedEvent::ConnectRequest(request) = endpoint.wait_event() {
                request.accept(0);
            }
        }
    });
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}
