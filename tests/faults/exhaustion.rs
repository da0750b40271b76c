//! Running out of descriptors or memory is an error that names the limit, and passes.

use std::fs::File;
use std::{iter, thread};

use rustix::process::Resource;

use crate::assert_is;
use crate::support::system::Usage;
use crate::support::*;

#[track_caller]
fn assert_exhausted(error: &Error, limit: &str) {
    assert_is!(error, Error::Exhausted { .. });
    assert_names(error, limit);
}

/// Runs `attempt` with no free descriptor, then with one, and so on until it succeeds.
fn with_ever_more_descriptors<T>(attempt: impl Fn() -> Result<T, Error>) -> T {
    system::set_limit(Resource::Nofile, Some(Usage::ours().descriptors + 64));
    let mut hoard: Vec<_> = iter::from_fn(|| File::open("/dev/null").ok()).collect();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(error) => assert_exhausted(&error, "RLIMIT_NOFILE"),
        }
        hoard.pop().expect("it still fails with descriptors to spare");
    }
}

#[test]
fn a_client_out_of_descriptors_is_told_the_limit_and_recovers() {
    each_link_alone(|link| {
        let echo = Echo::start(link);
        // The first allocated region opens a descriptor that the process keeps, to track its forks.
        drop(Endpoint::bind(link).unwrap().allocate(1, Access::Local).unwrap());
        let before = Usage::ours();
        let endpoint = with_ever_more_descriptors(|| Endpoint::bind(link));
        let connection = with_ever_more_descriptors(|| {
            endpoint.connect(&echo.uri, b"", Attribute::ReliableOrdered, 0, None)?;
            endpoint.connected()
        });
        round_trip(&endpoint, &connection);
        drop(with_ever_more_descriptors(|| endpoint.allocate(MIB, Access::ReadWrite)));

        let remote = Remote::open(&endpoint, &echo.uri, MIB);
        let ours = endpoint.allocate(MIB, Access::Local).unwrap();
        let rma = Rma::new(&ours, remote.handle(Kind::Allocated), MIB);
        with_ever_more_descriptors(|| remote.connection.write(rma, Completion::Blocking));
        remote.exercise(&endpoint);
        drop((ours, remote, connection, endpoint));
        before.await_return(std::process::id());
    });
}

#[test]
fn a_server_out_of_descriptors_keeps_serving_does_not_spin_and_recovers() {
    each_link(|link| {
        let echo = Echo::from(Process::spawn(link, |link| {
            let endpoint = Endpoint::bind(link).unwrap();
            system::set_limit(Resource::Nofile, Some(Usage::ours().descriptors + 20));
            serve(&endpoint);
        }));
        let (endpoint, idle) = (Endpoint::bind(link).unwrap(), Usage::of(echo.id()));
        let used = system::cpu_time(echo.id());
        let attempt = || {
            endpoint.connect(&echo.uri, b"", Attribute::ReliableOrdered, 0, Some(ms(1000))).unwrap();
            endpoint.connected().ok()
        };
        let connections: Vec<_> = iter::from_fn(attempt).take(100).collect();
        assert!((1..100).contains(&connections.len()) || transport(link) == Transport::Ofi, "{}", connections.len());
        connections.iter().for_each(|connection| round_trip(&endpoint, connection));
        thread::sleep(ms(300));
        let used = system::cpu_time(echo.id()) - used;
        assert!(used < ms(200) * slowdown(), "the server used {used:?} of CPU");
        connections.iter().for_each(Connection::disconnect);
        idle.await_return(echo.id());
        Remote::open(&endpoint, &echo.uri, MIB).exercise(&endpoint);
    });
}

#[test]
fn running_out_of_memory_names_the_limit_and_the_endpoint_recovers() {
    each_link_alone(|link| {
        let (echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        let remote = Remote::open(&endpoint, &echo.uri, 256 * MIB);
        let ours = Memory::holding(&endpoint, Kind::Allocated, &pattern(1, MIB), Access::Local);
        round_trip(&endpoint, &remote.connection);
        system::set_limit(Resource::As, Some(Usage::ours().address_space + 160 * MIB));
        assert_exhausted(&endpoint.allocate(1024 * MIB, Access::ReadWrite).unwrap_err(), "RLIMIT_AS");
        // The peer's region is too large to map, which must not stop RMA to it.
        remote.connection.write(Rma::new(&ours, remote.handle(Kind::Allocated), MIB), Completion::Blocking).unwrap();
        round_trip(&endpoint, &remote.connection);
        system::set_limit(Resource::As, None);
        endpoint.allocate(1024 * MIB, Access::ReadWrite).unwrap();
        Remote::open(&endpoint, &echo.uri, MIB).exercise(&endpoint);
    });
}
