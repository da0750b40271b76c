//! Calls to tonic's health service, and bytes copied, over a fabricci stream or a plain socket.
//!
//! | Arguments | Prints |
//! |---|---|
//! | `serve RUNTIME URI` | the URI that it has bound; it then answers calls until it is killed |
//! | `call RUNTIME SERVER COUNT IN_FLIGHT` | the microseconds of `COUNT` calls, divided by `COUNT` |
//! | `swallow RUNTIME URI` | the URI that it has bound; it then reads streams to their ends until it is killed |
//! | `copy RUNTIME SERVER COUNT SIZE` | the mean microseconds of `COUNT` writes of `SIZE` bytes, until all have been read |
//!
//! Each client first warms up for a fixed count. `RUNTIME` is `current-thread` or `multi-thread`. A URI such as
//! `socket://127.0.0.1:0` means a plain socket.

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use fabricci::stream::{Listener, Stream};
use futures_util::future::try_join_all;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tonic::transport::Channel;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

const PLAIN_SOCKET: &str = "socket://";
const WARM_UP: u32 = 256;
const READ_LEN: usize = 64 << 10;

trait Io: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Io for T {}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", flavor, uri] => runtime(flavor)?.block_on(listen(uri, serve_health)),
        ["swallow", flavor, uri] => runtime(flavor)?.block_on(listen(uri, swallow)),
        ["call", flavor, server, count, in_flight] => {
            runtime(flavor)?.block_on(call(server, count.parse()?, in_flight.parse()?))
        }
        ["copy", flavor, server, count, size] => runtime(flavor)?.block_on(copy(server, count.parse()?, size.parse()?)),
        _ => bail!(
            "usage: tonic serve|swallow RUNTIME URI | call RUNTIME SERVER COUNT IN_FLIGHT | copy RUNTIME SERVER COUNT SIZE"
        ),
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

async fn listen<F: Future<Output = Result<()>> + Send + 'static>(uri: &str, serve: fn(Box<dyn Io>) -> F) -> Result<()> {
    if let Some(address) = uri.strip_prefix(PLAIN_SOCKET) {
        let listener = TcpListener::bind(address).await?;
        println!("{PLAIN_SOCKET}{}", listener.local_addr()?);
        loop {
            let (socket, _) = listener.accept().await?;
            socket.set_nodelay(true)?;
            tokio::spawn(serve(Box::new(socket)));
        }
    }
    let listener = Listener::bind(uri)?;
    println!("{}", listener.uri());
    loop {
        tokio::spawn(serve(Box::new(listener.accept().await?)));
    }
}

async fn connect(server: &str) -> Result<Box<dyn Io>> {
    let Some(address) = server.strip_prefix(PLAIN_SOCKET) else { return Ok(Box::new(Stream::connect(server).await?)) };
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    Ok(Box::new(socket))
}

async fn serve_health(stream: Box<dyn Io>) -> Result<()> {
    let (_reporter, service) = tonic_health::server::health_reporter();
    let server = http2::Builder::new(TokioExecutor::new());
    Ok(server.serve_connection(TokioIo::new(stream), TowerToHyperService::new(service)).await?)
}

async fn call(server: &str, count: u32, in_flight: u32) -> Result<()> {
    let server = server.to_owned();
    let connector = tower::service_fn(move |_| {
        let server = server.clone();
        async move { connect(&server).await.map(TokioIo::new) }
    });
    // The connector ignores this address.
    let client = HealthClient::new(Channel::from_static("http://localhost").connect_with_connector(connector).await?);
    let mean_of = async |count: u32| {
        let (start, each) = (Instant::now(), count.div_ceil(in_flight));
        let caller = async |_| {
            let mut client = client.clone();
            for _ in 0..each {
                client.check(HealthCheckRequest::default()).await?;
            }
            anyhow::Ok(())
        };
        try_join_all((0..in_flight).map(caller)).await?;
        anyhow::Ok(start.elapsed().as_secs_f64() * 1e6 / f64::from(each * in_flight))
    };
    mean_of(WARM_UP).await?;
    println!("{}", mean_of(count).await?);
    Ok(())
}

/// Reads runs of bytes, each after its length, and answers each with a byte.
async fn swallow(mut stream: Box<dyn Io>) -> Result<()> {
    let mut buffer = vec![0; READ_LEN];
    loop {
        let mut left = stream.read_u64().await? as usize;
        while left != 0 {
            let len = stream.read(&mut buffer[..left.min(READ_LEN)]).await?;
            ensure!(len != 0, "the stream ended early");
            left -= len;
        }
        stream.write_u8(0).await?;
    }
}

async fn copy(server: &str, count: u32, size: usize) -> Result<()> {
    let (mut stream, data) = (connect(server).await?, vec![1; size]);
    let mut mean_of = async |count: u32| {
        let start = Instant::now();
        stream.write_u64(u64::from(count) * size as u64).await?;
        for _ in 0..count {
            stream.write_all(&data).await?;
        }
        stream.read_u8().await?;
        anyhow::Ok(start.elapsed().as_secs_f64() * 1e6 / f64::from(count))
    };
    mean_of(WARM_UP).await?;
    println!("{}", mean_of(count).await?);
    Ok(())
}
