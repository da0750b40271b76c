//! Point 1: each operation that a call took yields exactly one completion.

use crate::assert_is;
use crate::support::*;

#[test]
fn each_connect_and_accept_yields_one_event_with_its_context() {
    each_link(|link| {
        let (client, server) = (Endpoint::bind(link).unwrap(), Endpoint::bind(link).unwrap());
        for number in 0..20 {
            client.connect(server.uri(), &[number], Attribute::ReliableOrdered, number.into(), None).unwrap();
        }
        for request in (0..20).map(|_| server.request()).collect::<Vec<_>>() {
            let number = u64::from(request.payload()[0]);
            if number < 10 {
                request.accept(number);
            }
        }
        let outcomes = |endpoint: &Endpoint, count| {
            let outcome = |_| match endpoint.event() {
                OwnedEvent::Connect { context, result, .. } | OwnedEvent::Accept { context, result, .. } => {
                    (context, result.is_ok())
                }
                other => panic!("unexpected {other:?}"),
            };
            let mut outcomes: Vec<_> = (0..count).map(outcome).collect();
            outcomes.sort();
            assert_eq!(outcomes, (0..count).map(|number| (number, number < 10)).collect::<Vec<_>>());
            endpoint.assert_quiet();
        };
        outcomes(&client, 20);
        outcomes(&server, 10);
    });
}

#[test]
fn only_the_plain_form_of_a_successful_operation_yields_an_event() {
    each_link(|link| {
        let pair = Pair::new(link);
        for kind in Kind::BOTH {
            let ours = Memory::new(&pair.client, kind, MIB, Access::Local);
            let theirs = Memory::new(&pair.server, kind, MIB, Access::ReadWrite);
            let rma = Rma::new(&ours, theirs.handle(), MIB);
            pair.to_server.send(b"", 1).unwrap();
            pair.to_server.send_silent(b"", 10).unwrap();
            pair.to_server.write(rma.message(b"a message adds no completion"), 2).unwrap();
            pair.to_server.write(rma, Completion::Silent(11)).unwrap();
            pair.to_server.read(rma, 3).unwrap();
            pair.to_server.read(rma, Completion::Silent(12)).unwrap();
            pair.to_server.write(rma, Completion::Blocking).unwrap();
            pair.to_server.read(rma, Completion::Blocking).unwrap();
            pair.to_server.send_blocking(b"").unwrap();
            (1..=3).for_each(|context| assert_eq!(pair.client.sent(), (context, Ok(()))));
            pair.client.assert_quiet();
        }
    });
}

#[test]
fn a_failure_is_an_event_for_a_silent_operation_and_the_result_of_a_blocking_one() {
    each_link(|link| {
        let manual = Endpoint::builder().progress(Progress::Manual);
        let pair = Pair::with(
            link,
            Endpoint::builder().send_timeout(Some(ms(200))),
            manual.linger(ms(1)),
            Attribute::ReliableOrdered,
        );
        pair.to_server.send_silent(b"never taken", 5).unwrap();
        assert_eq!(pair.to_server.send_blocking(b"nor this"), Err(Error::TimedOut));
        assert_is!(pair.client.sent(), (5, Err(Error::TimedOut)));
        assert_eq!(pair.client.disconnected(), DisconnectReason::TimedOut);
        pair.client.assert_quiet();
    });
}

#[test]
fn a_connect_that_timed_out_yields_nothing_more_when_the_answer_comes() {
    each_link(|link| {
        let (client, server) = (Endpoint::bind(link).unwrap(), Endpoint::bind(link).unwrap());
        let start = Instant::now();
        client.connect(server.uri(), b"", Attribute::ReliableOrdered, 4, Some(ms(500))).unwrap();
        let request = server.request();
        assert_is!(client.event(), OwnedEvent::Connect { context: 4, result: Err(Error::TimedOut), .. });
        assert_on_time(start, ms(500));
        request.accept(0);
        if server.accepted().is_ok() {
            server.disconnected();
        }
        client.assert_quiet();
        server.assert_quiet();
    });
}
