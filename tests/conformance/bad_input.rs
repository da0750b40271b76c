//! Bad input gets an error that names the cause, and the endpoint carries on.

use std::io::IoSlice;

use fabricci::MAX_PAYLOAD;

use crate::assert_is;
use crate::support::*;

fn connect(endpoint: &Endpoint, uri: &str) -> Result<(), Error> {
    endpoint.connect(uri, b"", Attribute::ReliableOrdered, 0, None)
}

#[test]
fn a_malformed_uri_or_unknown_scheme_is_refused() {
    each_link(|link| {
        let pair = Pair::new(link);
        for (uri, cause) in [
            ("", "no scheme"),
            ("127.0.0.1:5555", "no scheme"),
            ("carrier-pigeon://loft", "unknown transport"),
            ("tcp://127.0.0.1", "no port"),
            ("tcp://127.0.0.1:70000", "port"),
            ("tcp://[::1:80", "IPv6"),
            ("sm://a b", "white space"),
            ("sm://a\0b", "control character"),
            (&format!("sm://{}", "x".repeat(5000)), "limit"),
        ] {
            for error in [Endpoint::bind(uri).unwrap_err(), connect(&pair.client, uri).unwrap_err()] {
                assert_is!(&error, Error::InvalidUri { .. });
                assert_names(&error, cause);
            }
        }
        pair.assert_works();
    });
}

#[test]
fn a_uri_of_another_transport_is_refused() {
    each_link(|link| {
        let pair = Pair::new(link);
        let other = Endpoint::bind(if transport(link) == Transport::Sm { "tcp://127.0.0.1:0" } else { "sm://" });
        let other = other.unwrap();
        assert_names(&connect(&pair.client, other.uri()).unwrap_err(), other.uri());
        pair.assert_works();
    });
}

#[test]
fn an_unknown_host_is_named() {
    alone(|_| {
        if !system::private_network() {
            return;
        }
        let (pair, uri) = (Pair::new("tcp://127.0.0.1:0"), "tcp://no-such-host.invalid:5555");
        for error in [Endpoint::bind(uri).unwrap_err(), connect(&pair.client, uri).unwrap_err()] {
            assert_names(&error, "unknown host \"no-such-host.invalid\"");
        }
        pair.assert_works();
    });
}

#[test]
fn an_address_in_use_is_refused_and_leaks_nothing() {
    each_link_alone(|link| {
        let pair = Pair::new(link);
        // On `sm` the two map each other's boards only after the connection has opened.
        [&pair.server, &pair.client, &pair.server].into_iter().for_each(Expect::assert_quiet);
        let before = system::Usage::ours();
        for _ in 0..5 {
            let error = Endpoint::bind(pair.server.uri()).unwrap_err();
            assert_is!(&error, Error::AddressInUse { .. });
            assert_names(&error, pair.server.uri());
        }
        before.await_return(std::process::id());
        pair.assert_works();
    });
}

#[test]
fn nobody_listening_is_unreachable() {
    each_link(|link| {
        let pair = Pair::new(link);
        let gone = Endpoint::bind(link).unwrap().uri().to_owned();
        // Reliable datagram providers cannot tell an absent peer from a slow one.
        let datagrams = transport(link) == Transport::Ofi;
        pair.client.connect(&gone, b"", Attribute::ReliableOrdered, 0, datagrams.then_some(ms(500))).unwrap();
        match pair.client.connected().unwrap_err() {
            error @ Error::Unreachable { .. } => assert_names(&error, &gone),
            error => assert!(datagrams && error == Error::TimedOut, "{error}"),
        }
        pair.assert_works();
    });
}

#[test]
fn an_oversize_message_payload_or_reason_is_refused() {
    each_link(|link| {
        let pair = Pair::new(link);
        let data = vec![0; pair.to_server.max_send_size() + 1];
        let (ours, theirs) =
            (pair.client.allocate(8, Access::Local).unwrap(), pair.server.allocate(8, Access::Write).unwrap());
        for result in [
            pair.to_server.send(&data, 0),
            pair.to_server.send_silent(&data, 0),
            pair.to_server.send_blocking(&data),
            pair.to_server.send_vectored(&[IoSlice::new(&data[1..]), IoSlice::new(&[0])], 0),
            pair.to_server.write(Rma::new(&ours, theirs.handle(), 8).message(&data), 0),
        ] {
            assert_is!(result, Err(Error::TooLarge { size: 16_385, limit: 16_384, .. }));
        }
        let payload = &data[..MAX_PAYLOAD + 1];
        let result = pair.client.connect(pair.server.uri(), payload, Attribute::ReliableOrdered, 0, None);
        assert_is!(result, Err(Error::TooLarge { size: 1025, limit: 1024, .. }));
        pair.client.ask(pair.server.uri());
        assert_is!(pair.server.request().reject_with(payload), Err(Error::TooLarge { size: 1025, .. }));
        assert_is!(pair.client.connected(), Err(Error::Rejected { .. }));
        assert_is!(Endpoint::builder().max_send_size(2048 * MIB + 1).bind(link), Err(Error::TooLarge { .. }));
        pair.assert_works();
    });
}

#[test]
fn a_handle_of_the_wrong_length_is_refused() {
    for len in [0, 31, 33] {
        assert_names(&RemoteHandle::from_bytes(&vec![1; len]).unwrap_err(), &format!("32 bytes, not {len}"));
    }
}

#[test]
fn a_bad_local_range_or_region_fails_the_call() {
    each_link(|link| {
        let pair = Pair::new(link);
        let (ours, theirs) =
            (pair.client.allocate(100, Access::Local).unwrap(), pair.server.allocate(200, Access::ReadWrite).unwrap());
        let rma = |len| Rma::new(&ours, theirs.handle(), len);
        for (rma, cause) in [
            (rma(101), "bounds"),
            (rma(1).local_offset(100), "bounds"),
            (rma(2).local_offset(usize::MAX), "bounds"),
            (rma(0).local_offset(101), "bounds"),
            (Rma::new(&theirs, theirs.handle(), 1), "another endpoint"),
        ] {
            assert_names(&pair.to_server.write(rma, 0).unwrap_err(), cause);
            assert_names(&pair.to_server.read(rma, 0).unwrap_err(), cause);
        }
        assert_names(&ours.copy_in(99, &[0; 2]).unwrap_err(), "bounds");
        assert_names(&ours.copy_out(usize::MAX, &mut [0; 2]).unwrap_err(), "bounds");
        assert_is!(pair.client.allocate(usize::MAX, Access::Local), Err(Error::TooLarge { .. }));
        pair.assert_works();
    });
}

#[test]
fn an_unreliable_connection_refuses_rma() {
    each_link(|link| {
        let pair = Pair::with(link, Endpoint::builder(), Endpoint::builder(), Attribute::Unreliable);
        let (ours, theirs) =
            (pair.client.allocate(8, Access::Local).unwrap(), pair.server.allocate(8, Access::Write).unwrap());
        assert_names(&pair.to_server.write(Rma::new(&ours, theirs.handle(), 8), 0).unwrap_err(), "reliable");
    });
}
