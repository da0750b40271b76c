//! Host names that have several addresses, or a slow name server.

use std::net::UdpSocket;

use crate::assert_is;
use crate::hosts::*;
use crate::support::*;

/// A host at 10.1.0.2 to 10.1.0.4 and fd01::2. Packets for 10.1.0.9 reach it, and get no answer.
fn host_with_many_addresses() -> Host {
    let peer = Host::new();
    peer.cable("eth0", &["10.1.0.1/24", "fd01::1/64"], &["10.1.0.2/24", "10.1.0.3/24", "10.1.0.4/24", "fd01::2/64"]);
    system::run("ip route add 10.1.0.9 via 10.1.0.2");
    peer
}

#[test]
fn each_address_of_a_name_is_tried_until_one_answers() {
    isolated(|| {
        let peer = host_with_many_addresses();
        name_hosts("10.1.0.3 store\n10.1.0.9 store\n10.1.0.2 store\n10.1.0.4 store\nfd01::2 store");
        let mut ports = 5555..;
        for scheme in ip_schemes() {
            let endpoint = Endpoint::bind(&format!("{scheme}0.0.0.0:0")).unwrap();
            let families = if scheme.starts_with("ofi") { 2 } else { 3 };
            for (host, port) in ["10.1.0.2", "10.1.0.4", "[fd01::2]"][..families].iter().zip(&mut ports) {
                let _echo = peer.echo(&format!("{scheme}{host}:{port}"));
                talk(&endpoint, &format!("{scheme}store:{port}")).disconnect();
            }
        }
    });
}

#[test]
fn an_endpoint_that_faces_a_name_reaches_it_in_either_family_and_tells_where() {
    isolated(|| {
        let peer = host_with_many_addresses();
        name_hosts("10.1.0.2 store\nfd01::2 store");
        for (scheme, port) in [("tcp", 1), ("sock", 2)] {
            let (echo, uri) = (peer.echo(&format!("{scheme}://[fd01::2]:{port}")), format!("{scheme}://store:{port}"));
            assert_eq!(talk(&Endpoint::facing(&uri).unwrap(), &uri).peer_uri(), echo.uri);
        }
    });
}

#[test]
fn the_error_names_every_address() {
    isolated(|| {
        let _peer = host_with_many_addresses();
        name_hosts("10.1.0.2 closed mixed\n10.1.0.3 closed\nfd01::2 closed mixed\n10.1.0.9 mixed");
        let endpoint = Endpoint::bind("tcp://[::]:0").unwrap();
        let error = refusal(&endpoint, "tcp://closed:1", PATIENCE);
        assert_is!(&error, Error::Unreachable { uri, .. } if uri == "tcp://closed:1");
        for host in ["10.1.0.2", "10.1.0.3", "[fd01::2]"] {
            assert_names(&error, &format!("{host}:1: connection refused"));
        }
        let error = refusal(&endpoint, "tcp://mixed:1", ms(1000));
        for outcome in ["10.1.0.2:1: connection refused", "[fd01::2]:1: connection refused", "10.1.0.9:1: no answer"] {
            assert_names(&error, outcome);
        }
        let scheme = ip_schemes().pop().unwrap();
        let endpoint = Endpoint::bind(&format!("{scheme}10.1.0.1:0")).unwrap();
        let error = refusal(&endpoint, &format!("{scheme}mixed:1"), ms(1000));
        ["10.1.0.2:1: ", "10.1.0.9:1: ", "[fd01::2]:1: "].iter().for_each(|start| assert_names(&error, start));
    });
}

#[test]
fn a_name_is_bound_at_the_address_that_this_host_has() {
    isolated(|| {
        let _peer = host_with_many_addresses();
        name_hosts("10.1.0.2 store\nfd01::1 store");
        for (scheme, port) in ip_schemes().into_iter().zip(5555..) {
            let endpoint = Endpoint::bind(&format!("{scheme}store:{port}")).unwrap();
            assert_eq!(endpoint.uri(), format!("{scheme}[fd01::1]:{port}"));
        }
    });
}

/// Answers the next two queries, which ask for a name's IPv4 and IPv6 addresses. It has 127.0.0.1, or is not `known`.
fn answer(server: &UdpSocket, known: bool) {
    server.set_read_timeout(Some(PATIENCE)).unwrap();
    for _ in 0..2 {
        let mut query = [0; 512];
        let (len, client) = server.recv_from(&mut query).unwrap();
        let mut reply = query[..len].to_vec();
        reply[2..4].copy_from_slice(&[0x85, if known { 0x80 } else { 0x83 }]);
        if known && reply.ends_with(&[0, 1, 0, 1]) {
            reply[7] = 1;
            reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 127, 0, 0, 1]);
        }
        server.send_to(&reply, client).unwrap();
    }
}

#[test]
fn a_connect_on_ofi_does_not_wait_for_the_name_server() {
    isolated(|| {
        let scheme = ip_schemes().pop().unwrap();
        let name_server = UdpSocket::bind("127.0.0.1:53").unwrap();
        let echo = Echo::start(&format!("{scheme}127.0.0.1:5555"));
        let endpoint = Endpoint::bind(&format!("{scheme}127.0.0.1:0")).unwrap();
        // This thread is the name server too, so nothing is answered until the call has returned.
        endpoint.ask(&format!("{scheme}store.test.:5555"));
        talk(&endpoint, &echo.uri);
        answer(&name_server, true);
        round_trip(&endpoint, &endpoint.connected().unwrap());

        endpoint.ask(&format!("{scheme}absent.test.:5555"));
        answer(&name_server, false);
        assert_names(&endpoint.connected().unwrap_err(), "unknown host \"absent.test.\"");

        assert_is!(refusal(&endpoint, &format!("{scheme}ignored.test.:5555"), ms(100)), Error::TimedOut);
    });
}

#[test]
fn a_silent_name_server_holds_few_threads_however_many_connects_wait_for_it() {
    isolated(|| {
        let scheme = ip_schemes().pop().unwrap();
        let _name_server = UdpSocket::bind("127.0.0.1:53").unwrap();
        let endpoint = Endpoint::bind(&format!("{scheme}127.0.0.1:0")).unwrap();
        let before = system::threads();
        for port in 1..=20 {
            assert_is!(refusal(&endpoint, &format!("{scheme}store.test.:{port}"), ms(1)), Error::TimedOut);
        }
        assert_eq!(system::threads() - before, 1);
        (0..100).for_each(|host| endpoint.ask(&format!("{scheme}host{host}.test.:1")));
        assert_eq!(system::threads() - before, 32);
    });
}

#[test]
fn names_that_wait_for_a_thread_are_looked_up_in_turn_each_with_its_own_port() {
    isolated(|| {
        let scheme = ip_schemes().pop().unwrap();
        let names: Vec<_> = (0..50).map(|host| format!("host{host}")).collect();
        name_hosts(&format!("127.0.0.1 {}", names.join(" ")));
        let open = |port| Endpoint::bind(&format!("{scheme}127.0.0.1:{port}")).unwrap();
        let (client, servers) = (open(0), [open(1), open(2)]);
        for name in &names {
            [1, 2].iter().for_each(|port| client.ask(&format!("{scheme}{name}:{port}")));
        }
        for server in &servers {
            let requests: Vec<_> = names.iter().map(|_| server.request()).collect();
            requests.into_iter().for_each(|request| request.accept(0));
        }
        names.iter().for_each(|_| [(); 2].iter().for_each(|()| _ = client.connected().unwrap()));
    });
}
