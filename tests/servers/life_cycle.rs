//! Dialling, and handing an address to a successor.

use std::thread;

use fabricci::Inbox;

use crate::assert_is;
use crate::support::*;

fn accept(server: &Endpoint) -> fabricci::Result<Inbox> {
    assert!(server.request_readiness().wait(Some(PATIENCE)));
    server.try_request()?.unwrap().accept_inbox(0)
}

fn join(client: &Endpoint, server: &Endpoint) -> [Inbox; 2] {
    thread::scope(|scope| {
        let accepted = scope.spawn(|| accept(server).unwrap());
        [client.dial_blocking(server.uri()).unwrap(), accepted.join().unwrap()]
    })
}

fn assert_carries_messages([one, other]: &mut [Inbox; 2]) {
    one.connection().send_blocking(b"there").unwrap();
    other.connection().send_blocking(b"back").unwrap();
    assert_eq!(other.recv_timeout(PATIENCE).unwrap().as_deref(), Some(&b"there"[..]));
    assert_eq!(one.recv_timeout(PATIENCE).unwrap().as_deref(), Some(&b"back"[..]));
}

/// Returns the transport of a connection to the successor.
fn hand_over(link: &str, builder: Builder) -> Transport {
    let (old, client) = (builder.clone().bind(link).unwrap(), builder.clone().bind(link_beside(link)).unwrap());
    let mut draining = join(&client, &old);
    old.stop_listening();
    old.stop_listening();
    assert_is!(client.dial_blocking(old.uri()), Err(Error::Unreachable { .. }));
    let successor = builder.bind(if link.starts_with("ofi") { link } else { old.uri() }).unwrap();
    let mut new = join(&client, &successor);
    for ends in [&mut draining, &mut new, &mut join(&old, &successor)] {
        assert_carries_messages(ends);
    }
    drop(old);
    assert_carries_messages(&mut join(&client, &successor));
    new[0].connection().transport()
}

fn link_beside(link: &str) -> &str {
    if link.starts_with("ipc") { "sm://" } else { link }
}

#[test]
fn a_successor_binds_while_the_old_server_drains() {
    // Alone, since a child that another test is starting would hold the address for a moment.
    each_link_alone(|link| assert_eq!(hand_over(link, Endpoint::builder()), transport(link)));
}

#[test]
fn a_successor_gets_the_socket_file_and_the_same_host_socket() {
    alone(|_| {
        let file = std::env::temp_dir().join(format!("fabricci-successor-{}", std::process::id()));
        hand_over(&format!("ipc://{}", file.display()), Endpoint::builder());
        assert_eq!(hand_over("tcp://127.0.0.1:0", Endpoint::builder().same_host(true)), Transport::Sm);
    });
}

#[test]
fn acceptors_get_the_requests_that_had_arrived_and_then_an_error() {
    each_link(|link| {
        let [server, client, idle] = [(); 3].map(|()| Endpoint::bind(link).unwrap());
        client.ask(server.uri());
        assert!(server.request_readiness().wait(Some(PATIENCE)));
        server.stop_listening();
        let _inbox = accept(&server).unwrap();
        client.connected().unwrap();
        assert_is!(accept(&server), Err(Error::NotListening));
        thread::scope(|scope| {
            let acceptors = [(); 3].map(|()| scope.spawn(|| accept(&idle)));
            thread::sleep(QUIET);
            idle.stop_listening();
            acceptors.into_iter().for_each(|it| assert_is!(it.join().unwrap(), Err(Error::NotListening)));
        });
    });
}

#[test]
fn an_endpoint_that_has_stopped_listening_sleeps() {
    each_link_alone(|link| {
        let server = Endpoint::bind(link).unwrap();
        server.stop_listening();
        let used = || Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime)).unwrap();
        let before = used();
        assert_is!(server.wait_event_timeout(3 * QUIET), None);
        assert!(used() - before < QUIET * slowdown(), "it used {:?}", used() - before);
    });
}

#[test]
fn no_message_of_a_dialled_connection_becomes_an_event() {
    each_link(|link| {
        let [server, client] = [(); 2].map(|()| Endpoint::bind(link).unwrap());
        let events = client.event_channel(8).unwrap();
        thread::scope(|scope| {
            scope
                .spawn(|| (0..50).for_each(|_| accept(&server).unwrap().connection().send_blocking(b"first").unwrap()));
            for _ in 0..50 {
                let mut inbox = client.dial_blocking(server.uri()).unwrap();
                assert_eq!(inbox.recv_timeout(PATIENCE).unwrap().as_deref(), Some(&b"first"[..]));
                assert!(inbox.recv_timeout(PATIENCE).unwrap().is_none());
            }
        });
        assert!(events.is_empty());
    });
}

#[test]
fn counters_are_listed_by_name() {
    let pair = Pair::new("sm://");
    pair.to_server.send_blocking(b"three").unwrap();
    let counts: Vec<_> = pair.client.counters().unwrap().iter().filter(|&(_, count)| count != 0).collect();
    assert_eq!(counts, [("messages_sent", 1), ("bytes_sent", 5), ("connections_opened", 1)]);
}
