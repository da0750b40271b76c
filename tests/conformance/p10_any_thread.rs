//! Point 10: any call, any thread, any time.

use std::panic::{self, AssertUnwindSafe};
use std::{mem, thread};

use crate::assert_is;
use crate::support::*;

const _: () = {
    const fn shareable<T: Send + Sync>() {}
    shareable::<(Endpoint, Connection, Region, OwnedEvent, fabricci::ConnectRequest)>();
};

#[test]
fn every_call_works_inside_an_event_closure() {
    each_link(|link| {
        let pair = Pair::new(link);
        pair.to_client.send_blocking(&message(1, 5000)).unwrap();
        pair.client.with_event(|event| {
            let Event::Recv { connection, data, .. } = event else { panic!("unexpected {event:?}") };
            pair.assert_works();
            pair.assert_rma_works(100 * KIB);
            pair.to_client.send_blocking(&message(2, 5000)).unwrap();
            pair.client.poll(|inner| assert_is!(inner, Event::Recv { data, .. } if number_of(data) == 2));
            connection.disconnect();
            pair.server.disconnected();
            pair.client.pair_with(&pair.server);
            assert_eq!((number_of(data), connection.context()), (1, 1));
        });
    });
}

#[test]
fn a_panic_in_a_closure_leaves_the_endpoint_usable() {
    each_link(|link| {
        let pair = Pair::new(link);
        let fail = |_: Event<'_>| panic::resume_unwind(Box::new(()));
        pair.to_server.send_blocking(&message(0, 5000)).unwrap();
        assert!(panic::catch_unwind(AssertUnwindSafe(|| pair.server.poll(fail))).is_err());
        pair.client.ask(pair.server.uri());
        assert!(thread::scope(|scope| scope.spawn(|| pair.server.with_event(fail)).join()).is_err());
        assert_is!(pair.client.connected(), Err(Error::Rejected { .. }));
        pair.assert_works();
    });
}

#[test]
fn threads_make_blocking_calls_while_another_sleeps_on_the_endpoint() {
    each_link(|link| {
        let pair = Pair::new(link);
        thread::scope(|scope| {
            let sleeper = scope.spawn(|| pair.client.wait_event());
            let work = || {
                (0..50).for_each(|_| pair.to_server.send_blocking(b"").unwrap());
                pair.assert_rma_works(10_000);
            };
            let results = [(); 4].map(|()| scope.spawn(work)).map(|worker| worker.join().is_ok());
            pair.client.wake(1).unwrap();
            assert_is!(sleeper.join().unwrap(), OwnedEvent::Wake { .. });
            assert_eq!(results, [true; 4]);
        });
    });
}

#[test]
fn each_of_several_sleepers_gets_one_event() {
    each_link(|link| {
        let pair = Pair::new(link);
        for _ in 0..20 {
            thread::scope(|scope| {
                let sleepers = [(); 4].map(|()| scope.spawn(|| number_of(&pair.server.received())));
                thread::sleep(ms(2));
                (0..4).for_each(|number| pair.to_server.send_silent(&message(number, 12), 0).unwrap());
                let mut numbers = sleepers.map(|sleeper| sleeper.join().unwrap());
                numbers.sort();
                assert_eq!(numbers, [0, 1, 2, 3]);
            });
        }
    });
}

#[test]
fn a_disconnect_or_a_drop_on_another_thread_ends_a_blocking_call_within_the_linger() {
    each_link(|link| {
        let echo = Echo::start(link);
        let endpoint = Endpoint::builder().send_timeout(None).linger(ms(100)).bind(link).unwrap();
        let connections = [(); 2].map(|()| endpoint.reach(&echo.uri));
        echo.freeze();
        let [first, second] =
            connections.clone().map(|connection| thread::spawn(move || connection.send_blocking(b"")));
        eventually("both calls wait", || endpoint.counters().unwrap().messages_sent == 2);
        connections[0].disconnect();
        assert_is!(first.join().unwrap(), Err(Error::TimedOut | Error::Disconnected));
        drop(endpoint);
        assert_is!(second.join().unwrap(), Err(Error::TimedOut | Error::Closed | Error::Disconnected));
    });
}

#[test]
fn forgotten_objects_harm_nothing() {
    each_link_alone(|link| {
        let pair = Pair::new(link);
        pair.to_server.send_blocking(&message(0, 5000)).unwrap();
        mem::forget(pair.server.event());
        pair.client.ask(pair.server.uri());
        mem::forget(pair.server.request());
        mem::forget(pair.server.allocate(MIB, Access::ReadWrite).unwrap());
        pair.assert_works();
        mem::forget(pair.client);
    });
}

#[test]
fn in_a_forked_child_the_parents_objects_fail_and_their_drops_do_nothing() {
    each_link_alone(|link| {
        let pair = Pair::new(link);
        let region = Memory::holding(&pair.server, Kind::Allocated, b"parent's", Access::Read);
        let other = Endpoint::bind(link).unwrap();
        other.ask(pair.server.uri());
        let request = pair.server.request();
        let mut objects = Some((pair, region, request));
        system::await_fork(system::fork(|| {
            let (pair, region, _request) = objects.take().unwrap();
            assert_eq!(pair.to_server.send(b"child", 0), Err(Error::Forked));
            assert_eq!(pair.client.wake(0), Err(Error::Forked));
            assert_eq!(region.copy_in(0, b"child"), Err(Error::Forked));
            assert_is!(pair.client.allocate(1, Access::Local), Err(Error::Forked));
            assert_is!(pair.server.wait_event(), OwnedEvent::DeviceFailed { error: Error::Forked, .. });
            pair.to_client.disconnect();
            Pair::new(link).assert_works();
        }));
        let (pair, region, request) = objects.unwrap();
        pair.assert_works();
        let copy = Memory::new(&pair.client, Kind::Allocated, 8, Access::Local);
        pair.to_server.read(Rma::new(&copy, region.handle(), 8), Completion::Blocking).unwrap();
        assert_eq!(copy.contents(), b"parent's");
        request.accept(0);
        other.connected().unwrap();
    });
}
