//! Moves scattered pages from one GPU region to another, as a prefill server hands its cache to a decode server.
//!
//! `cargo run --example gpu_pages [URI]` needs an NVIDIA GPU. The two sides are threads here, on `sm://` by default.

use std::error::Error;

use fabricci::{Access, Attribute, Completion, Endpoint, Gpu, GpuKind, OwnedEvent, RemoteHandle, Rma};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const PAGE: usize = 32 << 10;
const POOL_PAGES: usize = 256;
/// Where one request's pages are, on each side.
const PREFILLED: [u32; 4] = [17, 3, 200, 64];
const RESERVED: [u32; 4] = [5, 90, 6, 31];

fn main() -> Result<()> {
    let gpus = fabricci::gpus(GpuKind::Cuda)?;
    let (first, last) = (gpus[0], gpus[gpus.len() - 1]);
    let decoder = Endpoint::bind(&std::env::args().nth(1).unwrap_or("sm://".into()))?;
    let uri = decoder.uri().to_owned();
    let decoding = std::thread::spawn(move || decode(&decoder, last));
    prefill(&uri, first)?;
    decoding.join().map_err(|_| "the decoder panicked")??;
    println!("{} pages went from {first} to {last}", PREFILLED.len());
    Ok(())
}

fn prefill(decoder: &str, gpu: Gpu) -> Result<()> {
    let endpoint = Endpoint::facing(decoder)?;
    let cache = endpoint.allocate_gpu(gpu, POOL_PAGES * PAGE, Access::Local)?;
    // A kernel would write them at `cache.as_ptr()`, and we would wait for its stream.
    PREFILLED.iter().try_for_each(|&page| cache.copy_in(page as usize * PAGE, &[page as u8; PAGE]))?;

    let connection = endpoint.connect_blocking(decoder, b"", Attribute::ReliableOrdered, 0, None)?;
    let handle = RemoteHandle::from_bytes(&connection.inbox()?.recv()?.ok_or("the decoder has gone")?)?;
    let in_order: Vec<u32> = (0..).take(PREFILLED.len()).collect();
    let pages = Rma::pages(&cache, handle, PAGE, &PREFILLED, &in_order);
    Ok(connection.write(pages.message(b"ready"), Completion::Blocking)?)
}

fn decode(endpoint: &Endpoint, gpu: Gpu) -> Result<()> {
    let cache = endpoint.allocate_gpu(gpu, POOL_PAGES * PAGE, Access::Local)?;
    let mut lent = None;
    loop {
        match endpoint.wait_event() {
            OwnedEvent::ConnectRequest(request) => request.accept(0),
            OwnedEvent::Accept { result, .. } => {
                let (connection, ranges) = (result?, RESERVED.map(|page| page as usize * PAGE).map(|at| at..at + PAGE));
                let window = lent.insert(cache.window(&connection, Access::Write, ranges)?);
                connection.send(&window.handle().to_bytes(), 0)?;
            }
            OwnedEvent::Recv { .. } => break,
            OwnedEvent::Disconnected { reason, .. } => return Err(reason.into()),
            _ => {}
        }
    }
    // A kernel that is launched now sees the pages.
    let mut bytes = vec![0; PAGE];
    for (from, to) in PREFILLED.into_iter().zip(RESERVED) {
        cache.copy_out(to as usize * PAGE, &mut bytes)?;
        if bytes != [from as u8; PAGE] {
            return Err(format!("page {to} is wrong").into());
        }
    }
    Ok(())
}
