//! The sockets that `tcp` connections take over from the provider.

use std::net::{TcpListener, TcpStream};
use std::thread;

use crate::support::*;

#[test]
fn a_connection_never_takes_another_socket_that_has_its_local_port() {
    each_link_alone(|link| {
        if transport(link) != Transport::Tcp || !system::private_network() {
            return;
        }
        // Connections to different addresses may share a local port. Here they must.
        std::fs::write("/proc/sys/net/ipv4/ip_local_port_range", "40000 40000").unwrap();
        let _echo = Echo::start("tcp://0.0.0.0:5000");
        let endpoint = Endpoint::bind("tcp://0.0.0.0:5001").unwrap();
        let listener = TcpListener::bind("127.0.0.1:5002").unwrap();
        let bystander = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        thread::scope(|scope| {
            let dialling = scope.spawn(|| {
                for host in 1..=100 {
                    round_trip(&endpoint, &endpoint.reach(&format!("tcp://127.0.1.{host}:5000")));
                }
            });
            // These take the descriptor numbers at which the provider's socket is looked for first.
            while !dialling.is_finished() {
                let copies = [(); 4].map(|()| bystander.try_clone());
                thread::sleep(Duration::from_micros(1));
                drop(copies);
                thread::sleep(Duration::from_micros(1));
            }
        });
    });
}

#[test]
fn one_bulk_sender_does_not_make_every_idle_connection_cost_a_receive_buffer() {
    each_link_alone(|link| {
        if tcp_address(link).is_none() {
            return;
        }
        let (echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        (0..400).for_each(|_| drop(endpoint.reach(&echo.uri)));
        let (remote, ours) =
            (Remote::open(&endpoint, &echo.uri, 4 * MIB), endpoint.allocate(4 * MIB, Access::Local).unwrap());
        let before = system::Usage::of(echo.id()).resident;
        let rma = Rma::new(&ours, remote.handle(Kind::Allocated), 4 * MIB);
        (0..30).for_each(|_| remote.connection.write(rma, Completion::Blocking).unwrap());
        let growth = system::Usage::of(echo.id()).resident.saturating_sub(before);
        assert!(growth < 48 * MIB, "{} MiB", growth / MIB);
    });
}
