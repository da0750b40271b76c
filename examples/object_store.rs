//! An object store under tokio, for values of any size up to 64 MiB, and a client that tries it.
//!
//! `cargo run --release --features tokio --example object_store -- serve tcp://127.0.0.1:5555`
//! `cargo run --release --features tokio --example object_store -- try tcp://127.0.0.1:5555`
//!
//! A request is `PUT key` followed by the value as a message of its own, or `GET key`. The reply is `OK`, `MISSING`, or
//! `FOUND` followed by the value. So the library never has to copy a value to join it to anything.

use std::collections::HashMap;
use std::error::Error;
use std::sync::Arc;

use fabricci::{Attribute, Bytes, Endpoint, Inbox};
use tokio::sync::RwLock;

const LARGEST: usize = 64 << 20;

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;
type Objects = Arc<RwLock<HashMap<Vec<u8>, Bytes>>>;

#[tokio::main]
async fn main() -> Outcome<()> {
    let settings = Endpoint::builder().max_send_size(LARGEST);
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [role, uri] if role == "serve" => serve(settings.bind(uri)?).await,
        [role, uri] if role == "try" => try_out(settings.facing(uri)?, uri).await,
        _ => Err("usage: object_store serve|try URI".into()),
    }
}

async fn serve(endpoint: Endpoint) -> Outcome<()> {
    println!("{}", endpoint.uri());
    let objects = Objects::default();
    loop {
        tokio::spawn(serve_client(endpoint.accept_async(0).await?, objects.clone()));
    }
}

async fn serve_client(mut inbox: Inbox, objects: Objects) -> Outcome<()> {
    let client = inbox.connection().clone();
    while let Some(request) = inbox.recv_async().await? {
        if let Some(key) = request.strip_prefix(b"PUT ") {
            let value = next(&mut inbox).await?;
            objects.write().await.insert(key.into(), value);
            client.feed(b"OK").await?;
        } else if let Some(key) = request.strip_prefix(b"GET ") {
            let value = objects.read().await.get(key).cloned();
            client.feed(if value.is_some() { b"FOUND" } else { b"MISSING" }).await?;
            if let Some(value) = value {
                client.feed_bytes(value).await?;
            }
        } else {
            client.disconnect();
        }
    }
    Ok(())
}

async fn next(inbox: &mut Inbox) -> Outcome<Bytes> {
    Ok(inbox.recv_async().await?.ok_or("the peer has gone")?.into_bytes())
}

async fn put(store: &mut Inbox, key: &str, value: Bytes) -> Outcome<()> {
    store.connection().feed(format!("PUT {key}").as_bytes()).await?;
    store.connection().feed_bytes(value).await?;
    next(store).await.map(drop)
}

async fn get(store: &mut Inbox, key: &str) -> Outcome<Option<Bytes>> {
    store.connection().feed(format!("GET {key}").as_bytes()).await?;
    Ok(if next(store).await? == "FOUND" { Some(next(store).await?) } else { None })
}

async fn try_out(endpoint: Endpoint, uri: &str) -> Outcome<()> {
    let mut store = endpoint.connect_async(uri, b"", Attribute::ReliableOrdered, 0, None).await?.inbox()?;
    for len in [100, 10_000, 1 << 20, LARGEST] {
        let key = format!("{}/{len}", std::process::id());
        let value = Bytes::from(key.repeat(len.div_ceil(key.len()))).slice(..len);
        let before = get(&mut store, &key).await?;
        put(&mut store, &key, value.clone()).await?;
        if (before, get(&mut store, &key).await?) != (None, Some(value)) {
            return Err(format!("the store has the wrong value for {key}").into());
        }
        println!("stored and fetched {len} bytes");
    }
    Ok(())
}
