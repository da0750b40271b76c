//! Endpoints that listen in several places or in none, what they print, and what they see of a peer.

use std::net::SocketAddr;

use fabricci::Origin;

use crate::assert_is;
use crate::hosts::*;
use crate::support::system::run;
use crate::support::*;

fn on_all(uris: &[String]) -> Endpoint {
    uris[1..].iter().fold(Endpoint::builder(), |builder, uri| builder.also_listen(uri)).bind(&uris[0]).unwrap()
}

/// Two URIs of every kind. Those with a name end in `tag`.
fn every_kind(tag: &str) -> Vec<String> {
    let sockets =
        ip_schemes().into_iter().flat_map(|scheme| ["127.0.0.1:0", "[::1]:0"].map(|at| format!("{scheme}{at}")));
    let named = ["sm://one", "sm://two", "ipc:///run/one", "ipc:///run/two"].map(|uri| format!("{uri}-{tag}"));
    sockets.chain(named).collect()
}

#[test]
fn one_endpoint_has_one_event_stream_and_one_set_of_regions_on_all_its_uris() {
    isolated(|| {
        let asked = every_kind("server");
        let server = on_all(&asked);
        assert_eq!((server.uris().len(), server.uri()), (asked.len(), server.uris()[0].as_str()));
        let regions = Kind::BOTH.map(|kind| Memory::new(&server, kind, MIB, Access::ReadWrite));
        for (uri, asked) in server.uris().iter().zip(&asked) {
            assert!(uri.starts_with(asked.trim_end_matches('0')), "{uri} for {asked}");
            let client = Endpoint::facing(uri).unwrap();
            client.ask(uri);
            let (theirs, ours) = (server.admit(), client.connected().unwrap());
            assert_eq!(theirs.transport(), if uri.starts_with("ipc") { Transport::Sm } else { transport(uri) });
            ours.send_blocking(uri.as_bytes()).unwrap();
            assert_eq!(server.received(), uri.as_bytes());
            for (local, region) in Kind::BOTH.into_iter().zip(&regions) {
                write_and_read_back(&client, &ours, local, region.handle(), 1);
            }
            theirs.disconnect();
        }
    });
}

#[test]
fn an_endpoint_dials_on_the_listener_that_fits_and_states_its_uri() {
    isolated(|| {
        let (client, server) = (on_all(&every_kind("client")), on_all(&every_kind("server")));
        for (ours, theirs) in client.uris().iter().zip(server.uris()) {
            client.ask(theirs);
            let (accepted, connection) = (server.admit(), client.connected().unwrap());
            assert_eq!(
                accepted.peer_uri(),
                if connection.transport() == Transport::Sm { "sm://one-client" } else { ours }
            );
        }
        assert_names(&refusal(&client, "verbs://127.0.0.1:1", PATIENCE), "bind one to a verbs:// URI");
    });
}

#[test]
fn of_two_addresses_an_endpoint_dials_from_the_one_that_faces_the_peer() {
    isolated(|| {
        let hosts = [Host::new(), Host::new()];
        hosts[0].cable("eth0", &["10.0.0.1/24"], &["10.0.0.2/24"]);
        hosts[1].cable("eth1", &["10.1.0.1/24"], &["10.1.0.2/24"]);
        let endpoint = on_all(&["tcp://10.0.0.1:0".into(), "tcp://10.1.0.1:0".into()]);
        let echoes = [hosts[0].echo("tcp://10.0.0.2:0"), hosts[1].echo("tcp://10.1.0.2:0")];
        echoes.iter().for_each(|echo| _ = talk(&endpoint, &echo.uri));
    });
}

#[test]
fn a_sleeping_endpoint_wakes_for_the_last_of_many_listeners() {
    isolated(|| {
        let _echo = Echo::from(Process::spawn("", |_| {
            serve(&on_all(&Vec::from_iter((1..=20).map(|port| format!("tcp://127.0.0.1:{port}")))));
        }));
        talk(&Endpoint::new().unwrap(), "tcp://127.0.0.1:20");
    });
}

#[test]
fn a_listener_that_cannot_open_is_named_and_frees_the_others() {
    isolated(|| {
        let _taken = Endpoint::bind("tcp://127.0.0.1:5555").unwrap();
        let with = |last| Endpoint::builder().also_listen("ipc:///run/socket").also_listen(last).bind("sm://first");
        assert_is!(with("tcp://127.0.0.1:5555"), Err(Error::AddressInUse { ref uri, .. }) if uri == "tcp://127.0.0.1:5555");
        assert_names(&with("127.0.0.1:5556").unwrap_err(), "\"127.0.0.1:5556\": it has no scheme");
        assert!(!std::fs::exists("/run/socket").unwrap());
        with("tcp://127.0.0.1:5556").unwrap();
    });
}

