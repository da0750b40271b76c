//! Many peers at once, and peers that are dead or frozen when the provider would rather not know.

use std::thread;

use crate::assert_is;
use crate::support::*;

#[test]
fn a_burst_to_300_peers_between_two_polls_breaks_nothing() {
    const PEERS: u64 = 300;
    // Together they are more than a completion queue holds.
    const ROUNDS: u64 = 32;
    each_link(|link| {
        system::set_limit(rustix::process::Resource::Nofile, None);
        // In an emulated guest the burst can outlast the send timeout.
        let echo =
            Echo::from(Process::spawn(link, |link| serve(&Endpoint::builder().send_timeout(None).bind(link).unwrap())));
        let endpoint = Endpoint::builder().progress(Progress::Manual).send_timeout(None).bind(link).unwrap();
        let connections: Vec<_> = (0..PEERS).map(|_| endpoint.reach(&echo.uri)).collect();
        for round in 0..ROUNDS {
            connections.iter().for_each(|connection| connection.send_silent(&round.to_le_bytes(), 0).unwrap());
            // Without this gap the next round would share packets with this one.
            thread::sleep(ms(3));
        }
        let mut next = std::collections::HashMap::new();
        for _ in 0..PEERS * ROUNDS {
            let (connection, data) = match endpoint.event() {
                OwnedEvent::Recv { connection, data, .. } => (connection, data),
                other => panic!("a connection broke: {other:?}"),
            };
            let expected = next.entry(connections.iter().position(|other| *other == connection)).or_insert(0u64);
            assert_eq!(data[..], expected.to_le_bytes());
            *expected += 1;
        }
    });
}

