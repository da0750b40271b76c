//! Shared memory between endpoints of one host that know each other by network addresses.

use std::io::{self, Read};

use crate::assert_is;
use crate::hosts::*;
use crate::support::*;

fn near() -> Builder {
    Endpoint::builder().same_host(true)
}

fn near_echo(uri: &str) -> Echo {
    Echo::from(Process::spawn(uri, |uri| serve(&near().bind(uri).unwrap())))
}

fn two_networks() -> Host {
    let other = Host::new();
    other.cable("eth0", &["10.1.0.1/24", "10.1.0.7/24", "fd01::1/64"], &["10.1.0.2/24"]);
    other.cable("eth1", &["10.2.0.1/24"], &[]);
    name_hosts("10.2.0.1 store");
    other
}

#[test]
fn a_peer_on_this_host_gets_shared_memory_at_any_of_its_addresses() {
    isolated(|| {
        let _other = two_networks();
        let ipv4 = ["localhost", "127.0.0.1", "127.0.0.9", "10.1.0.1", "10.1.0.7", "10.2.0.1", "store"];
        for (bound, hosts) in [
            ("0.0.0.0", ipv4.to_vec()),
            ("[::]", [&ipv4[..], &["[::1]", "[fd01::1]", "[::ffff:10.1.0.7]"]].concat()),
            ("10.2.0.1", vec!["10.2.0.1", "store"]),
            ("10.1.0.7", vec!["10.1.0.7"]),
            ("[::1]", vec!["localhost"]),
        ] {
            let _echo = near_echo(&format!("tcp://{bound}:5555"));
            for uri in hosts.iter().map(|host| format!("tcp://{host}:5555")) {
                assert_eq!(talk(&near().facing(&uri).unwrap(), &uri).transport(), Transport::Sm, "{uri} for {bound}");
            }
        }
    });
}

#[test]
fn it_works_with_bind_and_device_and_on_every_network_transport() {
    isolated(|| {
        let device =
            fabricci::devices().unwrap().into_iter().find(|device| device.transport() == Transport::Tcp).unwrap();
        let _echo = near_echo("tcp://0.0.0.0:5555");
        for client in [near().device(&device).open(), near().bind("tcp://127.0.0.1:0"), Endpoint::new()] {
            assert_eq!(talk(&client.unwrap(), "tcp://localhost:5555").transport(), Transport::Sm);
        }
        let (server, client) = (near().device(&device).open().unwrap(), Endpoint::new().unwrap());
        assert_eq!(client.pair_with(&server).0.transport(), Transport::Sm);
        for (scheme, port) in ip_schemes().into_iter().zip(6000..) {
            let _echo = near_echo(&format!("{scheme}127.0.0.1:{port}"));
            for uri in ["127.0.0.1", "localhost"].map(|host| format!("{scheme}{host}:{port}")) {
                assert_eq!(talk(&near().facing(&uri).unwrap(), &uri).transport(), Transport::Sm, "{uri}");
            }
        }
    });
}

#[test]
fn it_is_off_unless_both_ends_ask_and_can_be_turned_off() {
    isolated(|| {
        let (asks, does_not) = (near_echo("tcp://0.0.0.0:5555"), Echo::start("tcp://0.0.0.0:5556"));
        assert_eq!(talk(&Endpoint::facing(&asks.uri).unwrap(), &asks.uri).transport(), Transport::Tcp);
        assert_eq!(talk(&near().facing(&does_not.uri).unwrap(), &does_not.uri).transport(), Transport::Tcp);
        assert_eq!(talk(&Endpoint::builder().same_host(false).open().unwrap(), &asks.uri).transport(), Transport::Tcp);
    });
}

#[test]
fn it_never_leads_to_another_endpoint_than_the_network_would() {
    isolated(|| {
        let other = two_networks();
        // As on a load balancer, any address can be bound, and so that says nothing of whose it is.
        std::fs::write("/proc/sys/net/ipv4/ip_nonlocal_bind", "1").unwrap();
        let (_here, _there) = (near_echo("tcp://0.0.0.0:5555"), other.echo("tcp://10.1.0.2:5555"));
        let (_wired, _looped) = (near_echo("tcp://10.1.0.1:5556"), Echo::start("tcp://127.0.0.1:5556"));
        let client = near().bind("tcp://[::]:0").unwrap();
        for uri in ["tcp://10.1.0.2:5555", "tcp://127.0.0.1:5556"] {
            assert_eq!(talk(&client, uri).transport(), Transport::Tcp, "{uri}");
        }
        for uri in ["tcp://[::1]:5555", "tcp://10.2.0.1:5556"] {
            assert_is!(refusal(&client, uri, PATIENCE), Error::Unreachable { .. });
        }
    });
}

#[test]
fn a_fallback_to_the_network_is_logged_with_its_cause() {
    if !system::can_change_user() {
        return;
    }
    isolated(|| {
        let other = two_networks();
        let stranger = Echo::from(Process::spawn("", |_| {
            system::become_user(65534);
            serve(&near().bind("tcp://0.0.0.0:0").unwrap());
        }));
        for (echo, cause) in [
            (Echo::start("tcp://0.0.0.0:0"), "it did not ask for same_host"),
            (other.echo("tcp://10.1.0.2:0"), "it is not on this host"),
            (stranger, "it belongs to another user"),
        ] {
            let (mut reader, writer) = io::pipe().unwrap();
            let role = |uri: &str| assert_eq!(talk(&near().facing(uri).unwrap(), uri).transport(), Transport::Tcp);
            let client = Process::spawn_with(&echo.uri, role, |command| command.env("CCI_DEBUG", "1").stderr(writer));
            let mut log = String::new();
            reader.read_to_string(&mut log).unwrap();
            assert!(log.lines().any(|line| line.contains("using the network") && line.contains(cause)), "{log}");
            client.finish();
        }
    });
}
