//! A forked child holds none of its parent's sockets, and neither of the two harms the other.
#![allow(unsafe_code)]

use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::{fs, thread};

use crate::assert_is;
use crate::hosts::*;
use crate::support::*;

const TCP: &str = "tcp://127.0.0.1:5555";
const SOCK: &str = "sock://127.0.0.1:5555";
const SM: &str = "sm://store";
const IPC: &str = "ipc:///run/socket";

/// The descriptors of this process that are sockets, past its standard streams.
fn open_sockets() -> Vec<RawFd> {
    let paths = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let sockets = paths.filter(|path| fs::read_link(path).is_ok_and(|to| to.to_string_lossy().starts_with("socket:")));
    let numbers = sockets.map(|path| path.file_name().unwrap().to_str().unwrap().parse().unwrap());
    numbers.filter(|&number| number > 2).collect()
}

/// Runs `child` in a fork, and waits for it to succeed. A fork that hangs ends with the test.
#[track_caller]
fn in_a_fork(child: impl FnOnce()) {
    system::await_fork(system::fork(|| {
        die_with_parent();
        child();
    }));
}

fn near() -> Builder {
    Endpoint::builder().same_host(true)
}

/// Accepts one client, and forks a worker. The worker repeats each line, and ends when the test closes the channel.
fn admit_then_fork(endpoint: &Endpoint) {
    Parent::tell(endpoint.uri());
    endpoint.admit();
    system::fork(|| {
        loop {
            Parent::tell(&Parent::hear());
        }
    });
    loop {
        thread::park();
    }
}

/// Connects `client` to a server that plays [`admit_then_fork`], and kills the server. The result leads to its worker.
fn kill_after_the_fork(server: Process, client: &Endpoint) -> Echo {
    let mut server = Echo::from(server);
    client.reach(&server.uri);
    assert_worker_lives(&mut server);
    server.kill();
    server
}

#[track_caller]
fn assert_worker_lives(server: &mut Echo) {
    server.tell("alive");
    assert_eq!(server.hear(), "alive");
}

fn forking_server(uri: &str) -> Process {
    Process::spawn(uri, |uri| admit_then_fork(&Endpoint::bind(uri).unwrap()))
}

fn an_idle_client_is_told(uri: &str) {
    let client = Endpoint::facing(uri).unwrap();
    let mut worker = kill_after_the_fork(forking_server(uri), &client);
    assert_eq!(client.disconnected(), DisconnectReason::Lost, "on {uri}");
    assert_worker_lives(&mut worker);
}

fn a_new_server_takes_over(uri: &str) {
    let mut worker = kill_after_the_fork(forking_server(uri), &Endpoint::facing(uri).unwrap());
    let _successor = Echo::start(uri);
    talk(&Endpoint::facing(uri).unwrap(), uri);
    assert_worker_lives(&mut worker);
}

fn a_new_server_takes_over_with_same_host(uri: &str) {
    let server = Process::spawn(uri, |uri| admit_then_fork(&near().bind(uri).unwrap()));
    let client = near().facing(uri).unwrap();
    let mut worker = kill_after_the_fork(server, &client);
    assert_is!(
        client.event(),
        OwnedEvent::Disconnected { ref connection, reason: DisconnectReason::Lost, .. }
            if connection.transport() == Transport::Sm
    );
    let _successor = Echo::from(Process::spawn(uri, |uri| serve(&near().bind(uri).unwrap())));
    assert_eq!(talk(&client, uri).transport(), Transport::Sm);
    assert_worker_lives(&mut worker);
}

#[test]
fn an_idle_client_loses_a_killed_server_whose_worker_lives_on_tcp() {
    isolated(|| an_idle_client_is_told(TCP));
}

#[test]
fn an_idle_client_loses_a_killed_server_whose_worker_lives_on_sock() {
    isolated(|| an_idle_client_is_told(SOCK));
}

#[test]
fn an_idle_client_loses_a_killed_server_whose_worker_lives_on_shared_memory() {
    isolated(|| [SM, IPC].into_iter().for_each(an_idle_client_is_told));
}

