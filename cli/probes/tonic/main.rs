//! One call at a time to tonic's health service, over fabricci or over a plain socket.
//!
//! | Arguments | Prints |
//! |---|---|
//! | `serve RUNTIME URI` | the URI that it has bound; it then serves until it is killed |
//! | `call RUNTIME SERVER COUNT` | the mean microseconds of `COUNT` calls, after a warm-up of fixed length |
//!
//! `RUNTIME` is `current-thread` or `multi-thread`. A URI such as `socket://127.0.0.1:0` means a plain socket.

mod adapter;

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail};
use fabricci::{Attribute, Endpoint};
use futures_util::{Stream, stream};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};
use tonic::transport::server::{Connected, TcpIncoming};
use tonic::transport::{Channel, Server};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use adapter::Adapter;

const PLAIN_SOCKET: &str = "socket://";
const WARM_UP_CALLS: u32 = 200;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", flavor, uri] => runtime(flavor)?.block_on(serve(uri)),
        ["call", flavor, server, count] => runtime(flavor)?.block_on(call(server, count.parse()?)),
        _ => bail!("usage: tonic serve RUNTIME URI | call RUNTIME SERVER COUNT"),
    }
}

fn runtime(flavor: &str) -> Result<Runtime> {
    let mut builder = match flavor {
        "current-thread" => Builder::new_current_thread(),
        "multi-thread" => Builder::new_multi_thread(),
        _ => bail!("the runtime is {flavor}, and must be current-thread or multi-thread"),
    };
    Ok(builder.worker_threads(2).enable_all().build()?)
}

async fn serve(uri: &str) -> Result<()> {
    if let Some(address) = uri.strip_prefix(PLAIN_SOCKET) {
        let incoming = TcpIncoming::bind(address.parse()?)?.with_nodelay(Some(true));
        println!("{PLAIN_SOCKET}{}", incoming.local_addr()?);
        return serve_health(incoming).await;
    }
    let endpoint = Endpoint::bind(uri)?;
    println!("{}", endpoint.uri());
    let accept = || async { endpoint.accept_async(0).await.map(Adapter::new) };
    serve_health(stream::unfold((), |()| async { Some((accept().await, ())) })).await
}

async fn serve_health<Io, E>(incoming: impl Stream<Item = Result<Io, E>>) -> Result<()>
where
    Io: AsyncRead + AsyncWrite + Connected + Unpin + Send + 'static,
    E: std::error::Error + Send + Sync + 'static,
{
    let (_reporter, service) = tonic_health::server::health_reporter();
    Ok(Server::builder().serve_with_incoming(service, incoming).await?)
}

async fn call(server: &str, count: u32) -> Result<()> {
    let mut client = HealthClient::new(connect(server).await?);
    let mut mean_of = async |count| {
        let start = Instant::now();
        for _ in 0..count {
            client.check(HealthCheckRequest::default()).await?;
        }
        anyhow::Ok(start.elapsed().as_secs_f64() * 1e6 / f64::from(count))
    };
    mean_of(WARM_UP_CALLS).await?;
    println!("{}", mean_of(count).await?);
    Ok(())
}

async fn connect(server: &str) -> Result<Channel> {
    // The connectors ignore this address.
    let channel = Channel::from_static("http://localhost");
    if let Some(address) = server.strip_prefix(PLAIN_SOCKET) {
        let address: std::net::SocketAddr = address.parse()?;
        let connector = tower::service_fn(move |_| async move {
            let socket = TcpStream::connect(address).await?;
            socket.set_nodelay(true).map(|()| TokioIo::new(socket))
        });
        return Ok(channel.connect_with_connector(connector).await?);
    }
    let (endpoint, server) = (Arc::new(Endpoint::facing(server)?), server.to_owned());
    let connector = tower::service_fn(move |_| {
        let (endpoint, server) = (Arc::clone(&endpoint), server.clone());
        async move {
            let connection = endpoint.connect_async(&server, &[], Attribute::ReliableOrdered, 0, None).await?;
            connection.inbox().map(|inbox| TokioIo::new(Adapter::new(inbox)))
        }
    });
    Ok(channel.connect_with_connector(connector).await?)
}
