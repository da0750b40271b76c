//! gRPC over fabricci: tonic's health service, and a client that watches it through restarts.
//!
//! ```text
//! cargo run -- serve sm://health
//! cargo run -- watch sm://health
//! ```

use std::time::Duration;

use anyhow::{Result, bail};
use fabricci::stream::{Listener, Stream};
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use tonic::transport::Channel;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

#[tokio::main]
async fn main() -> Result<()> {
    match &std::env::args().collect::<Vec<_>>()[..] {
        [_, command, uri] if command == "serve" => serve(uri).await,
        [_, command, uri] if command == "watch" => watch(uri).await,
        _ => bail!("usage: health serve URI | health watch URI"),
    }
}

async fn serve(uri: &str) -> Result<()> {
    // Any generated service, or tonic's `Routes` for several, goes here.
    let (_reporter, service) = tonic_health::server::health_reporter();
    let listener = Listener::bind(uri)?;
    println!("{}", listener.uri());
    loop {
        let (stream, service) = (TokioIo::new(listener.accept().await?), TowerToHyperService::new(service.clone()));
        tokio::spawn(http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service));
    }
}

/// A channel that connects when it is first used, and again whenever its stream has ended.
fn channel(uri: String) -> Channel {
    let connector = tower::service_fn(move |_| {
        let uri = uri.clone();
        async move { Stream::connect(&uri).await.map(TokioIo::new) }
    });
    // The connector ignores this address.
    Channel::from_static("http://localhost").timeout(Duration::from_secs(5)).connect_with_connector_lazy(connector)
}

/// Prints the server's state whenever it changes.
async fn watch(uri: &str) -> Result<()> {
    let (mut client, mut last_state) = (HealthClient::new(channel(uri.to_owned())), "");
    loop {
        let reply = client.check(HealthCheckRequest::default()).await;
        let state = reply.map_or("UNREACHABLE", |reply| reply.get_ref().status().as_str_name());
        if std::mem::replace(&mut last_state, state) != state {
            println!("{state}");
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
