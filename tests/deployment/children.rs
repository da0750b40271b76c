//! What a program inherits when a process with endpoints starts it.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::Command;

use crate::hosts::*;
use crate::support::*;

/// The sockets, epoll sets and shared memory that a new program finds open, past its standard streams.
fn inherited() -> Vec<String> {
    // With `PATH` unchanged this uses `posix_spawn`, which runs no fork handler that could close them.
    let output = Command::new("find").args(["/proc/self/fd/", "-mindepth", "1", "-printf", "%f:%l\\n"]).output();
    let listing = String::from_utf8(output.unwrap().stdout).unwrap();
    assert!(listing.starts_with("0:"), "{listing}");
    let is_standard = |line: &str| ["0:", "1:", "2:"].iter().any(|start| line.starts_with(start));
    let is_file = |line: &str| line.contains(":/") && !line.contains(":/memfd:");
    listing.lines().filter(|line| !is_standard(line) && !is_file(line)).map(Into::into).collect()
}

#[test]
fn a_child_inherits_no_descriptor_of_the_provider() {
    isolated(|| {
        system::set_limit(rustix::process::Resource::Nofile, None);
        let (server, client) =
            (Endpoint::builder().also_listen("ipc:///run/socket").open().unwrap(), Endpoint::new().unwrap());
        let (to_server, to_client) = client.pair_with(&server);
        let local = Pair { client, server, to_server, to_client };
        local.assert_rma_works(MIB);
        assert_eq!(inherited(), [""; 0], "on the default device");
        for scheme in ip_schemes() {
            let pair = Pair::new(&format!("{scheme}127.0.0.1:0"));
            pair.assert_rma_works(MIB);
            assert_eq!(inherited(), [""; 0], "on {scheme}");
            // Past this many, libfabric 2 gets further queues.
            let _more: Vec<_> = (0..300).map(|_| pair.client.pair_with(&pair.server)).collect();
            assert_eq!(inherited(), [""; 0], "on {scheme}");
        }
    });
}

#[test]
fn a_child_does_not_inherit_a_client_that_was_accepted_among_thousands_of_files() {
    isolated(|| {
        system::set_limit(rustix::process::Resource::Nofile, None);
        let server = Endpoint::new().unwrap();
        let client = Process::spawn(server.uri(), |uri| {
            let endpoint = Endpoint::facing(uri).unwrap();
            Parent::hear();
            let _connection = endpoint.reach(uri);
            Parent::hear();
        });
        let mut files: Vec<_> = (0..3000).map(|_| File::open("/dev/null").unwrap()).collect();
        // The client's socket takes this number, which is far from the listener's and from the next free one.
        files.remove(1500);
        client.tell("connect");
        let _connection = server.admit();
        assert_eq!(inherited(), [""; 0]);
    });
}

#[test]
fn a_child_still_inherits_what_the_program_meant_it_to() {
    isolated(|| {
        use rustix::net::{AddressFamily, SocketType, socket};
        let meant = socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        let _pairs: Vec<_> = ip_schemes().iter().map(|scheme| Pair::new(&format!("{scheme}127.0.0.1:0"))).collect();
        let numbers: Vec<_> = inherited().iter().map(|line| line.split(':').next().unwrap().parse()).collect();
        assert_eq!(numbers, [Ok(meant.as_raw_fd())]);
    });
}

#[test]
fn a_child_inherits_no_tcp_socket_while_other_threads_open_endpoints_connect_and_accept() {
    isolated(|| {
        let work = |uri| {
            move || {
                let [client, server] = [(); 2].map(|()| Endpoint::bind(uri).unwrap());
                (0..3).for_each(|_| connect_and_disconnect(&client, &server));
            }
        };
        let jobs = ["tcp://127.0.0.1:0", "tcp://[::]:0"].map(work);
        repeat_during(jobs, 200, || assert_eq!(inherited(), [""; 0]));
    });
}
