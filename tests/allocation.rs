//! Steady-state sending and receiving allocate nothing. The counting allocator needs a binary of its own.
#![allow(unsafe_code)]

mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use support::*;

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every request goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: passed on to our caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: passed on to our caller.
        unsafe { System.dealloc(start, layout) }
    }
}

/// Sends `data` there and back, and takes all four events.
fn exchange(pair: &Pair, data: &[u8], owned: bool) {
    let mut events = 0;
    let mut handle = |event: Event<'_>| {
        events += 1;
        match event {
            Event::Recv { connection, data, .. } if *connection == pair.to_client => connection.send(data, 0).unwrap(),
            Event::Recv { data: reply, .. } => assert!(reply == data),
            other => assert_is!(other, Event::Send { result: Ok(()), .. }),
        }
        events == 4
    };
    pair.to_server.send(data, 0).unwrap();
    let start = Instant::now();
    for endpoint in [&pair.server, &pair.client].into_iter().cycle() {
        let done = match owned {
            true => endpoint.get_event().map(|event| event.lend(&mut handle)),
            false => endpoint.try_poll(&mut handle),
        };
        if done == Some(true) {
            return;
        }
        assert!(start.elapsed() < PATIENCE, "the exchange did not end");
    }
}

/// `parking_lot` makes its table of threads, once for the process, whenever some first wait for a lock.
fn size_the_table_of_waiting_threads() {
    let all_have_waited = std::sync::Barrier::new(8);
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                parking_lot::Condvar::new().wait_for(&mut parking_lot::Mutex::new(()).lock(), ms(1));
                all_have_waited.wait();
            });
        }
    });
}

#[test]
fn steady_sending_and_receiving_allocate_nothing() {
    each_link_alone(|link| {
        size_the_table_of_waiting_threads();
        let pair = Pair::new(link);
        for (len, owned) in [(8, false), (1000, false), (16 * KIB, false), (8, true), (16 * KIB, true)] {
            let data = pattern(1, len);
            // A message may arrive before the last one's buffer is back, so the pools must hold more than one.
            for (connection, receiver) in [(&pair.to_server, &pair.server), (&pair.to_client, &pair.client)] {
                (0..4).for_each(|_| connection.send_blocking(&data).unwrap());
                drop([(); 4].map(|()| receiver.event()));
            }
            (0..1000).for_each(|_| exchange(&pair, &data, owned));
            // The background threads have their first turn, and size their buffers.
            pair.client.assert_quiet();
            let before = ALLOCATIONS.load(Relaxed);
            (0..2000).for_each(|_| exchange(&pair, &data, owned));
            assert_eq!(ALLOCATIONS.load(Relaxed) - before, 0, "allocations for {len} bytes, owned events: {owned}");
        }
    });
}

#[cfg(feature = "tokio")]
#[test]
fn a_streams_steady_writes_and_reads_allocate_nothing() {
    use fabricci::stream::{Listener, Stream};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    each_link_alone(|link| {
        size_the_table_of_waiting_threads();
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let listener = Listener::bind(link).unwrap();
            let (mut client, mut server) =
                (Stream::connect(listener.uri()).await.unwrap(), listener.accept().await.unwrap());
            for len in [8, 16 * KIB, 64 * KIB] {
                let (data, mut buffer) = (pattern(1, len), vec![0; len]);
                let mut allocations = async |writes| {
                    let before = ALLOCATIONS.load(Relaxed);
                    for _ in 0..writes {
                        client.write_all(&data).await.unwrap();
                        server.read_exact(&mut buffer).await.unwrap();
                    }
                    ALLOCATIONS.load(Relaxed) - before
                };
                allocations(1000).await;
                // A pool or a queue may still grow now and then.
                let count = allocations(2000).await;
                assert!(count < 20, "{count} allocations for 2,000 writes of {len} bytes");
            }
        });
    });
}
