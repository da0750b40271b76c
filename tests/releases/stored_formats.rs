//! Today's library reads format 1 of the configuration file and of the key file as the releases did.
//!
//! The files are those of each release's documentation and corpus, and those in `samples`, which never change.

use std::fs;
use std::path::{Path, PathBuf};

use fabricci::Device;

use crate::history::{CHECKOUT, each_release_with};
use crate::support::*;
use crate::{LOCAL_URIS, assert_is};

/// The key in `samples/key-format-1-text`.
const TEXT_KEY: &[u8] = b"q83vEjRWeJCrze8SNFZ4kKvN7xI0VniQq83vEjRWeJA=";

fn sample(name: &str) -> PathBuf {
    Path::new(CHECKOUT).join("tests/releases/samples").join(name)
}

/// Runs `test` in a process of its own, with this configuration.
#[track_caller]
fn with_configuration(file: &Path, test: fn(&str)) {
    // A host that has a verbs adapter would not skip such a section.
    Process::spawn_with("", test, |command| command.env("CCI_CONFIG", file).env("CCI_CTP", "^verbs")).finish();
}

/// Gives this process the configured ports, and an empty `/run`.
#[must_use]
fn isolate() -> bool {
    let isolated = system::private_network() && system::private_mounts();
    if isolated {
        system::run("mount -t tmpfs scratch /run");
    }
    isolated
}

/// The name, transport and priority of each device.
fn outline(devices: &[Device]) -> Vec<(&str, Transport, u8)> {
    devices.iter().map(|device| (device.name(), device.transport(), device.priority())).collect()
}

fn settings(device: &Device) -> Vec<String> {
    device.settings().map(|(key, value)| format!("{key}={value}")).collect()
}

fn open(device: &Device) -> Endpoint {
    Endpoint::builder().device(device).open().unwrap()
}

/// Checks the key, the socket file and `same_host` of a server on port 5555.
fn assert_deployed(server: &Endpoint, socket_uri: &str) {
    const ADDRESS: &str = "tcp://127.0.0.1:5555";
    let keyless = Endpoint::facing(ADDRESS).unwrap();
    keyless.ask(ADDRESS);
    assert_is!(keyless.connected(), Err(Error::Authentication { .. }));

    let routes = [(ADDRESS, false, Transport::Tcp), (ADDRESS, true, Transport::Sm), (socket_uri, false, Transport::Sm)];
    // The clients stay open, so that the server's next event is always a request.
    let _clients = routes.map(|(uri, same_host, transport)| {
        let client = Endpoint::builder().key(TEXT_KEY).same_host(same_host).facing(uri).unwrap();
        client.ask(uri);
        server.admit();
        assert_eq!(client.connected().unwrap().transport(), transport, "{uri}");
        client
    });
}

#[test]
fn the_sample_with_every_key_gives_the_same_devices() {
    with_configuration(&sample("config-format-1.ini"), |_| {
        if !isolate() {
            return;
        }
        let devices = fabricci::devices().unwrap();
        let wanted = [
            ("store", Transport::Tcp, 0),
            ("spare", Transport::Tcp, 70),
            ("datagrams", Transport::Sock, 50),
            ("fabric", Transport::Ofi, 20),
            ("local", Transport::Sm, 10),
        ];
        assert_eq!(outline(&devices), wanted);
        let [store, spare, datagrams, fabric, local] = &devices[..] else { unreachable!() };
        assert_eq!(
            settings(spare),
            ["transport=tcp", "interface=lo", "priority=0x46", "bufsize=65536", "colour= Blue #1"]
        );
        assert_eq!(spare.uri(), "tcp://127.0.0.1:0");
        assert!((400..600).contains(&datagrams.max_send_size()), "{datagrams:?}");
        assert_eq!(fabric.uri(), "ofi://tcp;ofi_rxm/127.0.0.1:5556");
        assert_eq!(local.max_send_size(), 4096);
        let name = open(local).uri().to_owned();
        assert!(name.starts_with("sm:///run/app/") && name.ends_with("/7/32"), "{name}");

        // An endpoint with no device would use shared memory even without `same_host`.
        let store = open(store);
        assert_eq!(store.uri(), "tcp://store.example:5555");
        assert_deployed(&store, "ipc:///run/socket");
    });
}

