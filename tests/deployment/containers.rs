//! Socket files, and processes that share nothing else.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::sync::Barrier;
use std::thread;

use fabricci::Origin;

use crate::assert_is;
use crate::hosts::*;
use crate::support::*;

const PATH: &str = "/run/socket";
const URI: &str = "ipc:///run/socket";

#[test]
fn containers_that_share_a_directory_share_memory() {
    isolated(|| {
        let (server_host, client_host) = (Host::new(), Host::new());
        let _echo = Echo::from(server_host.spawn(URI, |uri| as_process_1(|| Echo::role(uri))));
        let client = client_host.spawn(URI, |uri| {
            as_process_1(|| {
                let endpoint = Endpoint::facing(uri).unwrap();
                let remote = Remote::open(&endpoint, uri, MIB);
                remote.exercise(&endpoint);
                assert_eq!(remote.connection.transport(), Transport::Sm);
                assert_is!(remote.connection.origin(), Origin::Process { pid: None, uid: 0, .. });
            });
        });
        client.finish();
    });
}

#[test]
fn a_host_and_its_container_share_memory_though_only_one_sees_the_others_process() {
    isolated(|| {
        fn visit(uri: &str) {
            let endpoint = Endpoint::facing(uri).unwrap();
            Remote::open(&endpoint, uri, MIB).exercise(&endpoint);
        }
        let host = Host::new();
        let _inside = Echo::from(host.spawn(URI, |uri| as_process_1(|| Echo::role(uri))));
        visit(URI);
        let outside = Echo::start("ipc:///run/outside");
        host.spawn(&outside.uri, |uri| as_process_1(|| visit(uri))).finish();
    });
}

#[test]
fn the_death_of_a_container_is_noticed_and_its_file_is_replaced() {
    isolated(|| {
        let host = Host::new();
        let start = || Echo::from(host.spawn(URI, |uri| as_process_1(|| Echo::role(uri))));
        let (mut echo, endpoint) = (start(), Endpoint::new().unwrap());
        let _connection = talk(&endpoint, URI);
        assert_is!(Endpoint::bind(URI), Err(Error::AddressInUse { ref uri, .. }) if uri == URI);
        echo.kill();
        assert_eq!(endpoint.disconnected(), DisconnectReason::Lost);
        eventually("its socket is closed", || {
            refusal(&endpoint, URI, PATIENCE).to_string().contains("nobody is listening")
        });
        assert!(fs::exists(PATH).unwrap());
        let _echo = start();
        talk(&endpoint, URI);
    });
}

#[test]
fn free_names_do_not_repeat_among_containers() {
    isolated(|| {
        let echoes = [(); 2].map(|()| Echo::from(Host::new().spawn("sm://", |uri| as_process_1(|| Echo::role(uri)))));
        assert_ne!(echoes[0].uri, echoes[1].uri);
        for echo in &echoes {
            assert_is!(echo.uri.strip_prefix("sm://1/").map(str::parse::<i32>), Some(Ok(0..)));
        }
    });
}

#[test]
fn of_servers_that_find_a_dead_file_together_exactly_one_listens() {
    isolated(|| {
        for _ in 0..50 {
            drop(UnixListener::bind(PATH).unwrap());
            let start = Barrier::new(4);
            let bind = || (start.wait(), Endpoint::bind(URI)).1;
            let outcomes =
                thread::scope(|scope| [(); 4].map(|()| scope.spawn(bind)).map(|thread| thread.join().unwrap()));
            let losers = outcomes.iter().filter(|outcome| matches!(outcome, Err(Error::AddressInUse { .. })));
            assert_eq!(losers.count(), 3, "{outcomes:?}");
        }
    });
}

#[test]
fn no_other_kind_of_file_is_ever_removed() {
    isolated(|| {
        fs::write("/run/file", "precious").unwrap();
        fs::create_dir("/run/folder").unwrap();
        drop(UnixListener::bind("/run/dead").unwrap());
        symlink("/run/dead", "/run/link").unwrap();
        system::run("mkfifo /run/pipe");
        let _foreign = UnixListener::bind("/run/foreign").unwrap();
        for (name, cause) in [
            ("file", "a regular file is there"),
            ("folder", "a directory is there"),
            ("link", "a symbolic link is there"),
            ("pipe", "a device or a pipe is there"),
            ("foreign", "address in use"),
        ] {
            let kind = || fs::symlink_metadata(format!("/run/{name}")).unwrap().file_type();
            let before = kind();
            assert_names(&Endpoint::bind(&format!("ipc:///run/{name}")).unwrap_err(), cause);
            assert_eq!(kind(), before);
        }
        assert_names(&Endpoint::bind("ipc:///run/none/socket").unwrap_err(), "there is no directory \"/run/none\"");
        let client = Endpoint::facing(URI).unwrap();
        for (name, cause) in [("none", "no such socket file"), ("foreign", "not a fabricci endpoint")] {
            assert_names(&refusal(&client, &format!("ipc:///run/{name}"), PATIENCE), cause);
        }
    });
}

#[test]
fn a_server_removes_its_own_file_and_no_other() {
    isolated(|| {
        Process::spawn(URI, |uri| std::mem::forget(Endpoint::bind(uri).unwrap())).finish();
        assert!(!fs::exists(PATH).unwrap(), "a normal exit left the file");
        let first = Endpoint::bind(URI).unwrap();
        system::await_fork(system::fork(|| {}));
        fs::remove_file(PATH).expect("a forked child took the file with it");
        let second = Endpoint::bind(URI).unwrap();
        drop(first);
        assert!(fs::metadata(PATH).unwrap().file_type().is_socket());
        drop(second);
        assert!(!fs::exists(PATH).unwrap());
    });
}

#[test]
fn the_files_permissions_decide_who_comes_in() {
    if !system::can_change_user() {
        return;
    }
    isolated(|| {
        let _echo = Echo::from(Process::spawn(URI, |uri| {
            serve(&Endpoint::builder().also_listen("sm://own").bind(uri).unwrap())
        }));
        fs::set_permissions(PATH, Permissions::from_mode(0o700)).unwrap();
        let mut stranger = Process::spawn(URI, |uri| {
            system::become_user(65534);
            let endpoint = Endpoint::facing(uri).unwrap();
            Parent::tell(&refusal(&endpoint, uri, PATIENCE).to_string());
            Parent::hear();
            Remote::open(&endpoint, uri, MIB).exercise(&endpoint);
            let bold = Endpoint::builder().any_user(true).facing(uri).unwrap();
            assert_names(&refusal(&bold, "sm://own", PATIENCE), "another user");
        });
        assert!(stranger.hear().contains("permission denied"));
        fs::set_permissions(PATH, Permissions::from_mode(0o777)).unwrap();
        stranger.tell("try again");
        stranger.finish();
    });
}
