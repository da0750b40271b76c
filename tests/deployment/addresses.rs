//! Which address an endpoint prints, and which it dials from.

use crate::assert_is;
use crate::hosts::*;
use crate::support::system::run;
use crate::support::*;

/// Adds an active bridge, as Docker does for its containers.
fn add_bridge(guest: &Host, name: &str, addresses: &[&str]) {
    let port = format!("to-{name}");
    guest.cable(&port, &[], &[]);
    run(&format!("ip link add name {name} type bridge"));
    run(&format!("ip link set {port} master {name}"));
    plug_in(run, name, addresses);
    eventually("the bridge is active", || run(&format!("ip link show {name}")).contains("state UP"));
}

#[track_caller]
fn assert_prints(uri: &str, start: &str) {
    let endpoint = if uri.is_empty() { Endpoint::new() } else { Endpoint::bind(uri) }.unwrap();
    assert!(endpoint.uri().starts_with(start), "{uri:?} gave {}, not {start}", endpoint.uri());
}

#[test]
fn the_default_address_is_the_one_that_the_default_route_uses() {
    isolated(|| {
        let other = Host::new();
        other.cable("eth1", &["10.2.0.1/24", "fd02::1/64"], &[]);
        other.cable("eth0", &["10.1.0.1/24", "10.1.0.7/24", "fd01::1/64"], &[]);
        other.cable("eth2", &["10.3.0.1/24", "fd03::1/64"], &[]);
        add_bridge(&other, "docker0", &["172.17.0.1/16", "fd17::1/64"]);
        run("ip route add default via 10.1.0.2 src 10.1.0.7");
        run("ip -6 route add default via fd03::2");
        assert_prints("", "tcp://10.1.0.7:");
        for scheme in ip_schemes() {
            assert_prints(&format!("{scheme}0.0.0.0:0"), &format!("{scheme}10.1.0.7:"));
            assert_prints(&format!("{scheme}[::]:0"), &format!("{scheme}[fd03::1]:"));
        }
        configure("[net]\ntransport = sock");
        assert_prints("", "sock://10.1.0.7:");
    });
}

#[test]
fn with_no_default_route_a_bridge_for_guests_comes_last() {
    isolated(|| {
        run("mount -t sysfs sysfs /sys");
        let other = Host::new();
        add_bridge(&other, "guests", &["172.18.0.1/16"]);
        other.cable("eth0", &["10.1.0.1/24"], &[]);
        add_bridge(&other, "docker0", &["172.17.0.1/16"]);
        assert_prints("", "tcp://10.1.0.1:");
        assert_prints("tcp://0.0.0.0:0", "tcp://10.1.0.1:");
    });
}

#[test]
fn a_bind_to_both_families_prints_ipv4_where_only_that_leads_to_other_hosts() {
    isolated(|| {
        assert_prints("tcp://[::]:0", "tcp://[::1]:");
        let other = Host::new();
        other.cable("eth0", &["10.1.0.1/24"], &["10.1.0.2/24"]);
        assert_prints("tcp://[::]:0", "tcp://10.1.0.1:");
        add_bridge(&other, "docker0", &["172.17.0.1/16", "fd17::1/64"]);
        run("ip route add default via 10.1.0.2");
        for scheme in ["tcp", "sock"] {
            let echo = Echo::start(&format!("{scheme}://[::]:5555"));
            assert_eq!(echo.uri, format!("{scheme}://10.1.0.1:5555"));
            other.spawn(&echo.uri, |uri| _ = talk(&Endpoint::facing(uri).unwrap(), uri)).finish();
        }
    });
}

#[test]
fn the_default_routes_source_is_printed_even_if_it_is_kept_on_loopback() {
    isolated(|| {
        let other = Host::new();
        other.cable("eth0", &["169.254.0.1/30"], &["169.254.0.2/30"]);
        add_bridge(&other, "docker0", &["172.17.0.1/16"]);
        // As on a host that announces its one address over several cables.
        run("ip address add 10.5.5.5/32 dev lo");
        run("ip route add default via 169.254.0.2 src 10.5.5.5");
        other.run("ip route add 10.5.5.5 via 169.254.0.1");
        assert_prints("", "tcp://10.5.5.5:");
        for scheme in ip_schemes() {
            let echo = Echo::start(&format!("{scheme}0.0.0.0:0"));
            assert!(echo.uri.contains("/10.5.5.5:"), "{}", echo.uri);
            other.spawn(&echo.uri, |uri| _ = talk(&Endpoint::facing(uri).unwrap(), uri)).finish();
        }
        run("ip address add 10.6.6.6/32 dev lo");
        configure("[net]\ntransport = tcp\nip = 10.6.6.6");
        assert_prints("", "tcp://10.6.6.6:");
        configure("[net]\ntransport = tcp\nip = 10.7.7.7");
        assert_names(&Endpoint::new().unwrap_err(), "no interface fits ip = 10.7.7.7");
    });
}

