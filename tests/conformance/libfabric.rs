//! `tcp` and `sm` need no libfabric: they never load it, and they work where it is missing.

use std::{env, fs, process};

use crate::assert_is;
use crate::support::*;

/// Runs `role` in a process of its own, with these variables and no other configuration.
#[track_caller]
fn with_variables(variables: &[(&str, &str)], role: fn(&str)) {
    Process::spawn_with("", role, |command| {
        command.env_remove("CCI_CONFIG").env_remove("CCI_CTP").envs(variables.iter().copied())
    })
    .finish();
}

#[track_caller]
fn assert_not_loaded() {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    assert_eq!(maps.lines().find(|line| line.contains("libfabric.so")), None);
}

fn listed_transports() -> Vec<Transport> {
    let mut transports: Vec<_> = fabricci::devices().unwrap().iter().map(|device| device.transport()).collect();
    transports.dedup();
    transports
}

/// Checks that the default endpoint is on `tcp`, and that messages and RMA reach it that way.
fn use_the_default_endpoint() {
    let (server, client) = (Endpoint::new().unwrap(), Endpoint::bind("tcp://127.0.0.1:0").unwrap());
    assert!(server.uri().starts_with("tcp://"), "{}", server.uri());
    let (to_server, to_client) = client.pair_with(&server);
    assert_eq!(to_server.transport(), Transport::Tcp);
    let pair = Pair { client, server, to_server, to_client };
    pair.assert_works();
    pair.assert_rma_works(MIB);
}

#[test]
fn messages_and_rma_on_tcp_load_no_libfabric() {
    with_variables(&[], |_| {
        if !system::private_network() {
            return;
        }
        for link in ["tcp://127.0.0.1:0", "tcp://[::1]:0", "tcp://0.0.0.0:0"] {
            let (echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
            Remote::open(&endpoint, &echo.uri, MIB).exercise(&endpoint);
            Pair::new(link).assert_rma_works(MIB);
            let facing = Endpoint::facing(&echo.uri).unwrap();
            round_trip(&facing, &facing.reach(&echo.uri));
            assert_not_loaded();
        }
    });
}

#[test]
fn devices_and_the_default_endpoint_load_no_libfabric_when_cci_ctp_keeps_tcp_and_sm() {
    with_variables(&[("CCI_CTP", "tcp,sm")], |_| {
        if !system::private_network() {
            return;
        }
        assert_eq!(listed_transports(), [Transport::Tcp, Transport::Sm]);
        use_the_default_endpoint();
        assert_not_loaded();
    });
}

#[test]
fn devices_and_the_default_endpoint_load_no_libfabric_when_the_file_has_only_tcp_sections() {
    let path = env::temp_dir().join(format!("{}-tcp.ini", process::id()));
    let sections = "[a]\ntransport = tcp\n[b]\ntransport = tcp\nip = 127.0.0.1\n[c]\ntransport = tcp\ninterface = lo\n";
    fs::write(&path, sections).unwrap();
    with_variables(&[("CCI_CONFIG", path.to_str().unwrap())], |_| {
        if !system::private_network() {
            return;
        }
        assert_eq!(listed_transports(), [Transport::Tcp]);
        use_the_default_endpoint();
        assert_not_loaded();
    });
    fs::remove_file(path).unwrap();
}

/// Gives this process a network of its own, and no libfabric. It must have started with no `LD_LIBRARY_PATH`.
#[must_use]
fn hide_libfabric() -> bool {
    if !system::private_mounts() || !system::private_network() {
        return false;
    }
    for library in system::run("ldconfig -p").lines().filter(|line| line.contains("libfabric.so")) {
        system::run(&format!("mount --bind /dev/null {}", library.rsplit(' ').next().unwrap()));
    }
    true
}

#[test]
fn without_libfabric_tcp_is_listed_before_sm_and_is_the_default() {
    with_variables(&[("LD_LIBRARY_PATH", "")], |_| {
        if !hide_libfabric() {
            return;
        }
        fabricci::libfabric().unwrap_err();
        assert_eq!(listed_transports(), [Transport::Tcp, Transport::Sm]);
        use_the_default_endpoint();
        let (client, server) = (Endpoint::new().unwrap(), Endpoint::new().unwrap());
        assert_eq!(client.pair_with(&server).0.transport(), Transport::Sm);
    });
}

#[test]
fn without_libfabric_a_uri_that_needs_it_names_the_package() {
    with_variables(&[("LD_LIBRARY_PATH", "")], |_| {
        if !hide_libfabric() {
            return;
        }
        let errors = [
            Endpoint::bind("sock://127.0.0.1:0").unwrap_err(),
            Endpoint::facing("sock://127.0.0.1:5555").unwrap_err(),
            fabricci::libfabric().unwrap_err(),
        ];
        for error in errors {
            assert_is!(&error, Error::Unavailable { .. });
            assert_names(&error, "libfabric1");
        }
    });
}
