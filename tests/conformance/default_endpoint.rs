//! Devices, host names, and the default endpoint's choice of link. Each test has a network of its own.

use crate::support::*;

fn default_echo(user: &str) {
    if let Ok(user) = user.parse() {
        system::become_user(user);
    }
    let endpoint = Endpoint::new().unwrap();
    serve(&endpoint);
}

#[track_caller]
fn transport_between(endpoint: &Endpoint, echo: &Echo) -> Transport {
    let remote = Remote::open(endpoint, &echo.uri, MIB);
    remote.exercise(endpoint);
    assert_eq!(remote.connection.peer_uri(), echo.uri);
    remote.connection.transport()
}

#[test]
fn default_endpoints_of_one_host_use_shared_memory_and_named_ones_do_not() {
    alone(|_| {
        if !system::private_network() {
            return;
        }
        let default = Echo::from(Process::spawn("", default_echo));
        let named = Echo::start("tcp://127.0.0.1:0");
        assert!(default.uri.starts_with("tcp://"), "{}", default.uri);
        let endpoint = Endpoint::new().unwrap();
        assert_eq!(transport_between(&endpoint, &default), Transport::Sm);
        assert_eq!(transport_between(&endpoint, &named), Transport::Tcp);
        assert_eq!(transport_between(&Endpoint::bind("tcp://127.0.0.1:0").unwrap(), &default), Transport::Tcp);
    });
}

#[test]
fn default_endpoints_of_different_users_use_the_network() {
    alone(|_| {
        if system::can_change_user() && system::private_network() {
            let echo = Echo::from(Process::spawn("65534", default_echo));
            assert_eq!(transport_between(&Endpoint::new().unwrap(), &echo), Transport::Tcp);
        }
    });
}

#[test]
fn each_listed_device_opens_and_uses_its_own_transport() {
    alone(|_| {
        if !system::private_network() {
            return;
        }
        let mut devices = fabricci::devices().unwrap();
        devices.retain(|device| matches!(device.transport(), Transport::Sm | Transport::Tcp));
        assert_eq!((devices[0].transport(), devices[0].provider()), (Transport::Tcp, None));
        assert_eq!(devices[0].capabilities(), ["msg", "rma"]);
        assert_eq!(devices.last().map(|device| device.name()), Some("sm"));
        for device in devices {
            let [client, server] = [(); 2].map(|()| Endpoint::builder().device(&device).open().unwrap());
            assert_eq!(client.pair_with(&server).0.transport(), device.transport());
        }
    });
}

#[test]
fn a_name_an_ipv6_address_and_a_wildcard_each_give_a_reachable_uri() {
    alone(|_| {
        if !system::private_network() {
            return;
        }
        for uri in ["tcp://localhost:0", "tcp://[::1]:0", "tcp://0.0.0.0:0"] {
            let pair = Pair::new(uri);
            assert!(!pair.server.uri().contains("0.0.0.0") && !pair.server.uri().ends_with(":0"));
            pair.assert_works();
        }
    });
}