#[test]
fn the_death_of_an_idle_peer_is_noticed_within_seconds() {
    each_link(|link| {
        let (mut echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        round_trip(&endpoint, &endpoint.reach(&echo.uri));
        echo.kill();
        // This waits for a third of the minute after which any silent peer is given up.
        assert_eq!(endpoint.disconnected(), DisconnectReason::Lost);
    });
}

#[test]
fn sending_on_to_a_killed_peer_ends_only_that_connection() {
    each_link_alone(|link| {
        let endpoint = Endpoint::builder().max_send_size(MIB).bind(link).unwrap();
        let serve_long = |link: &str| serve(&Endpoint::builder().max_send_size(MIB).bind(link).unwrap());
        for len in [16, 1000, 40 * KIB, MIB] {
            let mut echo = Echo::from(Process::spawn(link, serve_long));
            let connection = endpoint.reach(&echo.uri);
            round_trip(&endpoint, &connection);
            echo.kill();
            for number in 0..4 {
                // It fails once the death is known.
                let _ = connection.send_silent(&message(number, len), 0);
                thread::sleep(ms(1));
            }
            while !matches!(endpoint.event(), OwnedEvent::Disconnected { .. }) {}
        }
        let echo = Echo::start(link);
        round_trip(&endpoint, &endpoint.reach(&echo.uri));
    });
}

#[test]
fn a_connect_to_a_killed_or_frozen_peer_fails_and_holds_nothing_up() {
    each_link_alone(|link| {
        let (mut killed, frozen, pair) = (Echo::start(link), Echo::start(link), Pair::new(link));
        killed.kill();
        frozen.freeze();
        for uri in [&killed.uri, &frozen.uri] {
            pair.client.connect(uri, b"", Attribute::ReliableOrdered, 0, Some(ms(500))).unwrap();
            assert_is!(pair.client.connected(), Err(Error::Unreachable { .. } | Error::TimedOut));
            pair.assert_works();
        }
        frozen.thaw();
        round_trip(&pair.client, &pair.client.reach(&frozen.uri));
    });
}

#[test]
fn many_lone_messages_to_a_frozen_peer_never_block_the_sender() {
    const COUNT: u64 = 600;
    each_link(|link| {
        let (echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        let connection = endpoint.reach(&echo.uri);
        echo.freeze();
        for number in 0..COUNT {
            connection.send_silent(&message(number, 100), number).unwrap();
            thread::sleep(Duration::from_micros(50));
        }
        echo.thaw();
        (0..COUNT).for_each(|number| assert_eq!(number_of(&endpoint.received()), number));
    });
}

#[test]
fn threads_that_open_endpoints_at_once_get_working_ones_up_to_the_limit_of_psm3() {
    each_link_alone(|link| {
        let (limit, each) = if provider(link) == Some("psm3") { (64, 18) } else { (4, 1) };
        let (echo, barrier) = (Echo::start(link), std::sync::Barrier::new(4));
        let open = || (barrier.wait(), (0..each).map(|_| Endpoint::bind(link)).collect::<Vec<_>>()).1;
        let opened = thread::scope(|scope| [(); 4].map(|()| scope.spawn(open)).map(|thread| thread.join().unwrap()));
        let (opened, refused): (Vec<_>, Vec<_>) = opened.into_iter().flatten().partition(Result::is_ok);
        assert_eq!(opened.len(), limit);
        refused.into_iter().for_each(|outcome| assert_names(&outcome.unwrap_err(), "at most 64 endpoints"));
        for endpoint in opened.into_iter().flatten().rev().take(4) {
            round_trip(&endpoint, &endpoint.reach(&echo.uri));
        }
    });
}

#[test]
fn a_provider_that_cannot_serve_is_refused_with_the_requirement_that_it_fails() {
    if let Ok(library) = fabricci::libfabric()
        && library.providers.iter().any(|name| name == "udp")
    {
        assert_names(&Endpoint::bind("ofi://udp/").unwrap_err(), "it lacks reliable datagram endpoints (FI_EP_RDM)");
    } else {
        skip("libfabric's udp provider is missing");
    }
}

#[test]
fn a_receiver_outlives_senders_that_die_in_the_middle_of_a_packet() {
    each_link_alone(|link| {
        // Only rxm cuts packets up, and on the other links each death takes seconds to show.
        if !link.contains("ofi_rxm") {
            return;
        }
        const LEN: usize = 64 * MIB;
        let endpoint = Endpoint::builder().progress(Progress::Manual).bind(link).unwrap();
        let region = endpoint.allocate(LEN, Access::Write).unwrap();
        for _ in 0..4 {
            let mut sender = Process::spawn(link, |link| {
                let endpoint = Endpoint::bind(link).unwrap();
                let connection = endpoint.reach(&Parent::hear());
                let (ours, theirs) = (endpoint.allocate(LEN, Access::Local).unwrap(), endpoint.received());
                let rma = Rma::new(&ours, RemoteHandle::from_bytes(&theirs).unwrap(), LEN).message(b"done");
                while connection.write(rma, Completion::Blocking).is_ok() {}
            });
            sender.tell(endpoint.uri());
            let connection = endpoint.admit();
            connection.send_silent(&region.handle().to_bytes(), 0).unwrap();
            endpoint.received();
            let poll_for = |time| {
                let end = Instant::now() + time;
                while Instant::now() < end {
                    endpoint.get_event();
                }
            };
            // Once the sockets are full, the last packet is likely to be cut short.
            poll_for(ms(5));
            thread::sleep(ms(50));
            sender.kill();
            poll_for(ms(100));
            connection.disconnect();
        }
    });
}

#[test]
fn a_peer_that_psm3_would_reach_by_sockets_is_refused() {
    each_link(|link| {
        if provider(link) != Some("psm3") || std::env::var("PSM3_HAL").as_deref() != Ok("sockets") {
            return;
        }
        fn refusal(endpoint: &Endpoint, uri: &str) -> Error {
            endpoint.connect(uri, b"", Attribute::ReliableOrdered, 0, None).unwrap_err()
        }
        // Its address holds 192.0.2.1 backwards. The neighbour is on the cable of scripts/with-psm3, and nobody is there.
        let endpoint = Endpoint::bind(link).unwrap();
        assert_names(&refusal(&endpoint, &endpoint.uri().replacen("010200c0", "020200c0", 1)), "use tcp://");
        let on_this_host =
            |link: &str| assert_names(&refusal(&Endpoint::bind(link).unwrap(), &Parent::hear()), "use tcp://");
        let child = Process::spawn_with(link, on_this_host, |command| command.env("PSM3_DEVICES", "self,nic"));
        child.tell(endpoint.uri());
        child.finish();
    });
}
