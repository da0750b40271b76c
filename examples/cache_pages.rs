//! Moves the cache pages of inference requests from writers into a pool, through windows.
//!
//! `cargo run --release --example cache_pages -- pool tcp://127.0.0.1:5555`
//! `cargo run --release --example cache_pages -- write tcp://127.0.0.1:5555 1000`
//!
//! The pool lends a writer some free pages. If the writer is late, it takes them back and uses them for something else at
//! once. Stop or kill a writer whenever you like: nothing of its lands afterwards.

use std::collections::VecDeque;
use std::error::Error;
use std::time::{Duration, Instant};

use fabricci::{Access, Attribute, Completion, Connection, Endpoint, OwnedEvent, Region, RemoteHandle, Rma, Window};

const PAGE: usize = 32 << 10;
const POOL_PAGES: usize = 2048;
const REQUEST_PAGES: usize = 512;
const PATIENCE: Duration = Duration::from_secs(1);
/// What the pool stores in pages that it has taken back. No writer sends it.
const OTHER_USE: u8 = 0;

type Outcome<T> = Result<T, Box<dyn Error>>;

fn main() -> Outcome<()> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [role, uri] if role == "pool" => run_pool(&Endpoint::bind(uri)?),
        [role, uri, requests] if role == "write" => write(&Endpoint::facing(uri)?, uri, requests.parse()?),
        _ => Err("usage: cache_pages pool URI | write URI REQUESTS".into()),
    }
}

fn write(endpoint: &Endpoint, uri: &str, requests: usize) -> Outcome<()> {
    let pool = endpoint.connect_blocking(uri, b"", Attribute::ReliableOrdered, 0, None)?;
    let mut handles = pool.inbox()?;
    let cache = endpoint.share((1..=255).map(|mark| [mark; PAGE]).collect::<Vec<_>>().concat())?;
    let in_order: Vec<u32> = (0..REQUEST_PAGES as u32).collect();
    let ours: Vec<u32> = in_order.iter().map(|page| page * 7 % 255).collect();
    for _ in 0..requests {
        pool.send_silent(b"want", 0)?;
        let window = RemoteHandle::from_bytes(&handles.recv()?.ok_or("the pool has gone")?)?;
        match pool.write(Rma::pages(&cache, window, PAGE, &ours, &in_order).message(b"done"), Completion::Blocking) {
            Err(fabricci::Error::Rma(_)) => println!("too late: the pages were taken back"),
            outcome => outcome?,
        }
    }
    Ok(())
}

struct Loan {
    writer: Connection,
    window: Window,
    pages: Vec<usize>,
    due: Instant,
}

struct Pool {
    memory: Region,
    free: VecDeque<usize>,
    loans: Vec<Loan>,
    waiting: VecDeque<Connection>,
}

fn run_pool(endpoint: &Endpoint) -> Outcome<()> {
    println!("{}", endpoint.uri());
    // Peers reach it only through windows.
    let memory = endpoint.adopt(vec![OTHER_USE; POOL_PAGES * PAGE], Access::Local)?;
    let free = (0..POOL_PAGES).map(|page| page * 997 % POOL_PAGES).collect();
    let mut pool = Pool { memory, free, loans: Vec::new(), waiting: VecDeque::new() };
    loop {
        match endpoint.wait_event_timeout(PATIENCE / 10) {
            Some(OwnedEvent::ConnectRequest(request)) => request.accept(0),
            Some(OwnedEvent::Recv { connection, data, .. }) if *data == *b"want" => pool.waiting.push_back(connection),
            Some(OwnedEvent::Recv { connection, .. }) => pool.end_loans("filled", |loan| loan.writer == connection)?,
            Some(OwnedEvent::Disconnected { connection, .. }) => {
                pool.end_loans("lost", |loan| loan.writer == connection)?
            }
            _ => {}
        }
        pool.end_loans("late", |loan| loan.due < Instant::now())?;
        pool.lend()?;
    }
}

impl Pool {
    fn lend(&mut self) -> Outcome<()> {
        while self.free.len() >= REQUEST_PAGES
            && let Some(writer) = self.waiting.pop_front()
        {
            let pages: Vec<_> = self.free.drain(..REQUEST_PAGES).collect();
            if self.first_bytes(&pages)?.iter().any(|&byte| byte != OTHER_USE) {
                return Err("a free page has been written".into());
            }
            let ranges = pages.iter().map(|page| page * PAGE..(page + 1) * PAGE);
            let window = self.memory.window(&writer, Access::Write, ranges);
            match window.and_then(|window| writer.send_silent(&window.handle().to_bytes(), 0).map(|()| window)) {
                Ok(window) => self.loans.push(Loan { writer, window, pages, due: Instant::now() + PATIENCE }),
                Err(_) => self.free.extend(pages),
            }
        }
        Ok(())
    }

    fn end_loans(&mut self, why: &str, is_over: impl Fn(&Loan) -> bool) -> Outcome<()> {
        for Loan { window, pages, .. } in self.loans.extract_if(.., |loan| is_over(loan)).collect::<Vec<_>>() {
            window.revoke();
            let written = self.first_bytes(&pages)?.iter().filter(|&&byte| byte != OTHER_USE).count();
            println!("{why}: {written} of {REQUEST_PAGES} pages");
            pages.iter().try_for_each(|page| self.memory.copy_in(page * PAGE, &[OTHER_USE; PAGE]))?;
            self.free.extend(pages);
        }
        Ok(())
    }

    fn first_bytes(&self, pages: &[usize]) -> Outcome<Vec<u8>> {
        let mut bytes = vec![0; pages.len()];
        pages.iter().zip(bytes.chunks_mut(1)).try_for_each(|(page, byte)| self.memory.copy_out(page * PAGE, byte))?;
        Ok(bytes)
    }
}