/// A host that is on our second network alone, and has no route to our default address.
fn host_on_second_network() -> (Host, Host) {
    let (gateway, peer) = (Host::new(), Host::new());
    peer.cable("eth1", &["10.2.0.1/24", "fd02::1/64"], &["10.2.0.2/24", "fd02::2/64"]);
    gateway.cable("eth0", &["10.1.0.1/24"], &["10.1.0.2/24"]);
    run("ip route add default via 10.1.0.2");
    (gateway, peer)
}

#[test]
fn a_default_endpoint_reaches_a_second_network_and_the_other_family() {
    isolated(|| {
        let (_gateway, peer) = host_on_second_network();
        for scheme in ["tcp", "sock"] {
            let echoes = ["10.2.0.2", "[fd02::2]"].map(|host| peer.echo(&format!("{scheme}://{host}:0")));
            let mut endpoints = Vec::from_iter((scheme == "tcp").then(Endpoint::new));
            configure(&format!("[net]\ntransport = {scheme}"));
            let device = &fabricci::devices().unwrap()[0];
            endpoints.push(Endpoint::new());
            endpoints.push(Endpoint::builder().device(device).bind(&device.uri_at("5555").unwrap()));
            for endpoint in endpoints.into_iter().map(Result::unwrap) {
                assert!(endpoint.uri().contains("//10.1.0.1:"), "{}", endpoint.uri());
                echoes.iter().for_each(|echo| talk(&endpoint, &echo.uri).disconnect());
            }
        }
    });
}

#[test]
fn a_wildcard_endpoint_dials_both_families() {
    isolated(|| {
        let (_gateway, peer) = host_on_second_network();
        for scheme in ["tcp", "sock"] {
            let echoes = ["10.2.0.2", "[fd02::2]"].map(|host| peer.echo(&format!("{scheme}://{host}:0")));
            for wildcard in ["0.0.0.0", "[::]"] {
                let endpoint = Endpoint::bind(&format!("{scheme}://{wildcard}:0")).unwrap();
                echoes.iter().for_each(|echo| _ = talk(&endpoint, &echo.uri));
            }
        }
    });
}

#[test]
fn an_endpoint_keeps_to_an_address_that_was_named() {
    isolated(|| {
        let (_gateway, peer) = host_on_second_network();
        let echo = peer.echo("tcp://[::]:5555");
        configure("[net]\ntransport = tcp\nip = 10.1.0.1");
        for endpoint in [Endpoint::bind("tcp://10.1.0.1:0").unwrap(), Endpoint::new().unwrap()] {
            assert_is!(refusal(&endpoint, "tcp://10.2.0.2:5555", ms(200)), Error::TimedOut);
            assert_names(&refusal(&endpoint, &echo.uri, PATIENCE), "this endpoint is on IPv4");
        }
    });
}

#[test]
fn a_link_local_address_works_with_its_zone_in_any_spelling() {
    isolated(|| {
        let (decoy, peer) = (Host::new(), Host::new());
        // So the zone matters, and the two ends of the cable have different numbers.
        decoy.cable("eth1", &["fe80::1/64"], &[]);
        peer.cable("eth0", &["fe80::1/64"], &["fe80::2/64"]);
        let index = run("ip -o link show eth0").split(':').next().unwrap().to_owned();
        for (scheme, port) in ip_schemes().into_iter().zip(5555..) {
            let echo = peer.echo(&format!("{scheme}[fe80::2%eth0]:{port}"));
            assert_eq!(echo.uri, format!("{scheme}[fe80::2%eth0]:{port}"));
            for zone in ["eth0", "25eth0", &index] {
                let endpoint = Endpoint::bind(&format!("{scheme}[fe80::1%{zone}]:0")).unwrap();
                talk(&endpoint, &format!("{scheme}[fe80::2%{zone}]:{port}"));
            }
            talk(&Endpoint::facing(&echo.uri).unwrap(), &echo.uri);
        }
        configure("[net]\ntransport = tcp\nip = fe80::1%eth0\nport = 7");
        assert_eq!(Endpoint::new().unwrap().uri(), "tcp://[fe80::1%eth0]:7");
    });
}
