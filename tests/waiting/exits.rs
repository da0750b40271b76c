//! A signal handler calls `exit`, wherever it finds its thread.
#![allow(unsafe_code)]

use std::thread;

use crate::support::*;

/// Once `ready` returns on another thread, this one is made to exit from a signal handler.
pub fn exit_by_signal_after(ready: impl FnOnce() + Send + 'static) {
    extern "C" fn leave(_: libc::c_int) {
        // SAFETY: the interrupted thread only waits or polls, and holds none of the C library's locks.
        unsafe { libc::exit(0) }
    }
    // SAFETY: the call has no arguments.
    let this = unsafe { libc::pthread_self() };
    thread::spawn(move || {
        ready();
        // SAFETY: the handler is a function of the right type, and the thread lasts as long as the process.
        unsafe {
            libc::signal(libc::SIGUSR1, leave as extern "C" fn(libc::c_int) as usize);
            libc::pthread_kill(this, libc::SIGUSR1);
        }
        loop {
            thread::park();
        }
    });
}

#[test]
fn exit_during_the_linger_of_a_drop_still_delivers_what_was_sent() {
    each_link(|link| {
        let server = Endpoint::builder().progress(Progress::Manual).bind(link).unwrap();
        let mut child = Process::spawn(link, |link| {
            let endpoint = Endpoint::builder().linger(PATIENCE).bind(link).unwrap();
            let connection = endpoint.reach(&Parent::hear());
            Parent::tell(&fill(&connection, 8 * KIB).to_string());
            exit_by_signal_after(move || {
                eventually("the drop lingers", || connection.keepalive().is_err());
                thread::sleep(ms(50));
                Parent::tell("signalling");
            });
            drop(endpoint);
            panic!("the drop ended though nothing was read");
        });
        child.tell(server.uri());
        server.admit();
        let count = child.hear().parse().unwrap();
        child.hear();
        thread::sleep(QUIET);
        (0..count).for_each(|number| assert_eq!(number_of(&server.received()), number));
        assert_eq!(server.disconnected(), DisconnectReason::Closed);
        child.finish();
    });
}

#[test]
fn exit_while_a_thread_takes_or_leaves_the_mutex_does_not_hang() {
    for _ in 0..30 {
        let mut child = Process::spawn("sm://", |link| {
            // The lock is then never biased.
            system::refuse(&[libc::SYS_membarrier]);
            let endpoint = Endpoint::builder().progress(Progress::Manual).bind(link).unwrap();
            exit_by_signal_after(|| thread::sleep(ms(2)));
            loop {
                endpoint.max_operations().unwrap();
            }
        });
        child.outcome(PATIENCE).unwrap();
    }
}

#[cfg(feature = "tokio")]
#[test]
fn exit_while_a_task_polls_does_not_hang() {
    use std::task::{Context, Waker};
    for _ in 0..30 {
        let mut child = Process::spawn("sm://", |link| {
            let manual = || Endpoint::builder().progress(Progress::Manual).linger(Duration::ZERO);
            let (runtime, pair) =
                (crate::runtimes::single(), Pair::with(link, manual(), manual(), Attribute::ReliableOrdered));
            let (_inside, mut context) = (runtime.enter(), Context::from_waker(Waker::noop()));
            pair.to_server.disconnect();
            let mut poll = || assert!(std::pin::pin!(pair.to_server.feed(b"")).poll(&mut context).is_ready());
            poll();
            exit_by_signal_after(|| thread::sleep(ms(2)));
            loop {
                poll();
            }
        });
        child.outcome(PATIENCE).unwrap();
    }
}
