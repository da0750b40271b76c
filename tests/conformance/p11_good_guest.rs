//! Point 11: the library is a good guest in its process.

use std::io::Read;
use std::{env, io, thread};

use crate::support::system::{Scratch, Usage};
use crate::support::*;

/// Traffic, a failed open and the death of a peer. Here `SIGPIPE` has its default action, as in a C program.
fn eventful_life(link: &str) {
    let (mut echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
    let remote = Remote::open(&endpoint, &echo.uri, MIB);
    remote.exercise(&endpoint);
    Endpoint::bind(endpoint.uri()).unwrap_err();
    remote.connection.set_send_timeout(Some(ms(2000))).unwrap();
    echo.kill();
    while remote.connection.send_blocking(b"to the dead").is_ok() {}
}

#[test]
fn signal_handlers_and_the_environment_stay_as_they_were() {
    each_link_alone(|link| {
        let state = || (system::signal_handlers(), env::vars_os().collect::<Vec<_>>());
        let (handlers, variables) = state();
        let _open = Endpoint::bind(link).unwrap();
        eventful_life(link);
        let (handlers_now, variables_now) = state();
        assert_eq!(handlers_now, handlers);
        let changed = variables_now.iter().filter(|variable| !variables.contains(variable));
        assert!(variables_now == variables, "changed: {:?}", changed.map(|(name, _)| name).collect::<Vec<_>>());
    });
}

#[test]
fn nothing_is_printed() {
    each_link(|link| {
        let (mut reader, writer) = io::pipe().unwrap();
        let mut child = Process::spawn_with(link, eventful_life, |command| {
            command.stdout(writer.try_clone().unwrap()).stderr(writer).env_remove("CCI_DEBUG")
        });
        let mut output = String::new();
        reader.read_to_string(&mut output).unwrap();
        assert_eq!((child.outcome(PATIENCE), output.as_str()), (Ok(()), ""));
    });
}

#[test]
fn a_killed_process_leaves_no_file_and_frees_its_address() {
    each_link_alone(|link| {
        if !system::private_ports(link) {
            return;
        }
        let Some(scratch) = Scratch::enter() else { return };
        let (mut echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        Remote::open(&endpoint, &echo.uri, MIB).exercise(&endpoint);
        echo.kill();
        drop(endpoint);
        scratch.assert_empty();
        Endpoint::bind(&echo.uri).unwrap();
    });
}

#[test]
fn dropped_endpoints_leave_no_thread_descriptor_or_mapping() {
    each_link_alone(|link| {
        Pair::new(link).assert_rma_works(MIB);
        eventually("only this thread is left", || system::threads() == 1);
        let before = Usage::ours();
        (0..5).for_each(|_| Pair::new(link).assert_rma_works(MIB));
        before.await_return(std::process::id());
        eventually("only this thread is left", || system::threads() == 1);
    });
}

#[test]
fn a_process_exits_cleanly_while_its_threads_are_in_the_library() {
    each_link(|link| {
        let role = |link: &str| {
            let pair: &Pair = Box::leak(Box::new(Pair::new(link)));
            for (endpoint, connection) in [(&pair.client, &pair.to_server), (&pair.server, &pair.to_client)] {
                thread::spawn(move || {
                    loop {
                        connection.send(b"busy", 0).ok();
                        endpoint.wait_event();
                    }
                });
            }
            eventually("traffic flows", || pair.server.counters().unwrap().messages_received > 100);
        };
        [(); 3].map(|()| Process::spawn(link, role)).into_iter().for_each(Process::finish);
    });
}
