//! Hosts that refuse system calls, and ordinary users.

use std::{env, thread};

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
