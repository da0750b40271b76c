//! Hosts that refuse system calls, and ordinary users.

use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::{env, fs, thread};

use crate::idle::{sleeper, sleeping_round_trips};
use crate::support::*;
use crate::traffic::Node;

const PROCESS_COPY: [libc::c_long; 2] = [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev];

/// Runs RMA, sleeping round trips, calls from several threads and mixed traffic with a kill: first against
/// peers that started before `restrict`, then against peers that share the restriction.
fn everything_works(link: &str, restrict: fn()) {
    let free = peers(link);
    restrict();
    let restricted = peers(link);
    for (echo, victim) in [free, restricted] {
        exercise(link, &echo.into(), &mut victim.into());
    }
}

fn peers(link: &str) -> (Process, Process) {
    (Process::spawn(link, |link| serve(&sleeper(link))), Node::spawn(link, 1, false))
}

fn exercise(link: &str, echo: &Echo, victim: &mut Echo) {
    sleeping_round_trips(&sleeper(link), &echo.uri, size(1000, 10_000));
    let mut node = Node::new(link, 2, false);
    let remotes = [(); 3].map(|()| Remote::open(&node.endpoint, &echo.uri, 2 * MIB));
    let endpoint = &node.endpoint;
    thread::scope(|scope| {
        for remote in &remotes {
            scope.spawn(move || {
                for (key, (local, theirs)) in (0..).zip(Kind::pairs()) {
                    write_and_read_back(endpoint, &remote.connection, local, remote.handle(theirs), key);
                }
            });
        }
    });
    victim.tell(node.endpoint.uri());
    node.drive(&victim.uri);
    while node.totals.messages < size(200, 5000) || node.totals.rma_bytes == 0 {
        node.run_for(ms(50));
    }
    node.kill(victim);
}

#[test]
fn everything_works_with_copying_between_processes_refused() {
    each_link_alone(|link| {
        everything_works(link, || system::refuse(&PROCESS_COPY));
        fabricci::cross_process_copy().unwrap_err();
    });
}

#[test]
fn everything_works_with_membarrier_refused() {
    each_link_alone(|link| everything_works(link, || system::refuse(&[libc::SYS_membarrier])));
}

#[test]
fn everything_works_with_pidfds_refused() {
    each_link_alone(|link| everything_works(link, || system::refuse(&[libc::SYS_pidfd_open, libc::SYS_pidfd_getfd])));
}

/// The memory in the files of allocated regions that this process has open.
fn memory_in_region_files() -> usize {
    let paths = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let ours =
        paths.filter(|path| fs::read_link(path).is_ok_and(|to| to.to_string_lossy().contains("fabricci-regions")));
    ours.map(|path| fs::metadata(path).unwrap().blocks() as usize * 512).sum()
}

#[test]
fn dropped_regions_are_freed_where_no_hole_can_be_punched() {
    alone(|_| {
        system::refuse(&[libc::SYS_fallocate]);
        let (pair, bytes) = (Pair::new("sm://"), pattern(1, 16 * MIB));
        let (ours, kept) =
            (pair.client.adopt(bytes.clone(), Access::Local).unwrap(), pair.server.allocate(8, Access::Write).unwrap());
        for _ in 0..24 {
            let theirs = pair.server.allocate(bytes.len(), Access::Write).unwrap();
            for (region, len) in [(&kept, 8), (&theirs, bytes.len())] {
                pair.to_server.write(Rma::new(&ours, region.handle(), len), Completion::Blocking).unwrap();
            }
            assert!(theirs.to_vec().unwrap() == bytes && kept.to_vec().unwrap() == bytes[..8]);
        }
        // The first file and the last remain, and both ends have them open.
        eventually("the other files are closed", || memory_in_region_files() <= 4 * 64 * MIB);

        drop(kept);
        for len in [8, 80 * MIB, 8, 8, 80 * MIB] {
            let theirs = pair.server.allocate(len, Access::Write).unwrap();
            let len = len.min(bytes.len());
            pair.to_server.write(Rma::new(&ours, theirs.handle(), len), Completion::Blocking).unwrap();
            assert_eq!(pair.to_server.rma_method(), Some(fabricci::RmaMethod::Copy));
            assert!(theirs.to_vec().unwrap()[..len] == bytes[..len]);
        }
        eventually("the peer closes the last file too", || memory_in_region_files() == 0);
    });
}

#[test]
fn a_kernel_that_gives_us_our_own_credentials_for_a_peers_is_not_believed() {
    let library = concat!(env!("CARGO_TARGET_TMPDIR"), "/own_credentials.so");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/faults/own_credentials.c");
    let Ok(status) = Command::new("cc").args(["-shared", "-fPIC", "-o", library, source]).status() else {
        return skip("there is no C compiler");
    };
    assert!(status.success());
    let test = |link: &str| {
        let lenient = || Endpoint::builder().any_user(true);
        let pair = Pair::with(link, lenient(), lenient(), Attribute::ReliableOrdered);
        assert_eq!(pair.to_server.origin(), fabricci::Origin::Unknown);
        pair.assert_rma_works(MIB);
        let strict = Endpoint::bind(link).unwrap();
        strict.ask(pair.server.uri());
        assert_names(&strict.connected().unwrap_err(), "gVisor");
    };
    Process::spawn_with("sm://", test, |command| command.env("LD_PRELOAD", library)).finish();
}

/// Makes a child, and this process, one ordinary user's. They need not be able to read the test binary.
fn as_ordinary_user(link: &str, dumpable: bool) {
    let become_ordinary = format!("{dumpable} {link}");
    fn give_up_root(argument: &str) -> &str {
        let (dumpable, link) = argument.split_once(' ').unwrap();
        if rustix::process::geteuid().is_root() {
            // Only root may be able to read such a folder. Otherwise wait: 1.17 opens the adapters as it loads.
            let folders = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
            if env::split_paths(&folders).any(|folder| folder.join("libfabric.so.1").exists()) {
                fabricci::libfabric().unwrap();
            }
            system::become_user(65_534);
        }
        system::set_dumpable(dumpable == "true");
        system::set_limit(rustix::process::Resource::Nofile, Some(1024));
        link
    }
    let echo = Process::spawn(&become_ordinary, |argument| serve(&sleeper(give_up_root(argument))));
    let victim = Process::spawn(&become_ordinary, |argument| Node::live(give_up_root(argument), 1, false));
    let (echo, mut victim) = (Echo::from(echo), Echo::from(victim));
    give_up_root(&become_ordinary);
    exercise(link, &echo, &mut victim);
}

#[test]
fn everything_works_as_an_ordinary_user() {
    each_link_alone(|link| as_ordinary_user(link, true));
}

#[test]
fn everything_works_as_an_ordinary_user_who_may_not_trace_the_peer() {
    each_link_alone(|link| as_ordinary_user(link, false));
}