#[test]
fn the_file_on_the_configuration_page_gives_the_same_devices() {
    const PAGE: &str = "docs/configuration.md";
    each_release_with(&[PAGE], |release| {
        with_configuration(&release.write("cci.ini", release.excerpt(PAGE, "```ini\n", "```")), |_| {
            if !isolate() {
                return;
            }
            system::run("ip address add 10.0.0.7/32 dev lo");
            let devices = fabricci::devices().unwrap();
            assert_eq!(outline(&devices), [("control", Transport::Tcp, 50), ("local", Transport::Sm, 10)]);
            assert_eq!(settings(&devices[0]), ["transport=tcp", "ip=10.0.0.7", "port=5555"]);
            assert_eq!(Endpoint::new().unwrap().uri(), "tcp://10.0.0.7:5555");
        });
    });
}

#[test]
fn the_file_on_the_deployment_page_gives_the_same_server() {
    const PAGE: &str = "docs/deployment.md";
    each_release_with(&[PAGE], |release| {
        release.write("key", fs::read(sample("key-format-1-text")).unwrap());
        with_configuration(&release.write("cci.ini", release.excerpt(PAGE, "cat >cci.ini <<END\n", "END\n")), |_| {
            if !isolate() {
                return;
            }
            fs::create_dir("/run/store").unwrap();
            assert_eq!(outline(&fabricci::devices().unwrap()), [("store", Transport::Tcp, 50)]);
            let server = Endpoint::new().unwrap();
            assert_eq!(server.uri(), "tcp://10.9.0.1:7777");
            assert_deployed(&server, "ipc:///run/store/socket");
        });
    });
}

#[test]
fn the_file_in_the_corpus_gives_the_same_devices() {
    const FILE: &str = "tests/corpus/config/devices";
    each_release_with(&[FILE], |release| {
        with_configuration(&release.folder.join(FILE), |_| {
            if !isolate() {
                return;
            }
            let devices = fabricci::devices().unwrap();
            assert_eq!(outline(&devices), [("net", Transport::Tcp, 10), ("local", Transport::Sm, 50)]);
            assert_eq!(open(&devices[0]).uri(), "tcp://127.0.0.1:5555");
            assert_eq!(settings(&devices[1]), ["transport=sm", "path=/run/app", "pid=1", "id=2", "mss=4096"]);
            assert_eq!(devices[1].max_send_size(), 4096);
        });
    });
}

#[test]
fn a_key_file_gives_the_same_key() {
    // Each file, its key, and what a wrong reading of the file would give.
    let samples: [(&str, &[u8], &[u8]); 3] = [
        ("key-format-1-text", TEXT_KEY, &TEXT_KEY[1..]),
        ("key-format-1-edited", b"two words", b"two"),
        ("key-format-1-binary", b" \xff\x00binary\x80\n", b"\xff\x00binary\x80"),
    ];
    for (file, key, misread_key) in samples {
        for bind in LOCAL_URIS {
            println!("{file} on {bind}");
            let server = Endpoint::builder().key_file(sample(file)).bind(bind).unwrap();
            let stranger = Endpoint::builder().key(misread_key).bind(bind).unwrap();
            stranger.ask(server.uri());
            assert_is!(stranger.connected(), Err(Error::Authentication { .. }));

            let client = Endpoint::builder().key(key).bind(bind).unwrap();
            client.pair_with(&server).0.send_silent(b"hello", 0).unwrap();
            assert_eq!(server.received(), b"hello");
        }
    }
}