#[test]
fn a_killed_servers_address_is_free_while_its_worker_lives_on_tcp() {
    isolated(|| a_new_server_takes_over(TCP));
}

#[test]
fn a_killed_servers_address_is_free_while_its_worker_lives_on_sock() {
    isolated(|| a_new_server_takes_over(SOCK));
}

#[test]
fn a_killed_servers_address_is_free_while_its_worker_lives_on_sm() {
    isolated(|| a_new_server_takes_over(SM));
}

#[test]
fn a_killed_servers_address_is_free_while_its_worker_lives_on_ipc() {
    isolated(|| a_new_server_takes_over(IPC));
}

#[test]
fn same_host_leads_to_the_successor_of_a_killed_server_whose_worker_lives_on_tcp() {
    isolated(|| a_new_server_takes_over_with_same_host(TCP));
}

#[test]
fn same_host_leads_to_the_successor_of_a_killed_server_whose_worker_lives_on_sock() {
    isolated(|| a_new_server_takes_over_with_same_host(SOCK));
}

/// Connections on `tcp`, on `sm`, on `ipc`, and on shared memory by `same_host`.
fn pairs_of_every_kind() -> Vec<Pair> {
    let pair = |(builder, uri): (Builder, &str)| {
        let (server, client) = (builder.clone().bind(uri).unwrap(), builder.facing(uri).unwrap());
        let (to_server, to_client) = client.pair_with(&server);
        Pair { client, server, to_server, to_client }
    };
    let plain = [TCP, SM, IPC].map(|uri| (Endpoint::builder(), uri));
    plain.into_iter().chain([(near(), "tcp://0.0.0.0:5556")]).map(pair).collect()
}

/// Checks the connections that are open, and that each server still takes new ones.
fn assert_unaffected(pairs: &[Pair]) {
    for pair in pairs {
        pair.assert_works();
        pair.assert_rma_works(64 * KIB);
        assert_eq!(pair.client.pair_with(&pair.server).0.transport(), pair.to_server.transport());
    }
}

#[test]
fn a_forked_child_has_none_of_its_parents_sockets() {
    isolated(|| {
        let pairs = pairs_of_every_kind();
        let (client, server) = (Endpoint::facing(TCP).unwrap(), &pairs[0].server);
        client.ask(server.uri());
        let unanswered = server.request();
        assert!(open_sockets().len() > 2 * pairs.len());
        in_a_fork(|| assert_eq!(open_sockets(), [0; 0]));
        unanswered.accept(0);
        server.accepted().unwrap();
        client.connected().unwrap();
        assert_unaffected(&pairs);
    });
}

/// Forks many times, while other threads connect and disconnect on `tcp`, `sm` and `ipc`.
fn fork_during_connects(child: fn()) {
    let work = |uri| {
        let (server, client) = (Endpoint::bind(uri).unwrap(), Endpoint::facing(uri).unwrap());
        move || connect_and_disconnect(&client, &server)
    };
    repeat_during([TCP, SM, IPC].map(work), 100, || in_a_fork(child));
}

#[test]
fn a_child_forked_while_other_threads_connect_has_none_of_their_sockets() {
    isolated(|| fork_during_connects(|| assert_eq!(open_sockets(), [0; 0])));
}

#[test]
fn a_child_forked_while_other_threads_connect_can_open_endpoints_of_its_own() {
    isolated(|| {
        fork_during_connects(|| {
            ["tcp://127.0.0.1:0", "sm://"].into_iter().for_each(|uri| Pair::new(uri).assert_works())
        });
    });
}

#[test]
fn a_forked_child_can_be_a_client_of_its_parent() {
    isolated(|| {
        let pairs = pairs_of_every_kind();
        for server in pairs.iter().map(|pair| &pair.server) {
            let uri = server.uri().to_owned();
            let child = system::fork(|| {
                die_with_parent();
                let endpoint = near().facing(&uri).unwrap();
                endpoint.reach(&uri).send_blocking(b"from the child").unwrap();
            });
            server.admit();
            assert_eq!(server.received(), b"from the child");
            assert_eq!(server.disconnected(), DisconnectReason::Closed);
            system::await_fork(child);
        }
        assert_unaffected(&pairs);
    });
}

