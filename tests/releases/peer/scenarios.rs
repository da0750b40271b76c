//! What the client puts the two sides through.

use std::time::Duration;

use fabricci::{
    Access, Attribute, Connection, Error, Event, MAX_MESSAGE, MAX_PAYLOAD, RemoteHandle, Rma, RmaFault, Transport,
};

use super::client::Client;
use super::{FINISHED, LAST_MESSAGE_LEN, LAST_MESSAGES, Memory, REGION_LEN, RESUME, Side, purpose, tell_test};
use crate::support::{message, pattern};

/// Long enough for an endpoint to treat its connections as idle.
const PAUSE: Duration = Duration::from_millis(50);

/// It takes the first connection, which echoes.
type Scenario = fn(&mut Client<'_>, &Connection);

/// Those that expect a broadcast on the first connection alone come before `many_connections`.
const SCENARIOS: [(&str, Scenario); 7] = [
    ("messages of many sizes", messages_of_many_sizes),
    ("rejects", rejects),
    ("floods", floods),
    ("RMA", rma),
    ("closing", closing),
    ("many connections", many_connections),
    ("other attributes", other_attributes),
];

/// The caller then drops the endpoint, which the server must see as a clean close of each connection.
pub fn run_all(side: &Side, link: &str, server: &str) {
    let mut client = Client::new(side, server);
    let first = client.connect(purpose::ECHO);
    let transport = link.split_once("://").map_or(Transport::Sm, |(scheme, _)| scheme.parse().unwrap());
    assert_eq!(first.transport(), transport);
    for (name, scenario) in SCENARIOS {
        tell_test(name);
        scenario(&mut client, &first);
        client.settle();
    }
    tell_test(FINISHED);
}

/// Picks the size of a scenario: the second is for an emulated machine.
fn scale<T>(usual: T, emulated: T) -> T {
    if std::env::var_os("FABRICCI_SLOWDOWN").is_some() { emulated } else { usual }
}

/// Each size goes alone, and then all go in a burst.
fn messages_of_many_sizes(client: &mut Client<'_>, connection: &Connection) {
    assert_eq!(connection.max_send_size(), MAX_MESSAGE);
    let near_powers = (8..=16).flat_map(|power| [-17, -8, -1, 0, 1].map(|step| ((1 << power) + step) as usize));
    let sizes = (0..=130).chain(near_powers).filter(|&size| size <= MAX_MESSAGE);
    for size in sizes.clone() {
        client.echo(connection, size);
        client.settle();
    }
    sizes.for_each(|size| client.echo(connection, size));
}

fn other_attributes(client: &mut Client<'_>, _: &Connection) {
    for attribute in [Attribute::ReliableUnordered, Attribute::Unreliable] {
        let connection = client.try_connect(purpose::ECHO, MAX_PAYLOAD - 1, attribute).unwrap();
        assert_eq!(connection.attribute(), attribute);
        // Within one host, a message that travels alone is neither lost nor overtaken.
        for size in [0, 8, 100, 1000] {
            client.echo(&connection, size);
            client.settle();
        }
    }
}

fn rejects(client: &mut Client<'_>, _: &Connection) {
    for (purpose, len) in [(purpose::REJECT, 5), (purpose::REJECT, MAX_PAYLOAD - 1), (purpose::IGNORE, 0)] {
        match client.try_connect(purpose, len, Attribute::ReliableOrdered) {
            Err(Error::Rejected { reason, .. }) => assert_eq!(reason, pattern(0, len)),
            other => panic!("a connect gave {other:?}, and not a reject"),
        }
    }
}

/// Fills every buffer on the way to a server that takes no events, and goes on sending once it does.
fn floods(client: &mut Client<'_>, _: &Connection) {
    for &size in scale(&[40, 16_000][..], &[16_000]) {
        let connection = client.connect(purpose::STALL);
        loop {
            while client.try_echo(&connection, size) {}
            if client.take_until_quiet(PAUSE) == 0 {
                break;
            }
        }
        tell_test(RESUME);
        (0..scale(500, 50)).for_each(|_| client.echo(&connection, size));
        client.settle();
    }
}

fn many_connections(client: &mut Client<'_>, first: &Connection) {
    let broadcaster = client.connect(purpose::BROADCAST);
    let all: Vec<_> = (1..scale(110, 12)).map(|_| client.connect(purpose::ECHO)).chain([first.clone()]).collect();
    for (round, size) in [8, 48, 3000].into_iter().enumerate() {
        for connection in &all {
            client.echo(connection, size);
            client.settle();
        }
        client.take_until_quiet(PAUSE);

        all.iter().cycle().take(8 * all.len()).for_each(|connection| client.echo(connection, size));
        client.settle();

        // One connection stays busy while the others fall idle, and then the server speaks first on each.
        for _ in 0..scale(200, 20) {
            client.echo(&all[round], size);
            client.settle();
        }
        client.take_until_quiet(PAUSE);
        let news = pattern(round as u64, size);
        assert!(client.try_start(&broadcaster, Ok(()), |context| broadcaster.send(&news, context)));
        all.iter().for_each(|connection| client.expect_message(connection, news.clone()));
        client.settle();
    }
}

fn rma(client: &mut Client<'_>, _: &Connection) {
    let kinds = [purpose::ALLOCATED, purpose::REGISTERED];
    for remote_kind in kinds {
        let connection = client.connect(remote_kind);
        let [writable, read_only] = [(); 2].map(|()| {
            client.side.next(|event| match event {
                Event::Recv { data, .. } => RemoteHandle::from_bytes(data).unwrap(),
                other => panic!("{other:?} came in place of a handle"),
            })
        });
        for local_kind in kinds {
            let local = Memory::new(&client.side.endpoint, local_kind, Access::Local);
            let beyond = Rma::new(&local, writable, 64).remote_offset(REGION_LEN as u64 - 63);
            for (rma, fault) in [(Rma::new(&local, read_only, 64), RmaFault::Access), (beyond, RmaFault::Range)] {
                let write = |context| connection.write(rma.message(b"refused"), context);
                assert!(client.try_start(&connection, Err(Error::Rma(fault)), write));
                client.settle();
            }
            for (offset, len) in [(0, 1), (3, 64), (4095, 4098), (64, 300_001), (1, REGION_LEN / 2)] {
                write_and_read_back(client, &connection, &local, writable, usize::from(local_kind) + len, offset, len);
            }
        }
    }
}

/// The completion message tells the server which bytes to find in its region.
fn write_and_read_back(
    client: &mut Client<'_>,
    connection: &Connection,
    local: &Memory,
    remote: RemoteHandle,
    key: usize,
    offset: usize,
    len: usize,
) {
    let (bytes, note) = (pattern(key as u64, len), format!("{key} {offset} {len}").into_bytes());
    let rma = Rma::new(local, remote, len).remote_offset(offset as u64).message(&note);
    local.copy_in(0, &bytes).unwrap();
    assert!(client.try_start(connection, Ok(()), |context| connection.write(rma, context)));
    client.expect_message(connection, note.clone());
    assert!(client.try_start(connection, Ok(()), |context| {
        connection.read(rma.local_offset(REGION_LEN / 2).fence(), context)
    }));
    client.expect_message(connection, note.clone());
    client.settle();
    assert!(local.bytes(REGION_LEN / 2, len) == bytes, "a read of {len} bytes is damaged");
}

/// What is sent just before a disconnect arrives, whichever side disconnects.
fn closing(client: &mut Client<'_>, first: &Connection) {
    let last_messages = (0..LAST_MESSAGES).map(|number| message(number, LAST_MESSAGE_LEN));
    let connection = client.connect(purpose::SERVER_CLOSES);
    last_messages.clone().for_each(|data| client.expect_message(&connection, data));
    client.expect_close(&connection);
    client.settle();

    let connection = client.connect(purpose::CLIENT_CLOSES);
    last_messages.for_each(|data| connection.send_silent(&data, 0).unwrap());
    connection.disconnect();
    client.expect_message(first, Vec::new());
}
