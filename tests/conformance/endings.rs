//! Ends that come at an awkward moment: in a signal handler, beside a stalled endpoint, or during another call.
#![allow(unsafe_code)]

use std::thread;

use rustix::process::Signal;

use crate::support::*;

#[test]
fn exit_from_a_slow_signal_handler_does_not_hang() {
    // The signal most often lands inside a call. The pause lets the background thread start to take over.
    extern "C" fn leave(_: libc::c_int) {
        thread::sleep(ms(30));
        // SAFETY: the interrupted thread only polls, and holds none of the C library's locks.
        unsafe { libc::exit(0) }
    }
    for _ in 0..5 {
        let mut child = Process::spawn("sm://", |link| {
            let endpoint = Endpoint::bind(link).unwrap();
            // SAFETY: the call has no arguments.
            let poller = unsafe { libc::pthread_self() };
            thread::spawn(move || {
                thread::sleep(ms(50));
                // SAFETY: the handler is a function of the right type, and the thread never ends.
                unsafe {
                    libc::signal(libc::SIGUSR1, leave as extern "C" fn(libc::c_int) as usize);
                    libc::pthread_kill(poller, Signal::USR1.as_raw());
                }
            });
            endpoint.poll(|event| panic!("{event:?}"));
        });
        child.outcome(PATIENCE).unwrap();
    }
}

#[test]
fn at_exit_a_stalled_endpoint_does_not_use_up_the_linger_of_another() {
    const COUNT: u64 = 100;
    let stalled = Endpoint::builder().progress(Progress::Manual).bind("sm://").unwrap();
    let live = Endpoint::bind("sm://").unwrap();
    let sender = Process::spawn("sm://", |link| {
        let open = || Endpoint::builder().progress(Progress::Manual).linger(ms(3000)).bind(link).unwrap();
        let endpoints = [open(), open()];
        for connection in endpoints.each_ref().map(|endpoint| endpoint.reach(&Parent::hear())) {
            (0..COUNT).for_each(|number| connection.send(&message(number, 16 * KIB), number).unwrap());
        }
        std::process::exit(0);
    });
    for endpoint in [&stalled, &live] {
        sender.tell(endpoint.uri());
        endpoint.admit();
    }
    (0..COUNT).for_each(|number| assert_eq!(number_of(&live.received()), number));
    sender.finish();
}

#[test]
fn a_manual_endpoint_that_only_writes_hears_of_its_peers_death() {
    each_link(|link| {
        let mut peer = Echo::start(link);
        let endpoint = Endpoint::builder().progress(Progress::Manual).bind(link).unwrap();
        let remote = Remote::open(&endpoint, &peer.uri, 8);
        let local = endpoint.allocate(8, Access::Local).unwrap();
        let write =
            || remote.connection.write(Rma::new(&local, remote.handle(Kind::Allocated), 8), Completion::Blocking);
        write().unwrap();
        peer.kill();
        eventually("a write fails", || write().is_err());
    });
}

#[test]
fn a_blocking_send_that_arrived_succeeds_though_the_endpoint_is_dropped_meanwhile() {
    for _ in 0..20 {
        let manual = || Endpoint::builder().progress(Progress::Manual).linger(PATIENCE);
        let Pair { client, server, to_server, .. } =
            Pair::with("sm://", manual(), manual(), Attribute::ReliableOrdered);
        let sending = thread::spawn(move || to_server.send_blocking(b"last"));
        eventually("the send has begun", || client.counters().unwrap().messages_sent == 1);
        let dropping = thread::spawn(move || drop(client));
        assert_eq!(server.received(), b"last");
        assert_eq!(server.disconnected(), DisconnectReason::Closed);
        assert_eq!(sending.join().unwrap(), Ok(()));
        dropping.join().unwrap();
    }
}
