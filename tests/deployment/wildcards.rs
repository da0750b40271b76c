//! Listening on every interface: by `*`, and on one port in both families.

use crate::assert_is;
use crate::hosts::*;
use crate::support::system::run;
use crate::support::*;

/// This host's addresses, as another host and as this one can dial them.
const IPV4: [&str; 2] = ["10.1.0.1", "127.0.0.1"];
const IPV6: [&str; 2] = ["[fd01::1]", "[::1]"];

/// Another host, which is our default route in both families.
fn gateway() -> Host {
    let other = Host::new();
    other.cable("eth0", &["10.1.0.1/24", "fd01::1/64"], &["10.1.0.2/24", "fd01::2/64"]);
    run("ip route add default via 10.1.0.2");
    run("ip -6 route add default via fd01::2");
    other
}

fn builder(same_host: bool) -> Builder {
    Endpoint::builder().same_host(same_host)
}

fn near_echo(uri: &str) -> Echo {
    Echo::from(Process::spawn(uri, |uri| serve(&builder(true).bind(uri).unwrap())))
}

fn talk_from(host: &Host, uri: &str) {
    host.spawn(uri, |uri| _ = talk(&Endpoint::facing(uri).unwrap(), uri)).finish();
}

/// Checks that an echo server with `same_host` answers at one family's addresses: to the other host, and to clients of
/// this one over the network and over shared memory.
#[track_caller]
fn assert_answers(other: &Host, scheme: &str, addresses: [&str; 2], port: u16) {
    let uris = addresses.map(|address| format!("{scheme}://{address}:{port}"));
    talk_from(other, &uris[0]);
    for uri in &uris {
        for (same_host, expected) in [(false, transport(uri)), (true, Transport::Sm)] {
            assert_eq!(talk(&builder(same_host).facing(uri).unwrap(), uri).transport(), expected, "{uri}");
        }
    }
}

#[test]
fn a_star_or_no_host_listens_in_both_families_and_prints_an_ipv4_address() {
    isolated(|| {
        let other = gateway();
        for (uri, asked) in [("tcp://*:5555", Some(5555)), ("tcp://:5556", Some(5556)), ("tcp://*:*", None)] {
            let echo = near_echo(uri);
            let port = echo.uri.strip_prefix("tcp://10.1.0.1:").and_then(|port| port.parse().ok());
            let port: u16 = port.unwrap_or_else(|| panic!("{uri} gave {}", echo.uri));
            assert!(port != 0 && asked.is_none_or(|asked| asked == port), "{uri} gave {}", echo.uri);
            assert_answers(&other, "tcp", IPV4, port);
            assert_answers(&other, "tcp", IPV6, port);
        }
    });
}

#[test]
fn on_sock_a_star_is_the_ipv4_wildcard() {
    isolated(|| {
        let (other, echo) = (gateway(), near_echo("sock://*:5555"));
        assert_eq!(echo.uri, "sock://10.1.0.1:5555");
        assert_answers(&other, "sock", IPV4, 5555);
    });
}

#[test]
fn a_star_cannot_be_dialled() {
    isolated(|| {
        let pair = Pair::new("tcp://127.0.0.1:0");
        let error = refusal(&pair.client, "tcp://*:5555", PATIENCE);
        assert_is!(&error, Error::InvalidUri { .. });
        assert_names(&error, "only for binding");
        pair.assert_works();
    });
}

fn one_endpoint_takes_both_wildcards(scheme: &str) {
    let other = gateway();
    for (port, hosts) in [(5555, ["0.0.0.0", "[::]"]), (5556, ["[::]", "0.0.0.0"])] {
        let uris = hosts.map(|host| format!("{scheme}://{host}:{port}"));
        let _echo = Echo::from(Process::spawn(&uris.join(" "), |uris| {
            let (first, second) = uris.split_once(' ').unwrap();
            serve(&builder(true).also_listen(second).bind(first).unwrap());
        }));
        assert_answers(&other, scheme, IPV4, port);
        assert_answers(&other, scheme, IPV6, port);
    }
}

#[test]
fn one_endpoint_listens_on_both_wildcards_of_a_port_on_tcp() {
    isolated(|| one_endpoint_takes_both_wildcards("tcp"));
}

#[test]
fn one_endpoint_listens_on_both_wildcards_of_a_port_on_sock() {
    isolated(|| one_endpoint_takes_both_wildcards("sock"));
}

#[test]
fn two_endpoints_share_a_port_by_family_and_each_gets_its_own_clients() {
    isolated(|| {
        let (other, mut ipv4) = (gateway(), near_echo("tcp://0.0.0.0:5555"));
        let ipv6 = near_echo("tcp://[::]:5555");
        assert_eq!([&ipv4.uri, &ipv6.uri], ["tcp://10.1.0.1:5555", "tcp://[fd01::1]:5555"]);
        // A client that was led to the frozen one would get no answer.
        ipv6.freeze();
        assert_answers(&other, "tcp", IPV4, 5555);
        ipv6.thaw();
        ipv4.freeze();
        assert_answers(&other, "tcp", IPV6, 5555);

        ipv4.kill();
        let client = builder(true).bind("tcp://0.0.0.0:0").unwrap();
        assert_is!(refusal(&client, "tcp://127.0.0.1:5555", PATIENCE), Error::Unreachable { .. });
    });
}

#[test]
fn an_endpoint_that_gets_only_ipv6_prints_ipv6_even_if_only_ipv4_leads_to_other_hosts() {
    isolated(|| {
        let other = Host::new();
        other.cable("eth0", &["10.1.0.1/24"], &["10.1.0.2/24"]);
        let _ipv4 = Echo::start("tcp://0.0.0.0:5555");
        assert_eq!(Endpoint::bind("tcp://[::]:5555").unwrap().uri(), "tcp://[::1]:5555");
    });
}

#[test]
fn the_ipv6_wildcard_alone_takes_ipv4_clients_too() {
    isolated(|| {
        let (other, _echo) = (gateway(), near_echo("tcp://[::]:5555"));
        assert_answers(&other, "tcp", IPV4, 5555);
        assert_answers(&other, "tcp", IPV6, 5555);
    });
}

#[test]
fn a_wildcard_that_is_taken_is_in_use() {
    isolated(|| {
        let cases: [(&[&str], &[&str]); 4] = [
            (&["0.0.0.0"], &["0.0.0.0", "*"]),
            (&["[::]"], &["[::]", "0.0.0.0", "*"]),
            (&["*"], &["*", "0.0.0.0", "[::]"]),
            (&["0.0.0.0", "[::]"], &["0.0.0.0", "[::]", "*"]),
        ];
        for ((taken, refused), port) in cases.into_iter().zip(5555..) {
            let uri = |host: &&str| format!("tcp://{host}:{port}");
            let _holders: Vec<_> = taken.iter().map(|host| near_echo(&uri(host))).collect();
            for (uri, same_host) in refused.iter().flat_map(|host| [(uri(host), false), (uri(host), true)]) {
                let outcome = builder(same_host).bind(&uri);
                assert!(matches!(outcome, Err(Error::AddressInUse { .. })), "{uri} beside {taken:?}: {outcome:?}");
            }
        }
    });
}