/// In a forked child, the descriptors that it has put at the numbers of its parent's sockets.
static REUSED: OnceLock<Vec<RawFd>> = OnceLock::new();

extern "C" fn write_a_byte_to_each_reused_number() {
    for &number in REUSED.get().into_iter().flatten() {
        // SAFETY: the call reads one byte of a literal.
        unsafe { libc::write(number, b"x".as_ptr().cast(), 1) };
    }
}

#[test]
fn a_childs_own_descriptors_at_the_same_numbers_survive_its_drops_forks_and_exit() {
    isolated(|| {
        // SAFETY: the handler only writes to descriptors. Being registered first, it runs after the library's.
        assert_eq!(unsafe { libc::atexit(write_a_byte_to_each_reused_number) }, 0);
        let mut pairs = pairs_of_every_kind();
        let numbers = open_sockets();
        assert!(numbers.len() > 2 * pairs.len());
        for drops in [true, false] {
            let (mut reader, mut writer) = UnixStream::pair().unwrap();
            in_a_fork(|| {
                for &number in &numbers {
                    // SAFETY: only the parent's objects knew this number, and in a child they promise not to use it.
                    assert_eq!(unsafe { libc::dup2(writer.as_raw_fd(), number) }, number);
                }
                REUSED.set(numbers.clone()).unwrap();
                if drops {
                    pairs.clear();
                }
                in_a_fork(|| {});
            });
            // This fails if the child shut the socket down.
            writer.write_all(b".").unwrap();
            drop(writer);
            let mut written = String::new();
            reader.read_to_string(&mut written).unwrap();
            assert_eq!(written, "x".repeat(2 * numbers.len()) + ".", "a byte each, from the child and from its fork");
        }
        assert_unaffected(&pairs);
    });
}

static FORK_HAS_BEGUN: AtomicBool = AtomicBool::new(false);
static HAS_CONNECTED: AtomicBool = AtomicBool::new(false);

/// Stands for a fork handler that takes a lock, which another thread holds while it connects.
extern "C" fn wait_for_the_connect() {
    FORK_HAS_BEGUN.store(true, SeqCst);
    while !HAS_CONNECTED.load(SeqCst) {
        thread::yield_now();
    }
}

#[test]
fn a_programs_own_fork_handler_may_wait_for_a_thread_that_connects() {
    isolated(|| {
        // SAFETY: the handler only uses atomics. Being registered first, it runs after the library's.
        assert_eq!(unsafe { libc::pthread_atfork(Some(wait_for_the_connect), None, None) }, 0);
        let (server, client) = (Endpoint::bind(TCP).unwrap(), Endpoint::facing(TCP).unwrap());
        let forker = thread::spawn(|| in_a_fork(|| {}));
        while !FORK_HAS_BEGUN.load(SeqCst) {
            thread::yield_now();
        }
        client.ask(TCP);
        HAS_CONNECTED.store(true, SeqCst);
        forker.join().unwrap();
        server.admit();
        client.connected().unwrap();
    });
}

#[test]
fn a_child_keeps_the_bytes_of_an_allocated_region_that_the_parent_drops() {
    each_link_alone(|link| {
        let (endpoint, data) = (Endpoint::bind(link).unwrap(), pattern(1, MIB));
        let region = endpoint.allocate(MIB, Access::ReadWrite).unwrap();
        region.copy_in(0, &data).unwrap();
        let (mut parents_end, mut childs_end) = UnixStream::pair().unwrap();
        let child = system::fork(|| {
            die_with_parent();
            childs_end.read_exact(&mut [0]).unwrap();
            // SAFETY: nothing writes the region any more.
            assert!(unsafe { region.as_slice() } == data, "the child's bytes changed");
        });
        drop(region);
        endpoint.allocate(MIB, Access::ReadWrite).unwrap().copy_in(0, &pattern(2, MIB)).unwrap();
        drop(endpoint);
        parents_end.write_all(&[0]).unwrap();
        system::await_fork(child);
    });
}
