//! The calls that a binding is built on, used with no runtime.

use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::thread;

use fabricci::{Bytes, Place, Readiness, Work};

use crate::assert_is;
use crate::support::*;

struct Signal(mpsc::Sender<()>);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.0.send(()).ok();
    }
}

/// Checks that a wait is pending, calls `cause`, and checks that the wait's waker is then called and it is ready.
#[track_caller]
fn assert_woken_by<T>(readiness: Readiness, cause: impl FnOnce() -> T) -> T {
    let (signal, woken) = mpsc::channel();
    let (waker, mut wait) = (Waker::from(Arc::new(Signal(signal))), Box::pin(readiness));
    let mut is_ready = || wait.as_mut().poll(&mut Context::from_waker(&waker)).is_ready();
    assert!(!is_ready(), "it was ready before its cause");
    let caused = cause();
    woken.recv_timeout(PATIENCE).expect("the waker was not called");
    while !is_ready() {
        woken.recv_timeout(PATIENCE).expect("the waker was not called again");
    }
    caused
}

/// A pair whose server makes progress only in its calls.
fn with_idle_server(link: &str) -> Pair {
    let long = || Endpoint::builder().max_send_size(32 * MIB);
    Pair::with(link, long(), long().progress(Progress::Manual), Attribute::ReliableOrdered)
}

#[test]
fn a_connection_s_whole_life_can_be_awaited_with_a_plain_waker() {
    each_link(|link| {
        let (client, server) = (Endpoint::bind(link).unwrap(), Endpoint::bind(link).unwrap());
        let dial = || client.start_connect(server.uri(), b"hello", Attribute::ReliableOrdered, 0, None).unwrap();
        let connecting = assert_woken_by(server.request_readiness(), dial);
        let request = server.try_request().unwrap().unwrap();
        assert_eq!(request.payload(), b"hello");
        let inbox = assert_woken_by(connecting.readiness(), || request.accept_inbox(0).unwrap());
        let connection = connecting.outcome().unwrap().unwrap();

        let sending = assert_woken_by(inbox.readiness(), || connection.start(Work::Send(b"one"), None, None).unwrap());
        assert_eq!(&inbox.try_recv_shared().unwrap().unwrap()[..], b"one");
        assert!(sending.readiness().wait(Some(PATIENCE)));
        assert_eq!(sending.outcome(), Some(Ok(())));

        assert_woken_by(client.event_readiness(), || client.wake(7).unwrap());
        assert_is!(client.get_event(), Some(OwnedEvent::Wake { context: 7, .. }));
        assert_woken_by(inbox.connection().end_readiness(), || connection.disconnect());
        assert_eq!(inbox.connection().end_reason(), Some(DisconnectReason::Closed));
    });
}

#[test]
fn a_place_in_line_keeps_later_sends_behind_it() {
    each_link(|link| {
        let pair = Pair::new(link);
        pair.to_client.pause();
        pair.to_server.set_queue_limit(Some(64 * KIB)).unwrap();
        let (mut place, mut sent) = (Place::default(), 0);
        while place.readiness().is_none_or(|room| room.wait(Some(QUIET))) {
            sent += u64::from(pair.to_server.try_feed(&message(sent, 16 * KIB), &mut place).is_ok());
        }
        assert_woken_by(place.readiness().unwrap(), || pair.to_client.resume());
        assert_eq!(pair.to_server.send_silent(b"a later one", 0), Err(Error::Full));
        pair.to_server.try_feed(&message(sent, 16 * KIB), &mut place).unwrap();
        (0..=sent).for_each(|number| assert_eq!(number_of(&pair.server.received()), number));
    });
}

#[test]
fn a_recalled_message_gives_its_buffer_back_and_still_arrives() {
    each_link(|link| {
        let (pair, data) = (with_idle_server(link), Bytes::from(message(1, 32 * MIB)));
        let sending = pair.to_server.start(Work::SendBytes(&data), None, None).unwrap();
        assert!(!sending.buffer_readiness().wait(Some(QUIET)));
        sending.recall();
        eventually("the buffer is released", || data.is_unique());
        assert_eq!(number_of(&pair.server.received()), 1);
    });
}

#[test]
fn a_recalled_read_writes_nothing_more() {
    each_link(|link| {
        let pair = with_idle_server(link);
        let theirs = Memory::holding(&pair.server, Kind::Registered, &[1; KIB], Access::Read);
        let ours = Memory::new(&pair.client, Kind::Registered, KIB, Access::Local);
        let reading = pair.to_server.start(Work::Read(Rma::new(&ours, theirs.handle(), KIB)), None, None).unwrap();
        reading.recall();
        eventually("the read has ended", || pair.server.get_event().is_none() && reading.readiness().is_ready());
        assert_eq!(reading.outcome(), Some(Err(Error::Rma(RmaFault::Recalled))));
        assert_eq!(ours.contents(), [0; KIB]);
    });
}

#[test]
fn a_driver_makes_the_progress_of_an_endpoint_that_has_no_thread() {
    each_link(|link| {
        let pair = with_idle_server(link);
        let (inbox, driver) = (pair.to_client.inbox().unwrap(), pair.server.driver());
        thread::scope(|scope| {
            assert_woken_by(inbox.readiness(), || {
                let sending = scope.spawn(|| pair.to_server.send_blocking(b"one").unwrap());
                while !sending.is_finished() {
                    if system::is_readable(&driver, ms(10)) {
                        driver.run();
                    }
                }
            });
        });
        assert_eq!(&inbox.try_recv_shared().unwrap().unwrap()[..], b"one");
    });
}

#[test]
fn a_finished_wait_for_an_operation_leaves_nothing_that_wakes_a_later_waiter() {
    each_link(|link| {
        let pair = with_idle_server(link);
        let sending = pair.to_server.start(Work::Send(b"one"), None, None).unwrap();
        assert!(!sending.readiness().wait(Some(QUIET)));
        let (signal, woken) = mpsc::channel();
        let (waker, mut wait) = (Waker::from(Arc::new(Signal(signal))), Box::pin(pair.client.event_readiness()));
        assert!(wait.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        eventually("the send has ended", || (pair.server.get_event(), sending.outcome()).1.is_some());
        assert!(woken.recv_timeout(QUIET).is_err(), "the operation's end woke a waiter for events");
    });
}

#[test]
fn dropping_one_wait_for_a_place_leaves_another_to_be_woken() {
    each_link(|link| {
        let (pair, mut place) = (Pair::new(link), Place::default());
        pair.to_client.pause();
        pair.to_server.set_queue_limit(Some(64 * KIB)).unwrap();
        while place.readiness().is_none_or(|room| room.wait(Some(QUIET))) {
            _ = pair.to_server.try_feed(&[0; 16 * KIB], &mut place);
        }
        let mut earlier = Box::pin(place.readiness().unwrap());
        assert!(earlier.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        assert_woken_by(place.readiness().unwrap(), || (drop(earlier), pair.to_client.resume()));
    });
}
