//! Partitions and loss between two network namespaces.

use std::thread;

use crate::assert_is;
use crate::support::system::run;
use crate::support::*;

/// This process and a server, each in a network of its own, joined by a virtual cable.
pub struct Network {
    pub echo: Echo,
    pub endpoint: Endpoint,
}

impl Network {
    /// Has an echo server at the far end. Gives `None` for a link that does not run over such a cable.
    fn new(link: &str) -> Option<Self> {
        Self::with(link, Endpoint::builder(), |link| serve(&far_endpoint(link)))
    }

    /// The `server` opens [`far_endpoint`], and tells its URI.
    pub fn with(link: &str, near: Builder, server: fn(&str)) -> Option<Self> {
        if tcp_address(link).is_none() || !system::private_network() {
            return None;
        }
        let mut far = Process::spawn(link, server);
        far.hear();
        run(&format!("ip link add name near type veth peer name far netns {}", far.id()));
        let endpoint = plug_in(link, near, "near", "10.77.0.1");
        far.tell("laid");
        Some(Self { echo: Echo::from(far), endpoint })
    }

    /// Runs an `nft` command at both ends.
    fn filter(&self, command: &str) -> [String; 2] {
        [run(&format!("nft {command}")), self.filter_far_end(command)]
    }

    pub fn filter_far_end(&self, command: &str) -> String {
        run(&format!("nsenter --net --target {} nft {command}", self.echo.id()))
    }

    /// Drops packets on arrival, so that the sender's kernel learns nothing.
    pub fn lose(&self, percent: u32) {
        self.filter(&format!("add rule ip faults input numgen random mod 100 <= {} counter drop", percent - 1));
    }

    /// Stops the loss, and returns how many packets were dropped.
    fn heal(&self) -> u64 {
        let dropped = |rules: &String| rules.split("packets ").nth(1)?.split(' ').next()?.parse::<u64>().ok();
        let count = self.filter("list chain ip faults input").iter().filter_map(dropped).sum();
        self.filter("flush chain ip faults input");
        count
    }
}

/// Moves a child into a network of its own, and opens an endpoint there once the parent has laid the cable.
pub fn far_endpoint(link: &str) -> Endpoint {
    assert!(system::private_network());
    Parent::tell("ready for the cable");
    Parent::hear();
    plug_in(link, Endpoint::builder(), "far", "10.77.0.2")
}

fn plug_in(link: &str, builder: Builder, interface: &str, address: &str) -> Endpoint {
    run(&format!("ip address add {address}/24 dev {interface}"));
    // One segment to a packet, so that loss is of packets as a wire has them.
    run(&format!("ip link set {interface} gso_max_segs 1 up"));
    run("nft add table ip faults");
    run("nft add chain ip faults input { type filter hook input priority 0 ; }");
    builder.bind(&format!("{}://{address}:0", transport(link))).unwrap()
}

/// Sends numbered messages, up to 64 at a time, and checks that each completes and comes back once, in order.
fn exchange(endpoint: &Endpoint, connection: &Connection, count: u64) {
    let (mut random, mut sent, mut completed, mut echoed) = (Random::new(0), 0, 0, 0);
    while echoed < count {
        while sent < count.min(echoed + 64) {
            connection.send(&message(sent, random.length(16 * KIB)), sent).unwrap();
            sent += 1;
        }
        match endpoint.event() {
            OwnedEvent::Send { context, result: Ok(()), .. } if context == completed => completed += 1,
            OwnedEvent::Recv { data, .. } if number_of(&data) == echoed => echoed += 1,
            other => panic!("unexpected {other:?}"),
        }
    }
    assert_eq!(completed, count);
}

#[test]
fn a_silent_partition_ends_in_timeouts_and_new_connections_work_after_it() {
    each_link_alone(|link| {
        let Some(network) = Network::new(link) else { return };
        let Network { echo, endpoint } = &network;
        let (idle, busy) = (endpoint.reach(&echo.uri), endpoint.reach(&echo.uri));
        exchange(endpoint, &busy, 100);
        network.lose(100);

        idle.set_keepalive(Some(ms(500))).unwrap();
        assert_is!(endpoint.event(), OwnedEvent::KeepaliveTimedOut { connection, .. } if connection == idle);
        let start = Instant::now();
        busy.set_send_timeout(Some(ms(500))).unwrap();
        (0..100).for_each(|number| busy.send(&message(number, 16 * KIB), number).unwrap());
        assert_eq!(endpoint.completions_then_end(100), (0, DisconnectReason::TimedOut));
        let send = assert_on_time(start, ms(500));
        let start = Instant::now();
        endpoint.connect(&echo.uri, b"", Attribute::ReliableOrdered, 0, Some(ms(500))).unwrap();
        assert_eq!(endpoint.connected(), Err(Error::TimedOut));
        let connect = assert_on_time(start, ms(500));

        assert!(network.heal() > 0);
        exchange(endpoint, &endpoint.reach(&echo.uri), 100);
        exchange(endpoint, &idle, 100);
        figure(link, format!("silent partition, timers of 500 ms: send {send:.1?}, connect {connect:.1?}"));
    });
}

#[test]
fn a_partition_that_heals_loses_and_repeats_nothing() {
    each_link_alone(|link| {
        let Some(network) = Network::new(link) else { return };
        let connection = network.endpoint.reach(&network.echo.uri);
        let (outage, mut batches) = (ms(size(500, 5000)), 0);
        let dropped = thread::scope(|scope| {
            let fault = scope.spawn(|| {
                network.lose(100);
                thread::sleep(outage);
                network.heal()
            });
            while !fault.is_finished() {
                exchange(&network.endpoint, &connection, 500);
                batches += 1;
            }
            fault.join().unwrap()
        });
        assert!(dropped > 0);
        exchange(&network.endpoint, &connection, 500);
        figure(
            link,
            format!("partition of {outage:?}: {dropped} packets dropped, {} messages intact", 500 * (batches + 1)),
        );
    });
}

#[test]
fn messages_and_rma_survive_five_percent_loss() {
    each_link_alone(|link| {
        let Some(network) = Network::new(link) else { return };
        network.lose(5);
        let (count, start) = (size(300, 10_000), Instant::now());
        let remote = Remote::open(&network.endpoint, &network.echo.uri, size(32 * KIB, MIB));
        exchange(&network.endpoint, &remote.connection, count);
        remote.exercise(&network.endpoint);
        let dropped = network.heal();
        assert!(dropped > 0);
        figure(
            link,
            format!("5% loss: {count} messages and RMA intact in {:.1?}, {dropped} packets dropped", start.elapsed()),
        );
    });
}