#[test]
fn an_advertised_uri_is_printed_and_stated_and_leads_through_port_forwarding() {
    isolated(|| {
        let (router, remote) = (Host::new(), Host::new());
        router.cable("eth0", &["172.17.0.2/16"], &["172.17.0.1/16"]);
        run("ip route add default via 172.17.0.1");
        router.run(&format!("ip link add name wan type veth peer name wan netns {}", remote.id()));
        plug_in(|line| router.run(line), "wan", &["10.9.0.1/24"]);
        plug_in(|line| remote.run(line), "wan", &["10.9.0.2/24"]);
        router.spawn("", |_| std::fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap()).finish();
        router.run("nft add table ip nat");
        router.run("nft add chain ip nat in { type nat hook prerouting priority 0 ; }");
        router.run("nft add rule ip nat in ip daddr 10.9.0.1 tcp dport 7777 dnat to 172.17.0.2:5555");
        name_hosts("10.9.0.1 store.example");

        let builder = Endpoint::builder().advertise("tcp://store.example:7777").key("secret");
        let server = builder.bind("tcp://0.0.0.0:5555").unwrap();
        assert_eq!(
            (server.uri(), server.uris()),
            ("tcp://store.example:7777", &["tcp://172.17.0.2:5555".to_owned()][..])
        );
        let _client = remote.spawn(server.uri(), |uri| {
            let endpoint = Endpoint::builder().key("secret").bind("tcp://0.0.0.0:9").unwrap();
            endpoint.reach(uri).send_blocking(b"from afar").unwrap();
            serve(&endpoint);
        });
        assert_is!(server.admit().origin(), Origin::Address(from) if from.ip().to_string() == "10.9.0.2");
        assert_eq!(server.received(), b"from afar");

        let other = Endpoint::builder().key("secret").bind("tcp://127.0.0.1:0").unwrap();
        server.ask(other.uri());
        assert_eq!(other.request().peer_uri(), "tcp://store.example:7777");
    });
}

#[test]
fn an_advertised_port_0_is_the_one_that_was_bound_and_a_useless_uri_is_refused() {
    isolated(|| {
        let open = |uri, at| Endpoint::builder().advertise(uri).bind(at);
        let endpoint = open("tcp://store.example:0", "tcp://127.0.0.1:0").unwrap();
        assert_eq!(endpoint.uri(), endpoint.uris()[0].replace("127.0.0.1", "store.example"));
        assert_names(&open("tcp://0.0.0.0:1", "tcp://127.0.0.1:0").unwrap_err(), "only for binding");
        assert_names(&open("store.example:1", "tcp://127.0.0.1:0").unwrap_err(), "no scheme");
        assert_names(&open("tcp://store.example:1", "sm://").unwrap_err(), "does not listen on tcp");
    });
}

#[test]
fn an_origin_is_what_was_observed_and_not_what_the_peer_states() {
    isolated(|| {
        let server = on_all(&["tcp://[::]:5555".into(), "ipc:///run/socket".into()]);
        let role = |uri: &str| {
            let builder = Endpoint::builder().also_listen("sm://").advertise("tcp://trusted.example:1");
            let endpoint = builder.bind("tcp://127.0.0.7:0").unwrap();
            Parent::tell(&endpoint.reach(uri).origin().to_string());
            Parent::hear();
        };
        let mut client = Process::spawn("tcp://127.0.0.1:5555", role);
        let request = server.request();
        let origin = request.origin();
        assert_eq!(request.peer_uri(), "tcp://trusted.example:1");
        assert_is!(origin, Origin::Address(SocketAddr::V4(from)) if from.ip().octets() == [127, 0, 0, 7]);
        request.accept(0);
        assert_eq!((server.accepted().unwrap().origin(), client.hear()), (origin, "127.0.0.1:5555".into()));

        let mut client = Process::spawn("ipc:///run/socket", role);
        let request = server.request();
        assert_is!(request.origin(), Origin::Process { pid, uid: 0, gid: 0, .. } if pid == Some(client.id()));
        request.accept(0);
        assert_eq!(client.hear(), format!("process {} of user 0", std::process::id()));
    });
}

#[test]
fn an_endpoint_that_only_dials_has_no_listener_and_no_uri() {
    isolated(|| {
        let listening = || run("ss --no-header --listening --tcp --unix").lines().count();
        for link in ["tcp://127.0.0.1:0", "sock://127.0.0.1:0", "sm://", "ipc:///run/socket"] {
            let (echo, builder) = (Echo::start(link), Endpoint::builder().dial_only(true));
            let before = listening();
            let (facing, default) = (builder.clone().facing(&echo.uri).unwrap(), builder.open().unwrap());
            assert_eq!((listening(), facing.uri(), default.uris().len()), (before, "", 0));
            talk(&facing, &echo.uri);
            Remote::open(if link.starts_with("sock") { &facing } else { &default }, &echo.uri, MIB);
        }
        let both = Endpoint::builder().dial_only(true).also_listen("sm://").open();
        assert_names(&both.unwrap_err(), "dial_only");
    });
}

#[test]
fn an_ofi_endpoint_that_only_dials_turns_peers_away() {
    isolated(|| {
        let scheme = ip_schemes().pop().unwrap();
        let uri = format!("{scheme}127.0.0.1:5555");
        let (closed, echo) =
            (Endpoint::builder().dial_only(true).bind(&uri).unwrap(), Echo::start(&format!("{scheme}127.0.0.1:0")));
        talk(&closed, &echo.uri);
        assert_is!(refusal(&Endpoint::facing(&uri).unwrap(), &uri, PATIENCE), Error::Unreachable { .. });
        closed.assert_quiet();
    });
}
