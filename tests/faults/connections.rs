//! Very many connections, at once and one after another.

use std::process;

use rustix::process::Resource;

use crate::support::system::Usage;
use crate::support::*;

/// Opens `count` connections, 100 at a time, and sends a message there and back on each.
fn open(endpoint: &Endpoint, uri: &str, count: usize) -> Vec<Connection> {
    let (mut connections, mut started, mut answered) = (Vec::new(), 0, 0);
    while answered < count {
        while started < count.min(answered + 100) {
            endpoint.connect(uri, b"", Attribute::ReliableOrdered, started as u64, None).unwrap();
            started += 1;
        }
        match endpoint.event() {
            OwnedEvent::Connect { result: Ok(connection), context, .. } => {
                connection.send_silent(&message(context, 64), 0).unwrap();
                connections.push(connection);
            }
            OwnedEvent::Recv { connection, data, .. } if number_of(&data) == connection.context() => answered += 1,
            other => panic!("after {answered} connections: {other:?}"),
        }
    }
    connections
}

#[test]
fn time_and_memory_grow_linearly_with_the_connections_of_one_endpoint() {
    each_link_alone(|link| {
        system::set_limit(Resource::Nofile, None);
        let mut counts = size([100, 1000], [1000, 10_000]);
        let uses_libfabric = !matches!(transport(link), Transport::Sm | Transport::Tcp);
        if is_long() && uses_libfabric && fabricci::libfabric().unwrap().version < (2, 0) {
            announce("SKIPPED: 10,000 connections on this link need libfabric 2.x, so this opens 1,000");
            counts = [100, 1000];
        }
        let [few, many] = counts.map(|count| {
            let (echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
            settle(&endpoint, &open(&endpoint, &echo.uri, 1)[0]);
            let cpu = || system::cpu_time(process::id()) + system::cpu_time(echo.id());
            let (before, ours, cpu_before, start) = (Usage::of(echo.id()), Usage::ours(), cpu(), Instant::now());
            let connections = open(&endpoint, &echo.uri, count);
            let (took, cpu, after) = (start.elapsed(), cpu() - cpu_before, Usage::of(echo.id()));
            let memory = after.resident.saturating_sub(before.resident);
            let descriptors = after.descriptors - before.descriptors;
            figure(
                link,
                format!(
                    "{count} connections: {took:.2?}, {cpu:.2?} of CPU; server +{} KiB, +{descriptors} descriptors",
                    memory / KIB
                ),
            );
            connections.iter().step_by(count / 20).for_each(|connection| round_trip(&endpoint, connection));
            connections.iter().for_each(Connection::disconnect);
            before.await_return(echo.id());
            ours.await_return(process::id());
            (cpu, memory)
        });
        // rxm's pool grows by 1,024 buffers at a time, which a burst of messages sometimes makes it do.
        let pool_step = if link.contains("ofi_rxm") { 1024 * 17 * KIB } else { 0 };
        // Ten times the connections: linear growth gives 10, and quadratic 100.
        assert!(many.1 < 20 * few.1.max(256 * KIB) + pool_step, "memory grew from {} to {} bytes", few.1, many.1);
        assert!(counts[1] < 10_000 || many.0 < 30 * few.0, "processor time grew from {:?} to {:?}", few.0, many.0);
    });
}

#[test]
fn connecting_and_disconnecting_keeps_memory_and_descriptors_flat() {
    each_link_alone(|link| {
        // Closed TCP connections keep their ports for a minute, and these would use up the machine's.
        if !system::private_ports(link) {
            return;
        }
        let (echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        open(&endpoint, &echo.uri, 1);
        let (processes, count, start) = ([process::id(), echo.id()], size(2000, 100_000), Instant::now());
        let idle = processes.map(Usage::of);
        let churn = |count: usize| {
            (0..count / 10).for_each(|_| open(&endpoint, &echo.uri, 10).iter().for_each(Connection::disconnect));
            [0, 1].map(|side| idle[side].await_return(processes[side]).resident / KIB)
        };
        // A sample may fall just after idle buffers have been given back, so the baseline is the highest of several.
        let samples = [(); 5].map(|()| churn(count / 50));
        let warm = [0, 1].map(|side| samples.iter().map(|sample| sample[side]).max().unwrap());
        let after = churn(count - count / 10);
        figure(
            link,
            format!(
                "{count} connects in {:.1?}: client and server KiB {warm:?} after a tenth, {after:?} at the end",
                start.elapsed()
            ),
        );
        assert!(after[0] < warm[0] + 2048 && after[1] < warm[1] + 2048, "resident KiB grew from {warm:?} to {after:?}");
    });
}
