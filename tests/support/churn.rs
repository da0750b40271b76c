//! Threads that keep opening and closing connections while a test does something else.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::*;

/// Opens a connection, passes a message over it and closes it.
pub fn connect_and_disconnect(client: &Endpoint, server: &Endpoint) {
    let (to_server, _) = client.pair_with(server);
    to_server.send_silent(b"brief", 0).unwrap();
    to_server.disconnect();
    assert_eq!(server.received(), b"brief");
    assert_eq!(server.disconnected(), DisconnectReason::Closed);
}

/// Runs `action` `count` times, while a thread for each of `jobs` repeats that job. Use it only in a process of one
/// test, since a failure leaves the threads running.
pub fn repeat_during<const N: usize>(jobs: [impl Fn() + Send + 'static; N], count: usize, action: impl Fn()) {
    let stop = Arc::new(AtomicBool::new(false));
    let workers = jobs.map(|job| {
        let rounds = Arc::new(AtomicUsize::new(0));
        let (stop, counter) = (stop.clone(), rounds.clone());
        let repeat = move || {
            while !stop.load(Relaxed) {
                job();
                counter.fetch_add(1, Relaxed);
            }
        };
        (thread::spawn(repeat), rounds)
    });
    for done in 0..count {
        eventually("every job keeps up", || workers.iter().all(|(_, rounds)| rounds.load(Relaxed) > done));
        action();
    }
    stop.store(true, Relaxed);
    workers.into_iter().for_each(|(worker, _)| worker.join().unwrap());
}
